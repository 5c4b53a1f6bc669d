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
	excess := a.reserved.All.Current + a.promised + size - highWater
	patient := a.patienceLeft() > 0
	a.mu.Unlock()
	if excess <= 0 {
		return false
	}
	a.reapAll((*Pool).thrifty, new(obstacles))
	idle := slices.DeleteFunc(a.idleSegments((*Pool).thrifty), func(c candidate) bool {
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

func (m *miss) economise() (bool, error) {
	m.reclaimed = m.makeRoom(m.wanted)
	return false, nil
}

// releasePatiently is release for when failing costs only memory.
func (a *Allocator) releasePatiently(candidates []candidate) (released bool) {
	if len(candidates) > 0 {
		a.patiently(func(ctx context.Context, left *obstacles) { released = a.release(ctx, candidates, answered{}, left) })
	}
	return released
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
	b := &a.backoff
	if b.factor = min(max(2*b.factor, shortestBackoff), longestBackoff); left.waiting {
		b.until = time.Now().Add(b.factor * patience)
	} else {
		b.factor = 0
	}
	a.mu.Unlock()
	if left.waiting {
		a.config.log.Info("stopped waiting to save memory", "patience", patience, "error", left.err())
	}
}
