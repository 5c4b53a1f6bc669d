package alloc

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/segalloc/segalloc/alloc/internal/oom"
	"github.com/segalloc/segalloc/alloc/internal/reentry"
	"github.com/segalloc/segalloc/alloc/internal/wait"
	"github.com/segalloc/segalloc/device"
)

// errLockstepNeedsLimit explains why pending frees have not served a request. The room under the allocator's limit differs
// between ranks, so one rank would take a block back while another mapped a segment, and their offsets would differ from then on.
var errLockstepNeedsLimit = errors.New("a lockstep pool takes its newest frees back only at a limit of its own, which all ranks reach together; give it a PoolLimit")

// releaseAllAndRetry is steps 4 and 5 of a miss, for when there was no room for a segment.
func (r *request) releaseAllAndRetry() error {
	a := r.alloc
	r.lastResort = true
	progress := oom.Progress{Timeout: a.config.Timeout}
	for {
		served, blockers, err := r.collectAndReleaseAll()
		if served || err != nil {
			return err
		}
		failure, state := r.pool.explain(r.size, r.leastSegment, errorOf(blockers))
		if failure.Reason == PendingFrees && failure.Cause == nil && r.pool.options.lockstep && !failure.PoolLimit {
			failure.Cause = errLockstepNeedsLimit
		}
		handler := a.config.oomHandler
		if handler == nil || a.callbacks.Inside(reentry.OutOfMemory) || !progress.AllowsCall(state, time.Now()) {
			return r.fail(failure)
		}
		retry := false
		a.callbacks.Run(reentry.OutOfMemory, func() { retry = handler(failure) })
		if !retry {
			return r.fail(failure)
		}
		// Other goroutines may want what the handler has freed, so the cache is searched before anything else.
		if served, err := r.search(r.byPolicy); served || err != nil {
			return err
		}
	}
}

// collectAndReleaseAll is step 4. Garbage goes first, because its blocks may serve the request with no driver call.
func (r *request) collectAndReleaseAll() (served bool, blockers wait.Blockers, err error) {
	r.alloc.withoutGarbage(context.Background(), func() bool {
		served, blockers, err = r.releaseAll()
		return served || err != nil || !r.couldFit(0, 0)
	})
	return served, blockers, err
}

// rejectAtLimit fails a request that may not release the cache, unless garbage serves it.
func (r *request) rejectAtLimit() (err error) {
	served := false
	r.alloc.withoutGarbage(context.Background(), func() bool {
		if !r.pool.options.lockstep {
			r.heap.reapFinished()
		}
		served, err = r.search(r.byPolicy)
		return served || err != nil
	})
	if served || err != nil {
		return err
	}
	r.pool.count(func(c *Counters) { c.OOMRejections++ })
	failure, _ := r.pool.explain(r.size, r.leastSegment, nil)
	return r.fail(failure)
}

// releaseAll releases all that it can and tries again, until nothing that
// could help is in flight any more, or the timeout ends. It returns what stood in the way.
func (r *request) releaseAll() (served bool, blockers wait.Blockers, err error) {
	a := r.alloc
	if !r.couldFit(0, 0) { // No segment could fit, but a cached block may.
		served, err = r.searchEverywhere()
		return served, blockers, err
	}
	r.pool.count(func(c *Counters) { c.SyncAllStreams++ })
	ctx, cancel := a.bounded(context.Background())
	defer cancel()
	races, deviceWaits := 0, 0
	blockers = wait.Until(ctx, func(found *wait.Blockers) {
		finished := a.root.deviceWaits.Finished()
		var raced bool
		served, raced, err = r.releaseAndTry(ctx, found)
		if raced && races < oom.MostRaces {
			races++
			found.Waiting = true
		}
		if served || err != nil || !r.couldFit(r.liveBytes()) {
			*found = wait.Blockers{Failure: found.Failure} // Nothing is worth waiting for.
		} else {
			a.awaitTransient(finished, &deviceWaits, found)
		}
	})
	return served, blockers, err
}

// releaseAndTry is one round of releaseAll. It reports raced if the round has failed with
// nothing to wait for, and yet so much has changed during it that another round may succeed.
func (r *request) releaseAndTry(ctx context.Context, found *wait.Blockers) (served, raced bool, err error) {
	a, atOwnLimit := r.alloc, r.isAtPoolLimit()
	donors := r.donors(atOwnLimit)
	a.debug.flush()
	r.heap.update(r.heap.returnTainted) // No reap does that in a lockstep pool.
	a.reapPools(ctx, func(p *Pool) bool { return donors(p) || r.mayBorrowFrom(p) }, found)
	if served, err = r.search(r.byPolicy); served || err != nil {
		return served, false, err
	}
	// An idle segment that the policy would not pin is better released, so a new segment is tried before any free block.
	found.Add(r.releaser.releaseBriefly(a.idleSegments(donors)))
	a.retryUnmaps(a.releasing(everyPool), found)
	a.reportMapsUnderWay(everyPool, found)
	unmaps, _ := a.countReleases()
	if served, err = r.grow(r.leastWhole); served || err != nil {
		return served, false, err
	}
	if served, err = r.searchEverywhere(); served || err != nil || found.Waiting {
		return served, false, err
	}
	moreDonors := atOwnLimit && !r.isAtPoolLimit()
	return false, r.racedWithMap || moreDonors || a.memoryFreedSince(donors, unmaps, found.Failure != nil), nil
}

// searchEverywhere takes any free block that the stream can have, whatever it pins.
func (r *request) searchEverywhere() (served bool, err error) {
	if r.resizing != nil {
		return r.searchForCopy()
	}
	if served, err = r.search(r.anywhere); served || err != nil {
		return served, err
	}
	if served, err = r.searchOrphans(r.heap, math.MaxInt, r.anywhere); served || err != nil {
		return served, err
	}
	return r.borrow(), nil
}

func (r *request) isAtPoolLimit() bool {
	r.alloc.lock()
	defer r.alloc.unlock()
	room, _ := r.pool.room()
	return r.leastSegment > room
}

// donors chooses the pools whose idle segments could help. At the pool's own limit, no other's can.
func (r *request) donors(atOwnLimit bool) poolFilter {
	return func(p *Pool) bool {
		return p == r.pool && !p.options.lockstep || !atOwnLimit && p.releasesUnderPressure()
	}
}

// liveBytes returns the bytes that are allocated in the request's pool, and in all pools. A paused pool's blocks take no memory.
func (r *request) liveBytes() (inPool, inAll device.Size) {
	a := r.alloc
	a.lock()
	defer a.unlock()
	a.rebalancePeaks(r.pool, func() {
		inPool = a.peaks.Allocated(r.pool.totals)
		for _, p := range a.pools {
			if !p.paused {
				inAll += a.peaks.Allocated(p.totals)
			}
		}
	})
	return inPool, inAll
}

// countReleases returns how many segments have ever been unmapped, and how many are on their way.
func (a *Allocator) countReleases() (finished uint64, underWay int) {
	a.lock()
	defer a.unlock()
	return a.segments.unmaps, a.segments.releasing.Len()
}

// memoryFreedSince reports whether other goroutines have let go of memory since so many segments had been unmapped.
// It checks idle, releasing and unmapped segments in that order, so that it cannot overlook a
// segment that changes its state meanwhile. While releases are failing, only an unmap counts.
func (a *Allocator) memoryFreedSince(donors poolFilter, unmaps uint64, failing bool) bool {
	anyIdle := slices.ContainsFunc(a.idleSegments(donors), func(c candidate) bool { return !c.since.Unknowable() })
	finished, underWay := a.countReleases()
	return finished != unmaps || !failing && (anyIdle || underWay > 0)
}
