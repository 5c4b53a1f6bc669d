package alloc

import (
	"context"
	"errors"
	"fmt"
	"slices"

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
	return p.transition(ctx, "resuming", func() error {
		a := p.alloc
		if err := a.checkOpen(); err != nil {
			return err
		}
		if p.Paused() {
			if err := p.resume(ctx); err != nil {
				return err
			}
			a.config.log.Info("pool resumed", "pool", p.name)
		}
		return p.forgetPause(ctx)
	})
}

func (p *Pool) resume(ctx context.Context) error {
	a := p.alloc
	// One that has failed may have left copies running, into segments that are about to be dropped.
	if err := p.pause.settle(ctx); p.pause.copying {
		return err
	}
	if err := p.stopEvicting(ctx); err != nil {
		return err
	}
	a.mu.Lock()
	keepIdle := p.graphs > 0 || !p.reapsFreely()
	a.mu.Unlock()
	if !keepIdle {
		p.dropIdle()
	}
	err := p.backAll()
	if err == nil {
		err = p.pause.load(ctx, p.pause.segments)
	}
	if err == nil && p.pause.contents == DiscardContents {
		err = a.debug.rearm(p)
	}
	if err != nil {
		return errors.Join(err, p.evict(context.Background()))
	}
	a.mu.Lock()
	a.announceAndUnlock(p.pause.segments...)
	p.unpause()
	return nil
}

// stopEvicting waits for the segments that are still on their way out. One that
// will never get there is taken back as it is.
func (p *Pool) stopEvicting(ctx context.Context) error {
	a := p.alloc
	return a.awaitBounded(ctx, func(now *obstacles) {
		a.mu.Lock()
		defer a.mu.Unlock()
		for _, seg := range p.pause.segments {
			var own obstacles
			if seg.noteProgress(&own); !own.waiting {
				seg.phase = evicted
			}
			own.failure = nil
			now.add(&own)
		}
	})
}

// dropIdle releases the addresses of the idle segments of a paused pool.
func (p *Pool) dropIdle() {
	a := p.alloc
	a.debug.flush()
	a.reapAll(p.is, new(obstacles))
	p.pause.segments = slices.DeleteFunc(p.pause.segments, func(seg *segment) bool {
		h := seg.heap
		h.mu.Lock()
		if seg.spoilage > 0 {
			h.condemn(seg)
		}
		idle := seg.idle()
		h.unlock()
		if !idle {
			return false
		}
		a.mu.Lock()
		h.mu.Lock()
		a.unlist(seg)
		h.mu.Unlock()
		seg.pausing, seg.phase = false, recalling
		a.unmapAndUnlock(seg)
		return true
	})
}

// backAll puts memory under the segments of the pause. It makes room as a miss would.
func (p *Pool) backAll() error {
	a := p.alloc
	var need device.Size
	for _, seg := range p.pause.segments {
		need += seg.Size
	}
	if p.policy != Torch {
		a.makeRoom(need)
	}
	err := p.back()
	if !errors.Is(err, ErrOutOfMemory) {
		return err
	}
	cause := a.emptyCache((*Pool).yields, everyPool)
	if err = p.back(); !errors.Is(err, ErrOutOfMemory) {
		return err
	}
	missing := p.Stats().PausedBytes
	return p.explain(missing, missing, cause)
}

func (p *Pool) back() error {
	a := p.alloc
	for _, seg := range p.pause.segments {
		a.mu.Lock()
		size := seg.Size
		if seg.backed { // an eviction failed, perhaps half-way
			size = 0
		} else if p.promise(size) != nil {
			a.mu.Unlock()
			return ErrOutOfMemory
		}
		a.mu.Unlock()
		err := a.dev.(device.Pager).Restore(seg.Addr)
		a.mu.Lock()
		if p.addPromised(-size); err == nil {
			seg.setBacked(true)
		}
		a.mu.Unlock()
		if err != nil {
			return fmt.Errorf("restoring %v: %w", seg.Segment, err)
		}
	}
	return nil
}

// forgetPause gives back what is left of a pause. If the pool is still paused, all its blocks must have been freed.
func (p *Pool) forgetPause(ctx context.Context) error {
	if p.pause == nil {
		return nil
	}
	if p.Paused() {
		a := p.alloc
		reaped := a.awaitBounded(ctx, func(now *obstacles) {
			a.debug.flush()
			a.reapAll(p.is, now)
		})
		if err := errors.Join(reaped, p.pause.settle(ctx), p.stopEvicting(ctx)); err != nil {
			return err
		}
		if p.dropIdle(); len(p.pause.segments) > 0 {
			return &BusyError{Holders: []string{"a graph that uses its blocks"}}
		}
		p.unpause()
	}
	if err := p.pause.discard(ctx); err != nil {
		return fmt.Errorf("giving the host copy back: %w", err)
	}
	p.setPause(nil)
	return nil
}
