package alloc

import (
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/latch"
)

// heapLock is a heap's lock, and a piece of work that hits may put off.
//
// To free the small block that was carved last undoes that carving exactly, and a request
// of the same size would then redo it. So such a free is booked, but its block is parked
// and not merged, until a request takes it again or anything else looks at the heap.
// Hits take the latch alone. Whoever calls Lock finds nothing parked.
type heapLock struct {
	latch.Latch

	last      *node // the small block that was carved last, or nil if the small blocks may have changed since
	rounded   device.Size
	fragments fragments // the change that the carving made
	parked    bool      // last has been freed
	since     epoch     // of that free
}

// Lock takes the latch, and brings the heap up to date.
func (l *heapLock) Lock() {
	l.Latch.Lock()
	l.forget()
}

// forget merges the parked block, if any, and keeps last from being parked. It must
// precede any other change to the small blocks, and needs the latch.
func (l *heapLock) forget() {
	if l.parked {
		l.unpark()
	}
	l.last = nil
}

func (l *heapLock) unpark() {
	l.parked = false
	l.last.heap.merge(l.last, l.since)
}

// park stands in for the merge of the last block.
func (h *heap) park() fragments {
	l := &h.mu
	if l.parked, l.since = true, h.stream.timeline.now(); l.last.note != nil {
		l.last.note = nil
	}
	return fragments{-l.fragments.blocks, -l.fragments.bytes}
}
