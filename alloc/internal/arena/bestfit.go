package arena

import (
	"math/bits"

	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
)

// There is a size class for each size up to 32 KiB, and then there are 32 for each doubling, which
// leaves most classes with one block or none. The last class takes everything from about 32 TiB up.
const (
	classBits  = 5
	classWords = 16
	classCount = 64 * classWords
)

// longestList is how far a walk along a class's list may go before the class becomes a treap.
// A list is the faster of the two for the few blocks that real workloads put in one class.
const longestList = 48

// sizeClass is a range of sizes. Code indexes by sizeClass%classCount, which spares a bounds check.
type sizeClass uint16

func classOf(size device.Size) sizeClass {
	units := uint64(size) >> sizes.AlignmentBits
	shift := uint64(bits.Len64(units|1<<classBits)-classBits-1) % 64
	return sizeClass(min(shift<<classBits+units>>shift, classCount-1))
}

// bestFitIndex is a two-level segregated fit (TLSF) whose classes are sorted, so that it gives the
// exact best fit. Two levels of bitmaps find the next class that is not empty.
//
// A class is a sorted list, linked by right. A crowded class is a treap until it has
// emptied, so that ten thousand free blocks of one size cost only a logarithm.
type bestFitIndex[B, S any] struct {
	summary uint64 // Bit i is set if words[i] may have a bit set. A search clears the bits that are stale.
	words   [classWords]uint64
	roots   [classCount]*Block[B, S]
}

// before is the order of the index: by size, then newer segment first, then by address.
// The newer segment wins because that reproduces every recording of PyTorch's allocator.
func (b *Block[B, S]) before(other *Block[B, S]) bool {
	if b.size != other.size {
		return b.size < other.size
	}
	if b.segment != other.segment {
		return b.segment.id > other.segment.id
	}
	return b.addr < other.addr
}

// find returns the first block of at least size bytes, or nil. A nil index is empty.
func (x *bestFitIndex[B, S]) find(size device.Size) *Block[B, S] {
	if x == nil {
		return nil
	}
	class := uint(classOf(size)) % classCount
	if root := x.roots[class]; root != nil {
		if root.size >= size && root.left == nil {
			return root
		}
		if b := findInClass(&x.roots[class], size); b != nil {
			return b
		}
	}

	word := class / 64
	higher := x.words[word] & (^uint64(1) << (class % 64))
	for higher == 0 {
		laterWords := x.summary & (^uint64(1) << word)
		if laterWords == 0 {
			return nil
		}
		word = uint(bits.TrailingZeros64(laterWords)) % classWords
		higher = x.words[word]
		if higher == 0 {
			x.summary &^= 1 << word
		}
	}
	best := x.roots[(word*64+uint(bits.TrailingZeros64(higher)))%classCount]
	for best.left != nil {
		best = best.left
	}
	return best
}

// findInClass searches a list or a treap. One loop serves both, because a sorted list is a search tree with no left links.
func findInClass[B, S any](root **Block[B, S], size device.Size) (best *Block[B, S]) {
	steps := 0
	for b := *root; b != nil; steps++ {
		if b.size >= size {
			best = b
			b = b.left
		} else {
			b = b.right
		}
	}
	if steps > longestList {
		treeify(root)
	}
	return best
}

// insert expects b to have no links, which is how remove leaves it.
func (x *bestFitIndex[B, S]) insert(b *Block[B, S]) {
	b.sizeClass = classOf(b.size)
	class := uint(b.sizeClass) % classCount
	if x.roots[class] != nil {
		insertInClass(&x.roots[class], b)
		return
	}
	x.roots[class] = b
	x.words[class/64] |= 1 << (class % 64)
	x.summary |= 1 << (class / 64)
}

func insertInClass[B, S any](root **Block[B, S], b *Block[B, S]) {
	link := root
	for steps := 0; !(*root).inTreap && steps < longestList; steps++ {
		if *link == nil || b.before(*link) {
			b.right = *link
			*link = b
			return
		}
		link = &(*link).right
	}
	treeify(root)
	treapInsert(root, b)
}

func (x *bestFitIndex[B, S]) remove(b *Block[B, S]) {
	class := uint(b.sizeClass) % classCount
	if x.roots[class] != b || b.left != nil || b.right != nil {
		removeFromClass(&x.roots[class], b)
		return
	}
	b.inTreap = false
	x.roots[class] = nil
	x.words[class/64] &^= 1 << (class % 64)
}

func removeFromClass[B, S any](root **Block[B, S], b *Block[B, S]) {
	link := root
	for steps := 0; !b.inTreap && steps < longestList; steps++ {
		if *link == b {
			*link = b.right
			b.right = nil
			return
		}
		link = &(*link).right
	}
	treeify(root)
	treapDelete(root, b)
}
