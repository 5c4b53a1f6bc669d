package alloc

import (
	"iter"

	"github.com/segalloc/segalloc/device"
)

// A block in a range may span several segments, so code that reports on memory goes through the functions in this file.

// part is the addresses that a block has in one segment.
type part struct {
	block *block
	addr  device.Ptr
	size  device.Size
}

// layout yields each segment that is in a heap or on its way to one, oldest first, with the parts that tile it. A
// page comes once, as its current mapping. The parts are good until the next segment. The caller holds every lock.
func (a *Allocator) layout() iter.Seq2[*segment, []part] {
	inPages := map[*segment][]part{}
	for _, p := range a.pools {
		for _, h := range p.pagedHeaps {
			h.paged.divide(inPages)
		}
	}
	return func(yield func(*segment, []part) bool) {
		var parts []part
		for seg := range a.segments.byID.All() {
			parts = append(parts[:0], inPages[seg]...)
			for b := range seg.blocks.Blocks() {
				parts = append(parts, part{b, b.Addr(), b.Size()})
			}
			if !seg.isAlias() && !yield(seg, parts) {
				return
			}
		}
	}
}

// divide adds the parts of each mapping in the range.
func (r *pageRange) divide(into map[*segment][]part) {
	for b := range r.blocks.Blocks() {
		for _, m := range r.table.Between(b.Addr(), endOf(b)) {
			from, to := max(b.Addr(), m.Addr()), min(endOf(b), m.Addr().Add(m.Size()))
			into[m.Data] = append(into[m.Data], part{b, from, device.Size(to - from)})
		}
	}
}

// blocks yields the heap's blocks, free or not: those of its whole segments, oldest first, and then those of its range.
func (h *heap) blocks(yield func(*block) bool) {
	h.mu.AssertHeld()
	for seg := range h.segments.All() {
		for b := range seg.blocks.Blocks() {
			if !yield(b) {
				return
			}
		}
	}
	if h.paged != nil {
		h.paged.blocks.Blocks()(yield)
	}
}

// segmentsUnder appends the segments that hold some bytes of a block that is in use. The caller holds the lock of the block's heap.
func segmentsUnder(list []*segment, b *block, addr device.Ptr, size device.Size) []*segment {
	if seg := segmentOf(b); seg != nil {
		return append(list, seg)
	}
	for _, m := range b.Data.heap.Load().paged.table.Between(addr, addr.Add(size)) {
		list = append(list, m.Data)
	}
	return list
}
