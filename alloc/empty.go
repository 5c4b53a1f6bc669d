package alloc

import (
	"context"
	"errors"
	"fmt"
)

// EmptyCache gives idle segments back, those of pinned host memory too. It waits for
// the frees that are pending, and for streams and watchers to be done with those
// segments. If the timeout ends first, it has released what it could, and returns a [*BusyError].
//
// It leaves alone the pools that are paused, have graphs or are in lockstep, named
// pools under [Torch], and what has been freed on a stream since its capture began.
func (a *Allocator) EmptyCache() error {
	if a.unmade() {
		return errNoAllocator
	}
	if err := a.checkOpen(); err != nil {
		return err
	}
	a.DefaultPool().count(func(c *Counters) { c.SyncAllStreams++ })
	return errors.Join(a.emptyCache((*Pool).yields, everyPool), a.host.emptyCache(everyPool, everyPool))
}

// emptyCache releases the idle segments of the chosen pools, and waits for those that are leaving the awaited ones.
func (a *Allocator) emptyCache(chosen, awaited poolFilter) error {
	if err := a.checkOpen(); err != nil {
		return err
	}
	ctx, cancel := a.bounded(context.Background())
	defer cancel()

	// Frees made from here on are not waited for, or a busy program could keep this going.
	heaps := a.allHeaps(chosen)
	upTo := make([]uint64, len(heaps))
	for i, h := range heaps {
		h.mu.Lock()
		upTo[i] = h.deferred
		h.mu.Unlock()
	}
	var left obstacles
	alive := answered{}
	waitOut(ctx, &left, func(now *obstacles) {
		a.debug.flush()
		for i, h := range heaps {
			h.reap(upTo[i], now)
		}
		if now.waiting {
			a.releaseBriefly(chosen, alive, new(obstacles)) // one hung stream must not hold up the rest
		}
	})
	a.release(ctx, a.idleSegments(chosen), alive, &left)
	a.awaitUnmapped(ctx, awaited, &left)
	left.fail(a.freeVacated())
	if err := left.err(); err != nil {
		return fmt.Errorf("alloc: emptying the cache: %w", err)
	}
	return nil
}

// outwaitCaptures waits for what emptyCache would skip because a capture silences its
// stream. In a lockstep pool, to skip it would put the ranks out of step unnoticed.
func (p *Pool) outwaitCaptures() error {
	a := p.alloc
	return a.awaitBounded(context.Background(), func(now *obstacles) {
		a.debug.flush()
		for _, h := range a.allHeaps(func(other *Pool) bool { return other == p && !p.anchored() }) {
			h.mu.Lock()
			due := h.awaitable()
			h.mu.Unlock()
			for _, u := range due {
				u.note(now)
			}
			if len(due) > 0 && !now.waiting {
				h.reap(due[len(due)-1].ticket, now)
			}
			for _, c := range h.idleSegments(nil) {
				streamUse{h.stream, c.since}.note(now)
			}
		}
	})
}

// releaseBriefly spends one round on releasing the idle segments of the chosen pools.
func (a *Allocator) releaseBriefly(chosen poolFilter, alive answered, left *obstacles) bool {
	ctx, cancel := context.WithTimeout(context.Background(), round)
	defer cancel()
	return a.release(ctx, a.idleSegments(chosen), alive, left)
}
