package policy

import (
	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
)

// Placer chooses the segments that one heap's large blocks may go in. The heap's lock guards it.
//
// Memory is lost when a block that is alive at the program's peak pins a segment much larger than
// itself, because the rest of that segment can then be neither released nor used for a larger
// block. Driver calls are wasted when a block is refused a segment that it would soon have left. So
// the placer bounds the segment by the sizes and lifetimes of the earlier blocks from the request's site.
//
// A site is the pattern of allocations and frees in the heap's last 32 calls. It stands in for a
// call stack: it costs a shift, and it stays the same when the shapes of tensors change.
type Placer struct {
	params      params
	segmentUnit device.Size // Every segment is a multiple of this size.
	noSplit     bool

	calls uint32 // Each bit is one call, the newest lowest: 1 for an allocation, and 0 for a free.
	// clock is the bytes that the heap has allocated so far, by which lifetimes are measured.
	clock device.Size
	peak  device.Size // This is the most that has been allocated in the heap.
	sites *[1 << siteBits]site

	budget PlacerBudget
	// These follow from the budget and the peak. They are kept because every large request needs them.
	nearLimit  bool // The placer then places as tight does, and ignores its sites.
	slopShift  uint8
	allowance  device.Size
	shortLife  uint32      // A block is short-lived if its site's life is below this.
	shared     device.Size // Blocks below this size share a segment of about this size.
	snugShared device.Size // Once the heap has turned to pages, blocks may still share segments up to this size.
}

const (
	// siteBits gives 4,096 sites in 32 KiB. One step of a model makes some hundreds of distinct patterns.
	siteBits = 12
	// scaleShift scales the sizes in a site and in an AllocRecord, so that each fits in 32 bits.
	scaleShift = 16
	// hashMultiplier is 2^64 divided by the golden ratio, as in Fibonacci hashing.
	hashMultiplier = 0x9e3779b97f4a7c15
)

// site is what is known of the blocks that one site has freed. Sites whose hashes collide share an entry.
type site struct {
	largest uint32 // This is the largest block. It is 0 until one has been freed.
	life    uint32 // This is the most bytes that the heap allocated while one of the blocks lived.
}

func scaleDown(size device.Size) uint32 { return uint32(min(size>>scaleShift, 1<<31)) }
func scaleUp(units uint32) device.Size  { return device.Size(units) << scaleShift }

// AllocRecord is what the placer must be told again when a block is freed. The zero AllocRecord teaches it nothing.
type AllocRecord struct {
	clock uint32
	site  uint16
	known bool
}

// Bounds restricts the size of the segment that a large block may go in.
type Bounds struct {
	// Uncharged is the largest segment that the block may have to itself for nothing. A larger one is charged to the allowance.
	Uncharged device.Size
	// Largest is the largest segment that the block may be in at all, beside whatever other blocks. It is at least Uncharged.
	Largest device.Size
	// ShortLived says that the block is expected to be freed before it matters what it pins.
	ShortLived bool
}

// SetBudget passes on a change in the budget.
func (p *Placer) SetBudget(budget PlacerBudget) {
	if !p.learns() || budget.MayPage {
		budget.AllowanceFraction = 0
	}
	p.budget = budget
	p.allowance = partOf(p.peak, budget.AllowanceFraction)
	p.shortLife = scaleDown(p.allowance * shortLifeFactor)
	p.nearLimit = budget.Headroom < p.peak/nearLimitDivisor || budget.MayPage && limitInReach(budget.Headroom, p.peak)
	inForce := p.params
	if p.nearLimit {
		inForce = tightParams
	}
	p.snugShared = 0
	if inForce.hasAllowance {
		p.snugShared = max(startSegment, p.peak/inForce.sharedDivisor)
	}
	p.slopShift = inForce.slopShift
	if !p.noSplit && p.params.sharedDivisor != 0 {
		p.shared = max(inForce.sharedSegment, p.peak/inForce.sharedDivisor)
		if budget.Growing && inForce.hasAllowance {
			p.shared = max(p.shared, min(startSegment, p.peak/startDivisor))
		}
	}
}

// learns reports whether the placer keeps sites. They are of no use without an allowance, or if blocks cannot share a segment.
func (p *Placer) learns() bool { return p.params.hasAllowance && !p.noSplit }

func (p *Placer) siteIndex() uint16 {
	return uint16(uint64(p.calls) * hashMultiplier >> (64 - siteBits))
}

// Bounds returns the bounds for the heap's next request. The caller gives the bytes in the heap's live and pending blocks.
func (p *Placer) Bounds(size, active device.Size) Bounds {
	var s site
	if p.sites != nil && !p.nearLimit && !p.budget.MayPage {
		s = p.sites[p.siteIndex()%(1<<siteBits)]
	}
	pin := min(size, sizes.MaxRequest/pinFactor)*pinFactor + p.allowance*pinAllowances
	pin = min(pin, size+p.budget.Headroom/pinHeadroomDivisor)
	pin = max(pin, p.largestFitting(size))

	// The site's largest block has needed a segment of its size, so a smaller one costs nothing there.
	uncharged := p.largestFitting(max(size, scaleUp(s.largest)))
	shortLived := s.largest != 0 && s.life < p.shortLife
	if shortLived { // What the block pins is not needed while the heap stays that far below its peak and allowance.
		liveAtEnd := active + size + scaleUp(s.life)/survivorDivisor
		uncharged += max(p.peak+p.allowance-liveAtEnd, 0)
	}
	return Bounds{Uncharged: min(uncharged, pin), Largest: pin, ShortLived: shortLived}
}

// Affordable returns the largest segment that a block may have to itself if no uncharged one is free. The bytes beyond
// the uncharged size are waste, which the allowance pays for. The caller gives the waste of the heap's live blocks.
func (p *Placer) Affordable(l Bounds, waste device.Size) device.Size {
	return min(l.Uncharged+max(p.allowance-waste, 0), l.Largest)
}

// BacklogTooLarge reports whether the heap's backlog is worth waiting for, because with it a new
// block would take the heap past its own peak and allowance. The caller gives the bytes in live blocks and in pending ones.
func (p *Placer) BacklogTooLarge(size, live, pending device.Size) bool {
	return pending > toleratedBacklog && size+live+pending > p.peak+p.allowance
}

// AwaitedBacklogTooLarge reports whether pending frees are worth waiting for before any block is placed, if the heap's stream has waited for their work.
func (p *Placer) AwaitedBacklogTooLarge(pending device.Size) bool {
	return pending > max(toleratedBacklog, p.peak/awaitedBacklogDivisor)
}

// SharedSize returns the size of a segment that several blocks share.
func (p *Placer) SharedSize() device.Size { return p.shared }

// Snug returns the largest whole segment that a block may be in once its heap has turned to pages.
func (p *Placer) Snug(size device.Size) device.Size { return max(p.snugShared, size) + p.segmentUnit }

// largestFitting returns the largest segment that wastes little when a block of the given size has it alone.
func (p *Placer) largestFitting(size device.Size) device.Size {
	return max(p.shared, size+size>>(p.slopShift%64)) + p.segmentUnit
}

// NextRecord returns the AllocRecord of the next block, which is large. With that block, the heap has so many bytes in live blocks.
func (p *Placer) NextRecord(size, live device.Size) AllocRecord {
	p.RaisePeak(live)
	return AllocRecord{uint32((p.clock + size) >> scaleShift), p.siteIndex(), true}
}

// RaisePeak records that the heap has so many bytes in live blocks.
func (p *Placer) RaisePeak(live device.Size) {
	if live > p.peak {
		p.peak = live
		p.SetBudget(p.budget)
	}
}

// Allocated records an allocation of any size.
func (p *Placer) Allocated(size device.Size) {
	p.clock += size
	p.calls = p.calls<<1 | 1
}

// Freed records the free of a block of any size.
func (p *Placer) Freed(size device.Size, birth AllocRecord) {
	p.calls <<= 1
	if size > sizes.LargestSmall && birth.known {
		p.learn(size, birth)
	}
}

func (p *Placer) learn(size device.Size, birth AllocRecord) {
	if p.sites == nil {
		if !p.learns() {
			return
		}
		p.sites = new([1 << siteBits]site)
	}
	s := &p.sites[birth.site%(1<<siteBits)]
	s.largest = max(s.largest, scaleDown(size))
	s.life = max(s.life, uint32(p.clock>>scaleShift)-birth.clock)
}
