package alloc

import (
	"encoding/json"
	"fmt"
	"iter"
	"maps"

	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/alloc/internal/stats"
	"github.com/segalloc/segalloc/device"
)

// Stat is one quantity over time.
type Stat[T ~int64] struct {
	Current, Peak    T
	Allocated, Freed T // all increases and all decreases, summed
}

// BySize is a quantity for requests of up to 1 MiB, for larger ones, and for both.
type BySize[T ~int64] struct {
	All, Small, Large Stat[T]
}

func bySize[T ~int64](r stats.Readings) BySize[T] {
	stat := func(r stats.Reading) Stat[T] { return Stat[T]{T(r.Current), T(r.Peak), T(r.Increases), T(r.Decreases)} }
	return BySize[T]{All: stat(r[stats.BothPools]), Small: stat(r[sizes.Small]), Large: stat(r[sizes.Large])}
}

// Stats holds the statistics of torch.cuda.memory_stats, with the same meanings.
type Stats struct {
	Allocation    BySize[int64] // blocks handed out
	Active        BySize[int64] // those, and blocks whose free is pending
	InactiveSplit BySize[int64] // free blocks in whole segments that are in use
	Segment       BySize[int64] // whole segments, and each mapping of a page

	AllocatedBytes     BySize[device.Size]
	ActiveBytes        BySize[device.Size]
	RequestedBytes     BySize[device.Size] // active bytes, before rounding
	InactiveSplitBytes BySize[device.Size]
	ReservedBytes      BySize[device.Size] // in segments, until they are unmapped; a page counts once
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
	Reclaims  int64 // allocations that released idle segments first, to stay within the budget or because memory had run out
	Handovers int64 // segments that one stream took over from another
}

// All yields every statistic under its key in torch.cuda.memory_stats,
// such as "reserved_bytes.all.peak", in a fixed order. It adds num_reclaims, num_handovers
// and paused_bytes, and leaves out max_split_size and the keys for oversize blocks.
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
	a.lockAll()
	defer a.unlockAll()
	return a.statsOf(&a.account, everyPool)
}

// Stats returns the pool's statistics at one moment. Blocks that it has lent count here.
func (p *Pool) Stats() Stats {
	p.alloc.lockAll()
	defer p.alloc.unlockAll()
	return p.alloc.statsOf(&p.account, p.is)
}

// statsOf returns the statistics of an account, which adds up the chosen pools. The caller holds every lock.
func (a *Allocator) statsOf(c *account, chosen poolFilter) Stats {
	gauges := a.readGauges(c)
	s := Stats{
		Allocation:         bySize[int64](gauges[stats.AllocatedBlocks]),
		Active:             bySize[int64](gauges[stats.ActiveBlocks]),
		InactiveSplit:      bySize[int64](gauges[stats.FragmentBlocks]),
		Segment:            bySize[int64](c.segmentCount),
		AllocatedBytes:     bySize[device.Size](gauges[stats.AllocatedBytes]),
		ActiveBytes:        bySize[device.Size](gauges[stats.ActiveBytes]),
		RequestedBytes:     bySize[device.Size](gauges[stats.RequestedBytes]),
		InactiveSplitBytes: bySize[device.Size](gauges[stats.FragmentBytes]),
		ReservedBytes:      bySize[device.Size](c.reservedBytes),
		Counters:           c.counters,
	}
	for _, p := range a.pools {
		if p.paused && chosen(p) {
			s.PausedBytes += p.evictedBytes()
		}
	}
	return s
}

// readGauges returns the statistics that hits change. The caller holds every lock.
func (a *Allocator) readGauges(c *account) stats.Gauges {
	return a.peaks.Read(c.totals, c.shards())
}

// shards yields the shard of each of the account's heaps. The caller holds every lock.
func (c *account) shards() iter.Seq[*stats.Shard] {
	return func(yield func(*stats.Shard) bool) {
		for h := range c.heaps.All() {
			h.mu.AssertHeld()
			if !yield(&h.shard) {
				return
			}
		}
	}
}

// eachAccount calls f, under every lock, with each account of the device's memory and of pinned host memory.
func (a *Allocator) eachAccount(f func(*Allocator, *account)) {
	for _, each := range a.both() {
		each.lockAll()
		for _, p := range each.pools {
			f(each, &p.account)
		}
		f(each, &each.account)
		each.unlockAll()
	}
}

// ResetPeakStats sets every peak to its current value, in every pool and label. Placement is not affected.
func (a *Allocator) ResetPeakStats() {
	a.eachAccount(func(of *Allocator, c *account) {
		of.peaks.ResetPeaks(c.totals)
		c.segmentCount.ResetPeaks()
		c.reservedBytes.ResetPeaks()
		if c == &of.account {
			of.labels.ResetPeaks()
		}
	})
}

// ResetAccumulatedStats sets every Allocated and Freed sum, and every counter, to zero, in every pool.
func (a *Allocator) ResetAccumulatedStats() {
	a.eachAccount(func(_ *Allocator, c *account) {
		c.totals.ResetSums(c.shards())
		c.segmentCount.ResetSums()
		c.reservedBytes.ResetSums()
		c.counters = Counters{}
	})
}

// LabelStats is the live blocks that carry one label.
type LabelStats struct {
	Blocks    int64       `json:"blocks"`
	Bytes     device.Size `json:"bytes"` // as requested
	PeakBytes device.Size `json:"peak_bytes"`
}

// Labels returns the statistics of each label on device memory. Beyond 4,096
// labels, those without live blocks may be forgotten.
func (a *Allocator) Labels() map[string]LabelStats {
	a.lockAll() // No block is then halfway into a label's counts.
	defer a.unlockAll()
	all := map[string]LabelStats{}
	for name, s := range a.labels.Stats() {
		all[name] = LabelStats(s)
	}
	return all
}

// Var returns the statistics as an expvar.Var, to publish under a name of your choice:
//
//	expvar.Publish("gpu0", a.Var())
//
// Its JSON has "stats", under the keys of [Stats.All]; "pools", the same by name,
// with pinned host memory; and "labels". This package does not import expvar,
// which would add a route to the program's default HTTP server.
func (a *Allocator) Var() fmt.Stringer { return variable{a} }

type variable struct{ alloc *Allocator }

func (v variable) String() string {
	a := v.alloc
	flatten := func(s Stats) map[string]int64 { return maps.Collect(s.All()) }
	all := struct {
		Stats  map[string]int64            `json:"stats"`
		Pools  map[string]map[string]int64 `json:"pools"`
		Labels map[string]LabelStats       `json:"labels"`
	}{flatten(a.Stats()), map[string]map[string]int64{}, a.Labels()}
	for _, p := range append(a.Pools(), a.HostPool()) {
		all.Pools[p.name] = flatten(p.Stats())
	}
	text, _ := json.Marshal(all) // Numbers and strings always encode.
	return string(text)
}
