package policy

import (
	"cmp"
	"math/bits"
	"slices"

	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/settings"
)

// torch is PyTorch's caching allocator, with its settings. Every rule and every number here is
// PyTorch's, so that a replay reserves what the recording shows, to the byte.
type torch struct{ pool PoolConfig }

func (t torch) Traits() Traits {
	return Traits{
		LeastRest:        t.leastRest(),
		PollBeforeSearch: true,
		EventPerFree:     true,
		// PyTorch never releases a named pool's segments for another pool.
		ReleasesUnderPressure: t.pool.Default,
		Tunable:               true,
	}
}

func (t torch) leastRest() [sizes.Pools]device.Size {
	if t.pool.NoSplit {
		return [...]device.Size{sizes.Unlimited, sizes.Unlimited}
	}
	return [...]device.Size{sizes.Small: sizes.Alignment, sizes.Large: sizes.LargestSmall + sizes.Alignment}
}

func (t torch) Request(size device.Size, s *settings.Torch) Request {
	if t.pool.HostMemory {
		size = roundPinned(size, s)
	} else if d := device.Size(s.Divisions(size)); d > 1 && (size-1)/sizes.Alignment >= d {
		size = size.RoundUp(floorPowerOfTwo(size) / d)
	}
	r := newRequest(size, t.leastRest())
	switch {
	case s.MaxSplitSize == 0:
	case r.Size < s.MaxSplitSize:
		r.LargestFit = s.MaxSplitSize - 1
	default: // An oversize block is never split, so it may exceed the request only by a little.
		r.LeastRest = sizes.Unlimited
		r.LargestFit = r.Size + cmp.Or(s.MaxNonSplitRounding, s.LargeSegment()) - 1
	}
	return r
}

func roundPinned(size device.Size, s *settings.Torch) device.Size {
	if size > cmp.Or(s.PinnedMaxRound, sizes.MaxRequest) || size > cmp.Or(s.PinnedMaxCached, sizes.MaxRequest) {
		return size
	}
	return floorPowerOfTwo(2*size - 1)
}

func floorPowerOfTwo(size device.Size) device.Size { return 1 << (bits.Len64(uint64(size)) - 1) }

func (t torch) SegmentSize(m Miss) (want, least device.Size) {
	least = m.Size.RoundUp(t.pool.segmentUnit())
	if m.SizePool == sizes.Large && m.Size < settings.SmallestUnshared {
		least = m.Tuning.LargeSegment().RoundUp(t.pool.Granularity)
	}
	if t.pool.HostMemory && m.EmptyHeap {
		return max(least, m.Tuning.PinnedReserve.RoundUp(t.pool.Granularity)), least
	}
	return least, least
}

// BeforeGrowth is PyTorch's garbage collection. While the reserved bytes are above the threshold,
// it releases the default pool's large idle segments that are at least as old as their average.
func (t torch) BeforeGrowth(m Miss, _ device.Size) (plan Plan) {
	u := m.Usage
	if m.Tuning.GCThreshold == 0 || u.Limit == sizes.Unlimited || u.Capturing || t.pool.Lockstep {
		return plan
	}
	excess := u.Reserved - partOf(u.Limit, m.Tuning.GCThreshold)
	if excess <= 0 {
		return plan
	}
	idle := m.list(func(s Idle) bool { return s.PoolID == u.DefaultPool && s.SizePool == sizes.Large })
	for excess > 0 && len(idle) > 0 {
		var ages uint64
		for _, s := range idle {
			ages += u.Searches - s.Searches
		}
		count := uint64(len(idle))
		idle = slices.DeleteFunc(idle, func(s Idle) bool {
			old := (u.Searches-s.Searches)*count >= ages
			if old {
				plan.Release = append(plan.Release, s)
				excess -= s.Size
			}
			return old
		})
	}
	plan.Shortfall = max(excess, 0)
	return plan
}

// AfterRefusal releases the heap's smallest oversize segment that would hold the request, or else enough of them, largest first.
func (t torch) AfterRefusal(m Miss) (plan Plan) {
	if m.Tuning.MaxSplitSize == 0 || m.SizePool == sizes.Small || t.pool.Lockstep {
		return plan
	}
	idle := m.list(func(s Idle) bool { return s.HeapID == m.HeapID && s.Size >= m.Tuning.MaxSplitSize })
	slices.SortFunc(idle, func(x, y Idle) int { return cmp.Or(cmp.Compare(x.Size, y.Size), cmp.Compare(y.ID, x.ID)) })
	need := max(m.Size, m.Tuning.MaxSplitSize)
	if i := slices.IndexFunc(idle, func(s Idle) bool { return s.Size >= need }); i >= 0 {
		return Plan{Release: idle[i : i+1]}
	}
	first := len(idle)
	for first > 0 && need > 0 {
		first--
		need -= idle[first].Size
	}
	return Plan{Release: idle[first:], Shortfall: max(need, 0)}
}

// list returns the usable idle segments for which chosen returns true.
func (m Miss) list(chosen func(Idle) bool) (list []Idle) {
	for _, cache := range [...]*IdleSet{m.Surplus, m.Retained} {
		for s := range cache.LargestFirst() {
			if chosen(s) && m.Usable(s) {
				list = append(list, s)
			}
		}
	}
	return list
}
