package alloc

import (
	"cmp"
	"context"
	"fmt"
	"slices"
)

// Everything in this file takes its own locks unless it says otherwise.

// allSegments returns those in heaps, by address. It needs a.mu.
func (a *Allocator) allSegments() []*segment {
	list := make([]*segment, 0, a.segments.Len())
	for e := range a.segments.All() {
		list = append(list, e.Value)
	}
	return list
}

// segmentsByAge needs a.mu.
func (a *Allocator) segmentsByAge() []*segment {
	list := a.allSegments()
	slices.SortFunc(list, func(x, y *segment) int { return cmp.Compare(x.ID, y.ID) })
	return list
}

// release retires each candidate as soon as its stream and its watchers allow,
// and waits until those are unmapped. It reports whether it retired any, and
// notes in left what it was still waiting for when ctx ended.
func (a *Allocator) release(ctx context.Context, candidates []candidate, alive answered, left *obstacles) (retired bool) {
	leaving := make([]*segment, 0, len(candidates))
	waitOut(ctx, left, func(now *obstacles) {
		var ready []candidate
		ready, candidates = pastTheirStreams(candidates, now)
		slow := a.slowWatchers(ctx, ready, alive)
		for c := range inBatches(&a.mu, ready) {
			switch blocker, forGood := c.heldBy(slow); {
			case forGood:
				now.fail(abandoned(c.segment, blocker))
			case blocker != nil:
				now.holder(blocker.name)
				candidates = append(candidates, c)
			case a.retire(c.segment):
				leaving, retired = append(leaving, c.segment), true
			}
		}
		leaving = a.stillLeaving(leaving, now)
		left.fail(now.failure) // at once: a candidate that failed is not looked at again
	})
	for seg := range inBatches(&a.mu, leaving) {
		seg.noteProgress(left)
	}
	return retired
}

// stillLeaving drops retired segments from the front until it comes to one that is worth waiting
// for, and notes what that waits for. So a wait for thousands looks at each about once.
func (a *Allocator) stillLeaving(retired []*segment, left *obstacles) []*segment {
	for seg := range inBatches(&a.mu, retired) {
		var own obstacles
		seg.noteProgress(&own)
		if left.add(&own); own.waiting {
			break
		}
		retired = retired[1:]
	}
	return retired
}

// pastTheirStreams splits candidates into those that their stream is done with
// and those to wait for. It drops those whose stream cannot be asked.
// If all are ready, ready is candidates itself.
func pastTheirStreams(candidates []candidate, left *obstacles) (ready, waiting []candidate) {
	type question struct {
		timeline *timeline
		newest   epoch
		failure  error
	}
	var buffer [4]question
	questions := buffer[:0]
	about := func(c candidate) int {
		return slices.IndexFunc(questions, func(q question) bool { return q.timeline == c.timeline() })
	}
	for _, c := range candidates {
		if c.timeline().passed(c.since) {
			continue
		}
		if i := about(c); i >= 0 {
			questions[i].newest = max(questions[i].newest, c.since)
		} else {
			questions = append(questions, question{timeline: c.timeline(), newest: c.since})
		}
	}
	for i, q := range questions {
		questions[i].failure = unlessMuted(q.timeline.advance(q.newest))
	}
	if !slices.ContainsFunc(questions, func(q question) bool { return !q.timeline.passed(q.newest) }) {
		return slices.Clip(candidates), nil
	}
	for _, c := range candidates {
		if t := c.timeline(); t.passed(c.since) {
			ready = append(ready, c)
		} else if failure := questions[about(c)].failure; failure != nil {
			left.fail(failure)
		} else if !t.skips(c.since) {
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
	for c := range inBatches(&a.mu, candidates) {
		next := 0 // leases are mostly in the same order on every segment
		for _, l := range c.leases {
			if next < len(holders) && holders[next] == l.watch {
				next++
			} else if l.state.Load() == leaseClaimed && !alive[l.watch] && !slices.Contains(holders, l.watch) {
				holders = append(holders, l.watch)
			}
		}
	}
	return slices.DeleteFunc(holders, func(w *Watch) bool {
		ctx, cancel := context.WithTimeout(ctx, round)
		defer cancel()
		alive[w] = w.watcher.Ready(ctx)
		return alive[w]
	})
}

// heldBy returns a watcher that has abandoned s, or else one of slow that holds it. It needs a.mu.
func (s *segment) heldBy(slow []*Watch) (w *Watch, forGood bool) {
	for _, l := range s.leases {
		if l.state.Load() == leaseClaimed && slices.Contains(slow, l.watch) {
			w = l.watch
		}
	}
	// Asked last, so that a lease that is abandoned meanwhile is seen by one look or the other.
	if by := s.abandonedBy(); by != nil {
		return by, true
	}
	return w, false
}

// unheld returns the candidates that no watcher has abandoned, and that none of slow holds.
func (a *Allocator) unheld(candidates []candidate, slow []*Watch) (rest []candidate) {
	for c := range inBatches(&a.mu, candidates) {
		if holder, _ := c.heldBy(slow); holder == nil {
			rest = append(rest, c)
		}
	}
	return rest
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
	for seg := range inBatches(&a.mu, retired) {
		if seg.unmappable() {
			a.unmapAndUnlock(seg)
			a.mu.Lock()
		}
		seg.noteProgress(left)
	}
}

// awaitUnmapped waits for the segments of the chosen pools that have been retired so far.
func (a *Allocator) awaitUnmapped(ctx context.Context, chosen poolFilter, left *obstacles) {
	retired := slices.DeleteFunc(a.allReleasing(), func(seg *segment) bool { return !chosen(seg.pool) })
	var waiting []*segment
	waitOut(ctx, left, func(now *obstacles) {
		waitOut(ctx, new(obstacles), func(now *obstacles) { waiting = a.stillLeaving(waiting, now) })
		a.followUp(retired, now)
		waiting = retired
	})
}
