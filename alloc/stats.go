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

	Counters
}

// Counters count rare events.
type Counters struct {
	AllocRetries   int64 // allocations that could not map a segment at their first try
	OOMs           int64 // allocations that failed
	SyncAllStreams int64 // times that the whole cache was asked for, by EmptyCache or a retry
	DeviceAllocs   int64 // segments mapped
	DeviceFrees    int64 // segments unmapped
	Reclaims       int64 // allocations that released idle segments first; PyTorch has no such counter
}

// All yields every statistic under its key in torch.cuda.memory_stats,
// such as "reserved_bytes.all.peak", in a fixed order.
func (s *Stats) All() iter.Seq2[string, int64] {
	return func(yield func(string, int64) bool) {
		_ = s.Allocation.each("allocation", yield) && s.Active.each("active", yield) &&
			s.InactiveSplit.each("inactive_split", yield) && s.Segment.each("segment", yield) &&
			s.AllocatedBytes.each("allocated_bytes", yield) && s.ActiveBytes.each("active_bytes", yield) &&
			s.RequestedBytes.each("requested_bytes", yield) && s.InactiveSplitBytes.each("inactive_split_bytes", yield) &&
			s.ReservedBytes.each("reserved_bytes", yield) &&
			yield("num_alloc_retries", s.AllocRetries) && yield("num_ooms", s.OOMs) &&
			yield("num_sync_all_streams", s.SyncAllStreams) && yield("num_device_alloc", s.DeviceAllocs) &&
			yield("num_device_free", s.DeviceFrees) && yield("num_reclaims", s.Reclaims)
	}
}

func (p *BySize[T]) each(name string, yield func(string, int64) bool) bool {
	one := func(key string, s Stat[T]) bool {
		return yield(key+"current", int64(s.Current)) && yield(key+"peak", int64(s.Peak)) &&
			yield(key+"allocated", int64(s.Allocated)) && yield(key+"freed", int64(s.Freed))
	}
	return one(name+".all.", p.All) && one(name+".small_pool.", p.Small) && one(name+".large_pool.", p.Large)
}

// books is the part of the statistics that is not in the heaps' ledgers. Allocator.mu guards it.
type books struct {
	Counters
	segments BySize[int64]
	reserved BySize[device.Size]

	peaks   [tallies]counts
	added   [kinds]counts // by heaps that are gone
	atReset [kinds]counts // the gauges when the sums last started from zero
}

// Stats returns the statistics at one moment.
func (a *Allocator) Stats() Stats {
	a.lockAll()
	defer a.unlockAll()
	return a.statsLocked()
}

// statsLocked needs every lock.
func (a *Allocator) statsLocked() Stats {
	a.settleLocked()
	return Stats{
		Allocation:         gather[int64](a, allocations),
		Active:             gather[int64](a, activeBlocks),
		InactiveSplit:      gather[int64](a, fragmentBlocks),
		Segment:            a.books.segments,
		AllocatedBytes:     gather[device.Size](a, allocatedBytes),
		ActiveBytes:        gather[device.Size](a, activeBytes),
		RequestedBytes:     gather[device.Size](a, requestedBytes),
		InactiveSplitBytes: gather[device.Size](a, fragmentBytes),
		ReservedBytes:      a.books.reserved,
		Counters:           a.books.Counters,
	}
}

func gather[T ~int64](a *Allocator, g gauge) (p BySize[T]) {
	p.All.Peak = T(a.books.peaks[bothKinds][g])
	for k := range kinds {
		added := a.books.added[k][g]
		for _, s := range a.streams {
			added += s.heap.ledger.added[k][g]
		}
		s := p.in(k)
		s.Current, s.Peak, s.Allocated = T(a.total(k, g)), T(a.books.peaks[k][g]), T(added)
		s.Freed = T(a.books.atReset[k][g]) + s.Allocated - s.Current
		p.All.Current += s.Current
		p.All.Allocated += s.Allocated
		p.All.Freed += s.Freed
	}
	return p
}

// ResetPeakStats sets every peak to its current value. Placement is not affected.
func (a *Allocator) ResetPeakStats() {
	a.lockAll()
	defer a.unlockAll()
	for k := range tallies {
		for g := range gauges {
			a.books.peaks[k][g] = 0
			a.deal(k, g, &a.standard.heap.ledger)
		}
		segments, reserved := a.books.segments.in(k), a.books.reserved.in(k)
		segments.Peak, reserved.Peak = segments.Current, reserved.Current
	}
}

// ResetAccumulatedStats sets every Allocated and Freed sum, and every counter, to zero.
func (a *Allocator) ResetAccumulatedStats() {
	a.lockAll()
	defer a.unlockAll()
	a.books.Counters, a.books.added = Counters{}, [kinds]counts{}
	for _, s := range a.streams {
		s.heap.ledger.added = [kinds]counts{}
	}
	for k := range kinds {
		for g := range gauges {
			a.books.atReset[k][g] = a.total(k, g)
		}
	}
	for k := range tallies {
		segments, reserved := a.books.segments.in(k), a.books.reserved.in(k)
		segments.Allocated, segments.Freed, reserved.Allocated, reserved.Freed = 0, 0, 0, 0
	}
}

// count adds one to a counter in a.books.
func (a *Allocator) count(counter *int64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	*counter++
}
