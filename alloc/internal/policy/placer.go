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
	params
	unit    device.Size // Every segment is a multiple of this size.
	noSplit bool

	calls uint32 // Each bit is one call, the newest lowest: 1 for an allocation, and 0 for a free.
	// clock is the bytes that the heap has allocated so far, by which lifetimes are measured.
	clock device.Size
	peak  device.Size // This is the most that has been allocated in the heap.
	sites *[1 << siteBits]site

	terms Terms
	// These follow from the terms and the peak. They are kept because every large request needs them.
	allowance device.Size
	shortLife uint32      // A block is short-lived if its site's life is below this.
	shared    device.Size // Blocks below this size share a segment of about this size.
}

const (
	// siteBits gives 4,096 sites in 32 KiB. One step of a model makes some hundreds of distinct patterns.
	siteBits = 12
	// unitBits scales the sizes in a site and in a Birth, so that each fits in 32 bits.
	unitBits = 16
	// hashMultiplier is 2^64 divided by the golden ratio, as in Fibonacci hashing.
	hashMultiplier = 0x9e3779b97f4a7c15
)

// site is what is known of the blocks that one site has freed. Sites whose hashes collide share an entry.
type site struct {
	largest uint32 // This is the largest block. It is 0 until one has been freed.
	life    uint32 // This is the most bytes that the heap allocated while one of the blocks lived.
}

func toUnits(size device.Size) uint32    { return uint32(min(size>>unitBits, 1<<31)) }
func fromUnits(units uint32) device.Size { return device.Size(units) << unitBits }

// Birth is what the placer must be told again when a block is freed. The zero Birth teaches it nothing.
type Birth struct {
	clock uint32
	site  uint16
	known bool
}

// Limits bounds the size of the segment that a large block may go in.
type Limits struct {
	// Fair is the largest segment that the block may have to itself at no cost.
	Fair device.Size
	// Pin is the largest segment that the block may be in at all, beside whatever other blocks. It is at least Fair.
	Pin device.Size
	// ShortLived says that the block is expected to be freed before it matters what it pins.
	ShortLived bool
}

// SetTerms passes on a change in the budget.
func (p *Placer) SetTerms(terms Terms) {
	if !p.learns() {
		terms.Allowance = 0
	}
	p.terms = terms
	p.allowance = partOf(p.peak, terms.Allowance)
	p.shortLife = toUnits(p.allowance * shortLifeFactor)
	if !p.noSplit && p.sharedDivisor != 0 {
		p.shared = max(p.sharedSegment, p.peak/p.sharedDivisor)
	}
}

// learns reports whether the placer keeps sites. They are of no use without an allowance, or if blocks cannot share a segment.
func (p *Placer) learns() bool { return p.hasAllowance && !p.noSplit }

func (p *Placer) siteIndex() uint16 {
	return uint16(uint64(p.calls) * hashMultiplier >> (64 - siteBits))
}

// Limits returns the bounds for the heap's next request. The caller gives the bytes in the heap's live and pending blocks.
func (p *Placer) Limits(size, live device.Size) Limits {
	var s site
	if p.sites != nil {
		s = p.sites[p.siteIndex()%(1<<siteBits)]
	}
	pin := min(size, sizes.MaxRequest/pinFactor)*pinFactor + p.allowance*pinAllowances
	pin = min(pin, size+p.terms.Headroom/pinHeadroomDivisor)
	pin = max(pin, p.largestFitting(size, tightSlopShift))

	// The site's largest block has needed a segment of its size, so a smaller one costs nothing there.
	fair := p.largestFitting(max(size, fromUnits(s.largest)), p.slopShift)
	shortLived := s.largest != 0 && s.life < p.shortLife
	if shortLived { // What the block pins is not missed if the heap stays that far below its peak and allowance.
		liveAtEnd := live + size + fromUnits(s.life)/survivorDivisor
		fair += max(p.peak+p.allowance-liveAtEnd, 0)
	}
	return Limits{Fair: min(fair, pin), Pin: pin, ShortLived: shortLived}
}

// Affordable returns the largest segment that a block may have to itself if no fair one will do. The bytes beyond
// the fair size are waste, which the allowance pays for. The caller gives the waste of the heap's live blocks.
func (p *Placer) Affordable(l Limits, waste device.Size) device.Size {
	return min(l.Fair+max(p.allowance-waste, 0), l.Pin)
}

// Shared returns the size of a segment that several blocks share.
func (p *Placer) Shared() device.Size { return p.shared }

// largestFitting returns the largest segment that wastes little when a block of the given size has it alone.
func (p *Placer) largestFitting(size device.Size, slopShift uint8) device.Size {
	return max(p.shared, size+size>>(slopShift%64)) + p.unit
}

// NextBirth returns the Birth of the next block, which is large. With that block, the heap has live bytes allocated.
func (p *Placer) NextBirth(size, live device.Size) Birth {
	if live > p.peak {
		p.peak = live
		p.SetTerms(p.terms)
	}
	return Birth{uint32((p.clock + size) >> unitBits), p.siteIndex(), true}
}

// Allocated records an allocation of any size.
func (p *Placer) Allocated(size device.Size) {
	p.clock += size
	p.calls = p.calls<<1 | 1
}

// Freed records the free of a block of any size.
func (p *Placer) Freed(size device.Size, birth Birth) {
	p.calls <<= 1
	if size > sizes.LargestSmall && birth.known {
		p.learn(size, birth)
	}
}

func (p *Placer) learn(size device.Size, birth Birth) {
	if p.sites == nil {
		if !p.learns() {
			return
		}
		p.sites = new([1 << siteBits]site)
	}
	s := &p.sites[birth.site%(1<<siteBits)]
	s.largest = max(s.largest, toUnits(size))
	s.life = max(s.life, uint32(p.clock>>unitBits)-birth.clock)
}
