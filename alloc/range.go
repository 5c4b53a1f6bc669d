package alloc

import (
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/alloc/internal/arena"
	"github.com/segalloc/segalloc/alloc/internal/history"
	"github.com/segalloc/segalloc/alloc/internal/lockrank"
	"github.com/segalloc/segalloc/alloc/internal/pages"
	"github.com/segalloc/segalloc/alloc/internal/policy"
	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/lease"
	"github.com/segalloc/segalloc/trace"
)

const (
	// A range has rangeFactor times the device's memory, which leaves room for holes and for blocks to grow in place.
	// A process has 128 TiB of addresses, so a range is at most largestRange, and further heaps than mostRanges stay whole.
	rangeFactor  = 4
	largestRange = 1024 * device.GiB
	mostRanges   = 32
)

// segmentsPerRangeAttempt keeps a heap whole for a while after it has got no addresses, because a miss that means to turn to pages releases nothing.
const segmentsPerRangeAttempt = 16

// holesPerHit bounds the holes that a hit tries. To take a later hole that has its pages saves the driver calls for the first.
const holesPerHit = 3

// mapping is a page at an address. Its Data is its segment, which is nil until the driver has made the mapping.
type mapping = pages.Mapping[*segment]

// pageRange is the addresses of a heap that has turned to pages. The heap's lock guards it,
// and the lock that package pages says all tables share is the allocator's.
type pageRange struct {
	blocks *arena.Range[blockData, *segment]
	table  *pages.Table[*segment]
	start  device.Ptr
	size   device.Size

	turnover   device.Size   // This sums the sizes of the searches since a miss last took it.
	sinceRemap int64         // This counts the searches since a miss last had to remap a page.
	remaps     policy.Remaps // The allocator's lock alone guards it.
}

// poolPaging is what a pool knows of its pages. The allocator's lock guards it.
type poolPaging struct {
	pagedHeaps []*heap       // These have a range.
	ranges     policy.Ranges // This is what misses have seen of those.
	// addressKeepers are the watchers that may remember the addresses of pages. No page is remapped while one of them exists.
	addressKeepers []*lease.Holder
}

// mayPage reports whether the pool may make pages now, and place blocks across them.
func (p *Pool) mayPage() bool {
	p.alloc.mu.AssertHeld()
	watched := slices.ContainsFunc(p.alloc.watches, func(w *watch) bool { return w.takes(p) && !w.takesSpans })
	return p.traits.Paging.Enabled() && p.graphs == 0 && !watched && !p.addressesKept()
}

func (p *Pool) addressesKept() bool {
	return slices.ContainsFunc(p.addressKeepers, func(h *lease.Holder) bool { return !h.Destroyed() })
}

// mayPage reports whether the heap has a range that takes blocks, or could get one. The caller holds the allocator's lock and the heap's.
func (h *heap) mayPage() bool {
	if h.stream.whole {
		return false
	}
	if h.paged == nil {
		return h.pool.mayPage() && h.alloc.segments.ranges < mostRanges && h.rangeBackoff == 0
	}
	return h.pool.mayPage() && !h.paged.table.Withheld
}

// ensureRange gives the heap a range unless it has one, or the device has no addresses for one.
// The caller counts in h.incoming, and calls h.dropIfDone once it no longer does.
func (h *heap) ensureRange() {
	a := h.alloc
	a.lock()
	needed := h.paged == nil
	a.unlock()
	if !needed {
		return
	}
	size := (min(a.info.Capacity, largestRange/rangeFactor) * rangeFactor).RoundUp(pages.Unit)
	lockrank.AssertNoneHeld()
	start, err := a.aliaser.Reserve(size)
	if err != nil {
		h.updateSegments(func() { h.rangeBackoff = segmentsPerRangeAttempt })
		a.config.log.Debug("no addresses for pages", "pool", h.pool.name, "error", err)
		return
	}
	h.updateSegments(func() {
		a.segments.ranges++
		if h.paged != nil { // Another goroutine has come first.
			a.segments.unusedRanges = append(a.segments.unusedRanges, start)
			return
		}
		h.paged = &pageRange{blocks: h.arena.NewRange(start, size), table: pages.NewTable(start, size, h.recordMove), start: start, size: size}
		h.pool.pagedHeaps = append(h.pool.pagedHeaps, h)
		h.refresh()
	})
}

// dropRangeIfEmpty takes the heap back to whole segments once its last page has gone. The caller holds the allocator's lock and the heap's.
func (h *heap) dropRangeIfEmpty() {
	a, p, r := h.alloc, h.pool, h.paged
	if r == nil || len(r.table.All())+h.incoming > 0 || p.addressesKept() && !a.closed.Load() {
		return
	}
	h.paged, h.usesPages = nil, false
	a.segments.unusedRanges = append(a.segments.unusedRanges, r.start)
	p.pagedHeaps = slices.DeleteFunc(p.pagedHeaps, func(other *heap) bool { return other == h })
	if len(p.pagedHeaps) == 0 {
		p.ranges = policy.Ranges{}
	}
}

// freeRanges gives back the addresses of the ranges that have been dropped. What fails is left for the next call.
func (a *Allocator) freeRanges() error {
	a.lock()
	due := a.segments.unusedRanges
	a.segments.unusedRanges = nil
	a.unlock()
	var errs []error
	for _, start := range due {
		err := a.aliaser.Unreserve(start)
		a.lock()
		if err == nil {
			a.segments.ranges--
		} else {
			a.segments.unusedRanges = append(a.segments.unusedRanges, start)
			errs = append(errs, fmt.Errorf("freeing the range of addresses at %v: %w", start, err))
		}
		a.unlock()
	}
	return errors.Join(errs...)
}

// middle divides the range. Blocks that Resize has moved lie above it, and others go there only when they must.
func (r *pageRange) middle() device.Ptr { return r.start.Add((r.size / 2).RoundUp(pages.Unit)) }

// holeAt returns the hole that has the given addresses, or nil.
func (r *pageRange) holeAt(addr device.Ptr, size device.Size) *block {
	hole := r.blocks.FirstFit(size)
	for hole != nil && (hole.Addr() > addr || endOf(hole) < addr.Add(size)) {
		hole = r.blocks.NextFit(hole, size)
	}
	return hole
}

// takeBacked puts a block in use in the first hole whose pages the stream can use at once. It returns nil if it finds none.
func (r *pageRange) takeBacked(size device.Size) *block {
	r.sinceRemap++
	r.turnover += size
	hole := r.blocks.FirstFit(size)
	for tries := 1; hole != nil; tries++ {
		if r.table.Use(hole.Addr(), hole.Addr().Add(size)) {
			r.blocks.Take(hole, size)
			return hole
		}
		hole = r.blocks.NextFit(hole, size)
		if tries == holesPerHit || hole != nil && hole.Addr() >= r.middle() {
			break
		}
	}
	return nil
}

// pagedFit searches a heap that uses pages. The caller must allocate what it finds. The whole segments
// from the heap's start serve only blocks that waste little of them, such as those that they were made for.
func (h *heap) pagedFit(size device.Size) fit {
	snug := h.placer.Snug(size)
	if b := h.arena.FirstFit(size, snug, snug); b != nil {
		return fit{block: b}
	}
	b := h.paged.takeBacked(size)
	h.notePageChanges()
	return fit{block: b, taken: true}
}

// returnToRange frees a block of the heap's range, whose uses have ended.
func (h *heap) returnToRange(b *block) {
	h.paged.table.Release(b.Addr(), endOf(b), h.stream.timeline.Now())
	h.paged.blocks.Coalesce(b)
	h.notePageChanges()
}

// notePageChanges has the next syncIdle visit the heap, if pages may have become idle or have stopped being so.
func (h *heap) notePageChanges() {
	if !h.changes.queued && h.paged.table.HasChanges() {
		h.noteHeapChanged()
	}
}

// recordMove shows in the history that a page has gone into use through another of its mappings, which is in this heap.
func (h *heap) recordMove(from, to *mapping) {
	if !h.log.On() {
		return
	}
	if seg := from.Data; seg.mapping == nil { // Resize is making a page of a whole segment.
		h.alloc.events.Keep(seg.event(trace.SegmentFree))
	} else {
		seg.heap.recordPage(from, trace.SegmentUnmap)
	}
	h.recordPage(to, trace.SegmentMap)
}

func (h *heap) recordPage(m *mapping, action trace.Action) {
	h.mu.AssertHeld()
	h.log.Record(&history.Entry{First: action, Last: action, Stream: h.stream.id, Addr: m.Addr(), Size: m.Size()})
}

// withholdRange keeps the heap's pages from serving any more requests, because a peer may still write to one of them.
// They are released as they become idle, and the heap can have a new range after that.
func (h *heap) withholdRange() {
	h.mu.AssertHeld()
	h.paged.table.Withheld = true
	h.usesPages = false
}

// lockRanges locks the pool's heaps that have a range, among which pages pass. The caller holds the allocator's lock.
func (p *Pool) lockRanges() {
	p.alloc.mu.AssertHeld()
	for _, h := range p.pagedHeaps {
		h.lock()
	}
}

func (p *Pool) unlockRanges() {
	for _, h := range p.pagedHeaps {
		h.notePageChanges()
		h.unlock()
	}
}

// surveyRanges brings p.ranges up to date. The caller holds the locks of the pool's ranges.
func (p *Pool) surveyRanges() {
	holes := 0
	for _, h := range p.pagedHeaps {
		holes += h.paged.blocks.Holes()
		p.ranges.Turnover = min(p.ranges.Turnover+max(h.paged.turnover, 0), sizes.Unlimited)
		h.paged.turnover = 0
	}
	p.ranges.Count, p.ranges.MostHoles = len(p.pagedHeaps), max(p.ranges.MostHoles, holes)
}

// retireSpare retires those of the mappings that are spare, and that their streams have finished with.
// The caller holds the allocator's lock, and withdraws the segments that are returned.
func (a *Allocator) retireSpare(mappings ...*mapping) (retired []*segment) {
	for _, m := range mappings {
		if seg := m.Data; seg != nil {
			seg.heap.lock()
			if m.Spare() && m.Since().Passed() && !seg.neededByGraph() {
				a.retire(seg)
				retired = append(retired, seg)
			}
			seg.heap.unlock()
		}
	}
	return retired
}

// rangesInUse returns how many heaps have a range.
func (a *Allocator) rangesInUse() (count int) {
	a.mu.AssertHeld()
	for _, p := range a.pools {
		count += len(p.pagedHeaps)
	}
	return count
}
