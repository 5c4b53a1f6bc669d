// Package arena divides the segments of one heap into blocks.
//
// A segment is a doubly linked list of blocks in the order of their addresses. Each block is
// either in use or free, and two free blocks are never neighbours. [Arena.Take] splits a free
// block and puts its front in use; [Arena.Coalesce] frees a block and joins it with its free
// neighbours. A segment that is one free block is idle.
//
// The free blocks are indexed in one of two ways:
//
//	best fit    the smallest block that is large enough (bestfit.go). Small blocks always use it.
//	first fit   the lowest block in the oldest segment that is large enough (firstfit.go)
//
// A [Range] is divided in the same way, and has an index of its own (range.go). No order depends on
// the addresses of the segments, so the same calls give the same placement on every device.
//
// An arena knows nothing of streams, statistics or devices, and has no lock. Its owner keeps
// what it knows of each block and segment in their Data fields, whose types are B and S.
package arena

import (
	"iter"
	"slices"

	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
)

// Block is a part of a segment. The arena recycles the structure once the block has been joined
// with a neighbour, and never touches Data, so a counter in Data can tell its uses apart.
type Block[B, S any] struct {
	// What a search or a neighbour reads comes first, so that it shares a cache line.
	size        device.Size
	left, right *Block[B, S] // These link a free block into its index.
	sizeClass   sizeClass    // It is set while the block is in a best-fit index.
	inTreap     bool
	free        bool
	longLived   bool         // The block counts in its segment's longLived.
	prev, next  *Block[B, S] // These are the neighbours in the segment.
	segment     *Segment[B, S]
	addr        device.Ptr

	Data B
}

// Addr returns the block's address.
func (b *Block[B, S]) Addr() device.Ptr { return b.addr }

// Size returns the block's size, which may exceed the size that was asked for.
func (b *Block[B, S]) Size() device.Size { return b.size }

// Free reports whether the block is free.
func (b *Block[B, S]) Free() bool { return b.free }

// Next returns the block after b, or nil if b is the last.
func (b *Block[B, S]) Next() *Block[B, S] { return b.next }

// Segment returns the segment that the block is in.
func (b *Block[B, S]) Segment() *Segment[B, S] { return b.segment }

// Segment is a range of addresses that is divided into blocks.
type Segment[B, S any] struct {
	size      device.Size
	bestFit   *bestFitIndex[B, S] // This has the segment's free blocks. It is nil if they are indexed for first fit.
	pool      sizes.Pool
	withheld  bool
	inUse     int32        // This counts the blocks that are in use.
	longLived int32        // This counts those of them that are expected to live long.
	slot      int32        // This is its place in a first-fit index.
	holes     *Block[B, S] // These are its free blocks in a first-fit index.
	waste     device.Size  // See Arena.Waste.
	id        uint64
	first     *Block[B, S]

	Data S
}

// SizePool returns the size pool that the segment serves.
func (s *Segment[B, S]) SizePool() sizes.Pool { return s.pool }

// InUse returns how many of the segment's blocks are in use.
func (s *Segment[B, S]) InUse() int { return int(s.inUse) }

// Withheld reports whether [Arena.Withhold] has been called for the segment.
func (s *Segment[B, S]) Withheld() bool { return s.withheld }

// First returns the block at the segment's lowest address, or nil after [Arena.Remove].
func (s *Segment[B, S]) First() *Block[B, S] { return s.first }

// Blocks yields the segment's blocks in the order of their addresses.
func (s *Segment[B, S]) Blocks() iter.Seq[*Block[B, S]] {
	return func(yield func(*Block[B, S]) bool) {
		for b := s.first; b != nil; b = b.next {
			if !yield(b) {
				return
			}
		}
	}
}

// Arena holds segments. The zero Arena is empty, and indexes all its free blocks for best fit.
type Arena[B, S any] struct {
	// UseFirstFit has large blocks indexed for first fit. It must be set before the first segment is added.
	UseFirstFit bool

	bestFit  [sizes.Pools]*bestFitIndex[B, S] // Each is made with its first segment, because it takes 8 KiB.
	firstFit firstFitIndex[B, S]
	// withheld has the free blocks of withheld segments. It is never searched, and so spares the other code a special case.
	withheld *bestFitIndex[B, S]
	waste    device.Size
	spare    *Block[B, S] // These are unused structures, linked by next.
}

// Add takes in a new segment as one free block. Its id must be higher for a newer segment.
// The arena sets every field of s but Data.
func (a *Arena[B, S]) Add(s *Segment[B, S], id uint64, addr device.Ptr, size device.Size, pool sizes.Pool) {
	a.initSegment(s, id, addr, size, pool)
	a.attach(s)
}

// initSegment makes a segment one free block, which is in no index.
func (a *Arena[B, S]) initSegment(s *Segment[B, S], id uint64, addr device.Ptr, size device.Size, pool sizes.Pool) {
	if a.spare == nil {
		a.addSlab()
	}
	b := a.newBlock()
	b.addr, b.size, b.segment = addr, size, s
	b.prev, b.next = nil, nil
	*s = Segment[B, S]{id: id, size: size, pool: pool, first: b, Data: s.Data}
}

// Remove gives up an idle segment.
func (a *Arena[B, S]) Remove(s *Segment[B, S]) {
	a.detach(s)
	a.recycle(s.first)
	s.first = nil
}

// MoveTo hands a segment, with all its blocks, to another arena. First fit takes it for that arena's newest.
func (a *Arena[B, S]) MoveTo(to *Arena[B, S], s *Segment[B, S]) {
	a.detach(s)
	to.attach(s)
	for range s.Blocks() { // An arena that only ever received structures would collect spare ones without end.
		to.dropSpare()
	}
}

// Clear empties an arena that has no segments. Its spare structures share slabs with
// those that have moved to other arenas, so they must not keep each other alive.
func (a *Arena[B, S]) Clear() {
	for a.spare != nil {
		a.dropSpare()
	}
	*a = Arena[B, S]{}
}

func (a *Arena[B, S]) dropSpare() {
	if a.spare != nil {
		b := a.newBlock()
		b.prev, b.next, b.segment = nil, nil, nil
	}
}

// Withhold keeps every search from finding the segment's free blocks, now and later.
func (a *Arena[B, S]) Withhold(s *Segment[B, S]) {
	a.detach(s)
	s.withheld = true
	a.attach(s)
}

// attach chooses the index for a segment's free blocks, and puts them in it.
func (a *Arena[B, S]) attach(s *Segment[B, S]) {
	a.waste += s.waste
	if !s.withheld && a.usesFirstFit(s.pool) {
		s.bestFit = nil
		a.firstFit.addSegment(s)
		return
	}
	index := &a.bestFit[s.pool]
	if s.withheld {
		index = &a.withheld
	}
	if *index == nil {
		*index = new(bestFitIndex[B, S])
	}
	s.bestFit = *index
	for b := range s.Blocks() {
		if b.free {
			s.bestFit.insert(b)
		}
	}
}

func (a *Arena[B, S]) detach(s *Segment[B, S]) {
	a.waste -= s.waste
	if s.bestFit == nil {
		a.firstFit.removeSegment(s)
		return
	}
	for b := range s.Blocks() {
		if b.free {
			s.bestFit.remove(b)
		}
	}
}

func (a *Arena[B, S]) usesFirstFit(pool sizes.Pool) bool { return pool == sizes.Large && a.UseFirstFit }

// BestFit returns the smallest free block of at least size bytes in a size pool that is indexed for best fit, or nil.
func (a *Arena[B, S]) BestFit(pool sizes.Pool, size device.Size) *Block[B, S] {
	return a.bestFit[pool%sizes.Pools].find(size)
}

// Smallest is BestFit for any size pool. Among blocks that are indexed for first fit, it looks at every one that is large enough.
func (a *Arena[B, S]) Smallest(pool sizes.Pool, size device.Size) *Block[B, S] {
	if a.usesFirstFit(pool) {
		return a.firstFit.findSmallest(size)
	}
	return a.BestFit(pool, size)
}

// FirstFit returns the first free large block of at least size bytes, or nil. It passes over the
// segments that are larger than a bound: shared for those that hold a long-lived block already,
// and alone for the others. The arena must have UseFirstFit set.
func (a *Arena[B, S]) FirstFit(size, alone, shared device.Size) *Block[B, S] {
	return a.firstFit.findFirst(size, alone, shared)
}

// blocksPerSlab is how many structures are made at a time, so that few splits allocate. That many fill a page of
// 4 KiB. A processor prefetches within a page, so two arenas whose blocks shared one would slow each other fourfold.
const blocksPerSlab = 32

// newBlock returns a structure that is marked free and is in no index. There must be a spare one.
func (a *Arena[B, S]) newBlock() *Block[B, S] {
	b := a.spare
	a.spare = b.next
	return b
}

func (a *Arena[B, S]) addSlab() {
	slab := slices.Grow([]Block[B, S](nil), blocksPerSlab)
	slab = slab[:cap(slab)] // The runtime has rounded the size up, and that room holds blocks too.
	for i := len(slab) - 1; i >= 0; i-- {
		slab[i].free = true
		a.recycle(&slab[i])
	}
}

func (a *Arena[B, S]) recycle(b *Block[B, S]) {
	b.next = a.spare
	a.spare = b
}
