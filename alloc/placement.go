package alloc

import (
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
)

// Memory is lost to pinning: a block that is still alive at the program's peak, in a
// segment much larger than itself. So Lean and Tight sort large free blocks by what
// else is in their segment, and let a block that may last into a segment only if the
// surplus is bearable. A block that will be gone before the peak can go anywhere.
//
// The methods here need the heap's lock.

// shelf is one of a heap's free sets.
type shelf uint8

const (
	smallShelf shelf = iota
	lasting          // in segments that have held, since they were last idle, a block that may see a peak
	passing          // in segments that have held only blocks expected to go before live bytes rise
	vacant           // idle segments
	shelves
)

// careful reports whether p's heaps use the last two shelves. Care pays only
// where a refused segment can be released.
func (p *Pool) careful() bool { return p.policy != Torch && !p.lockstep }

// learns reports whether they forecast lifetimes. Otherwise every block is taken to last.
func (p *Pool) learns() bool { return p.careful() && p.policy == Lean && !p.noSplit }

// setOf returns the set that the free node n belongs in.
func (h *heap) setOf(n *node) *freeSet {
	switch {
	case n.kind == small:
		return &h.free[smallShelf]
	case n.whole() && h.careful:
		return &h.free[vacant]
	}
	return &h.free[n.seg.shelf%shelves]
}

// passes reports whether a large block allocated now is expected to go before it matters.
func (h *heap) passes(size device.Size) bool { return h.slight(h.known(h.site()).rise.size(), size) }

// slight reports whether live bytes are known to rise by so little during a block's life that it does not matter.
func (h *heap) slight(rise, size device.Size) bool {
	return rise != 0 && (rise <= h.peak*3>>7 || h.extra != 0 && h.live+size+rise < h.peak-h.peak>>3)
}

// place returns the free block that the policy picks, or nil.
func (h *heap) place(r request) *node {
	if r.kind == small {
		return h.free[smallShelf].bestFit(r.rounded)
	}
	n, _ := h.placeLarge(r.rounded)
	return n
}

func (h *heap) placeLarge(size device.Size) (_ *node, passes bool) {
	if h.slight(h.known(h.site()).rise.size(), size) {
		if n := smaller(h.free[passing].bestFit(size), h.free[vacant].bestFit(size)); n != nil {
			return n, true
		}
		return h.free[lasting].bestFit(size), true
	}
	if n := h.free[lasting].bestFit(size); n != nil || !h.careful {
		return n, false
	}
	return smaller(h.pinnable(passing, size), h.pinnable(vacant, size)), false
}

// bestFit returns the smallest free block that is large enough, whatever it pins, or nil.
func (h *heap) bestFit(r request) *node {
	if r.kind == small {
		return h.free[smallShelf].bestFit(r.rounded)
	}
	busy := smaller(h.free[lasting].bestFit(r.rounded), h.free[passing].bestFit(r.rounded))
	return smaller(busy, h.free[vacant].bestFit(r.rounded))
}

// smaller prefers a among equals.
func smaller(a, b *node) *node {
	if a == nil || b != nil && b.size < a.size {
		return b
	}
	return a
}

func (h *heap) pinnable(from shelf, size device.Size) *node {
	if n := h.free[from].bestFit(size); n != nil && h.mayPin(size, n.seg.Size, n.seg.roomy) {
		return n
	}
	return nil
}

// mayPin reports whether a large block that may last can have a segment of the given size.
func (h *heap) mayPin(size, segment device.Size, roomy bool) bool {
	surplus := segment - size
	if h.policy == Tight {
		return surplus <= size/16 || segment <= h.segmentFor(size)
	}
	if surplus <= max(size/8, h.peak/512) {
		return true
	}
	if s := h.known(h.site()); s.rise != 0 {
		room := max(h.peak-h.live-size, 0)
		// A request below its site's largest suggests a small step, which will not
		// reach the peak. It may waste room/8 * (1 - size/largest).
		if n := unitsOf(size); n < s.largest && uint64(unitsOf(surplus<<3))*uint64(s.largest) <= uint64(unitsOf(room))*uint64(s.largest-n) {
			return true
		}
		// With leeway, it may waste that, and what will be spare at the top of its life.
		if h.extra != 0 && (roomy || surplus <= min(h.extra+max(room-s.rise.size(), 0), h.stake)) {
			return true
		}
	}
	return segment <= h.segmentFor(size)
}

// suits reports whether the policy would give r another heap's idle segment, were it this one's.
func (h *heap) suits(r request, c candidate) bool {
	return c.kind == r.kind && c.Size >= r.rounded && (r.kind == small || h.passes(r.rounded) || h.mayPin(r.rounded, c.Size, c.roomy))
}

// segmentFor returns the size of segment to map for a large block: room for as many like it as fit in a span.
func (h *heap) segmentFor(size device.Size) device.Size {
	span := leanSpan
	switch {
	case h.pool.noSplit:
		span = 0
	case h.policy == Tight:
		span = tightSpan
	}
	used := max(span/size, 1) * size
	best := used.RoundUp(h.unit)
	if span != tightSpan {
		return best
	}
	// Where rounding wastes over 1/32, a few more of them may fit better.
	for waste := best - used; waste > best/32 && used+size <= min(h.peak/256, longestSpan); {
		used += size
		if next := used.RoundUp(h.unit); (next-used)*best < waste*next {
			best, waste = next, next-used
		}
	}
	return best
}

// shelve files seg by the large block that is about to be carved from n, which is in no set.
// It returns the set for what is left of n.
func (h *heap) shelve(n *node, passes bool) *freeSet {
	to, seg := lasting, n.seg
	if passes {
		to = passing
	}
	if n.whole() {
		seg.shelf = to
	} else if to < seg.shelf {
		h.reshelve(n)
	}
	return &h.free[seg.shelf%shelves]
}

// reshelve moves n's segment from passing to lasting: at most once until it is idle again.
func (h *heap) reshelve(n *node) {
	n.seg.shelf = lasting
	for other := n.seg.first; other != nil; other = other.next {
		if other != n && other.state == snapshot.Inactive {
			h.free[passing].remove(other)
			h.free[lasting].insert(other)
		}
	}
}
