package alloc

import (
	"sync"

	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/alloc/internal/ordered"
	"github.com/segalloc/segalloc/alloc/internal/policy"
)

// A miss needs to know the idle segments of all heaps, and must not visit every heap to find them. Yet
// a hit, which makes segments idle and busy, must not take the allocator's lock. So a heap only notes
// which of its segments have changed, and the first change puts the heap on a list. A miss then brings
// the index up to date from that list, at a cost that depends on the changes and not on the number of heaps.

// idleIndex has the idle segments of all heaps, as they were at the last call to syncIdle. It leaves
// out those of pools that must keep their segments. The allocator's lock guards it.
type idleIndex struct {
	surplus  policy.IdleSet // These may be released to keep the peak low.
	retained policy.IdleSet // These are released only on demand.
	closed   policy.IdleSet // These are in closed pools, and are released as soon as their streams allow.

	withPending ordered.Set[*heap] // These heaps had pending frees.
	nextToReap  uint64             // The next miss that reaps other heaps starts at this serial number.
}

// listing is a segment's entry in the index.
type listing struct {
	cache *policy.IdleSet // It is nil if the segment is not listed.
	idle  policy.Idle
	since fence.Point
}

// heapChanges is what the index does not know of a heap yet. The heap's lock guards it.
type heapChanges struct {
	segments *segment // These are linked by nextChanged.
	queued   bool     // The heap is in changedHeaps, or a call to syncIdle is about to visit it.
	next     *heap    // It links changedHeaps.
}

// changedHeaps is a stack of the heaps that have changes. Its lock is taken last.
type changedHeaps struct {
	mu  sync.Mutex
	top *heap
}

// noteChanged notes that a segment has become idle or has stopped being so, or that it belongs in another part of the index.
func (h *heap) noteChanged(seg *segment) {
	if !seg.changed {
		h.addChanged(seg)
	}
}

// addChanged is rare on a hit. It is kept out of line so that noteChanged is small enough to be inlined.
//
//go:noinline
func (h *heap) addChanged(seg *segment) {
	seg.changed = true
	seg.nextChanged = h.changes.segments
	h.changes.segments = seg
	h.noteHeapChanged()
}

// noteHeapChanged has the next syncIdle visit the heap.
func (h *heap) noteHeapChanged() {
	h.mu.AssertHeld()
	if h.changes.queued {
		return
	}
	h.changes.queued = true
	stack := &h.alloc.changed
	stack.mu.Lock()
	defer stack.mu.Unlock()
	h.changes.next = stack.top
	stack.top = h
}

// syncIdle brings the index up to date. The caller holds the allocator's lock, and no heap's.
func (a *Allocator) syncIdle() {
	a.mu.AssertHeld()
	a.changed.mu.Lock()
	next := a.changed.top
	a.changed.top = nil
	a.changed.mu.Unlock()
	for next != nil {
		h := next
		h.lock()
		next = h.changes.next
		h.changes.next, h.changes.queued = nil, false
		a.listChanges(h)
		if h.pendingFrees() > 0 {
			a.idle.withPending.Put(h.serial, h)
		}
		h.unlock()
	}
}

// listChanges brings the index up to date with one heap's segments. The caller holds the allocator's lock and the heap's.
func (a *Allocator) listChanges(h *heap) {
	a.mu.AssertHeld()
	h.mu.AssertHeld()
	for h.changes.segments != nil {
		seg := h.changes.segments
		h.changes.segments = seg.nextChanged
		seg.nextChanged, seg.changed = nil, false
		a.idle.relist(seg)
	}
	if h.paged == nil {
		return
	}
	for m := range h.paged.table.Changes() {
		if m.Data != nil {
			a.idle.relist(m.Data)
		}
	}
}

// relist makes a segment's listing true. Most segments that have been used since the last miss are idle again, and then keep their place in the set.
func (x *idleIndex) relist(seg *segment) {
	var now listing
	if seg.isIdle() && !seg.pool.mustKeepSegments() {
		now = x.listingOf(seg)
	}
	if now.cache != seg.listing.cache || now.idle != seg.listing.idle {
		x.unlist(seg)
		if now.cache != nil {
			now.cache.Add(now.idle)
		}
	}
	seg.listing = now
}

func (x *idleIndex) listingOf(seg *segment) listing {
	h, p := seg.heap, seg.pool
	kept := p.traits.KeepsSmallSegment && uint64(seg.ID) == h.small.Kept()
	cache := &x.retained
	switch {
	case p.closed:
		cache = &x.closed
	case p.traits.ReleasesToLowerPeak && !kept:
		cache = &x.surplus
	}
	idle := policy.Idle{
		ID: uint64(seg.ID), Size: seg.Size, SizePool: seg.sizePool, HeapID: h.serial, PoolID: p.serial,
		Page: seg.mapping != nil, Withheld: seg.blocks.Withheld(), Searches: seg.idleSearches,
	}
	return listing{cache, idle, seg.lastUse()}
}

func (x *idleIndex) unlist(seg *segment) {
	if seg.listing.cache != nil {
		seg.listing.cache.Remove(seg.listing.idle)
		seg.listing = listing{}
	}
}

// relistSegments is for a pool that has been closed, or that has begun or ceased to keep its segments. The caller holds every lock.
func (p *Pool) relistSegments() {
	for h := range p.heaps.All() {
		for seg := range h.segments.All() {
			h.noteChanged(seg)
		}
	}
}

// candidate is a segment that was idle when it was listed. Until it is retired it stays in its heap, and a hit may take it.
type candidate struct {
	*segment
	since fence.Point // The segment's stream has finished with it once this point has passed.
}

func (a *Allocator) candidate(idle policy.Idle) candidate {
	a.mu.AssertHeld()
	seg := a.segments.byID.Get(idle.ID)
	return candidate{seg, seg.listing.since}
}

// idleSegments returns the idle segments of the chosen pools.
func (a *Allocator) idleSegments(chosen poolFilter) []candidate {
	return a.idleSegmentsIn(chosen, &a.idle.closed, &a.idle.surplus, &a.idle.retained)
}

func (a *Allocator) idleSegmentsIn(chosen poolFilter, caches ...*policy.IdleSet) (list []candidate) {
	a.lock()
	defer a.unlock()
	a.syncIdle()
	for _, cache := range caches {
		for idle := range cache.LargestFirst() {
			if c := a.candidate(idle); chosen(c.pool) {
				list = append(list, c)
			}
		}
	}
	return list
}

// heapsWithPending returns the heaps of the chosen pools that have pending frees.
func (a *Allocator) heapsWithPending(chosen poolFilter) []*heap {
	a.lock()
	defer a.unlock()
	a.syncIdle()
	return a.stillPending(a.idle.withPending.Some(0, a.idle.withPending.Len()), chosen)
}

// heapsPerMiss bounds the other heaps that a miss looks at until memory has run out, so
// that its cost does not grow with their number. Few programs have more streams at work.
const heapsPerMiss = 8

// someHeapsWithPending returns a few of the chosen pools' heaps that have pending frees. Successive calls take the heaps in turn.
func (a *Allocator) someHeapsWithPending(chosen poolFilter) []*heap {
	a.lock()
	defer a.unlock()
	a.syncIdle()
	heaps := a.idle.withPending.Some(a.idle.nextToReap, heapsPerMiss)
	if len(heaps) > 0 {
		a.idle.nextToReap = heaps[len(heaps)-1].serial + 1
	}
	return a.stillPending(heaps, chosen)
}

// stillPending returns those of the heaps that are chosen and have pending frees. It takes the heaps that have none out of the index.
func (a *Allocator) stillPending(heaps []*heap, chosen poolFilter) (list []*heap) {
	for _, h := range heaps {
		h.lock()
		count := h.pendingFrees()
		h.unlock()
		if count == 0 {
			a.idle.withPending.Delete(h.serial)
		} else if chosen(h.pool) {
			list = append(list, h)
		}
	}
	return list
}
