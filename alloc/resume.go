package alloc

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/alloc/internal/wait"
	"github.com/segalloc/segalloc/device"
)

// Resume puts memory back under a paused pool's addresses, and the contents if
// they were kept, and then gives the host copy back. Subscribers and communicators
// see each segment allocated. Idle segments are dropped, unless the pool has graphs
// or is in lockstep. On a pool that is not paused, it does nothing.
//
// If it fails, with an [*OOMError] for one, the pool stays paused, holds no new
// memory, and has lost nothing. If only giving the host copy back fails,
// [Pool.Paused] is false, and another Resume tries that again. Deadlines are as for Pause.
func (p *Pool) Resume(ctx context.Context) error {
	defer p.dropWhatIsDone() // A pool that was closed may have lost its last block during the pause.
	return p.transition(ctx, "resuming", func() error {
		a := p.alloc
		if err := a.checkOpen(); err != nil { // The allocator may have closed during the wait for the turn.
			return err
		}
		if !p.Paused() || !p.pause.committed {
			return p.callOffPause(ctx)
		}
		if err := p.resume(ctx); err != nil {
			return err
		}
		a.config.log.Info("pool resumed", "pool", p.name)
		return p.endPause(ctx)
	})
}

func (p *Pool) resume(ctx context.Context) error {
	a, saved := p.alloc, p.pause.saved
	// A resume that has failed may have left copies running, into segments that are about to be dropped.
	if err := saved.Wait(ctx); saved.Running() {
		return err
	}
	if err := p.stopEvicting(ctx); err != nil {
		return err
	}
	a.lock()
	keepIdle := p.graphs > 0 || p.inLockstep()
	a.unlock()
	if !keepIdle {
		p.dropIdleSegments()
	}
	if err := p.restore(ctx); err != nil {
		return errors.Join(err, p.evict(context.Background()))
	}
	a.lock()
	n := a.serve(p.pause.segments...)
	a.unlock()
	defer p.unpause() // The segments are in service, even if a subscriber panics.
	a.publish(n)
	return nil
}

// stopEvicting waits for the segments that are still on their way out. One that will never get there is left as it is.
func (p *Pool) stopEvicting(ctx context.Context) error {
	a := p.alloc
	if err := a.await(ctx, a.debug.reportFillsUnderWay); err != nil {
		return err
	}
	for _, seg := range p.pause.segments { // A pause that was cut short has left some in service.
		a.withdraw(seg)
	}
	return a.await(ctx, func(found *wait.Blockers) {
		a.lock()
		defer a.unlock()
		for _, seg := range p.pause.segments {
			seg.state.StopEviction(&seg.Segment, found)
		}
	})
}

// dropIdleSegments releases the addresses of the idle segments of a paused pool.
func (p *Pool) dropIdleSegments() {
	a := p.alloc
	a.debug.flush()
	a.reapPools(wait.Once, p.is, new(wait.Blockers))
	var dropped []*segment
	a.lock()
	p.pause.segments = slices.DeleteFunc(p.pause.segments, func(seg *segment) bool {
		h := seg.heap
		h.lock()
		defer h.unlock()
		if !seg.isIdle() {
			return false
		}
		a.retire(seg)
		seg.state.Reopen(true)
		dropped = append(dropped, seg)
		return true
	})
	a.unlock()
	for _, seg := range dropped {
		a.unmap(seg)
	}
}

// restore puts memory and contents back under the segments of the pause.
func (p *Pool) restore(ctx context.Context) error {
	if err := p.backWithRetry(ctx); err != nil {
		return err
	}
	if p.pause.contents == DiscardContents {
		return p.alloc.debug.rewriteGuards(p)
	}
	exists := map[uint64]bool{}
	for _, seg := range p.pause.segments {
		exists[uint64(seg.ID)] = true
	}
	return p.pause.saved.Load(ctx, exists)
}

// backWithRetry puts memory under the segments of the pause. It makes room for them as a miss would.
func (p *Pool) backWithRetry(ctx context.Context) error {
	if p.options.policy != Torch {
		p.makeRoom(p.Stats().PausedBytes)
	}
	if err := p.back(ctx); !errors.Is(err, ErrOutOfMemory) {
		return err
	}
	var cause, err error
	p.alloc.withoutGarbage(ctx, func() bool {
		cause = p.alloc.emptyCache((*Pool).releasesUnderPressure, everyPool)
		err = p.back(ctx)
		return !errors.Is(err, ErrOutOfMemory)
	})
	if !errors.Is(err, ErrOutOfMemory) {
		return err
	}
	missing := p.Stats().PausedBytes
	failure, _ := p.explain(missing, missing, cause)
	return failure
}

func (p *Pool) back(ctx context.Context) error {
	a := p.alloc
	for _, seg := range p.pause.segments {
		a.lock()
		size := seg.Size
		if seg.backed { // Its eviction has failed, perhaps halfway, so it still counts as reserved and still needs the driver's call.
			size = 0
		}
		a.unlock()
		if err := p.awaitPromise(ctx, size); err != nil {
			return err
		}
		err := a.dev.(device.Pager).Restore(seg.Addr)
		a.lock()
		p.addPromised(-size)
		if err == nil {
			seg.setBacked(true)
		}
		a.unlock()
		if err != nil {
			return fmt.Errorf("restoring %v: %w", seg.Segment, err)
		}
	}
	return nil
}

// awaitPromise sets bytes aside under the limits. If other goroutines are mapping segments in that room, it waits to see whether they get them.
func (p *Pool) awaitPromise(ctx context.Context, size device.Size) error {
	if size == 0 { // No limit refuses that, even one that has been passed.
		return nil
	}
	return p.alloc.await(ctx, func(found *wait.Blockers) {
		p.alloc.lock()
		defer p.alloc.unlock()
		if err := p.promise(size); errors.Is(err, errPromised) {
			found.AddHolder("a segment that is being mapped")
		} else {
			found.Fail(err)
		}
	})
}

// endPause gives back what is left of a pause, if there is one. If the pool is still paused, all its blocks must have been freed.
func (p *Pool) endPause(ctx context.Context) error {
	if p.pause == nil {
		return nil
	}
	if p.Paused() {
		a := p.alloc
		reaped := a.await(ctx, func(found *wait.Blockers) {
			a.debug.flush()
			a.reapPools(ctx, p.is, found)
		})
		if err := errors.Join(reaped, p.pause.saved.Wait(ctx), p.stopEvicting(ctx)); err != nil {
			return err
		}
		p.dropIdleSegments()
		if len(p.pause.segments) > 0 {
			return &BusyError{Holders: []string{"a graph that uses its blocks"}}
		}
		p.unpause()
	}
	if err := p.pause.saved.Discard(ctx); err != nil {
		return fmt.Errorf("giving the host copy back: %w", err)
	}
	p.setPause(nil)
	return nil
}
