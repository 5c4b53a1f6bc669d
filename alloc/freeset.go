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
	summary uint64 // bit i: words[i] is not zero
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
	if above == 0 {
		later := s.summary & (^uint64(1) << word)
		if later == 0 {
			return nil
		}
		word = uint(bits.TrailingZeros64(later)) % classWords
		above = s.words[word]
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

// insert expects n.left to be nil, and n.planted false, as remove leaves them.
func (s *freeSet) insert(n *node) {
	n.class = classOf(n.size)
	c := uint(n.class) % classCount
	s.words[c/64] |= 1 << (c % 64)
	s.summary |= 1 << (c / 64)
	link := &s.roots[c]
	next := *link
	for steps := 0; next != nil; steps++ {
		if next.planted || steps == longestWalk {
			plant(&s.roots[c])
			graft(&s.roots[c], n)
			return
		}
		if n.before(next) {
			break
		}
		link = &next.right
		next = *link
	}
	*link, n.right = n, next
}

func (s *freeSet) remove(n *node) {
	c := uint(n.class) % classCount
	root := &s.roots[c]
	if *root == n && !n.planted {
		*root = n.right
	} else {
		removeAmong(root, n)
	}
	// Whether the class and its word are now empty is hard to predict, so there is no branch.
	var empty uint64
	if *root == nil {
		empty = 1
	}
	word := s.words[c/64] &^ (empty << (c % 64))
	s.words[c/64] = word
	s.summary &^= (^word & (word - 1)) >> 63 << (c / 64)
}

func removeAmong(root **node, n *node) {
	link := root
	for steps := 0; !n.planted && steps < longestWalk; steps++ {
		if link = &(*link).right; *link == n {
			*link = n.right
			return
		}
	}
	plant(root)
	prune(root, n)
}
