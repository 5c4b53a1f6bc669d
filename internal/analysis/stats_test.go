package analysis_test

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// tiled returns a segment that is like another, with blocks that lie one after another from addr.
func tiled(like snapshot.Segment, addr device.Ptr, blocks ...snapshot.Block) snapshot.Segment {
	like.Addr = addr
	for _, b := range blocks {
		b.Addr = addr.Add(like.Size)
		like.Blocks, like.Size = append(like.Blocks, b), like.Size+b.Size
	}
	return like
}

func heldBlock(size device.Size, label string, frames ...trace.Frame) snapshot.Block {
	return snapshot.Block{Size: size, Requested: size, State: snapshot.Allocated, Label: label, Stack: trace.NewStack(frames...)}
}

func TestStatsOfEveryKindOfSegment(t *testing.T) {
	free := func(size device.Size) snapshot.Block { return snapshot.Block{Size: size, Requested: 1} }
	snap := &snapshot.Snapshot{
		Source: snapshot.Segalloc, Settings: "limit:1MiB",
		Devices: []snapshot.Device{{Backend: "sim", Limit: device.MiB, Pools: []snapshot.Pool{{Name: "default", Policy: "lean"}, {Name: "kv", Policy: "tight", Limit: 8192}}}},
		Segments: []snapshot.Segment{
			tiled(snapshot.Segment{Pool: "default", Registered: []string{"tp", "dp", "dp (2)"}}, 0x10000,
				snapshot.Block{Size: 1024, Requested: 1000, State: snapshot.Allocated}, free(512), snapshot.Block{Size: 2560, State: snapshot.PendingFree}),
			tiled(snapshot.Segment{Pool: "default", Stream: 7, Small: true, Registered: []string{"tp"}}, 0x20000, free(2048)),
			tiled(snapshot.Segment{Pool: "kv", PoolID: trace.PoolID{0, 1}, Paused: true}, 0x30000, heldBlock(512, ""), free(7680)),
			tiled(snapshot.Segment{Device: 2, PoolID: trace.PoolID{1, 0}}, 0x40000, snapshot.Block{Size: 512, State: snapshot.Allocated}),
		},
		HostSegments: []snapshot.Segment{tiled(snapshot.Segment{Device: -1}, 0x50000, heldBlock(512, ""), free(512))},
		Traces: []snapshot.Trace{{Dropped: 5, Events: []trace.Event{
			{Action: trace.Alloc, Addr: 0x20000, Size: 2048}, {Action: trace.FreeRequested, Addr: 0x20000, Size: 2048},
			{Action: trace.FreeCompleted, Addr: 0x20000, Size: 2048}, {Action: trace.OOM, Size: device.GiB},
			{Recorded: &trace.Recorded{Action: "novel"}},
		}}},
	}
	s, err := analysis.Stats(snap, analysis.StatsOptions{})
	require.NoError(t, err)
	assert.Equal(t, analysis.Usage{
		Segments: 3, Reserved: 6656, Allocated: 2048, Blocks: 3, Rounding: 24, Pending: 2560, Cached: 2560, Idle: 2048, LargestFree: 2048, Paused: 8192,
	}, s.Usage)
	assert.Equal(t, `2 KiB allocated of 6.50 KiB reserved, in 3 segments; 5 events; recorded by segalloc
Settings: limit:1MiB

Device 0: sim, limit 1 MiB
                segments  reserved  allocated   pending    cached  largest free
  all                  2     6 KiB   1.50 KiB  2.50 KiB  2.50 KiB         2 KiB
    large              1     4 KiB   1.50 KiB  2.50 KiB     512 B         512 B
    small              1     2 KiB          -         -     2 KiB         2 KiB
  pool default         2     6 KiB      1 KiB  2.50 KiB  2.50 KiB         2 KiB
    stream 0x0         1     4 KiB      1 KiB  2.50 KiB     512 B         512 B
    stream 0x7         1     2 KiB          -         -     2 KiB         2 KiB
  pool kv              0         -      512 B         -         -             -
    stream 0x0         0         -      512 B         -         -             -

  allocated   2 blocks; rounding wastes 24 B
  cached      2 KiB in idle segments, 512 B in segments that are in use
  peak        3.50 KiB allocated, 6 KiB reserved
  pool        default: lean
  pool        kv: tight, limit 8 KiB
  paused      kv: 8 KiB given back
  registered  dp: 1 segment, 4 KiB
  registered  dp (2): 1 segment, 4 KiB
  registered  tp: 2 segments, 6 KiB
  events      1 alloc, 1 free_completed, 1 free_requested
              1 novel, 1 oom
  failures    1 request ran out of memory

Device 2
                segments  reserved  allocated  pending  cached  largest free
  all                  1     512 B      512 B        -       -             -
  pool (1, 0)          1     512 B      512 B        -       -             -
    stream 0x0         1     512 B      512 B        -       -             -

  allocated  1 block; rounding wastes 0 B

Pinned host memory: 512 B allocated of 1 KiB reserved, in 1 segment

Note: on device 0, the 5 events before the trace were dropped.
`, s.String())

	s, err = analysis.Stats(snap, analysis.StatsOptions{Device: new(2)})
	require.NoError(t, err)
	assert.Equal(t, device.Size(512), s.Reserved)
	assert.Contains(t, s.String(), "RecordHistory")
	_, err = analysis.Stats(snap, analysis.StatsOptions{Device: new(1)})
	assert.ErrorIs(t, err, analysis.ErrLacks)
	assert.ErrorContains(t, err, "only of devices 0, 2")
}

func TestStatsAgreeWithTheAllocator(t *testing.T) {
	m, err := segalloc.Open(segalloc.Sim, 0)
	require.NoError(t, err)
	defer func() { assert.NoError(t, m.Close()) }()
	m.RecordHistory(1000)
	for i := range device.Size(30) {
		b, err := m.Alloc(1+i*i*9000, nil)
		require.NoError(t, err)
		if i%3 == 0 {
			require.NoError(t, m.Free(b))
		}
	}
	s, err := analysis.Stats(m.Snapshot(), analysis.StatsOptions{})
	require.NoError(t, err)
	own := m.Stats()
	assert.Equal(t, own.ReservedBytes.All.Current, s.Reserved)
	assert.Equal(t, own.ReservedBytes.Small.Current, s.Devices[0].Small.Reserved)
	assert.Equal(t, own.ReservedBytes.All.Peak, s.Devices[0].PeakReserved)
	assert.Equal(t, own.AllocatedBytes.All.Current, s.Allocated)
	assert.Equal(t, own.RequestedBytes.All.Current, s.Allocated-s.Rounding)
	assert.Len(t, s.Devices[0].Pools, 1)
}

func TestStatsSumsTheStreamsAndPoolsThatItDoesNotList(t *testing.T) {
	snap := &snapshot.Snapshot{}
	for i := range uint64(30) {
		like := snapshot.Segment{Stream: device.StreamID(i), PoolID: trace.PoolID{max(i, 14) - 14}}
		snap.Segments = append(snap.Segments, tiled(like, device.Ptr(i+1)<<20, heldBlock(1024, "")))
	}
	s, err := analysis.Stats(snap, analysis.StatsOptions{})
	require.NoError(t, err)
	assert.Regexp(t, `3 other streams +3 +3 KiB`, s.String())
	assert.Regexp(t, `4 other pools +4 +4 KiB`, s.String())
}

func TestReportsOnNothing(t *testing.T) {
	for name, report := range map[string]func(*snapshot.Snapshot) (fmt.Stringer, error){
		"stats": func(s *snapshot.Snapshot) (fmt.Stringer, error) {
			return analysis.Stats(s, analysis.StatsOptions{})
		},
		"top": func(s *snapshot.Snapshot) (fmt.Stringer, error) {
			return analysis.Top(s, analysis.TopOptions{})
		},
		"diff": func(s *snapshot.Snapshot) (fmt.Stringer, error) {
			return analysis.Diff(&snapshot.Snapshot{}, s, analysis.DiffOptions{})
		},
	} {
		_, err := report(nil)
		assert.ErrorIs(t, err, device.ErrInvalid, name)
		for _, snap := range []*snapshot.Snapshot{{}, {Devices: []snapshot.Device{{}}}} {
			r, err := report(snap)
			require.NoError(t, err, name)
			assert.Contains(t, r.String(), "0 B", name)
			text, err := json.Marshal(r)
			require.NoError(t, err)
			assert.NotContains(t, string(text), "null", name)
		}
	}
}
