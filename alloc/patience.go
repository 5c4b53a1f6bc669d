package alloc

import (
	"context"
	"time"
)

// After a wait to save memory has run out, there is none for this many times the
// patience; twice as long after the next, up to the longer bound. It starts afresh
// after a calm of several back-offs: a wait that ends well may have been for another stream.
const (
	shortestBackoff = 2
	longestBackoff  = 128
	calmBackoffs    = 8
)

// backoff is guarded by Allocator.mu.
type backoff struct {
	until  time.Time
	factor time.Duration
}

// releasePatiently is release for when failing costs only memory.
func (a *Allocator) releasePatiently(candidates []candidate) (released bool) {
	if candidates = a.withoutSeeds(candidates); len(candidates) > 0 {
		a.patiently(func(ctx context.Context, left *obstacles) { released = a.release(ctx, candidates, answered{}, left) })
	}
	return released
}

// withoutSeeds returns the candidates other than those of a watcher that is busy taking in the
// segments that were there before it. That can take long, and must not hold allocations up.
func (a *Allocator) withoutSeeds(candidates []candidate) []candidate {
	a.mu.Lock()
	watches := a.watches
	a.mu.Unlock()
	var busy []*Watch
	for _, w := range watches {
		if len(candidates) > 0 && w.unseeded.Load() > 0 && !w.readyNow() {
			busy = append(busy, w)
		}
	}
	if busy == nil {
		return candidates
	}
	return a.unheld(candidates, busy)
}

// patienceLeft returns how long a wait that only saves memory may take now. It needs a.mu.
func (a *Allocator) patienceLeft() time.Duration {
	if a.captures > 0 || time.Now().Before(a.backoff.until) {
		return 0
	}
	return a.config.patience
}

// patiently makes such a wait, and backs off if it runs out.
func (a *Allocator) patiently(wait func(context.Context, *obstacles)) {
	a.mu.Lock()
	patience := a.patienceLeft()
	a.mu.Unlock()

	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	var left obstacles
	wait(ctx, &left)
	if patience == 0 {
		return
	}

	a.mu.Lock()
	if b := &a.backoff; left.waiting {
		b.factor = min(max(2*b.factor, shortestBackoff), longestBackoff)
		b.until = time.Now().Add(b.factor * patience)
	} else if time.Since(b.until) > calmBackoffs*b.factor*patience {
		b.factor = 0
	}
	a.mu.Unlock()
	if left.waiting {
		a.config.log.Info("stopped waiting to save memory", "patience", patience, "error", left.err())
	}
}
