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
	holeDivisor device.Size
	// smallPage is as far as holes bring the pages down, unless the program is small, has many streams, or is near a limit.
	smallPage    device.Size
	hasAllowance bool
}

// Enabled reports whether the pool may use pages at all.
func (p Paging) Enabled() bool { return p.holeDivisor != 0 }

// Ranges describes the ranges of a pool.
type Ranges struct {
	Count     int
	MostHoles int         // This is the most holes that they have been seen to have together.
	Turnover  device.Size // This is the sum of all the blocks that they have been asked for.
}

// PageSize returns the size of a page for a request, which is a power of two.
func (p Paging) PageSize(u Usage, request device.Size, in Ranges) device.Size {
	peak := max(u.Peak, request)
	if limitInReach(u.Headroom, peak) {
		p = tightParams.paging
	}
	// A stream cannot fill another's holes, and pages pass between streams, so each further stream multiplies the holes that a page may meet.
	others := device.Size(max(in.Count-1, 1))
	holes := device.Size(max(in.MostHoles, 1)) * others
	size := min(max(commonPage, peak/pagesPerPeak), peak/p.holeDivisor/holes)
	size = max(size, min(p.smallPage, peak/fewestPages)/(others*others))
	size = min(size, u.Headroom/headroomPerHole/holes, (u.Peak+u.Headroom)/pagesPerLimit)
	return pageOf(max(size, peak/mostPages))
}

// limitInReach reports whether one larger step could take the program to its limit. A page that
// is in use cannot be made smaller then, so a heap that can have pages gets strict long before.
func limitInReach(headroom, peak device.Size) bool { return headroom < peak }

// LastPage returns the size of a new page at the end of a block, if that takes the reserved bytes to a new high.
func (Paging) LastPage(u Usage, in Ranges) device.Size {
	if in.Turnover/grownTurnover < u.Peak {
		return sizes.Unlimited
	}
	return lastPage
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
	return u.Peak + b.pageAllowance(u)
}

// Growth returns how many bytes of new pages are better than idle ones, because the reserved bytes then stay within the peak and the allowance.
func (p Paging) Growth(b Budget, u Usage) device.Size { return min(p.target(b, u)-u.Reserved, u.Room) }

// Ceiling returns how much may be reserved before idle memory is released for a new page.
func (p Paging) Ceiling(b Budget, u Usage) device.Size {
	return max(b.Ceiling(u, false), p.target(b, u))
}

// BeforePlacing returns what to do before a block is given pages. It releases the idle
// pages that have become too large, since hits would go on using them, and wasting much of each.
func (p Paging) BeforePlacing(m Miss) Plan {
	inUse := m.Usage.Reserved - m.Surplus.Bytes()
	plan := Plan{OverBudget: inUse+m.Size > p.Ceiling(m.Budget, m.Usage), AwaitBacklog: m.BacklogTooLarge}
	for s := range m.Surplus.between(sizes.Large, p.PageSize(m.Usage, m.Size, m.Ranges)+1, sizes.Unlimited) {
		if s.Page && s.PoolID == m.PoolID && m.Usable(s) {
			plan.Release = append(plan.Release, s)
		}
	}
	return plan
}

// BeforeNewPage returns what to release before a page of the given size is made.
func (p Paging) BeforeNewPage(m Miss, size device.Size) Plan {
	excess := m.Usage.Reserved + size - p.Ceiling(m.Budget, m.Usage)
	keepSmall := m.Surplus.smallBytes < p.keptSmall(m.Budget, m.Usage)
	return m.Surplus.Shed(excess, func(s Idle) bool {
		kept := keepSmall && s.SizePool == sizes.Small
		return !kept && m.Usable(s)
	})
}

// keptSmall returns the bytes below which idle small segments stay, because each would take two driver calls to release and to map again.
// A short batch has small blocks where a long one has large blocks, so the two would otherwise keep releasing each other's memory.
func (p Paging) keptSmall(b Budget, u Usage) device.Size {
	least := u.Peak / keptSmallDivisor
	if !p.hasAllowance {
		return least
	}
	return max(least, partOf(u.Peak, min(b.Leeway/smallLeewayDivisor, affordable(u))))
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
