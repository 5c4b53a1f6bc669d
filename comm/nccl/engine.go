package nccl

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/poll"
)

// engine implements [comm.Engine] on an ncclComm_t, blocking or not.
type engine struct {
	lib         *Library
	api         *api
	gpu         gpu
	handle      Handle
	id          string
	rank, size  int
	member      int // its number in the job
	copyEngines bool
	owned       bool
	siblings    *siblings
	done        <-chan struct{} // the Comm's; guarded by Library.mu

	// The ranks agree on these during set-up.
	terms             Terms
	oneMachine        bool
	flagHasAllWriters bool // every rank that can write to this one's memory shares its abort flag
	abortFlag         *abortFlag
	link              *ownLink // nil unless the ranks need one

	segments map[hooks.Handle]device.Ptr // the addresses of the registered segments
	windows  map[device.Ptr]window       // by the address of their segment

	scaled     []int32     // the reductions that the launch under way has made
	ready      bool        // set-up succeeded
	siblingErr error       // of the parked siblings that Revoke aborted, for Abort to report
	revoked    atomic.Bool // Revoke has been called
	giveUp     atomic.Bool // an abort has begun: stop waiting for calls in progress

	// handleMu keeps Err, which takes no other lock, away from a handle that is being destroyed.
	handleMu sync.RWMutex
	ended    bool
}

func (e *engine) Rank() int   { return e.rank }
func (e *engine) Size() int   { return e.size }
func (e *engine) ID() string  { return e.id }
func (e *engine) Owned() bool { return e.owned }

func (e *engine) name() string { return fmt.Sprintf("nccl rank %d of %d", e.rank, e.size) }

// detached needs Library.mu.
func (e *engine) detached() bool { return poll.IsClosed(e.done) }

// init makes a blocking communicator if a revoke can free a thread that hangs in
// it. Otherwise only a non-blocking one can be aborted safely.
func (e *engine) init(ctx context.Context, id UniqueID) error {
	err := e.call(ctx, "ncclCommInitRankConfig", func() result {
		return e.api.initRank(&e.handle, int32(e.size), rawID{bytes: id}, int32(e.rank), newConfig(e.lib.CanRevoke(), e.copyEngines))
	})
	e.ready = err == nil
	return err
}

// describe asks an adopted communicator about itself.
func (e *engine) describe(ctx context.Context) error {
	if err := e.await(ctx, "ncclCommGetAsyncError"); err != nil {
		return err
	}
	var rank, size, ordinal int32
	if err := errors.Join(
		e.api.check("ncclCommUserRank", e.api.rank(e.handle, &rank)),
		e.api.check("ncclCommCount", e.api.size(e.handle, &size)),
		e.api.check("ncclCommCuDevice", e.api.device(e.handle, &ordinal)),
	); err != nil {
		return err
	}
	if info := e.gpu.Info(); int(ordinal) != info.Ordinal {
		return fmt.Errorf("%w: it is on GPU %d, and the allocator on %v", alloc.ErrInvalid, ordinal, info)
	}
	e.rank, e.size, e.ready = int(rank), int(size), true
	return nil
}

// call makes a call in the GPU's context, and sees it through if it goes on in the background.
func (e *engine) call(ctx context.Context, name string, f func() result) error {
	var r result
	if err := e.gpu.Do(func() error { r = f(); return nil }); err != nil {
		return err
	}
	return e.complete(ctx, name, r)
}

func (e *engine) complete(ctx context.Context, name string, r result) error {
	if r == inProgress {
		return e.await(ctx, name)
	}
	return e.api.check(name, r)
}

func (e *engine) state() result { return result(e.lib.AsyncError(e.handle)) }

// await waits for the call in progress. No other is allowed until it ends.
func (e *engine) await(ctx context.Context, name string) error {
	return poll.Until(ctx, func() (bool, error) {
		if state := e.state(); state != inProgress {
			return true, e.api.check(name, state)
		}
		if e.giveUp.Load() {
			return true, comm.ErrAborted
		}
		return false, nil
	})
}

func (e *engine) Settle() error { return e.await(context.Background(), "ncclCommGetAsyncError") }

func (e *engine) Err() error {
	if !e.handleMu.TryRLock() {
		return nil
	}
	defer e.handleMu.RUnlock()
	if e.ended {
		return nil
	}
	if err := e.abortFlag.err(); err != nil {
		return err
	}
	if e.link != nil && e.link.err() != nil {
		return e.link.err()
	}
	if state := e.state(); state != inProgress {
		return e.api.check("ncclCommGetAsyncError", state)
	}
	return nil
}

func (e *engine) alert(notice comm.PeerError) {
	e.abortFlag.raise(notice)
	if e.link != nil {
		e.link.announce(notice)
	}
}
