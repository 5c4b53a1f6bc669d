package policy

import (
	"math/bits"

	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
)

// Paging is the decisions for a pool's large blocks once they go in pages. The zero Paging is that of a pool that stays whole.
//
// Larger pages take fewer driver calls. Smaller pages waste less, because a page that a block
// has only a part of cannot be used elsewhere. There is about one such page for each hole between blocks.
type Paging struct {
	// holeDivisor bounds the waste: a page for each hole adds up to at most the peak over holeDivisor.
	holeDivisor  device.Size
	hasAllowance bool
}

func (Paging) Merge() device.Size { return mergeFactor }

// Enabled reports whether the pool may use pages at all.
func (p Paging) Enabled() bool { return p.holeDivisor != 0 }

// PageSizes returns the size of a new page, and the largest idle page that is worth mapping again. Both are powers of two.
// The caller gives the size of the request, and the most holes that the pool's ranges may be expected to have.
func (p Paging) PageSizes(u Usage, request device.Size, holes int) (fresh, reused device.Size) {
	peak, count := max(u.Peak, request), device.Size(max(holes, 1))
	fresh = min(max(commonPage, peak/pagesPerPeak), peak/p.holeDivisor/count)
	affordable := u.Headroom / headroomPerHole / count
	fresh = max(min(fresh, affordable), peak/mostPages)
	return pageOf(fresh), pageOf(max(fresh, min(fresh*reuseFactor, affordable)))
}

// pageOf returns the largest page that is no larger than a size, or else the smallest.
func pageOf(size device.Size) device.Size {
	return 1 << (bits.Len64(uint64(max(size, sizes.SegmentUnit))) - 1)
}

// target returns the peak and the allowance for pages.
func (p Paging) target(b Budget, u Usage) device.Size {
	if !p.hasAllowance {
		return u.Peak
	}
	return u.Peak + partOf(u.Peak, min(b.pageFraction, affordable(u)))
}

// Unused returns how many bytes of new pages are better than idle ones, because the reserved bytes then stay within the peak and the allowance.
func (p Paging) Unused(b Budget, u Usage) device.Size { return min(p.target(b, u)-u.Reserved, u.Room) }

// Ceiling returns how much may be reserved before idle memory is released for a new page.
func (p Paging) Ceiling(b Budget, u Usage) device.Size {
	return max(b.Ceiling(u, false), p.target(b, u))
}

// BeforePlacing returns whether to complete pending frees before a block is given pages. The plan names no segment.
func (p Paging) BeforePlacing(m Miss) Plan {
	inUse := m.Usage.Reserved - m.Surplus.Bytes()
	return Plan{OverBudget: inUse+m.Size > p.Ceiling(m.Budget, m.Usage), AwaitBacklog: m.BacklogTooLarge}
}

// BeforeNewPage returns what to release before a page of the given size is made. Idle small segments stay while they
// are a small part of the peak, because each would take two driver calls to release and to map again.
func (p Paging) BeforeNewPage(m Miss, size device.Size) Plan {
	excess := m.Usage.Reserved + size - p.Ceiling(m.Budget, m.Usage)
	keepSmall := m.Surplus.smallBytes < m.Usage.Peak/keptSmallDivisor
	return m.Surplus.Shed(excess, func(s Idle) bool { return !(keepSmall && s.SizePool == sizes.Small) && m.Usable(s) })
}

// showsFragmentation reports whether a heap of whole segments should turn to pages, given what it would have to do otherwise:
// release large segments that could not serve the request, or add a segment while its others have much room that is unused.
func showsFragmentation(m Miss, otherwise Plan) bool {
	for _, s := range otherwise.Release {
		if s.SizePool == sizes.Large {
			return true
		}
	}
	return m.Fragments > max(toleratedFragments, m.Usage.Peak/fragmentDivisor)
}
