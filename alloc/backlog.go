package alloc

import (
	"slices"

	"github.com/segalloc/segalloc/device"
)

// A host that runs ahead of the device piles up pending frees. New blocks are then
// placed round them, and the holes that they leave come too late to be of use. So
// Lean and Tight wait for such a backlog where the peak is at stake. That holds back
// the host and not the device, which has at least the newest free's work still to do.

// A backlog is pending frees beyond this part of the heap's peak, and beyond this size.
const (
	backlogShare = 32
	leastBacklog = 32 * device.MiB
)

// backlog returns its bytes, or 0 if there is none. It needs mu.
func (h *heap) backlog() device.Size {
	bytes := h.awaited
	// Staging memory is there so that the host need not wait.
	if len(h.pending) < 2 || !h.careful || h.alloc.parent != nil || bytes <= max(h.peak/backlogShare, leastBacklog) {
		return 0
	}
	return bytes
}

// countAwaited adds a pending free to the backlog, unless no wait could end it. It needs mu.
func (h *heap) countAwaited(n *node) {
	if n.kind == large && !n.uses.inGraph() {
		h.awaited += n.size
	}
}

// cramped reports whether the backlog, and what is expected to be live while r is, would pass the peak. It needs mu.
func (h *heap) cramped(r request) bool {
	backlog := h.backlog()
	if backlog == 0 || r.kind == small {
		return false
	}
	s := h.known(h.site())
	if n := unitsOf(r.rounded); n < s.largest { // a smaller step
		s.rise = units(uint64(s.rise) * uint64(n) / uint64(s.largest))
	}
	return backlog+h.live+r.rounded+s.rise.size() > h.peak
}

// awaitBacklog waits for all of h's but the newest free, so that double buffering still overlaps.
func (m *miss) awaitBacklog(h *heap) {
	var newest uint64 // its ticket
	h.mu.Lock()
	if h.backlog() > 0 {
		for _, n := range slices.Backward(h.pending) {
			if !n.uses.inGraph() {
				newest = n.uses.ticket
				break
			}
		}
	}
	h.mu.Unlock()
	if newest == 0 {
		return
	}
	due := h.awaitableBetween(0, newest)
	if due == nil {
		return
	}
	if t := &h.stream.timeline; h == m.heap {
		t.advanceHere(t.now()) // so that what is idle by now can go later without draining the stream
	}
	m.wait(func(now *obstacles) {
		for ; due != nil; due = h.awaitableBetween(due.ticket, newest) {
			if due.note(now); now.waiting {
				return
			}
		}
	})
	h.reapFinished()
}

// awaitableBetween returns the uses of the oldest pending free between two tickets that ends by itself, or nil. It takes mu.
func (h *heap) awaitableBetween(after, before uint64) *uses {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, n := range h.pendingAfter(after) {
		if n.uses.ticket >= before {
			break
		}
		if !n.uses.inGraph() {
			return n.uses
		}
	}
	return nil
}
