package nccl

import (
	"context"
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/internal/element"
	"github.com/segalloc/segalloc/device"
)

func (e *engine) CanReduce(comm.DataType, comm.Reduction) error { return nil }

// Launch relies on its caller for the context, and for staying on one thread, which a group of calls needs.
//
// It ignores the end of ctx. The lock must stay held while a call is in
// progress, or a deregistration would race with it; only an abort ends the wait.
func (e *engine) Launch(_ context.Context, l comm.Launch) (err error) {
	if l.Captured && e.terms.Registration != comm.RegisterAll && graphRegisterSetLate.Load() {
		return fmt.Errorf("%w: NCCL was in the process before nccl.Load, so it may register captured buffers that the ranks have agreed not to; "+
			"start the process with %s=0", errors.ErrUnsupported, graphRegister)
	}
	stream := l.Stream.ID()
	if len(l.Tasks) == 1 {
		name, r := e.enqueue(&l.Tasks[0], stream)
		err = e.complete(context.Background(), name, r)
	} else if err = e.api.check("ncclGroupStart", e.api.groupStart()); err == nil {
		for i := 0; i < len(l.Tasks) && err == nil; i++ {
			if name, r := e.enqueue(&l.Tasks[i], stream); r != inProgress {
				err = e.api.check(name, r)
			}
		}
		// After a call that failed, this launches nothing, and takes the thread out of the group.
		if endErr := e.complete(context.Background(), "ncclGroupEnd", e.api.groupEnd()); err == nil {
			err = endErr
		}
	}
	if err == nil { // otherwise they go with the communicator
		for _, reduction := range e.scaled {
			err = errors.Join(err, e.api.check("ncclRedOpDestroy", e.api.destroyReduction(reduction, e.handle)))
		}
	}
	e.scaled = e.scaled[:0]
	return err
}

// scaleOf returns the factor of a task that is to be a scaled sum. That includes an average of floats in a window, for
// which NCCL 2.32.3 chooses a symmetric kernel that it does not have. Outside windows, NCCL takes the average in this way itself.
func (e *engine) scaleOf(t *comm.Task) (scale float64, scaled bool) {
	if t.Reduction == comm.Average && t.Type.IsFloat() && e.windows[t.Send.Segment.Addr]|e.windows[t.Recv.Segment.Addr] != 0 {
		return 1 / float64(e.size), true
	}
	return t.Scale, t.Reduction == comm.ScaledSum
}

func (e *engine) enqueue(t *comm.Task, s device.StreamID) (call string, _ result) {
	a, dataType, reduction, peer := e.api, int32(t.Type), int32(t.Reduction), int32(t.Peer)
	send, recv := t.Send.Ptr, t.Recv.Ptr
	sendCount, recvCount := uintptr(t.Send.Size/t.Type.Size()), uintptr(t.Recv.Size/t.Type.Size())
	if scale, scaled := e.scaleOf(t); scaled {
		scalar, made := element.Append(make([]byte, 0, 8), t.Type, scale), new(int32)
		if r := a.createScaledSum(made, &scalar[0], dataType, scalarOnHost, e.handle); r != success {
			return "ncclRedOpCreatePreMulSum", r
		}
		reduction, e.scaled = *made, append(e.scaled, *made)
	}
	switch t.Kind {
	case comm.AllReduce:
		return "ncclAllReduce", a.allReduce(send, recv, sendCount, dataType, reduction, e.handle, s)
	case comm.AllGather:
		return "ncclAllGather", a.allGather(send, recv, sendCount, dataType, e.handle, s)
	case comm.ReduceScatter:
		return "ncclReduceScatter", a.reduceScatter(send, recv, recvCount, dataType, reduction, e.handle, s)
	case comm.Broadcast:
		return "ncclBroadcast", a.broadcast(send, recv, recvCount, dataType, peer, e.handle, s)
	case comm.Reduce:
		return "ncclReduce", a.reduce(send, recv, sendCount, dataType, reduction, peer, e.handle, s)
	case comm.AllToAll:
		return "ncclAlltoAll", a.allToAll(send, recv, sendCount/uintptr(e.size), dataType, e.handle, s)
	case comm.Send:
		return "ncclSend", a.send(send, sendCount, dataType, peer, e.handle, s)
	default:
		return "ncclRecv", a.recv(recv, recvCount, dataType, peer, e.handle, s)
	}
}
