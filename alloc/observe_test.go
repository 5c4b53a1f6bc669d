package alloc_test

import (
	"maps"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/trace"
)

func TestEvents(t *testing.T) {
	r := newRig(t, alloc.WithLimit(2*MiB))
	var got []string
	cancel := r.Subscribe(func(e trace.Event) {
		got = append(got, e.String())
		assert.EqualValues(t, len(got), e.Seq)
		assert.Positive(t, e.UnixMicro)
	})
	side := r.stream()
	b := r.allocOn(1000, side)
	r.Snapshot()
	assert.Equal(t, 3*MiB-1, r.oom(3*MiB-1).Requested)
	r.free(b)
	require.NoError(t, r.EmptyCache())
	cancel()
	r.alloc(1)
	assert.Equal(t, []string{
		"SEGMENT_ALLOC 0x10000000000 2 MiB stream 0x1",
		"ALLOC 0x10000000000 1000 B stream 0x1",
		"SNAPSHOT 0x0 1 KiB stream 0x0",
		"OOM 0x0 3 MiB stream 0x0",
		"FREE_REQUESTED 0x10000000000 1000 B stream 0x1",
		"FREE_COMPLETED 0x10000000000 1000 B stream 0x1",
		"SEGMENT_FREE 0x10000000000 2 MiB stream 0x1",
	}, got)
}

func TestSegmentEventsComeWhileTheMemoryIsMappedAndUnused(t *testing.T) {
	r := newRig(t)
	events := 0
	r.Subscribe(func(e trace.Event) {
		events++
		assert.True(t, r.dev.Mapped(e.Addr, e.Size))
		assert.Zero(t, r.Stats().Active.All.Current) // which also shows that no lock is held
		assert.NoError(t, audit(r.Allocator))
	}, trace.SegmentAlloc, trace.SegmentFree)
	r.free(r.alloc(KiB))
	require.NoError(t, r.EmptyCache())
	assert.Equal(t, 2, events)
}

func TestHistory(t *testing.T) {
	r := newRig(t)
	assert.Empty(t, r.Snapshot().Traces)
	r.RecordHistory(2)
	r.free(r.alloc(KiB))
	history := r.Snapshot().Traces[0]
	assert.EqualValues(t, 2, history.Dropped)
	require.Len(t, history.Events, 2)
	assert.Equal(t, trace.FreeCompleted, history.Events[1].Action)
	assert.Equal(t, trace.Snapshot, r.Snapshot().Traces[0].Events[1].Action, "a snapshot shows in the next")
	r.RecordHistory(0)
	assert.Empty(t, r.Snapshot().Traces)
}

func TestStatsKeysAndResets(t *testing.T) {
	r := newRig(t, torch)
	r.alloc(1000)
	r.free(r.alloc(3 * MiB))
	require.NoError(t, r.EmptyCache())
	stats := r.Stats()
	flat := maps.Collect(stats.All())
	assert.Len(t, flat, 9*3*4+9)
	for key, want := range map[string]device.Size{
		"allocation.all.peak": 2, "allocated_bytes.small_pool.current": 1024, "requested_bytes.small_pool.current": 1000,
		"reserved_bytes.all.peak": 22 * MiB, "reserved_bytes.large_pool.freed": 20 * MiB, "segment.all.current": 1,
		"inactive_split_bytes.large_pool.peak": 17 * MiB, "inactive_split.all.current": 1,
		"num_sync_all_streams": 1, "num_device_alloc": 2, "num_device_free": 1,
	} {
		assert.EqualValues(t, want, flat[key], key)
	}

	r.ResetPeakStats()
	r.ResetAccumulatedStats()
	stats = r.Stats()
	assert.Zero(t, stats.Counters)
	for _, g := range gauges(&stats) {
		assert.Equal(t, alloc.Stat[int64]{Current: g.Current, Peak: g.Current}, g)
	}
	r.free(r.alloc(512))
	assert.Equal(t, alloc.Stat[device.Size]{Current: 1024, Peak: 1536, Allocated: 512, Freed: 512}, r.Stats().AllocatedBytes.All)
}

func TestLookup(t *testing.T) {
	r := newRig(t)
	gone, b := r.alloc(KiB), r.alloc(1000)
	r.free(gone)
	want, err := r.SegmentOf(b)
	require.NoError(t, err)
	for p, block := range map[device.Ptr]alloc.Block{b.Ptr(): b, b.Ptr() + 999: b, b.Ptr() + 1000: {}, gone.Ptr(): {}} {
		seg, got, ok := r.Lookup(p)
		assert.True(t, ok)
		assert.Equal(t, want, seg)
		assert.Equal(t, block.String(), got.String(), "at %v", p)
	}
	for _, p := range []device.Ptr{0, want.Addr - 1, want.Addr.Add(want.Size)} {
		_, _, ok := r.Lookup(p)
		assert.False(t, ok, p)
	}
}
