package alloc

import (
	"cmp"
	"context"
	"fmt"
	"slices"
)

// Everything in this file takes its own locks unless it says otherwise.

// candidate is a segment that was idle when it was listed. It stays in the cache,
// and may be taken again, until retire.
type candidate struct {
	*segment
	heap          *heap // the segment's at that time
	since         epoch
	age           uint64 // searches of its pool since then
	roomy, shared bool   // as the segment's were
}

func (c candidate) timeline() *timeline { return &c.heap.stream.timeline }

// idleSegments appends h's to list, unless they must stay.
func (h *heap) idleSegments(list []candidate) []candidate {
	h.mu.Lock()
	defer h.unlock()
	if h.pool.anchored() {
		return list
	}
	for _, seg := range h.segments {
		if seg.spoilage > 0 {
			h.condemn(seg)
		}
		if seg.idle() {
			list = append(list, candidate{seg, h, seg.idleSince, h.pool.searches.Load() - seg.idleAt, seg.roomy, seg.shared})
		}
	}
	return list
}

// listIdle lists the idle segments of the chosen pools, in no particular order.
func (a *Allocator) listIdle(chosen poolFilter) (list []candidate) {
	for _, h := range a.allHeaps(chosen) {
		list = h.idleSegments(list)
	}
	return list
}

// idleSegments is listIdle, largest first, then oldest.
func (a *Allocator) idleSegments(chosen poolFilter) []candidate {
	list := a.listIdle(chosen)
	slices.SortFunc(list, func(x, y candidate) int { return cmp.Or(cmp.Compare(y.Size, x.Size), cmp.Compare(x.ID, y.ID)) })
	return list
}

// segmentsByAge needs a.mu.
func (a *Allocator) segmentsByAge() []*segment {
	list := make([]*segment, 0, a.segments.Len())
	for e := range a.segments.All() {
		list = append(list, e.Value)
	}
	slices.SortFunc(list, func(x, y *segment) int { return cmp.Compare(x.ID, y.ID) })
	return list
}

// release retires each candidate as soon as its stream and its watchers allow,
// and waits until those are unmapped. It reports whether it retired any, and
// notes in left what it was still waiting for when ctx ended.
func (a *Allocator) release(ctx context.Context, candidates []candidate, alive answered, left *obstacles) bool {
	var retired []*segment
	waitOut(ctx, left, func(now *obstacles) {
		var ready []candidate
		ready, candidates = pastTheirStreams(candidates, now)
		slow := a.slowWatchers(ctx, ready, alive)
		for _, c := range ready {
			switch blocker, forGood := a.heldBy(c.segment, slow); {
			case forGood:
				now.fail(abandoned(c.segment, blocker))
			case blocker != nil:
				now.holder(blocker.name)
				candidates = append(candidates, c)
			case a.retire(c.segment):
				retired = append(retired, c.segment)
			}
		}
		a.mu.Lock()
		defer a.mu.Unlock()
		for _, seg := range retired {
			seg.noteProgress(now)
		}
		left.fail(now.failure) // at once: a candidate that failed is not looked at again
	})
	return len(retired) > 0
}

// pastTheirStreams splits candidates into those that their stream is done with
// and those to wait for. It drops those whose stream cannot be asked.
func pastTheirStreams(candidates []candidate, left *obstacles) (ready, waiting []candidate) {
	newest := map[*timeline]epoch{}
	for _, c := range candidates {
		newest[c.timeline()] = max(newest[c.timeline()], c.since)
	}
	failures := map[*timeline]error{}
	for _, c := range candidates {
		t := c.timeline()
		if _, asked := failures[t]; !asked {
			failures[t] = unlessMuted(t.advance(newest[t]))
		}
		switch {
		case t.passed(c.since):
			ready = append(ready, c)
		case failures[t] != nil:
			left.fail(failures[t])
		case !t.skips(c.since):
			left.stream(c.heap.stream.id)
			waiting = append(waiting, c)
		}
	}
	return ready, waiting
}

// answered holds the watchers that have been ready at some time during one wait.
// Several that are merely busy might never all be ready at once.
type answered map[*Watch]bool

// slowWatchers returns those that hold a candidate and would not give it up
// soon. To retire it would only make it useless: neither cached nor free.
func (a *Allocator) slowWatchers(ctx context.Context, candidates []candidate, alive answered) []*Watch {
	var holders []*Watch
	a.mu.Lock()
	for _, c := range candidates {
		for _, l := range c.leases {
			if l.state.Load() == leaseClaimed && !alive[l.watch] && !slices.Contains(holders, l.watch) {
				holders = append(holders, l.watch)
			}
		}
	}
	a.mu.Unlock()
	return slices.DeleteFunc(holders, func(w *Watch) bool {
		ctx, cancel := context.WithTimeout(ctx, round)
		defer cancel()
		alive[w] = w.watcher.Ready(ctx)
		return alive[w]
	})
}

// heldBy returns a watcher that has abandoned seg, or else one of slow that holds it.
func (a *Allocator) heldBy(seg *segment, slow []*Watch) (w *Watch, forGood bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, l := range seg.leases {
		if l.state.Load() == leaseClaimed && slices.Contains(slow, l.watch) {
			w = l.watch
		}
	}
	// Asked last, so that a lease that is abandoned meanwhile is seen by one look or the other.
	if by := seg.abandonedBy(); by != nil {
		return by, true
	}
	return w, false
}

// abandonedBy returns a watcher that will never let go of s, or nil. It needs a.mu.
func (s *segment) abandonedBy() *Watch {
	for _, l := range s.leases {
		if l.state.Load() == leaseAbandoned {
			return l.watch
		}
	}
	return nil
}

func abandoned(seg *segment, by *Watch) error {
	return fmt.Errorf("%v stays mapped, since %q could not let go of it", seg.Segment, by.name)
}

// noteProgress notes what a retired segment is waiting for. It needs a.mu.
func (s *segment) noteProgress(left *obstacles) {
	if s.phase != recalling {
		left.waiting = left.waiting || s.phase != unmapped && s.phase != evicted
		return
	}
	if s.unmapErr != nil {
		left.fail(s.unmapErr)
	}
	for _, l := range s.leases {
		if l.state.Load() == leaseAbandoned {
			left.fail(abandoned(s, l.watch))
		} else {
			left.holder(l.watch.name)
		}
	}
}

// allReleasing returns a copy of a.releasing.
func (a *Allocator) allReleasing() []*segment {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Clone(a.releasing)
}

// followUp tries again to unmap those of the retired segments for which that
// has failed, and notes what the rest are waiting for.
func (a *Allocator) followUp(retired []*segment, left *obstacles) {
	for _, seg := range retired {
		a.mu.Lock()
		a.unmapAndUnlock(seg)
		a.mu.Lock()
		seg.noteProgress(left)
		a.mu.Unlock()
	}
}

// awaitUnmapped waits for the segments that have been retired so far.
func (a *Allocator) awaitUnmapped(ctx context.Context, left *obstacles) {
	retired := a.allReleasing()
	waitOut(ctx, left, func(now *obstacles) { a.followUp(retired, now) })
}
