package hooks

import (
	"context"
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/internal/poll"
)

type stage uint8

const (
	attached stage = iota
	closing
	aborting // A close can turn into an abort.
)

// teardown is the state of an attachment's end. Attachment.mu guards stage and final.
type teardown struct {
	stage stage
	final bool // The target is being destroyed, so it is too late to revoke it.

	detached  chan struct{}
	revoked   chan struct{}
	revokeErr error // It may be read once revoked is closed.
	done      chan struct{}
	result    error // It may be read once done is closed.
}

// Close detaches the target. It waits for the lock and for the target's unfinished work, and deregisters every segment.
// It closes a communicator of package comm's, and no other target. It also reports an earlier failure.
//
// An owned communicator is aborted instead if it has failed, or if ctx ends before
// it is being destroyed. A ctx without a deadline gets the allocator's timeout.
// After an expiry the teardown goes on in the background; see [Attachment.Done].
func (at *Attachment) Close(ctx context.Context) error {
	at.abortIfFailed()
	at.begin(closing)
	err := at.await(ctx)
	if at.owned {
		at.begin(aborting) // This has an effect only if the wait has run out.
	}
	return at.named(errors.Join(at.failed(), err))
}

func (at *Attachment) failed() error {
	at.mu.Lock()
	defer at.mu.Unlock()
	return at.failure
}

func (at *Attachment) abortIfFailed() {
	if at.owned && at.failed() != nil {
		at.begin(aborting)
	}
}

// Abort ends a communicator without its peers' help, even while a collective or
// another goroutine hangs in it. It detaches, revokes, deregisters, then aborts:
// to deregister first faults a late peer and hangs on a stopped one, and to leave
// the registrations to the abort crashes the peer.
//
// A communicator that cannot be revoked has nothing deregistered under unfinished
// work. For any other target, Abort is Close without the wait for work from [Attachment.Use], whose blocks are then never reused.
// Deadlines are as for Close.
func (at *Attachment) Abort(ctx context.Context) error {
	at.begin(aborting)
	return at.named(at.await(ctx))
}

// Done is closed when a Close or Abort has finished: the target is never called again.
func (at *Attachment) Done() <-chan struct{} { return at.done }

func (at *Attachment) begin(to stage) {
	at.mu.Lock()
	from := at.stage
	if at.final || to <= from {
		at.mu.Unlock()
		return
	}
	at.stage, at.offers, at.recalls = to, nil, nil
	at.signalChange()
	comm := at.comm
	at.mu.Unlock()

	if from == attached {
		close(at.detached)
		at.watch.Stop()
		go at.tearDown()
	}
	if to == aborting {
		go func() {
			if comm != nil {
				at.revokeErr = catchPanic(comm.Revoke)
			}
			close(at.revoked)
		}()
	}
}

func (at *Attachment) await(ctx context.Context) error {
	ctx, cancel := poll.Bounded(ctx, at.hooks.alloc.Timeout())
	defer cancel()
	if err := poll.Closed(ctx, at.done); err != nil {
		at.mu.Lock()
		defer at.mu.Unlock()
		cause := "it has unfinished work, or a call to it has not returned"
		if at.guard != 0 {
			cause = "its lock is still held"
		}
		return fmt.Errorf("still ending, with %d segments registered: %s: %w", len(at.held), cause, err)
	}
	return at.result
}

// tearDown runs once, on a goroutine of its own, since any step can block.
func (at *Attachment) tearDown() {
	at.targetLock <- struct{}{} // The lock is never released, so nothing else calls the target again.
	if at.comm != nil {
		_ = poll.Until(context.Background(), func() (bool, error) {
			if at.isAborting() {
				return true, nil
			}
			busy := at.isBusy()
			at.fail(catchPanic(at.comm.Err), true)
			at.abortIfFailed()
			return !busy, nil
		})
	} else {
		_ = poll.Until(context.Background(), func() (bool, error) { return at.isAborting() || at.isIdle(), nil })
	}
	at.taintUses()
	// What fails gets a second try, since it would otherwise stay registered for good.
	errs := at.deregisterAll()
	errs = append(errs, at.deregisterAll()...)

	destroyed, err := at.destroy()
	for _, l := range at.leases() {
		if destroyed {
			at.drop(l)
		} else {
			l.Abandon()
		}
	}
	if destroyed || at.comm == nil {
		at.watch.MarkDestroyed()
	}
	// The allocator may remember the attachment for long, and that must not keep the target from being collected.
	at.mu.Lock()
	at.target, at.comm, at.spans = nil, nil, spanTable{}
	at.mu.Unlock()
	at.result = errors.Join(append(errs, err)...)
	at.hooks.remove(at)
	close(at.done)
}

// isIdle reports whether all work of a target that is no communicator has ended. It needs the target's lock.
func (at *Attachment) isIdle() bool { return at.unfinishedUses() == 0 && allIdle(at.spans.all) }

// isBusy asks a communicator whether it has unfinished work. One that panics has failed, and is not waited for.
func (at *Attachment) isBusy() (busy bool) {
	at.fail(catchPanic(func() error {
		busy = at.comm.Busy()
		return nil
	}), true)
	return busy
}

func (at *Attachment) isAborting() bool {
	at.mu.Lock()
	defer at.mu.Unlock()
	return at.stage == aborting
}

func (at *Attachment) deregisterAll() (errs []error) {
	for _, l := range at.leases() {
		if at.isAborting() {
			if <-at.revoked; at.revokeErr != nil && at.isBusy() {
				break
			}
		}
		errs = append(errs, at.deregister(l))
	}
	return errs
}

// destroy reports whether the target is gone, and its last registrations with it.
func (at *Attachment) destroy() (destroyed bool, err error) {
	at.mu.Lock()
	at.final = true
	abort := at.stage == aborting
	at.mu.Unlock()
	switch {
	case at.comm == nil:
		return false, nil
	case abort:
		<-at.revoked
		err = catchPanic(at.comm.Abort)
		if errors.Is(at.revokeErr, errors.ErrUnsupported) {
			return err == nil, err
		}
		return err == nil, errors.Join(at.revokeErr, err)
	default:
		err = catchPanic(at.comm.Close)
		return err == nil && at.owned, err
	}
}
