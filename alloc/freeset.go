package alloc

import (
	"math/bits"

	"github.com/segalloc/segalloc/device"
)

// Size classes: one for each size up to 64 alignment units, then 32 for each
// doubling. The last class takes everything from about 256 GiB up.
const (
	classBits  = 5
	classWords = 13
	classCount = 64 * classWords
)

// freeSet holds free nodes in best-fit order: by size, then newer segment, then address.
//
// A two-level bitmap finds the next class that is not empty, and each class is a
// treap. Most hold one node or none, so most operations are a few stores, and
// ten thousand equal holes still cost only a logarithm.
type freeSet struct {
	summary uint64 // bit i: words[i] is not zero
	words   [classWords]uint64
	roots   [classCount]*node
}

func classOf(size device.Size) uint {
	units := uint64(size) >> alignmentBits
	shift := uint(max(bits.Len64(units)-classBits-1, 0))
	return min(shift<<classBits+uint(units>>shift), classCount-1)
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
	class := classOf(size)
	var best *node
	for n := s.roots[class]; n != nil; {
		if n.size >= size {
			best, n = n, n.left
		} else {
			n = n.right
		}
	}
	if best != nil {
		return best
	}

	word := class / 64
	above := s.words[word] & (^uint64(1) << (class % 64))
	if above == 0 {
		later := s.summary & (^uint64(1) << word)
		if later == 0 {
			return nil
		}
		word = uint(bits.TrailingZeros64(later))
		above = s.words[word]
	}
	best = s.roots[word*64+uint(bits.TrailingZeros64(above))]
	for best.left != nil {
		best = best.left
	}
	return best
}

func (s *freeSet) insert(n *node) {
	class := classOf(n.size)
	n.class = uint16(class)
	link := &s.roots[class]
	if *link == nil {
		*link = n
		s.words[class/64] |= 1 << (class % 64)
		s.summary |= 1 << (class / 64)
		return
	}
	var parent *node
	for *link != nil {
		if parent = *link; n.before(parent) {
			link = &parent.left
		} else {
			link = &parent.right
		}
	}
	*link, n.parent = n, parent
	for n.parent != nil && n.priority > n.parent.priority {
		s.lift(n)
	}
}

// remove takes n out and clears its tree links, as insert expects them.
func (s *freeSet) remove(n *node) {
	for n.left != nil && n.right != nil {
		if n.left.priority > n.right.priority {
			s.lift(n.left)
		} else {
			s.lift(n.right)
		}
	}
	child := n.left
	if child == nil {
		child = n.right
	}
	*s.linkTo(n) = child
	if child != nil {
		child.parent, n.left, n.right = n.parent, nil, nil
	} else if n.parent == nil {
		word := n.class / 64
		if s.words[word] &^= 1 << (n.class % 64); s.words[word] == 0 {
			s.summary &^= 1 << word
		}
	}
	n.parent = nil
}

// linkTo returns the pointer through which the tree reaches n.
func (s *freeSet) linkTo(n *node) **node {
	switch p := n.parent; {
	case p == nil:
		return &s.roots[n.class]
	case p.left == n:
		return &p.left
	default:
		return &p.right
	}
}

// lift rotates n above its parent.
func (s *freeSet) lift(n *node) {
	p := n.parent
	*s.linkTo(p) = n
	var moved *node
	if p.left == n {
		moved, n.right = n.right, p
		p.left = moved
	} else {
		moved, n.left = n.left, p
		p.right = moved
	}
	if moved != nil {
		moved.parent = p
	}
	n.parent, p.parent = p.parent, n
}
