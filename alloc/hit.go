package alloc

import (
	"fmt"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/trace"
)

// Alloc returns size bytes for use on stream s, where nil is the default stream.
// The contents are undefined. Zero bytes give the empty block. The block is in
// the default pool, or while s is being captured, in the graph's pool.
//
// The block may have been freed on s a moment ago, with work on it still
// running. To use it on another stream, order that stream after s and call
// [Allocator.RecordStream].
//
// When memory cannot be had, the error is an [*OOMError]. A size of 2^60 or more
// gets one at once, with no event, count or call to the handler.
func (a *Allocator) Alloc(size device.Size, s *Stream) (Block, error) {
	if a.unmade() {
		return Block{}, errNoAllocator
	}
	if s == nil {
		s = a.standard
	}
	if s.heap.alloc != a {
		_, err := a.Resolve(s)
		return Block{}, err
	}
	return s.heap.allocate(size, nil)
}

// allocate takes its own locks.
func (h *heap) allocate(size device.Size, l *label) (Block, error) {
	if size <= 0 || size >= maxRequest {
		return Block{}, h.refuse(size)
	}
	r := newRequest(size, size)
	h.mu.Latch.Lock()
	var n *node
	var f fragments
	switch {
	// PyTorch looks at its pending frees before every search, so Torch must too.
	case !h.direct || len(h.pending) > 0 && (h.policy == Torch || h.cramped(r)):
	case r.kind == large:
		var passes bool
		if n, passes = h.placeLarge(r.rounded); n != nil {
			f = h.cut(n, r.rounded, h.smallestSplit[large], passes)
		}
	case h.mu.parked && h.mu.rounded == r.rounded:
		n, f, h.mu.parked = h.mu.last, h.mu.fragments, false
	default:
		h.mu.forget()
		if n = h.free[smallShelf].bestFit(r.rounded); n != nil {
			f = h.cut(n, r.rounded, h.smallestSplit[small], false)
			h.mu.last, h.mu.rounded, h.mu.fragments = n, r.rounded, f
		}
	}
	if n == nil {
		h.mu.Unlock()
		return h.allocSlow(size, l)
	}
	h.handOut(n, size, f, l.plainNote())
	b := n.block()
	if h.behind() { // unlock, which is too large to be inlined
		h.unlockAndCatchUp()
	} else {
		h.mu.Unlock()
	}
	return b, nil
}

// refuse returns the error, if any, of a request that takes no memory.
func (h *heap) refuse(size device.Size) error {
	if _, err := h.alloc.Resolve(h.stream); err != nil || size == 0 {
		return err
	}
	if size < 0 {
		return fmt.Errorf("alloc: %w: size %d is negative", ErrInvalid, size)
	}
	return h.pool.explain(size, size, nil)
}

// Free gives a block of any pool back. It does not wait: work that is already
// enqueued on the block's stream, or on a stream recorded for it, may go on using it.
//
// In debug mode it does wait, up to the patience, and returns a
// [*CorruptionError] if the block was overrun. The block is freed all the same.
func (a *Allocator) Free(b Block) error {
	n := b.node
	if n == nil {
		return a.checkOpen()
	}
	h := n.heap
	if !a.owns(h) {
		return errForeignBlock(b)
	}
	h.mu.Latch.Lock()
	// A heap that is direct is open.
	if !h.direct || n.gen != b.gen || n.requested != b.size || n.uses != nil {
		h.mu.forget()
		return h.checkAndFree(b)
	}
	h.withdraw(n)
	if h.alloc.events.on() {
		h.post(n, trace.FreeRequested, trace.FreeCompleted)
	}
	k, size, requested := n.kind, n.size, n.requested
	var f fragments
	if n == h.mu.last {
		f = h.park()
	} else {
		if k == small {
			h.mu.forget()
		}
		f = h.merge(n, h.stream.timeline.now())
	}
	if h.ledger.free(k, size, requested, f); h.joined {
		h.freeJointly(k, size, requested, f)
	}
	if h.behind() {
		h.unlockAndCatchUp()
	} else {
		h.mu.Unlock()
	}
	return nil
}

// checkAndFree needs h.mu, and releases it.
func (h *heap) checkAndFree(b Block) error {
	if err := h.checkOrUnlock(b); err != nil {
		return err
	}
	if n := b.node; b.size != n.requested {
		whole := n.block()
		h.mu.Unlock()
		return fmt.Errorf("alloc: %w: %v is a slice; free %v", ErrInvalid, b, whole)
	}
	return h.freeSlowAndUnlock(b.node)
}

// freeSlowAndUnlock frees any live block. It needs h.mu, and releases it.
func (h *heap) freeSlowAndUnlock(n *node) error {
	a := h.alloc
	if n.note.allocatedAt() != nil && (a.debug != nil || a.events.on()) { // with a stack, the note is the block's own
		b := n.block()
		h.mu.Unlock()
		at := a.stacks.Capture()
		if _, err := a.lockBlock(b); err != nil {
			return err
		}
		n.note.freed = at
	}
	h.revoke(n)
	if g := h.stream.capture.Load(); g != nil {
		g.hold(n) // the captured work may use it
	}
	suspect := h.detain(n)
	u, uncached := n.uses, h.uncached(n)
	if u != nil {
		n.seg.shared = n.seg.shared || len(u.pins) > 0
		h.deferFree(n)
	} else {
		h.complete(n)
	}
	h.unlock()
	if u != nil {
		u.mark()
	}
	if uncached {
		h.releaseUncached()
	}
	if suspect != nil {
		return a.debug.admit(suspect)
	}
	return nil
}
