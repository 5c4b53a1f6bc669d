package session

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
)

// attachment is a communicator that may still be called.
type attachment struct {
	comm     *comm.Comm      // nil if attaching failed
	done     <-chan struct{} // closed once it will not be
	aborting atomic.Bool     // Abort was called before then

	mu    sync.Mutex
	guard *comm.Guard // while the application holds the lock
}

func (a *attachment) ended() bool {
	select {
	case <-a.done:
		return true
	default:
		return false
	}
}

// destroyed reports whether one that has ended did so by an abort, which can come too late for a detach.
func (a *attachment) destroyed() bool {
	if a.comm == nil || !a.aborting.Load() {
		return false
	}
	err := a.comm.Err()
	return errors.Is(err, comm.ErrAborted) || !errors.Is(err, alloc.ErrClosed)
}

// markIfAborted has err match [comm.ErrAborted] if the communicator has failed, for whatever cause.
func (a *attachment) markIfAborted(err error) error {
	if err == nil || errors.Is(err, comm.ErrAborted) {
		return err
	}
	if state := a.comm.Err(); state == nil || errors.Is(state, alloc.ErrClosed) {
		return err
	}
	return &reducedError{err.Error(), []error{finalError(err), comm.ErrAborted}}
}

func (s *Session) attachment(handle nccl.Handle) (*attachment, error) {
	if a := s.comms.get(handle); a != nil {
		return a, nil
	}
	return nil, invalid("communicator %#x is not attached", handle)
}

// Attach keeps the pools that h selects registered with a communicator. After [ErrUnfinished], call Detach.
func (s *Session) Attach(adopt Adopter, handle nccl.Handle, h *hooks.Hooks) error {
	if handle == 0 {
		return invalid("the communicator is NULL")
	}
	s.changing.Lock()
	defer s.changing.Unlock()
	if old := s.comms.get(handle); old != nil && !old.ended() { // a new communicator can have an old one's address
		return invalid("communicator %#x is attached already", handle)
	}
	ctx, cancel := s.withTimeout()
	defer cancel()
	c, err := adopt(ctx, h, handle)
	switch failed, began := errors.AsType[*comm.AttachError](err); {
	case err == nil:
		s.comms.put(handle, &attachment{comm: c, done: c.Done()})
	case began:
		if a := (&attachment{done: failed.Done}); !a.ended() {
			s.comms.put(handle, a)
			return unfinished(err)
		}
		return finalError(err)
	case errors.Is(err, context.DeadlineExceeded):
		return finalError(err)
	}
	return err
}

// usable calls f on a communicator that has been attached, with a context that ends after the timeout.
func (s *Session) usable(handle nccl.Handle, f func(context.Context, *attachment) error) error {
	a, err := s.attachment(handle)
	if err != nil {
		return err
	}
	if a.comm == nil {
		return invalid("communicator %#x could not be attached: detach it", handle)
	}
	ctx, cancel := s.withTimeout()
	defer cancel()
	return a.markIfAborted(f(ctx, a))
}

// AddPool has a communicator register a pool.
func (s *Session) AddPool(handle nccl.Handle, p *alloc.Pool) error {
	return s.usable(handle, func(ctx context.Context, a *attachment) error { return a.comm.AddPool(ctx, p) })
}

// RemovePool undoes AddPool. It waits for the communicator's work for as long as given, and at most for the timeout.
func (s *Session) RemovePool(handle nccl.Handle, p *alloc.Pool, wait time.Duration) error {
	return s.usable(handle, func(ctx context.Context, a *attachment) error {
		ctx, cancel := context.WithTimeout(ctx, wait)
		defer cancel()
		return a.comm.RemovePool(ctx, p)
	})
}

// Lock takes a communicator's lock.
func (s *Session) Lock(handle nccl.Handle) error {
	return s.usable(handle, func(ctx context.Context, a *attachment) error {
		guard, err := a.comm.Lock(ctx)
		if err == nil {
			a.mu.Lock()
			defer a.mu.Unlock()
			a.guard = guard
		}
		return err
	})
}

// locked calls f on a communicator whose lock the application holds.
func (s *Session) locked(handle nccl.Handle, f func(*attachment) error) error {
	a, err := s.attachment(handle)
	if err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.guard == nil {
		return invalid("communicator %#x is not locked", handle)
	}
	return a.markIfAborted(f(a))
}

// Use says that work under the lock touches the block that holds p.
func (s *Session) Use(handle nccl.Handle, p device.Ptr, id device.StreamID) error {
	b := s.Lookup(p)
	if b.Size() == 0 && p != 0 {
		return invalid("no live block holds %v", p)
	}
	stream, err := s.Stream(id)
	if err != nil {
		return err
	}
	if driver, ok := s.Memory.Device().(device.Interop); ok && stream.Capturing() == nil {
		if state, _ := driver.Inspect(id); state.Capture != 0 { // Stream has met any error already.
			return invalid("stream %#x is being captured: a collective needs segalloc_capture_begin or segalloc_capture_include first", id)
		}
	}
	return s.locked(handle, func(a *attachment) error { return a.guard.Use(stream, b) })
}

// Unlock lets a communicator's lock go.
func (s *Session) Unlock(handle nccl.Handle) error {
	return s.locked(handle, func(a *attachment) error {
		_, err := a.guard.Unlock()
		a.guard = nil
		return err
	})
}

// Detach deregisters every segment, and leaves the communicator alive.
// The error matches [comm.ErrAborted] only if an Abort has destroyed it meanwhile.
func (s *Session) Detach(handle nccl.Handle) error {
	a, err := s.attachment(handle)
	if err != nil {
		return err
	}
	if err = s.end(handle, a, (*comm.Comm).Close); !errors.Is(err, ErrUnfinished) && a.destroyed() {
		return fmt.Errorf("segalloc: communicator %#x was %w, and is gone", handle, comm.ErrAborted)
	}
	return err
}

// Abort deregisters every segment, and destroys the communicator.
// The error matches [alloc.ErrInvalid] only if that is not attached, and so is left alive.
func (s *Session) Abort(handle nccl.Handle) error {
	a, err := s.attachment(handle)
	if err != nil {
		return err
	}
	if !a.ended() {
		a.aborting.Store(true)
	}
	if err = s.end(handle, a, (*comm.Comm).Abort); !errors.Is(err, ErrUnfinished) && !a.destroyed() {
		return invalid("communicator %#x was detached first, and is yours to abort", handle)
	}
	return err
}

// end forgets a communicator once it is let go. Until then the application must not destroy it.
func (s *Session) end(handle nccl.Handle, a *attachment, how func(*comm.Comm, context.Context) error) (err error) {
	ctx, cancel := s.withTimeout()
	defer cancel()
	if a.comm != nil {
		err = how(a.comm, ctx)
	}
	select {
	case <-a.done:
	case <-ctx.Done():
	}
	if !a.ended() {
		return unfinished(err)
	}
	if a.comm != nil && errors.Is(err, context.DeadlineExceeded) { // it ended a moment later
		err = how(a.comm, context.Background())
	}
	s.comms.remove(handle, a)
	return finalError(err)
}
