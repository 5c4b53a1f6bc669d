package alloc

import (
	"slices"

	"github.com/segalloc/segalloc/internal/failure"
)

// A block that failed work has used is tainted, because a peer may still write to it. Once it is freed it stays
// pending, in its heap's list of tainted blocks, until the peers have stopped. Memory that holds nothing but tainted blocks
// need not wait for that: it can be released, since a peer's own mapping keeps the physical memory from being given out again.

// keepTainted takes in a freed block whose uses have ended, one of them in failure.
func (h *heap) keepTainted(b *block) {
	// In a lockstep pool, timing must not decide where blocks go. So there a block comes back only when a request would fail without it.
	if !h.pool.inLockstep() && h.mayReturn(b, false) {
		h.finishFree(b)
		return
	}
	h.tainted = append(h.tainted, b)
	h.noteHeapChanged()
	if seg := segmentOf(b); seg != nil {
		if seg.taintedBlocks++; seg.taintedBlocks == seg.blocks.InUse() {
			h.withholdTainted(seg)
		}
	}
}

// mayReturn reports whether a tainted block's free can complete. A page cannot be withheld alone, so
// for that it gives up the whole range, if nothing else is in the range or the wait would have no end.
func (h *heap) mayReturn(b *block, rangeIsIdle bool) bool {
	peers := b.Data.uses.Peers()
	if peers == failure.Stopped {
		return true
	}
	givesUp := liesInRange(b) && (rangeIsIdle || peers == failure.Unknown)
	if givesUp {
		h.withholdRange()
	}
	return givesUp
}

// returnTainted completes the frees of the tainted blocks that have nothing left to wait for.
func (h *heap) returnTainted() {
	h.mu.AssertHeld()
	if len(h.tainted) == 0 {
		return
	}
	rangeIsIdle := h.paged != nil && h.onlyTaintedInRange()
	for _, b := range h.takeTainted(func(b *block) bool { return h.mayReturn(b, rangeIsIdle) }) {
		h.finishFree(b)
	}
}

func (h *heap) onlyTaintedInRange() bool {
	tainted := 0
	for _, b := range h.tainted {
		if liesInRange(b) {
			tainted++
		}
	}
	for b := range h.paged.blocks.Blocks() {
		if !b.Free() {
			if tainted--; tainted < 0 {
				return false
			}
		}
	}
	return true
}

// withholdTainted is for a segment in which only tainted blocks are left. It makes the
// segment idle so that it can be released, and keeps it from serving any request until then.
func (h *heap) withholdTainted(seg *segment) {
	h.arena.Withhold(&seg.blocks)
	for _, b := range h.takeTainted(func(b *block) bool { return segmentOf(b) == seg }) {
		h.finishFree(b)
	}
}

// takeTainted removes the chosen blocks from the list of tainted blocks, and returns them.
func (h *heap) takeTainted(chosen func(*block) bool) (taken []*block) {
	h.tainted = slices.DeleteFunc(h.tainted, func(b *block) bool {
		if !chosen(b) {
			return false
		}
		if seg := segmentOf(b); seg != nil {
			seg.taintedBlocks--
		}
		taken = append(taken, b)
		return true
	})
	return taken
}

// moveTainted passes a segment's tainted blocks to the heap that takes the segment over.
func (h *heap) moveTainted(to *heap, seg *segment) {
	moved := h.takeTainted(func(b *block) bool { return segmentOf(b) == seg })
	seg.taintedBlocks = len(moved)
	to.tainted = append(to.tainted, moved...)
}
