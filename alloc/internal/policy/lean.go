package policy

import (
	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/settings"
)

// lean is the policies lean and tight. It maps a segment that fits the block rather than let the block
// pin a larger one (see [Placer]), and pays for that by releasing idle segments whenever the
// reserved bytes would pass the [Budget].
//
// A pool in lockstep releases nothing unasked, so to refuse a segment there would only
// add another. Such a pool takes the best fit, and its segments' sizes depend on the request alone.
type lean struct {
	pool PoolConfig
	params
}

func (l lean) Traits() Traits {
	t := Traits{
		Placer:                Placer{params: l.params, segmentUnit: l.pool.segmentUnit(), noSplit: l.pool.NoSplit},
		FirstFit:              !l.pool.Lockstep,
		LeastRest:             l.leastRest(),
		EventPerFree:          l.pool.Lockstep,
		ReleasesToLowerPeak:   !l.pool.Lockstep,
		ReleasesUnderPressure: !l.pool.Lockstep,
		KeepsSmallSegment:     l.hasAllowance,
	}
	if l.pool.Pages && !l.pool.Lockstep && !l.pool.NoSplit {
		t.Paging = l.paging
	}
	t.Placer.SetBudget(PlacerBudget{})
	return t
}

func (l lean) leastRest() [sizes.Pools]device.Size {
	if l.pool.NoSplit {
		return [...]device.Size{sizes.Unlimited, sizes.Unlimited}
	}
	return [...]device.Size{sizes.Alignment, sizes.Alignment}
}

func (l lean) Request(size device.Size, _ *settings.Torch) Request {
	return newRequest(size, l.leastRest())
}

func (l lean) SegmentSize(m Miss) (want, least device.Size) {
	unit := l.pool.segmentUnit()
	least = m.Size.RoundUp(unit)
	switch {
	case m.SizePool == sizes.Small || l.pool.NoSplit:
		return least, least
	case l.pool.Lockstep:
		want = holdingSeveral(m.Size, l.sharedSegment).RoundUp(unit)
		return want, want
	}
	inUse := m.Usage.Reserved - m.Surplus.Bytes()
	want = holdingSeveral(m.Size, m.SharedSize).RoundUp(unit)
	if inUse+want > m.Usage.Attainable {
		return least, least
	}
	return want, least
}

// holdingSeveral returns the size of as many whole blocks as fit in a shared segment, and at least of one.
func holdingSeveral(block, shared device.Size) device.Size { return max(shared/block, 1) * block }

func (l lean) BeforeGrowth(m Miss, size device.Size) Plan {
	plan := l.withinBudget(m, size)
	if m.MayPage && showsFragmentation(m, plan) {
		return Plan{TurnToPages: true, OverBudget: plan.OverBudget, AwaitBacklog: plan.AwaitBacklog}
	}
	return plan
}

// withinBudget returns how to stay within the budget with whole segments. A heap that can turn to pages has no need of the allowance.
func (l lean) withinBudget(m Miss, size device.Size) Plan {
	excess := m.Usage.Reserved + size - m.Budget.Ceiling(m.Usage, l.hasAllowance && !m.MayPage)
	if excess <= 0 || l.pool.Lockstep {
		return Plan{AwaitBacklog: m.BacklogTooLarge}
	}
	if s, ok := l.toTakeOver(m); ok {
		return Plan{TakeOver: &s, OverBudget: true}
	}
	// One segment that covers the excess takes one driver call, and the smallest leaves the most in the cache.
	for s := range m.Surplus.between(sizes.Large, excess, sizes.Unlimited) {
		if m.Usable(s) {
			return Plan{Release: []Idle{s}, OverBudget: true}
		}
	}
	return m.Surplus.Shed(excess, m.Usable)
}

// toTakeOver returns the smallest idle segment of another of the pool's heaps that the block may have uncharged.
// That saves two driver calls, and keeps the segment registered.
func (l lean) toTakeOver(m Miss) (Idle, bool) {
	most := m.Bounds.Uncharged
	if m.SizePool == sizes.Small {
		most = sizes.Unlimited
	}
	for s := range m.Surplus.between(m.SizePool, m.Size, most) {
		if s.PoolID == m.PoolID && s.HeapID != m.HeapID && !s.Withheld && !s.Page && m.Usable(s) {
			return s, true
		}
	}
	return Idle{}, false
}

// AfterRefusal has nothing to add, because BeforeGrowth has already heeded the limit.
func (lean) AfterRefusal(Miss) Plan { return Plan{} }
