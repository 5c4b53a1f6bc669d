package stats_test

import (
	"iter"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc/internal/arena"
	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/alloc/internal/stats"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
)

type (
	block   = arena.Block[blockData, struct{}]
	segment = arena.Segment[blockData, struct{}]
)

// heap owns a shard, as a heap of the allocator does. Its arena supplies changes in fragments that can really happen.
type heap struct {
	mu       sync.Mutex
	pool     *account
	shard    stats.Shard
	arena    arena.Arena[blockData, struct{}]
	segments []*segment
	blocks   []*block // These are the active blocks.
}

type blockData struct {
	requested device.Size
	pending   bool
}

// account is a pool or the device, with what its totals should say.
type account struct {
	totals  *stats.Totals
	want    stats.Gauges
	highest int64
}

type rig struct {
	peaks    stats.Peaks[*heap]
	mu       sync.Mutex // It stands for the allocator's lock.
	accounts []*account // The device comes first, and then two pools.
	heaps    []*heap
}

func newRig(heaps int) *rig {
	r := new(rig)
	r.accounts = []*account{{totals: &r.peaks.Device}, {totals: new(stats.Totals)}, {totals: new(stats.Totals)}}
	for i := range heaps {
		r.heaps = append(r.heaps, &heap{pool: r.accounts[1+i%2]})
	}
	return r
}

// update changes a heap and reports the change, as the allocator does. It returns whether that took a rebalance.
func (r *rig) update(h *heap, change func()) bool {
	h.mu.Lock()
	change()
	rebalance := h.shard.MustReport() && r.peaks.Report(&h.shard, h.pool.totals, h)
	h.mu.Unlock()
	if rebalance {
		r.rebalance(h.pool, func() {})
	}
	return rebalance
}

func (r *rig) rebalance(pool *account, read func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, h := range r.peaks.BeginRebalance(nil) {
		h.mu.Lock()
		defer h.mu.Unlock()
	}
	r.peaks.Rebalance(pool.totals)
	read()
	r.peaks.EndRebalance()
}

func (r *rig) heapsOf(a *account) []*heap {
	return slices.DeleteFunc(slices.Clone(r.heaps), func(h *heap) bool { return a != r.accounts[0] && a != h.pool })
}

func (r *rig) shardsOf(a *account) iter.Seq[*stats.Shard] {
	var shards []*stats.Shard
	for _, h := range r.heapsOf(a) {
		shards = append(shards, &h.shard)
	}
	return slices.Values(shards)
}

func (r *rig) read(a *account) stats.Gauges { return r.peaks.Read(a.totals, r.shardsOf(a)) }

var lastSegmentID atomic.Uint64

func (h *heap) allocate(requested device.Size) {
	size := sizes.Align(requested)
	pool := sizes.PoolOf(size)
	if h.arena.BestFit(pool, size) == nil {
		s := new(segment)
		h.arena.Add(s, lastSegmentID.Add(1), 0, 4*size, pool)
		h.segments = append(h.segments, s)
	}
	b := h.arena.BestFit(pool, size)
	b.Data = blockData{requested: requested}
	h.shard.Allocate(pool, size, requested, h.arena.Take(b, size, sizes.Alignment))
	h.blocks = append(h.blocks, b)
}

func (h *heap) beginPending(i int) {
	if b := h.blocks[i]; !b.Data.pending {
		b.Data.pending = true
		h.shard.BeginPending(b.Segment().SizePool(), b.Size())
	}
}

func (h *heap) free(i int) {
	b := h.blocks[i]
	pool, size, requested := b.Segment().SizePool(), b.Size(), b.Data.requested
	if b.Data.pending {
		h.shard.EndPending(pool, size)
	}
	h.shard.Free(pool, size, requested, h.arena.Coalesce(b))
	h.blocks = slices.Delete(h.blocks, i, i+1)
}

func (h *heap) moveTo(to *heap, s *segment) {
	var counts stats.Counts
	for b := range s.Blocks() {
		switch {
		case b.Free():
			counts.Add(snapshot.Inactive, b.Size(), 0)
			continue
		case b.Data.pending:
			counts.Add(snapshot.PendingFree, b.Size(), b.Data.requested)
		default:
			counts.Add(snapshot.Allocated, b.Size(), b.Data.requested)
		}
		to.blocks = append(to.blocks, b)
	}
	h.shard.MoveTo(&to.shard, s.SizePool(), counts)
	h.arena.MoveTo(&to.arena, s)
	h.blocks = slices.DeleteFunc(h.blocks, func(b *block) bool { return b.Segment() == s })
	h.segments = slices.DeleteFunc(h.segments, func(other *segment) bool { return other == s })
	to.segments = append(to.segments, s)
}

// count adds up a heap's blocks.
func (h *heap) count(into *[sizes.Pools]stats.Counts) {
	for _, s := range h.segments {
		c := &into[s.SizePool()]
		for b := range s.Blocks() {
			if b.Free() && s.InUse() > 0 {
				c[stats.FragmentBlocks]++
				c[stats.FragmentBytes] += int64(b.Size())
			}
			if !b.Free() {
				c[stats.ActiveBlocks]++
				c[stats.ActiveBytes] += int64(b.Size())
				c[stats.RequestedBytes] += int64(b.Data.requested)
			}
			if !b.Free() && !b.Data.pending {
				c[stats.AllocatedBlocks]++
				c[stats.AllocatedBytes] += int64(b.Size())
			}
		}
	}
}

// observe brings the model up to date by counting every block. It must follow each operation.
func (r *rig) observe() {
	for _, a := range r.accounts {
		var now [sizes.Pools]stats.Counts
		for _, h := range r.heapsOf(a) {
			h.count(&now)
		}
		for g := range a.want {
			for pool := range sizes.Pools {
				a.want[g].Change(pool, now[pool][g]-a.want[g][pool].Current)
			}
		}
		a.highest = max(a.highest, a.want[stats.AllocatedBytes][stats.BothPools].Current)
	}
}

// step makes one random change to a heap, which holds up to so many blocks.
func (r *rig) step(random *rand.Rand, h *heap, most int) {
	i := random.IntN(most)
	r.update(h, func() {
		switch {
		case i >= len(h.blocks):
			h.allocate(1 + device.Size(random.IntN(8))*300*device.KiB)
		case random.IntN(4) == 0:
			h.beginPending(i)
		default:
			h.free(i)
		}
	})
	r.observe()
}

// disturb does one of the things that are rare in a program.
func (r *rig) disturb(random *rand.Rand) {
	i := random.IntN(len(r.heaps))
	h, sibling := r.heaps[i], r.heaps[(i+2)%len(r.heaps)]
	switch n := random.IntN(10); {
	case n == 0:
		for _, a := range r.accounts {
			r.peaks.ResetPeaks(a.totals)
			for g := range a.want {
				a.want[g].ResetPeaks()
			}
		}
	case n == 1:
		for _, a := range r.accounts {
			a.totals.ResetSums(r.shardsOf(a))
			for g := range a.want {
				a.want[g].ResetSums()
			}
		}
	case n == 2:
		for len(h.blocks) > 0 {
			r.update(h, func() { h.free(0) })
			r.observe()
		}
		r.peaks.Remove(&h.shard, h.pool.totals)
		r.heaps[i] = &heap{pool: h.pool}
	case len(h.blocks) > 0:
		r.update(sibling, func() { h.moveTo(sibling, h.blocks[0].Segment()) })
	}
}

// The totals are read only now and then, because a read raises the peaks by itself and would hide one that was missed.
func TestTotalsAgreeWithACountOfAllBlocksAfterEachOperation(t *testing.T) {
	for _, c := range []struct {
		name                   string
		burst, blocks, between int // A heap makes a burst of steps with up to so many blocks. Disturbances come between bursts.
	}{
		{"heaps take turns", 1, 3, 300},
		{"heaps take turns and are often disturbed", 1, 3, 5},
		{"heaps work in bursts", 20, 12, 3},
		{"one heap works alone for long", 300, 12, 1},
	} {
		t.Run(c.name, func(t *testing.T) {
			random := rand.New(rand.NewPCG(1, 2))
			r := newRig(4)
			for burst := range 6000 / c.burst {
				h := r.heaps[random.IntN(len(r.heaps))]
				for range c.burst {
					r.step(random, h, c.blocks)
				}
				if burst%c.between > 0 {
					continue
				}
				for _, a := range r.accounts {
					require.EqualValues(t, a.highest, r.peaks.Highest(a.totals), "burst %d", burst)
					require.Equal(t, a.want, r.read(a), "burst %d", burst)
				}
				r.rebalance(h.pool, func() {
					assert.EqualValues(t, h.pool.want[stats.AllocatedBytes][stats.BothPools].Current, r.peaks.Allocated(h.pool.totals))
				})
				r.disturb(random)
			}
		})
	}
}

// pair allocates a block and frees it. It reports whether either took a rebalance.
func (r *rig) pair(h *heap) bool {
	first := r.update(h, func() { h.allocate(device.KiB) })
	second := r.update(h, func() { h.free(len(h.blocks) - 1) })
	return first || second
}

// takeTurns passes one block's worth of quota around the heaps until central mode begins.
func (r *rig) takeTurns(t *testing.T) {
	for i := 0; ; i++ {
		require.Less(t, i, 1000, "central mode has not begun")
		h := r.heaps[i%len(r.heaps)]
		if !r.pair(h) && h.shard.MustReport() {
			return
		}
	}
}

func TestPeaksStayExactInCentralMode(t *testing.T) {
	r := newRig(3)
	r.takeTurns(t)
	h := &heap{pool: r.accounts[1]}
	r.heaps = append(r.heaps, h)
	for i := range 5 {
		r.update(h, func() { h.allocate(device.KiB) })
		r.update(h, func() { h.beginPending(i) })
	}
	for range 3 {
		r.update(h, func() { h.allocate(device.KiB) })
	}
	for len(h.blocks) > 0 {
		r.update(h, func() { h.free(0) })
	}
	require.True(t, h.shard.MustReport(), "central mode has ended")
	for _, a := range r.accounts[:2] {
		assert.EqualValues(t, 3, r.read(a)[stats.AllocatedBlocks][stats.BothPools].Peak)
		assert.EqualValues(t, 8, r.read(a)[stats.ActiveBlocks][stats.BothPools].Peak)
	}
}

func TestHeapsThatTakeTurnsSeldomRebalance(t *testing.T) {
	const pairs = 20_000
	r := newRig(2)
	rebalances := 0
	for i := range pairs {
		if r.pair(r.heaps[i%2]) {
			rebalances++
		}
	}
	assert.Less(t, rebalances, pairs/20)
	assert.EqualValues(t, 1, r.read(r.accounts[0])[stats.ActiveBlocks][stats.BothPools].Peak)
}

func TestCentralModeEndsWhenOneHeapIsLeftAtWork(t *testing.T) {
	r := newRig(2)
	r.takeTurns(t)
	h := r.heaps[0]
	for range 1000 {
		r.pair(h)
	}
	h.allocate(device.KiB)
	assert.False(t, h.shard.MustReport())
}

func TestHeapsThatStayBelowThePeakTogetherReportNothing(t *testing.T) {
	r := newRig(4)
	for _, h := range r.heaps {
		r.update(h, func() { h.allocate(device.KiB) })
	}
	for _, h := range r.heaps {
		r.update(h, func() { h.free(0) })
	}
	for _, h := range r.heaps {
		r.pair(h)
	}
	for _, h := range r.heaps {
		h.allocate(device.KiB)
		assert.False(t, h.shard.MustReport())
	}
}

func TestAHeapThatReportsDuringARebalanceRaisesItsPoolsPeak(t *testing.T) {
	r := newRig(2)
	early, late := r.heaps[0], r.heaps[1]
	r.pair(early)
	r.peaks.BeginRebalance(nil)
	late.allocate(device.KiB)
	require.True(t, r.peaks.Report(&late.shard, late.pool.totals, late))
	r.peaks.Rebalance(early.pool.totals)
	r.peaks.EndRebalance()
	r.rebalance(late.pool, func() {})
	assert.Equal(t, device.KiB, r.peaks.Highest(late.pool.totals))
}

// The late heap is not locked, so Allocated must not look at its shard, which may be halfway through a change.
func TestAHeapThatReportsWhileTheTotalsAreReadIsNotLookedAt(t *testing.T) {
	r := newRig(1)
	late := r.heaps[0]
	r.rebalance(late.pool, func() {
		r.update(late, func() { late.allocate(device.KiB) })
		late.allocate(device.KiB)
		assert.Equal(t, device.KiB, r.peaks.Allocated(late.pool.totals))
	})
}

// In each round every heap climbs at once, and all have reached the top before any comes down.
func TestParallelHeapsReachAnExactPeak(t *testing.T) {
	r := newRig(4)
	inParallel := func(height int, change func(*heap)) {
		var group sync.WaitGroup
		for _, h := range r.heaps {
			group.Go(func() {
				for range height {
					r.update(h, func() { change(h) })
				}
			})
		}
		group.Wait()
	}
	for height := 1; height <= 60; height++ {
		inParallel(height, func(h *heap) { h.allocate(device.KiB) })
		inParallel(height, func(h *heap) { h.free(0) })
		require.EqualValues(t, 4*height, r.read(r.accounts[0])[stats.ActiveBlocks][stats.BothPools].Peak)
		require.EqualValues(t, 2*height, r.read(r.accounts[1])[stats.ActiveBlocks][stats.BothPools].Peak)
	}
}

// The model above relies on Readings, so they are checked by themselves.
func TestReadingsFollowChangesAndResets(t *testing.T) {
	var r stats.Readings
	r.Change(sizes.Small, 5)
	r.Change(sizes.Small, -3)
	r.Change(sizes.Large, 4)
	assert.Equal(t, stats.Reading{Current: 2, Peak: 5, Increases: 5, Decreases: 3}, r[sizes.Small])
	assert.Equal(t, stats.Reading{Current: 6, Peak: 6, Increases: 9, Decreases: 3}, r[stats.BothPools])
	r.ResetSums()
	assert.Equal(t, stats.Reading{Current: 2, Peak: 5}, r[sizes.Small])
	r.ResetPeaks()
	assert.Equal(t, stats.Reading{Current: 2, Peak: 2}, r[sizes.Small])
}
