package nccl

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"math"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/internal/inprocess"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
)

// gpu is what NCCL needs of a device: a way to make its context current.
type gpu interface {
	device.Device
	device.Binder
	Do(func() error) error
}

func (l *Library) newEngine(h *hooks.Hooks) (*engine, error) {
	if h == nil || h.Allocator() == nil {
		return nil, fmt.Errorf("nccl: %w: nil hooks or allocator", alloc.ErrInvalid)
	}
	dev := h.Allocator().Device()
	g, ok := dev.(gpu)
	if !ok {
		return nil, fmt.Errorf("nccl: %w: %v is not a GPU; package local runs on any device", alloc.ErrInvalid, dev.Info())
	}
	return &engine{
		lib: l, api: l.api, gpu: g, siblings: &siblings{members: 1},
		segments: map[hooks.Handle]device.Ptr{}, windows: map[device.Ptr]window{},
	}, nil
}

// Create makes one rank of a communicator of size ranks, on the GPU of h.
// It returns when all ranks have called it with the same id. Aborting the rank
// aborts the other ranks that l has made with that id, as NCCL requires.
//
// If ctx ends first, it returns at once; one without a deadline gets [comm.DefaultTimeout]. NCCL's set-up
// cannot always be interrupted; it is then left on a thread of its own, and aborted if it ever ends.
//
// The ranks agree on what they register, so all must come from this package, and either all or none must have [comm.WithLink].
// Without a link they agree in a small all-gather. Across machines they then make a link of their own, on the network that NCCL uses.
func (l *Library) Create(ctx context.Context, h *hooks.Hooks, id UniqueID, rank, size int, options ...comm.Option) (*comm.Comm, error) {
	if rank < 0 || rank >= size || size > math.MaxInt32 {
		return nil, fmt.Errorf("nccl: %w: no rank %d among %d", alloc.ErrInvalid, rank, size)
	}
	if id == (UniqueID{}) {
		return nil, fmt.Errorf("nccl: %w: the id is empty; get one from NewUniqueID", alloc.ErrInvalid)
	}
	e, err := l.newEngine(h)
	if err != nil {
		return nil, err
	}
	e.rank, e.size, e.owned, e.siblings = rank, size, true, l.join(id)
	e.id = fmt.Sprintf("%.6x", sha256.Sum256(id[:]))
	given := comm.ReadOptions(options...)
	if e.member = rank; rank < len(given.Members) {
		e.member = given.Members[rank]
	}
	e.copyEngines = given.CopyEngines && l.version >= copyEngineVersion
	if e.abortFlag, err = openAbortFlag(id); err != nil {
		h.Logger().Warn("this rank shares no memory with the machine's others, so the group uses a link, and the blocks of its failed work are never reused", "communicator", e.name(), "error", err)
	}
	defer e.abortFlag.unlink()

	ctx, cancel := bounded(ctx)
	defer cancel()
	made := make(chan error)
	go func() {
		err := e.init(ctx, id)
		if err == nil {
			err = e.agree(ctx, h, id, given)
		}
		if err != nil {
			err = e.siblings.firstSetUpError(err)
			err = errors.Join(err, e.abortSetUp())
		}
		select {
		case made <- err:
		case <-ctx.Done():
			_ = e.abortSetUp() // nobody is left to tell
		}
	}()
	select {
	case err = <-made:
	case <-ctx.Done():
		err = fmt.Errorf("waiting for the other ranks: %w", context.Cause(ctx))
	}
	if err != nil {
		return nil, fmt.Errorf("creating %s: %w", e.name(), err)
	}
	return l.attach(ctx, h, e, options)
}

// CreateAll makes a group whose ranks are all in this process, one on each of the given hooks.
func (l *Library) CreateAll(ctx context.Context, ranks []*hooks.Hooks, options ...comm.Option) (comm.Ranks, error) {
	if err := inprocess.Check(ranks); err != nil {
		return nil, fmt.Errorf("nccl: %w", err)
	}
	for _, h := range ranks {
		if _, err := l.newEngine(h); err != nil {
			return nil, err
		}
	}
	ticket, err := l.newTicket()
	if err != nil {
		return nil, err
	}
	return inprocess.CreateAll(ctx, l.createFromTicket, ticket, ranks, options)
}

// Adopt keeps every segment of h registered with a communicator that the
// application made, with this same library and on the GPU of h.
//
// NCCL allows one thread in a communicator, so from now on the application must hold [comm.Comm.Lock] around its own calls on the
// handle. [comm.Comm.Close] detaches, and leaves the communicator alive. If Close times out, or after a [*comm.AttachError], a call on the
// handle may be under way, so wait for Done before you destroy it. Then call [comm.Comm.Gone], if graphs have held its collectives.
//
// The watchdog dumps and aborts an adopted communicator only with [comm.WithTimeout]. Otherwise a failure just puts it out of use.
//
// Adopting is not a collective, and NCCL does not tell which handles belong together. That has these consequences:
//
//   - The ranks agree on nothing, so give them the same pools, options and settings. They take no spans.
//   - They hear of each other's aborts only through [comm.WithLink]. Give that to ranks that may be aborted, since
//     NCCL lets the peers of a revoked rank end their work with wrong data and no error.
//   - If several are in this process, abort them with [comm.Ranks.Abort]. One alone waits for the others, and times out.
//   - The blocks of their failed work are never reused.
func (l *Library) Adopt(ctx context.Context, h *hooks.Hooks, handle Handle, options ...comm.Option) (*comm.Comm, error) {
	if handle == 0 {
		return nil, fmt.Errorf("nccl: %w: null communicator", alloc.ErrInvalid)
	}
	e, err := l.newEngine(h)
	if err != nil {
		return nil, err
	}
	e.handle = handle
	if err := e.describe(ctx); err != nil {
		return nil, fmt.Errorf("nccl: adopting %#x: %w", handle, err)
	}
	e.assumeTerms(h, comm.ReadOptions(options...))
	return l.attach(ctx, h, e, options)
}

// attach refuses a handle that is attached already, since it would have two locks.
func (l *Library) attach(ctx context.Context, h *hooks.Hooks, e *engine, options []comm.Option) (*comm.Comm, error) {
	l.mu.Lock()
	// A new communicator proves that the last one at its address is gone.
	if old := l.live[e.handle]; old != nil && !e.owned && !old.detached() {
		l.mu.Unlock()
		return nil, fmt.Errorf("nccl: %w: communicator %#x is attached already", alloc.ErrInvalid, e.handle)
	}
	maps.DeleteFunc(l.live, func(_ Handle, old *engine) bool { return old.detached() })
	l.live[e.handle] = e
	l.mu.Unlock()

	c, err := comm.Attach(ctx, h, e.name(), e, options...)

	l.mu.Lock()
	defer l.mu.Unlock()
	if err == nil {
		e.done = c.Done()
		e.siblings.add(c)
	} else if failed, ok := errors.AsType[*comm.AttachError](err); ok {
		e.done = failed.Done
	} else if l.live[e.handle] == e {
		delete(l.live, e.handle)
	}
	return c, err
}
