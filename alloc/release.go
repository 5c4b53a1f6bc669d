package alloc

import (
	"cmp"
	"context"
	"slices"

	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/alloc/internal/lockrank"
	"github.com/segalloc/segalloc/alloc/internal/wait"
	"github.com/segalloc/segalloc/internal/lease"
	"github.com/segalloc/segalloc/snapshot"
)

// releaser gives idle segments back, for one caller. It retires a segment only once the segment's stream
// has finished with it, and its watchers have shown that they would let go. To retire it sooner
// would make it useless for as long as they hang: neither in the cache nor free.
type releaser struct {
	alloc     *Allocator
	readiness lease.Readiness
	retired   int // This counts the segments that it has retired.
}

func (a *Allocator) newReleaser() *releaser {
	return &releaser{alloc: a, readiness: lease.Readiness{}}
}

// release retires each candidate as soon as it can, and waits until those are unmapped.
// It returns what it was still waiting for when ctx ended, and the first failure.
func (r *releaser) release(ctx context.Context, candidates []candidate) wait.Blockers {
	a := r.alloc
	var retired []*segment
	var all wait.Blockers
	last := wait.Until(ctx, func(found *wait.Blockers) {
		finished, running := splitByStreams(ctx, candidates, found)
		free, held := r.splitByWatchers(ctx, finished, found)
		candidates = slices.Concat(running, held)
		for _, c := range free {
			if a.unmapAliases(c.segment, found) {
				candidates = append(candidates, c)
			} else if a.retireIfIdle(c.segment) {
				r.retired++
				retired = append(retired, c.segment)
				a.withdraw(c.segment)
			}
		}
		retired = a.skipUnmapped(retired, found)
		all.Fail(found.Failure) // A candidate that has failed is not looked at again.
	})
	all.Add(last)
	a.reportUnmapBlockers(retired, &all)
	return all
}

// releaseBriefly calls release for a short time, so that the caller can go on to look at the other things that it waits for.
func (r *releaser) releaseBriefly(candidates []candidate) wait.Blockers {
	ctx, cancel := context.WithTimeout(context.Background(), briefWait)
	defer cancel()
	return r.release(ctx, candidates)
}

// releaseBestEffort calls release for up to the patience. It ignores failures, because they only leave more memory reserved.
func (r *releaser) releaseBestEffort(candidates []candidate) {
	if len(candidates) > 0 {
		r.alloc.waitToSaveMemory(func(ctx context.Context) wait.Blockers { return r.release(ctx, candidates) })
	}
}

// splitByStreams returns the candidates that their streams have finished with, and the ones that are worth waiting for.
func splitByStreams(ctx context.Context, candidates []candidate, found *wait.Blockers) (finished, running []candidate) {
	lockrank.AssertNoneHeld()
	return fence.Split(ctx, candidates, func(c candidate) fence.Point { return c.since }, found)
}

// splitByWatchers returns the candidates whose watchers would let go soon, and those
// to wait for. It drops a candidate that a watcher has abandoned, and records that as a failure.
func (r *releaser) splitByWatchers(ctx context.Context, candidates []candidate, found *wait.Blockers) (free, held []candidate) {
	a := r.alloc
	leases := a.claimedLeases(candidates)
	slow := r.slowWatchers(ctx, leases)
	needed := neededSegments(leases)
	a.lock()
	defer a.unlock()
	for _, c := range candidates {
		holder := cmp.Or(c.claimant(slow), needed[c.ID])
		// This is asked second, so that a lease that is abandoned meanwhile shows in one look or the other.
		abandoned := c.state.Abandoned(&c.Segment)
		switch {
		case abandoned != nil:
			found.Fail(abandoned)
		case c.neededByGraph(): // That lasts for as long as the program likes.
		case holder != nil:
			found.AddHolder(holder.Name)
			held = append(held, c)
		default:
			free = append(free, c)
		}
	}
	return free, held
}

func (a *Allocator) claimedLeases(candidates []candidate) (leases []*lease.Lease) {
	a.lock()
	defer a.unlock()
	for _, c := range candidates {
		if !c.neededByGraph() {
			leases = append(leases, c.state.Claimed()...)
		}
	}
	return leases
}

// slowWatchers returns the holders of the leases that would not let go soon.
func (r *releaser) slowWatchers(ctx context.Context, leases []*lease.Lease) []*lease.Holder {
	holders := make([]*lease.Holder, len(leases))
	for i, l := range leases {
		holders[i] = l.Holder()
	}
	return r.readiness.Slow(ctx, holders, briefWait)
}

// neededSegments returns the segments that a watcher's unfinished work needs, each with such a watcher.
func neededSegments(leases []*lease.Lease) map[snapshot.SegmentID]*lease.Holder {
	needed := map[snapshot.SegmentID]*lease.Holder{}
	for _, l := range leases {
		if l.Holder().Needs(l) {
			needed[l.Segment().ID] = l.Holder()
		}
	}
	return needed
}

// claimant returns one of the given watchers that has claimed the segment, or nil. The caller holds the allocator's lock.
func (s *segment) claimant(among []*lease.Holder) *lease.Holder {
	for holder := range s.state.Claimants() {
		if slices.Contains(among, holder) {
			return holder
		}
	}
	return nil
}

// unmapAliases unmaps the other mappings of an idle page, which must go before the page can. It reports whether any is worth waiting for.
func (a *Allocator) unmapAliases(seg *segment, found *wait.Blockers) (waiting bool) {
	var retired, leaving []*segment
	a.lock()
	seg.heap.lock()
	idle := seg.mapping != nil && seg.isFinished()
	seg.heap.unlock()
	if idle {
		retired = a.retireSpare(seg.mapping.Aliases()...)
		for _, m := range seg.mapping.Aliases() {
			if m.Data != nil && a.isRetired(m.Data) {
				leaving = append(leaving, m.Data)
			}
		}
	}
	a.unlock()
	a.withdrawAll(retired)
	var own wait.Blockers
	a.retryUnmaps(leaving, &own) // An old failure must not keep the page, since the caller looks at it only once.
	found.Add(own)
	return own.Waiting
}

// isRetired reports whether a segment has been retired, and is not unmapped yet.
func (a *Allocator) isRetired(seg *segment) bool {
	a.mu.AssertHeld()
	return a.segments.releasing.Get(uint64(seg.ID)) != nil
}

// retireIfIdle retires a segment, unless a hit has used it since it was listed or its pool must now keep it.
func (a *Allocator) retireIfIdle(seg *segment) bool {
	a.lock()
	defer a.unlock()
	h := seg.heap
	h.lock()
	defer h.unlock()
	if !seg.canLeaveHeap() {
		return false
	}
	a.retire(seg)
	return true
}

// canLeaveHeap reports whether the segment can be retired or taken over now. The caller holds the allocator's lock and the heap's.
func (s *segment) canLeaveHeap() bool {
	return s.isFinished() && (s.mapping == nil || !s.mapping.Shared())
}

// isFinished reports whether nothing needs the segment's memory: no block, no work on its stream, no graph, and not its pool.
func (s *segment) isFinished() bool {
	return s.isIdle() && s.lastUse().Passed() && !s.pool.mustKeepSegments() && !s.state.Pausing() && !s.neededByGraph()
}

// skipUnmapped drops withdrawn segments from the front of a list until it comes to one that is worth waiting
// for, and records in found what that one waits for. So a wait for thousands looks at each about once.
func (a *Allocator) skipUnmapped(withdrawn []*segment, found *wait.Blockers) []*segment {
	a.lock()
	defer a.unlock()
	for len(withdrawn) > 0 {
		var own wait.Blockers
		withdrawn[0].state.ReportBlockers(&withdrawn[0].Segment, &own)
		found.Add(own)
		if own.Waiting {
			break
		}
		withdrawn = withdrawn[1:]
	}
	return withdrawn
}

// reportUnmapBlockers records in found what each of the withdrawn segments waits for.
func (a *Allocator) reportUnmapBlockers(withdrawn []*segment, found *wait.Blockers) {
	a.lock()
	defer a.unlock()
	for _, seg := range withdrawn {
		seg.state.ReportBlockers(&seg.Segment, found)
	}
}

// retryUnmaps makes the unmaps that have failed again, and records in found what each of the withdrawn segments still waits for.
func (a *Allocator) retryUnmaps(withdrawn []*segment, found *wait.Blockers) {
	a.lock()
	due := slices.DeleteFunc(slices.Clone(withdrawn), func(seg *segment) bool { return !seg.state.CanUnmap() })
	a.unlock()
	for _, seg := range due {
		a.unmap(seg)
	}
	a.reportUnmapBlockers(withdrawn, found)
}

// releasing returns the segments of the chosen pools that have been retired and are not unmapped yet.
func (a *Allocator) releasing(chosen poolFilter) (list []*segment) {
	a.lock()
	defer a.unlock()
	for seg := range a.segments.releasing.All() {
		if chosen(seg.pool) {
			list = append(list, seg)
		}
	}
	return list
}

// awaitUnmaps waits for the segments of the chosen pools that have been retired so far.
func (a *Allocator) awaitUnmaps(ctx context.Context, chosen poolFilter) wait.Blockers {
	retired := a.releasing(chosen)
	return wait.Until(ctx, func(found *wait.Blockers) {
		rest := retired
		wait.Until(ctx, func(found *wait.Blockers) { rest = a.skipUnmapped(rest, found) })
		a.retryUnmaps(retired, found)
	})
}

// releaseClosedPools gives back the idle segments of closed pools that can go without a wait. Nobody can use those any more.
func (a *Allocator) releaseClosedPools() {
	a.lock()
	anyClosed := slices.ContainsFunc(a.pools, (*Pool).finished)
	a.unlock()
	if !anyClosed {
		return
	}
	for _, h := range a.someHeapsWithPending((*Pool).finished) {
		h.reapFinished()
	}
	if idle := a.idleSegmentsIn(everyPool, &a.idle.closed); len(idle) > 0 {
		a.newReleaser().release(wait.Once, idle)
	}
}
