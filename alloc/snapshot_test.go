package alloc_test

import (
	"path"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/settings"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

func innermost(s *trace.Stack) string {
	if s == nil {
		return ""
	}
	return path.Ext(s.Frames()[0].Function)
}

func TestEventsAndSegmentsHaveStacks(t *testing.T) {
	r := newRig(t, alloc.WithConf("stacks:True,history:100,limit:2MiB"))
	var blocks []alloc.Block
	for range 2 {
		blocks = append(blocks, r.alloc(KiB))
	}
	_ = r.oom(3 * MiB)
	side := r.stream()
	release := r.hold(side)
	require.NoError(t, r.RecordStream(blocks[0], side))
	r.free(blocks...)
	pending := r.Snapshot()
	release()
	require.NoError(t, r.EmptyCache())

	events := r.Snapshot().Traces[0].Events
	var got []string
	for _, e := range events {
		got = append(got, e.Action.String()+innermost(e.Stack))
		assert.WithinDuration(t, time.Now(), time.UnixMicro(e.UnixMicro), time.Minute)
	}
	require.Equal(t, []string{
		"segment_alloc.allocOn", "alloc.allocOn", "alloc.allocOn", "oom.oom",
		"free_requested.free", "free_requested.free", "free_completed.free", "snapshot", "free_completed.free",
		"segment_free.TestEventsAndSegmentsHaveStacks",
	}, got)
	for _, s := range []*trace.Stack{events[1].Stack, events[2].Stack, pending.Segments[0].Stack, pending.Segments[0].Blocks[0].Stack} {
		assert.Equal(t, events[0].Stack.Frames(), s.Frames())
	}
	assert.Nil(t, pending.Segments[0].Blocks[1].Stack, "a free block")
}

func TestASnapshotDescribesTheDeviceAndItsPools(t *testing.T) {
	r := newRigOf(t, 400*MiB, alloc.WithLimit(300*MiB), alloc.WithMemoryFraction(0.5), alloc.WithHistory(100))
	require.NoError(t, r.mustPool("gone").Close())
	for _, p := range []*alloc.Pool{r.DefaultPool(), r.mustPool("a", alloc.PoolLimit(8*MiB)), r.mustPool("b", alloc.PoolPolicy(alloc.Torch)), r.HostPool()} {
		_, err := p.Alloc(1, nil)
		require.NoError(t, err)
	}
	s := r.stream()
	r.mustCapture(s, nil, func(*alloc.Graph) { r.allocOn(1, s) })

	snap := r.Snapshot()
	assert.Equal(t, snapshot.Segalloc, snap.Source)
	assert.Equal(t, []snapshot.Device{{Backend: "sim", Name: r.dev.Info().Name, Capacity: 400 * MiB, Limit: 200 * MiB, Pools: []snapshot.Pool{
		{Name: "default", Policy: "lean"}, {Name: "a", Policy: "lean", Limit: 8 * MiB}, {Name: "b", Policy: "torch"}, {Name: "graph 1", Policy: "lean"},
	}}}, snap.Devices)
	ids := map[string]trace.PoolID{}
	for _, seg := range snap.Segments {
		ids[seg.Pool] = seg.PoolID
	}
	assert.Equal(t, map[string]trace.PoolID{"default": {}, "a": {0, 2}, "b": {0, 3}, "graph 1": {1, 0}}, ids)
	for _, e := range snap.Traces[0].Events {
		if e.Pool == alloc.DefaultPoolName {
			assert.Nil(t, e.Recorded)
		} else {
			assert.Equal(t, &trace.Recorded{PoolID: ids[e.Pool]}, e.Recorded)
		}
	}
	host := r.Snapshot().HostEvents
	require.Len(t, host, 2)
	assert.Equal(t, snap.HostSegments[0].Addr, host[1].Addr)
	assert.Zero(t, newRig(t).Snapshot().Devices[0].Limit)
}

func TestSettingsRebuildTheTuning(t *testing.T) {
	for want, options := range map[string][]alloc.Option{
		"":                                    nil,
		"policy:torch, max_split_size_mb:128": {alloc.WithConf("policy:torch, max_split_size_mb:128")},
		"large_segment_size_mb:32,max_split_size_mb:128": {alloc.WithConf("large_segment_size_mb:32"), alloc.WithConf("max_split_size_mb:128")},
		"roundup_power2_divisions:4,throw_on_cudamalloc_oom:True": {
			alloc.WithConf("max_split_size_mb:128"),
			alloc.WithTorchSettings(alloc.TorchSettings{ThrowOnOOM: true, RoundupDivisions: [16]int{4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4}}),
		},
	} {
		assert.Equal(t, want, newRig(t, options...).Snapshot().Settings)
	}

	odd := alloc.TorchSettings{
		LargeSegmentSize: 12 * MiB, MaxSplitSize: 100_000_000, MaxNonSplitRounding: 30 * MiB, GCThreshold: 1.0 / 3, ThrowOnOOM: true,
		RoundupDivisions: [16]int{0, 2, 15: 8}, PinnedMaxRound: 1, PinnedMaxCached: 64 * KiB, PinnedReserve: device.GiB,
	}
	r := newRig(t, alloc.WithTorchSettings(odd))
	assert.Equal(t, odd, alloc.TuningOf(newRig(t, alloc.WithConf(r.Snapshot().Settings)).Allocator))
	require.NoError(t, r.Configure("max_split_size_mb:14"))
	assert.Equal(t, alloc.TuningOf(r.Allocator), alloc.TuningOf(newRig(t, alloc.WithConf(r.Snapshot().Settings)).Allocator))
}

func TestHistoryAsASetting(t *testing.T) {
	t.Setenv(alloc.ConfVariable, "history:3")
	r := newRig(t)
	r.free(r.alloc(1))
	require.NoError(t, r.Configure("limit:1GiB"))
	require.NoError(t, r.Configure("history:3"))
	assert.Error(t, r.Configure("history:0,limit:x"))
	assert.Len(t, r.Snapshot().Traces[0].Events, 3)
	require.NoError(t, r.Configure("history:0"))
	assert.Empty(t, r.Snapshot().Traces)
	assert.Empty(t, newRig(t, alloc.WithHistory(0)).Snapshot().Traces)
	assert.ErrorIs(t, settings.Check("history:-1"), alloc.ErrInvalid)
	_, err := alloc.New(r.dev, alloc.WithHistory(-1))
	assert.ErrorIs(t, err, alloc.ErrInvalid)
}

func TestObserveOOM(t *testing.T) {
	var order []string
	var snaps []*snapshot.Snapshot
	as := func(name string) func(*alloc.OOMError, *snapshot.Snapshot) {
		return func(_ *alloc.OOMError, snap *snapshot.Snapshot) {
			order, snaps = append(order, name), append(snaps, snap)
		}
	}
	r := newRig(t, alloc.WithLimit(2*MiB), alloc.WithOOMObserver(as("option")))
	cancel := r.ObserveOOM(func(e *alloc.OOMError, take func() *snapshot.Snapshot) { as("all")(e, take()) })
	r.ObserveOOM(func(e *alloc.OOMError, take func() *snapshot.Snapshot) {
		if e.Requested == 4*MiB {
			as("choosy")(e, take())
		}
	})
	_ = r.oom(3 * MiB)
	cancel()
	_ = r.oom(4 * MiB)
	assert.Equal(t, []string{"all", "option", "choosy", "option"}, order)
	assert.NotSame(t, snaps[0], snaps[1])
	require.Len(t, snaps[2].Traces[0].Events, 1, "there is no history")
	assert.Equal(t, "OOM 0x0 4 MiB stream 0x0", snaps[2].Traces[0].Events[0].String())

	r.alloc(1)
	require.NoError(t, r.HostPool().SetLimit(MiB))
	_, err := r.HostPool().Alloc(4*MiB, nil)
	require.ErrorIs(t, err, alloc.ErrOutOfMemory)
	assert.Len(t, snaps[4].Segments, 1)
	assert.Equal(t, trace.OOM, snaps[4].HostEvents[0].Action)
}

func TestAFailureKeepsItsPlaceWhileAnObserverIsSlow(t *testing.T) {
	for _, history := range []int{100, 2} { // the short one has lost it, so it is put last
		r := newRig(t, alloc.WithLimit(2*MiB), alloc.WithHistory(history))
		b := r.alloc(1)
		var events []trace.Event
		r.ObserveOOM(func(_ *alloc.OOMError, take func() *snapshot.Snapshot) {
			r.free(b)
			events = take().Traces[0].Events
		})
		_ = r.oom(3 * MiB)
		assert.Equal(t, trace.OOM, events[2].Action)
		assert.Len(t, events, min(history+1, 5))
	}
}

// Allocation pauses for this long.
func BenchmarkSnapshot(b *testing.B) {
	const events = 100_000
	r := newRig(b, alloc.WithHistory(events), alloc.WithStacks())
	for range events / 3 {
		pair(b, r.Allocator, KiB, nil)
	}
	for range 2000 {
		_, err := r.Alloc(256*KiB, nil)
		require.NoError(b, err)
	}
	for b.Loop() {
		r.Snapshot()
	}
}
