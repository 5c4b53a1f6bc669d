package local

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
)

// task is a task with the registrations that its buffers had at the launch.
type task struct {
	comm.Task
	send, recv found
}

func (e *engine) Launch(ctx context.Context, l comm.Launch) error {
	tasks := make([]task, len(l.Tasks))
	for i, t := range l.Tasks {
		send, sendErr := e.find(t.Send)
		recv, recvErr := e.find(t.Recv)
		if err := errors.Join(sendErr, recvErr); err != nil {
			return e.failGroup(err)
		}
		tasks[i] = task{t, send, recv}
	}
	if stream, ok := l.Stream.(*host.Stream); ok {
		// Like NCCL's kernels, it reports a failure through Err, and leaves the stream alive.
		memory := direct{stream.Device().(*host.Device)}
		return stream.Launch(func() error {
			if err := e.failGroup(e.run(e.revoked, memory, tasks)); err != nil {
				e.failure.CompareAndSwap(nil, &err)
			}
			return nil
		})
	}
	if l.Captured {
		return errors.ErrUnsupported
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(e.revoked, cancel)()
	return e.failGroup(e.run(ctx, l.Stream, tasks))
}

// failGroup passes a failure on to the other ranks.
func (e *engine) failGroup(err error) error {
	if err != nil {
		e.group.fail(fmt.Errorf("rank %d failed: %w", e.rank, err))
	}
	return err
}

// memory is how tasks reach their buffers.
type memory interface {
	Upload(dst device.Ptr, src []byte) error
	Download(ctx context.Context, dst []byte, src device.Ptr) error
}

// direct is host memory, as a kernel sees it.
type direct struct{ *host.Device }

func (d direct) Upload(dst device.Ptr, src []byte) error {
	to, err := d.Bytes(dst, device.Size(len(src)))
	copy(to, src)
	return err
}

func (d direct) Download(_ context.Context, dst []byte, src device.Ptr) error {
	from, err := d.Bytes(src, device.Size(len(dst)))
	copy(dst, from)
	return err
}

// run posts the sends, runs the collectives in order, takes the receives, and waits
// for the sends to be taken. So no send or receive waits for another.
func (e *engine) run(ctx context.Context, m memory, tasks []task) error {
	var posted []*message
	for _, phase := range []func(comm.Kind) bool{
		func(k comm.Kind) bool { return k == comm.Send },
		func(k comm.Kind) bool { return k != comm.Send && k != comm.Recv },
		func(k comm.Kind) bool { return k == comm.Recv },
	} {
		for _, t := range tasks {
			if !phase(t.Kind) {
				continue
			}
			data := make([]byte, t.Send.Size)
			err := m.Download(ctx, data, t.Send.Ptr)
			switch {
			case err != nil:
			case t.Kind == comm.Send:
				posted = append(posted, e.group.post(route{e.rank, t.Peer}, data, t.send.unregistered))
			case t.Kind == comm.Recv:
				data, err = e.group.take(ctx, route{t.Peer, e.rank}, t.Recv.Size, t.recv.unregistered)
			default:
				data, err = e.collective(ctx, t, data)
			}
			if err == nil {
				err = errors.Join(t.send.checkLive(), t.recv.checkLive())
			}
			if err == nil && t.Recv.Size > 0 {
				err = m.Upload(t.Recv.Ptr, data)
			}
			if err != nil {
				return err
			}
		}
	}
	return e.group.awaitTaken(ctx, posted)
}

// collective returns what goes in t.Recv.
func (e *engine) collective(ctx context.Context, t task, mine []byte) ([]byte, error) {
	if t.Reduction == comm.ScaledSum {
		mine = scale(t.Type, t.Scale, mine)
	}
	all, err := e.group.meet(ctx, e.rank, shapeOf(t), mine)
	switch {
	case err != nil || t.Recv.Size == 0:
		return nil, err
	case t.Kind == comm.AllGather:
		return slices.Concat(all...), nil
	case t.Kind == comm.Broadcast:
		return all[t.Peer], nil
	case t.Kind == comm.ReduceScatter:
		all = slices.Clone(all)
		for rank, whole := range all {
			all[rank] = whole[e.rank*int(t.Recv.Size):][:t.Recv.Size]
		}
	}
	return reduce(t.Type, t.Reduction, all), nil
}
