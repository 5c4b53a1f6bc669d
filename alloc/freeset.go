package alloc

import (
	"math/bits"

	"github.com/segalloc/segalloc/device"
)

// Size classes: one for each size up to 64 alignment units, then 32 for each
// doubling. The last class takes everything from about 32 TiB up.
const (
	classBits  = 5
	classWords = 16
	classCount = 64 * classWords
)

// class is a range of sizes. Indexing by class%classCount spares a bounds check.
type class uint16

func classOf(size device.Size) class {
	units := uint64(size) >> alignmentBits
	shift := uint64(bits.Len64(units|1<<classBits)-classBits-1) % 64
	return class(min(shift<<classBits+units>>shift, classCount-1))
}

// freeSet holds free nodes in best-fit order: by size, then newer segment, then address.
// None of the three may change while a node is in it.
//
// A two-level bitmap finds the next class that is not empty. A class is a sorted list,
// linked by right, and most hold one node or none. Once a walk along it has been too
// long, it is a treap until it empties, so ten thousand equal holes cost only a logarithm.
type freeSet struct {
	summary uint64 // bit i is set if words[i] is not zero; a search clears it once it is
	words   [classWords]uint64
	roots   [classCount]*node
}

const longestWalk = 48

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
	c := uint(classOf(size)) % classCount
	if n := s.roots[c]; n != nil {
		if n.size >= size && n.left == nil {
			return n
		}
		if n = fitAmong(&s.roots[c], size); n != nil {
			return n
		}
	}

	word := c / 64
	above := s.words[word] & (^uint64(1) << (c % 64))
	for above == 0 {
		later := s.summary & (^uint64(1) << word)
		if later == 0 {
			return nil
		}
		word = uint(bits.TrailingZeros64(later)) % classWords
		if above = s.words[word]; above == 0 {
			s.summary &^= 1 << word
		}
	}
	best := s.roots[(word*64+uint(bits.TrailingZeros64(above)))%classCount]
	for best.left != nil {
		best = best.left
	}
	return best
}

// fitAmong is bestFit within a class. A list is a search tree too.
func fitAmong(root **node, size device.Size) (best *node) {
	steps := 0
	for n := *root; n != nil; steps++ {
		if n.size >= size {
			best, n = n, n.left
		} else {
			n = n.right
		}
	}
	if steps > longestWalk {
		plant(root)
	}
	return best
}

// A call costs a hit as much as the usual insertion or removal, that of a node alone in its
// class. So insertAlone and removeAlone are small enough to be inlined, and hits try them first.

// insert expects n to have no links, as remove leaves it.
func (s *freeSet) insert(n *node) {
	if n.class = classOf(n.size); s.insertAlone(n) {
		return
	}
	root := &s.roots[n.class%classCount]
	link, next := root, *root
	for steps := 0; !next.planted && steps < longestWalk; steps++ {
		if n.before(next) {
			*link, n.right = n, next
			return
		}
		if link, next = &next.right, next.right; next == nil {
			*link = n
			return
		}
	}
	plant(root)
	graft(root, n)
}

// insertAlone inserts n, whose class is set, and reports true, if that class is empty.
func (s *freeSet) insertAlone(n *node) bool {
	c := uint(n.class) % classCount
	if s.roots[c] != nil {
		return false
	}
	s.roots[c] = n
	s.words[c/64] |= 1 << (c % 64)
	s.summary |= 1 << (c / 64)
	return true
}

func (s *freeSet) remove(n *node) {
	if s.removeAlone(n) {
		return
	}
	root := &s.roots[n.class%classCount]
	for link, steps := root, 0; !n.planted && steps < longestWalk; link, steps = &(*link).right, steps+1 {
		if *link == n {
			*link, n.right = n.right, nil
			return
		}
	}
	plant(root)
	prune(root, n)
}

// removeAlone removes n, and reports true, if it is all of its class.
func (s *freeSet) removeAlone(n *node) bool {
	c := uint(n.class) % classCount
	if s.roots[c] != n || n.left != n.right {
		return false
	}
	s.roots[c], n.planted = nil, false
	s.words[c/64] &^= 1 << (c % 64)
	return true
}
