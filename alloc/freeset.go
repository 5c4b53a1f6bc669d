package alloc

import (
	"math"
	"math/bits"

	"github.com/segalloc/segalloc/device"
)

// Size classes: 32 for each doubling, from the alignment on. The last takes everything from about 2 TiB up.
const (
	classBits  = 5
	classWords = 16
	classCount = 64 * classWords
)

// class is a range of sizes. Indexing by class%classCount spares a bounds check.
type class uint

// classOf reads the exponent and the first bits of the mantissa. size is at least the alignment.
func classOf(size device.Size) class {
	const mantissaBits, bias = 52, 1023
	return min(class(math.Float64bits(float64(size))>>(mantissaBits-classBits))-(bias+alignmentBits)<<classBits, classCount-1)
}

// freeSet holds free nodes in best-fit order: by size, then newer segment, then address.
// None of the three may change while a node is in it.
//
// A two-level bitmap finds the next class that is not empty, and each class is a
// treap. Most hold one node or none, so most operations are a few stores, and
// ten thousand equal holes still cost only a logarithm.
type freeSet struct {
	summary uint64 // bit i: words[i] is not zero
	words   [classWords]uint64
	roots   [classCount]*node
}

func (n *node) before(m *node) bool {
	if n.size != m.size {
		return n.size < m.size
	}
	if n.seg != m.seg {
		return n.seg.ID > m.seg.ID
	}
	return n.ptr < m.ptr
}

// bestFit returns the first node of at least size bytes, or nil.
func (s *freeSet) bestFit(size device.Size) *node {
	c := classOf(size) % classCount
	var best *node
	for n := s.roots[c]; n != nil; {
		if n.size >= size {
			best, n = n, n.left
		} else {
			n = n.right
		}
	}
	if best != nil {
		return best
	}

	word := c / 64
	above := s.words[word] & (^uint64(1) << (c % 64))
	if above == 0 {
		later := s.summary & (^uint64(1) << word)
		if later == 0 {
			return nil
		}
		word = class(bits.TrailingZeros64(later)) % classWords
		above = s.words[word]
	}
	best = s.roots[(word*64+class(bits.TrailingZeros64(above)))%classCount]
	for best.left != nil {
		best = best.left
	}
	return best
}

// insert expects n to have no children, as remove leaves it.
func (s *freeSet) insert(n *node) {
	c := classOf(n.size) % classCount
	link := &s.roots[c]
	t := *link
	if t == nil {
		*link = n
		s.words[c/64] |= 1 << (c % 64)
		s.summary |= 1 << (c / 64)
		return
	}
	for ; t != nil && t.priority >= n.priority; t = *link {
		link = t.towards(n)
	}
	*link = n
	if t == nil {
		return
	}
	// What hung there is split into n's two subtrees.
	less, more := &n.left, &n.right
	for t != nil {
		if t.before(n) {
			*less, less, t = t, &t.right, t.right
		} else {
			*more, more, t = t, &t.left, t.left
		}
	}
	*less, *more = nil, nil
}

func (s *freeSet) remove(n *node) {
	c := classOf(n.size) % classCount
	link := &s.roots[c]
	less, more := n.left, n.right
	if *link == n && less == more { // both nil
		*link = nil
		word := s.words[c/64] &^ (1 << (c % 64))
		s.words[c/64] = word
		s.summary &^= (^word & (word - 1)) >> 63 << (c / 64) // if word is zero, without a branch
		return
	}
	for *link != n {
		link = (*link).towards(n)
	}
	// Its two subtrees are zipped together in its place.
	for less != nil && more != nil {
		if less.priority >= more.priority {
			*link, link, less = less, &less.right, less.right
		} else {
			*link, link, more = more, &more.left, more.left
		}
	}
	if less == nil {
		less = more
	}
	*link, n.left, n.right = less, nil, nil
}

// towards returns the link of n's under which m belongs.
func (n *node) towards(m *node) **node {
	if m.before(n) {
		return &n.left
	}
	return &n.right
}
