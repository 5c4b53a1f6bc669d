package alloc

import (
	"context"
	"slices"
	"time"

	"github.com/segalloc/segalloc/device"
)

// After a wait to save memory has run out, there is none for this many times the
// patience; twice as long after the next, up to the longer bound.
const (
	shortestBackoff = 2
	longestBackoff  = 128
)

// Idle small segments are spared up to this fraction of the high-water mark.
// Releasing them saves little, and mapping them again keeps a loop from settling.
const smallReserve = 16

// backoff is guarded by Allocator.mu.
type backoff struct {
	until  time.Time
	factor time.Duration
}

// makeRoom is what makes [Lean] lean: if a new segment of this size would set a
// new high, it first releases idle segments. It reports whether it released any.
func (a *Allocator) makeRoom(size device.Size) bool {
	a.mu.Lock()
	highWater := a.highWater
	excess := a.books.reserved.All.Current + a.promised + size - highWater
	patient := time.Now().After(a.backoff.until)
	a.mu.Unlock()
	if excess <= 0 {
		return false
	}
	a.reapAll(new(obstacles))
	idle := slices.DeleteFunc(a.idleSegments(), func(c candidate) bool {
		_, forGood := a.heldBy(c.segment, nil)
		return forGood
	})
	if !patient {
		idle, _ = pastTheirStreams(idle, new(obstacles))
	}
	return a.releasePatiently(victims(idle, excess, highWater/smallReserve))
}

// victims picks enough of idle, which is sorted largest first, to cover excess.
// It passes over the first spared bytes of small segments.
func victims(idle []candidate, excess, spared device.Size) (picked []candidate) {
	for _, c := range idle {
		switch {
		case excess <= 0:
			return picked
		case c.kind == small && spared >= c.Size:
			spared -= c.Size
		default:
			picked, excess = append(picked, c), excess-c.Size
		}
	}
	return picked
}

// releasePatiently is release for when failing costs only memory.
func (a *Allocator) releasePatiently(candidates []candidate) bool {
	if len(candidates) == 0 {
		return false
	}
	a.mu.Lock()
	patience := a.config.patience
	if time.Now().Before(a.backoff.until) {
		patience = 0
	}
	a.mu.Unlock()

	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	var left obstacles
	released := a.release(ctx, candidates, answered{}, &left)

	a.mu.Lock()
	defer a.mu.Unlock()
	switch b := &a.backoff; {
	case patience == 0:
	case left.waiting:
		b.factor = min(max(2*b.factor, shortestBackoff), longestBackoff)
		b.until = time.Now().Add(b.factor * patience)
	default:
		b.factor = 0
	}
	return released
}
