// Package local is a communicator whose ranks are in one process, on any
// devices. It moves real bytes, through host memory.
//
// It is strict where NCCL is silent: an operation fails if its memory is not
// registered, or if the registration is of an earlier segment at that address.
// That makes it the test of the hooks on machines without a GPU. Memory of a pool
// that the communicator does not take is allowed, if that is so on every rank.
//
// A collective blocks until every rank has called it, so give each rank its own
// goroutine. Once one rank closes or aborts, the others' collectives fail.
//
// Collectives can be captured in graphs on the host back end.
package local

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/extent"
)

// Errors of an operation on memory that the hooks should have registered.
var (
	ErrUnregistered = errors.New("memory is not registered")
	ErrStale        = errors.New("registration is of an earlier segment")
)

// New makes a communicator with one rank on each of the given hooks. The same
// hooks may be given more than once.
func New(ctx context.Context, ranks ...*hooks.Hooks) ([]*comm.Comm, error) {
	if ctx == nil || len(ranks) == 0 {
		return nil, fmt.Errorf("local: %w: nil context or no ranks", alloc.ErrInvalid)
	}
	g := newGroup(len(ranks))
	var comms []*comm.Comm
	for rank, h := range ranks {
		c, err := comm.Attach(ctx, h, fmt.Sprintf("local rank %d of %d", rank, len(ranks)), newEngine(g, rank))
		if err != nil {
			for _, made := range comms {
				err = errors.Join(err, made.Abort(context.WithoutCancel(ctx)))
			}
			return nil, err
		}
		comms = append(comms, c)
	}
	return comms, nil
}

// engine is one rank. It has no lock, so the race detector reports a caller that lacks the hooks' one.
type engine struct {
	group      *group
	rank       int
	registered extent.Map[alloc.Segment]
	revoked    context.Context
	revoke     context.CancelFunc
	failure    atomic.Pointer[error] // of a captured collective
}

func newEngine(g *group, rank int) *engine {
	e := &engine{group: g, rank: rank, registered: extent.New[alloc.Segment]()}
	e.revoked, e.revoke = context.WithCancel(context.Background())
	return e
}

func (e *engine) Rank() int     { return e.rank }
func (e *engine) Size() int     { return e.group.size }
func (e *engine) Owned() bool   { return true }
func (e *engine) Settle() error { return nil }

func (e *engine) Err() error {
	if err := e.failure.Load(); err != nil {
		return *err
	}
	return nil
}

func (e *engine) Register(seg alloc.Segment) (hooks.Handle, error) {
	if old, ok := e.registered.Covering(seg.Addr, 1); ok {
		return 0, fmt.Errorf("%w: %v is still registered there", ErrStale, old.Value)
	}
	e.registered.Put(seg.Addr, seg.Size, seg)
	return hooks.Handle(seg.Addr), nil
}

func (e *engine) Deregister(h hooks.Handle) error {
	if _, ok := e.registered.Delete(device.Ptr(h)); !ok {
		return ErrUnregistered
	}
	return nil
}

func (e *engine) verify(b comm.Buffer) error {
	switch found, ok := e.registered.Covering(b.Ptr, b.Size); {
	case !b.Registered:
	case !ok:
		return fmt.Errorf("%w: %v at %v", ErrUnregistered, b.Size, b.Ptr)
	case found.Value != b.Segment:
		return fmt.Errorf("%w: %v, not %v", ErrStale, found.Value, b.Segment)
	}
	return nil
}

func (e *engine) Launch(ctx context.Context, op comm.Op) error {
	if err := errors.Join(e.verify(op.Send), e.verify(op.Recv)); err != nil {
		return e.tell(err)
	}
	if op.Captured {
		return e.record(op)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(e.revoked, cancel)()
	mine := make([]byte, op.Send.Size)
	if err := op.Stream.Download(ctx, mine, op.Send.Ptr); err != nil {
		return e.tell(err)
	}
	result, err := e.exchange(ctx, op, mine)
	if err == nil {
		err = op.Stream.Upload(op.Recv.Ptr, result)
	}
	return e.tell(err)
}

// tell passes a failure on to the other ranks.
func (e *engine) tell(err error) error {
	if err != nil {
		e.group.fail(fmt.Errorf("rank %d failed: %w", e.rank, err))
	}
	return err
}

// record enqueues op as a kernel. Like NCCL's, it reports a failure through Err, and leaves the stream alive.
func (e *engine) record(op comm.Op) error {
	stream, ok := op.Stream.(*host.Stream)
	if !ok {
		return errors.ErrUnsupported
	}
	dev := stream.Device().(*host.Device)
	return stream.Launch(func() error {
		send, sendErr := dev.Bytes(op.Send.Ptr, op.Send.Size)
		recv, recvErr := dev.Bytes(op.Recv.Ptr, op.Recv.Size)
		if err := errors.Join(sendErr, recvErr); err != nil {
			return e.tell(err)
		}
		result, err := e.exchange(e.revoked, op, slices.Clone(send))
		if copy(recv, result); e.tell(err) != nil {
			e.failure.CompareAndSwap(nil, &err)
		}
		return nil
	})
}

func (e *engine) exchange(ctx context.Context, op comm.Op, mine []byte) ([]byte, error) {
	all, err := e.group.meet(ctx, e.rank, shape{op.Kind, op.Send.Size, op.Type, op.Reduction, op.Send.Registered, op.Recv.Registered}, mine)
	switch {
	case err != nil:
		return nil, err
	case op.Kind == comm.AllGather:
		return slices.Concat(all...), nil
	}
	return reduce(op.Type, op.Reduction, all), nil
}

func (e *engine) Revoke() error { return e.leave("aborted") }
func (e *engine) Abort() error  { return e.leave("aborted") }
func (e *engine) Close() error  { return e.leave("closed") }

func (e *engine) leave(how string) error {
	e.group.fail(fmt.Errorf("rank %d has %s", e.rank, how))
	e.revoke()
	return nil
}
