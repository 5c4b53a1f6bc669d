package alloc

import (
	"fmt"

	"github.com/segalloc/segalloc/alloc/internal/label"
	"github.com/segalloc/segalloc/alloc/internal/reentry"
	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
)

// AllocAligned is [Allocator.Alloc] for a block whose address is a multiple of alignment, which is a power of two.
// The bytes that are skipped to reach that address stay free for other blocks, and [Allocator.Resize] keeps the alignment.
//
// Placement depends on addresses only if the alignment exceeds the device's granularity, in pinned host memory,
// or with a [PoolSource]. A [Lockstep] or [NoSplit] pool refuses such an alignment with [ErrInvalid].
// Any other pool gives such a block more than 1 MiB, and maps a whole segment for it larger by up to the alignment.
// A history does not record alignments, so a replay places the block as an ordinary one.
func (a *Allocator) AllocAligned(size, alignment device.Size, s *Stream) (Block, error) {
	return a.defaultPool.AllocAligned(size, alignment, s)
}

// AllocAligned is [Allocator.AllocAligned] in this pool.
func (p *Pool) AllocAligned(size, alignment device.Size, s *Stream) (Block, error) {
	if err := checkAlignment(alignment); err != nil {
		return Block{}, err
	}
	return p.allocateLabelled(size, alignment, s, nil)
}

func checkAlignment(alignment device.Size) error {
	if alignment <= 0 || alignment&(alignment-1) != 0 || alignment >= sizes.MaxRequest {
		return fmt.Errorf("alloc: %w: alignment %d is not a power of two below 2^60", ErrInvalid, alignment)
	}
	return nil
}

// allocateAligned is allocate for any alignment. It is apart so that an ordinary hit pays nothing for alignments.
func (p *Pool) allocateAligned(size, alignment device.Size, s *Stream, l *label.Label) (Block, error) {
	if alignment <= sizes.Alignment {
		return p.allocate(size, s, l)
	}
	a := p.alloc
	if s == nil {
		s = a.defaultStream
	}
	h := s.heapIn(p)
	if h == nil || size <= 0 || size >= sizes.MaxRequest || !p.canAlign(alignment) || a.callbacks.Inside(reentry.Subscriber) {
		return p.allocateSlowly(size, alignment, s, l)
	}
	r := request{alloc: a, pool: p, stream: s, heap: h, tuning: &untuned, size: size, alignment: alignment, meta: l.Meta(nil)}
	r.round(size)
	served := false
	a.freeOnPanic(&r.block, func() {
		h.update(func() { served = !h.needsSlowPath(s, r.rounded.SizePool) && r.take(h, r.byPolicy(h)) })
	})
	if !served {
		return p.allocateSlowly(size, alignment, s, l)
	}
	return r.block, nil
}

// segmentAlignment returns the largest alignment that every segment of the pool has. A device makes no promise about pinned host memory, and a source makes none.
func (p *Pool) segmentAlignment() device.Size {
	a := p.alloc
	if a.isHost() || p.hasSource() {
		return sizes.Alignment
	}
	return a.info.Granularity & -a.info.Granularity
}

// canAlign reports whether the pool can keep its promises for a block of this alignment. Where a block must skip an unknown part of
// its segment, the ranks of a lockstep pool would differ, and other blocks would come to share the segment in a pool that does not split.
func (p *Pool) canAlign(alignment device.Size) bool {
	return alignment <= p.segmentAlignment() || !p.options.lockstep && !p.options.noSplit
}

func (p *Pool) errAlignment(alignment device.Size) error {
	return fmt.Errorf("alloc: %w: pool %q is in lockstep or does not split, so it aligns to at most %v, and not to %v",
		ErrInvalid, p.name, p.segmentAlignment(), alignment)
}

func (r *request) isAligned() bool { return r.alignment > sizes.Alignment }

// mostPadding returns how many bytes of a new whole segment may come before the first address that is aligned.
func (r *request) mostPadding() device.Size {
	return max(r.alignment-r.pool.segmentAlignment(), 0)
}

// round sets r.rounded for a block of the given size.
func (r *request) round(size device.Size) {
	padding := r.mostPadding()
	if padding > 0 && size+padding > sizes.SegmentUnit { // A small segment could be too short, so the block must be a large one.
		size = max(size, sizes.LargestSmall+1)
	}
	r.rounded = r.pool.policy.Request(size, r.tuning)
	r.rounded.LargestFit += padding
}

// alignedFirstFit is the request's counterpart of heap.firstFit. Its bounds admit the segment that a miss would map for the request.
func (r *request) alignedFirstFit(in *heap) fit {
	bounds := r.heap.bounds(r.rounded.Size + r.mostPadding())
	alone := r.heap.placer.Affordable(bounds, r.heap.arena.Waste())
	return newFit(in.arena.AlignedFit(sizes.Large, r.rounded.Size, r.alignment, alone, bounds.Largest), bounds)
}

// alignedPagedFit is the request's counterpart of heap.pagedFit.
func (r *request) alignedPagedFit(in *heap) fit {
	size := r.rounded.Size
	snug := in.placer.Snug(size)
	if b := in.arena.AlignedFit(sizes.Large, size, r.alignment, snug, snug); b != nil {
		return fit{block: b}
	}
	b := in.paged.takeBackedAligned(size, r.alignment)
	in.notePageChanges()
	return fit{block: b, taken: true}
}

// takeBackedAligned is takeBacked at a multiple of an alignment.
func (r *pageRange) takeBackedAligned(size, alignment device.Size) *block {
	r.sinceRemap++
	r.turnover += size
	tries := 0
	for hole, addr := range r.blocks.AlignedFits(size, alignment) {
		if tries == holesPerHit || tries > 0 && addr >= r.middle() {
			break
		}
		if r.table.Use(addr, addr.Add(size)) {
			return r.blocks.TakeAt(hole, addr, size)
		}
		tries++
	}
	return nil
}

// alignmentOf returns the alignment that a live block was allocated with, or the least that every block has.
func (h *heap) alignmentOf(b *block) device.Size {
	if b.Data.extras == 0 {
		return sizes.Alignment
	}
	return max(h.extras.At(b.Data.extras).alignment, sizes.Alignment)
}

// noteAlignment records the alignment of a block that has just been handed out, for Resize.
func (h *heap) noteAlignment(b *block, alignment device.Size) {
	if alignment > sizes.Alignment {
		h.extrasOf(b).alignment = alignment
	}
}
