package alloc

import (
	"iter"

	"github.com/segalloc/segalloc/device"
)

// Stat is one quantity over time.
type Stat[T ~int64] struct {
	Current, Peak    T
	Allocated, Freed T // all increases and all decreases, summed
}

func (s *Stat[T]) change(by T) {
	s.Current += by
	s.Peak = max(s.Peak, s.Current)
	s.Allocated += max(by, 0)
	s.Freed += max(-by, 0)
}

// BySize is a quantity for requests of up to 1 MiB, for larger ones, and for both.
type BySize[T ~int64] struct {
	All, Small, Large Stat[T]
}

func (p *BySize[T]) in(k kind) *Stat[T] {
	return [tallies]*Stat[T]{small: &p.Small, large: &p.Large, bothKinds: &p.All}[k]
}

func (p *BySize[T]) change(k kind, by T) {
	p.in(k).change(by)
	p.All.change(by)
}

// Stats holds the statistics of torch.cuda.memory_stats, with the same meanings.
type Stats struct {
	Allocation    BySize[int64] // blocks handed out
	Active        BySize[int64] // those, and blocks whose free is pending
	InactiveSplit BySize[int64] // free blocks in segments that are in use
	Segment       BySize[int64]

	AllocatedBytes     BySize[device.Size]
	ActiveBytes        BySize[device.Size]
	RequestedBytes     BySize[device.Size] // active bytes, before rounding
	InactiveSplitBytes BySize[device.Size]
	ReservedBytes      BySize[device.Size] // in segments, until they are unmapped
	// PausedBytes is in segments that have given their memory back. They do not
	// count as segments or as reserved; their blocks count as before.
	PausedBytes device.Size

	Counters
}

// Counters count rare events.
type Counters struct {
	AllocRetries   int64 // allocations that could not map a segment at their first try
	OOMs           int64 // allocations that failed
	OOMRejections  int64 // those of them that failed early, under TorchSettings.ThrowOnOOM
	SyncAllStreams int64 // times that the whole cache was asked for, by EmptyCache or a retry
	DeviceAllocs   int64 // segments mapped
	DeviceFrees    int64 // segments unmapped

	// PyTorch has no such counters.
	Reclaims  int64 // allocations that released idle segments first
	Handovers int64 // idle segments that one stream took over from another
}

// All yields every statistic under its key in torch.cuda.memory_stats,
// such as "reserved_bytes.all.peak", in a fixed order.
func (s Stats) All() iter.Seq2[string, int64] {
	return func(yield func(string, int64) bool) {
		_ = s.Allocation.each("allocation", yield) && s.Active.each("active", yield) &&
			s.InactiveSplit.each("inactive_split", yield) && s.Segment.each("segment", yield) &&
			s.AllocatedBytes.each("allocated_bytes", yield) && s.ActiveBytes.each("active_bytes", yield) &&
			s.RequestedBytes.each("requested_bytes", yield) && s.InactiveSplitBytes.each("inactive_split_bytes", yield) &&
			s.ReservedBytes.each("reserved_bytes", yield) &&
			yield("num_alloc_retries", s.AllocRetries) && yield("num_ooms", s.OOMs) &&
			yield("num_sync_all_streams", s.SyncAllStreams) && yield("num_device_alloc", s.DeviceAllocs) &&
			yield("num_device_free", s.DeviceFrees) && yield("num_oom_rejections", s.OOMRejections) &&
			yield("num_reclaims", s.Reclaims) && yield("num_handovers", s.Handovers) && yield("paused_bytes", int64(s.PausedBytes))
	}
}

func (p *BySize[T]) each(name string, yield func(string, int64) bool) bool {
	one := func(key string, s Stat[T]) bool {
		return yield(key+"current", int64(s.Current)) && yield(key+"peak", int64(s.Peak)) &&
			yield(key+"allocated", int64(s.Allocated)) && yield(key+"freed", int64(s.Freed))
	}
	return one(name+".all.", p.All) && one(name+".small_pool.", p.Small) && one(name+".large_pool.", p.Large)
}

// Stats returns the statistics of all the device's pools at one moment.
// Pinned host memory has its own: see [Allocator.HostPool].
func (a *Allocator) Stats() Stats {
	if a.unmade() {
		return Stats{}
	}
	a.lockAll()
	defer a.unlockAll()
	return a.statsOf(&a.account, everyPool)
}

// Stats returns the pool's statistics at one moment. Blocks that it has lent count here.
func (p *Pool) Stats() Stats {
	if p.unmade() {
		return Stats{}
	}
	p.alloc.lockAll()
	defer p.alloc.unlockAll()
	return p.alloc.statsOf(&p.account, p.is)
}

// statsOf needs every lock.
func (a *Allocator) statsOf(c *account, pools poolFilter) Stats {
	a.settleLocked()
	s := Stats{
		Allocation:         gather[int64](c, allocations),
		Active:             gather[int64](c, activeBlocks),
		InactiveSplit:      gather[int64](c, fragmentBlocks),
		Segment:            c.mapped,
		AllocatedBytes:     gather[device.Size](c, allocatedBytes),
		ActiveBytes:        gather[device.Size](c, activeBytes),
		RequestedBytes:     gather[device.Size](c, requestedBytes),
		InactiveSplitBytes: gather[device.Size](c, fragmentBytes),
		ReservedBytes:      c.reserved,
		Counters:           c.counters,
	}
	for _, p := range a.pools {
		if p.paused && pools(p) {
			s.PausedBytes += p.evictedBytes()
		}
	}
	return s
}

func gather[T ~int64](c *account, g gauge) (p BySize[T]) {
	p.All.Peak = T(c.peaks[bothKinds][g])
	for k := range kinds {
		added := c.added[k][g]
		for _, h := range c.heaps {
			added += h.ledger.added(k, g)
		}
		s := p.in(k)
		s.Current, s.Peak, s.Allocated = T(c.total(k, g)), T(c.peaks[k][g]), T(added)
		s.Freed = T(c.atReset[k][g]) + s.Allocated - s.Current
		p.All.Current += s.Current
		p.All.Allocated += s.Allocated
		p.All.Freed += s.Freed
	}
	return p
}

// eachAccount calls f, under every lock, with the allocator's account and with each pool's.
func (a *Allocator) eachAccount(f func(*account)) {
	f(&a.account)
	for _, p := range a.pools {
		f(&p.account)
	}
}

// ResetPeakStats sets every peak to its current value, in every pool and label. Placement is not affected.
func (a *Allocator) ResetPeakStats() {
	if a.unmade() {
		return
	}
	if a.host != nil {
		a.host.ResetPeakStats()
	}
	a.lockAll()
	defer a.unlockAll()
	a.endLead()
	a.labels.resetPeaks()
	a.eachAccount(func(c *account) {
		for k, g := range eachGauge {
			c.peaks[k][g] = c.total(k, g)
		}
		for k := range tallies {
			mapped, reserved := c.mapped.in(k), c.reserved.in(k)
			mapped.Peak, reserved.Peak = mapped.Current, reserved.Current
		}
	})
	a.separate()
}

// ResetAccumulatedStats sets every Allocated and Freed sum, and every counter, to zero, in every pool.
func (a *Allocator) ResetAccumulatedStats() {
	if a.unmade() {
		return
	}
	if a.host != nil {
		a.host.ResetAccumulatedStats()
	}
	a.lockAll()
	defer a.unlockAll()
	for _, h := range a.heaps {
		h.ledger.forgetAdded()
	}
	a.eachAccount(func(c *account) {
		c.counters, c.added = Counters{}, [kinds]counts{}
		for k := range kinds {
			for g := range gauges {
				c.atReset[k][g] = c.total(k, g)
			}
		}
		for k := range tallies {
			mapped, reserved := c.mapped.in(k), c.reserved.in(k)
			mapped.Allocated, mapped.Freed, reserved.Allocated, reserved.Freed = 0, 0, 0, 0
		}
	})
}
