package arena

import (
	"iter"

	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
)

// This file finds room at a multiple of an alignment, which is a power of two. The bytes of a free block before that
// address are its padding. The results depend on a segment's address only if the alignment does not divide that address.

func (b *Block[B, S]) holds(size, alignment device.Size) bool {
	return b.size-sizes.Padding(b.addr, alignment) >= size
}

// AlignedFit returns a free block that has size bytes after its padding, or nil. The bounds are as
// for [Arena.FirstFit], and apply only to a size pool that is indexed for first fit.
func (a *Arena[B, S]) AlignedFit(pool sizes.Pool, size, alignment, alone, shared device.Size) *Block[B, S] {
	if a.usesFirstFit(pool) {
		return a.firstFit.findAligned(size, alignment, alone, shared)
	}
	return a.bestFit[pool].findAligned(size, alignment)
}

func (x *firstFitIndex[B, S]) findAligned(size, alignment, alone, shared device.Size) *Block[B, S] {
	for slot := x.largest.Next(0, size); slot >= 0; slot = x.largest.Next(slot+1, size) {
		s := x.slots[slot]
		if s.exceeds(alone, shared) {
			continue
		}
		for hole := s.holes; hole != nil; hole = hole.right {
			if hole.holds(size, alignment) {
				return hole
			}
		}
	}
	return nil
}

// findAligned tries the best fit, and then the smallest block that is large enough at any address. It looks at the
// blocks between those two only as a last resort, because each earlier request may have left its padding among them.
func (x *bestFitIndex[B, S]) findAligned(size, alignment device.Size) *Block[B, S] {
	best := x.find(size)
	if best == nil || best.holds(size, alignment) {
		return best
	}
	padded := size + alignment - sizes.Alignment
	if b := x.find(padded); b != nil {
		return b
	}
	for _, root := range x.roots[classOf(size) : classOf(padded)+1] {
		if b := firstHolding(root, size, alignment); b != nil {
			return b
		}
	}
	return nil
}

// firstHolding searches a size class in order, whether it is a list or a treap.
func firstHolding[B, S any](root *Block[B, S], size, alignment device.Size) *Block[B, S] {
	for b := root; b != nil; b = b.right {
		if earlier := firstHolding(b.left, size, alignment); earlier != nil {
			return earlier
		}
		if b.holds(size, alignment) {
			return b
		}
	}
	return nil
}

// SplitPadding makes the first bytes of the free block b a free block of their own, and returns the rest. The
// two are neighbours, so the caller must pass the rest to [Arena.Take] at once. The change is in addition to Take's.
func (a *Arena[B, S]) SplitPadding(b *Block[B, S], padding device.Size) (*Block[B, S], Fragments) {
	s := b.segment
	if padding == 0 {
		return b, Fragments{}
	}
	a.Take(b, padding, 0)
	s.inUse--
	b.free = true
	if s.bestFit != nil {
		s.bestFit.insert(b)
	} else if b.isHole() {
		a.firstFit.extend(b)
	}
	change := Fragments{Blocks: 1}
	if s.inUse == 0 { // In a segment that is in use, the padding's bytes count already.
		change.Bytes = padding
	}
	return b.next, change
}

// AlignedFits yields each hole that has size bytes after its padding, lowest first, with the address after the padding.
func (r *Range[B, S]) AlignedFits(size, alignment device.Size) iter.Seq2[*Block[B, S], device.Ptr] {
	return func(yield func(*Block[B, S], device.Ptr) bool) {
		for hole := r.FirstFit(size); hole != nil; hole = r.NextFit(hole, size) {
			if hole.holds(size, alignment) && !yield(hole, hole.addr.Add(sizes.Padding(hole.addr, alignment))) {
				return
			}
		}
	}
}
