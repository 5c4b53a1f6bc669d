package replay_test

import (
	"bytes"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/replay"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

// dumped replays w once, and returns what a file of that holds.
func dumped(t *testing.T, w *replay.Workload, options ...alloc.Option) (*snapshot.Snapshot, replay.Pass) {
	p, m := newPlayer(t, w, append(options, alloc.WithHistory(math.MaxInt))...)
	var file bytes.Buffer
	p.OnEnd = func(error) { require.NoError(t, snapfile.Write(&file, m.Snapshot(), snapfile.Format{})) }
	result := pass(t, p)
	snap, err := snapfile.Read(&file)
	require.NoError(t, err)
	return snap, result
}

// Other tools know nothing of aliases, and only add up the events.
func TestAPlainSumOverADumpGivesThePeakReserved(t *testing.T) {
	sign := map[trace.Action]device.Size{trace.SegmentAlloc: 1, trace.SegmentMap: 1, trace.SegmentFree: -1, trace.SegmentUnmap: -1}
	for _, name := range []string{"mixed/lifetimes", "mixed/stream-pool"} {
		for _, policy := range []alloc.Policy{alloc.Lean, alloc.Tight} {
			snap, result := dumped(t, scenario(t, name), alloc.WithPolicy(policy))
			var reserved, peak device.Size
			for _, e := range snap.Traces[0].Events {
				reserved += sign[e.Action] * e.Size
				peak = max(peak, reserved)
			}
			assert.Equal(t, result.PeakReserved, peak, "%s, %v", name, policy)
			for _, seg := range snap.Segments {
				reserved -= seg.Size
			}
			assert.Zero(t, reserved, "%s, %v: the sum ends at the segments", name, policy)
			line := timeline.New(snap, 0)
			assert.True(t, line.HasPages())
			assert.Empty(t, line.Notes)
		}
	}
}

func TestADumpWithPagesReplaysAsTheWorkloadThatMadeIt(t *testing.T) {
	original := scenario(t, "mixed/lifetimes")
	snap, result := dumped(t, original)
	w, err := replay.FromSnapshot(snap, replay.BusiestDevice)
	require.NoError(t, err)
	assert.False(t, slices.ContainsFunc(w.Ops, func(op replay.Op) bool { return op.Kind == replay.EmptyCache }))
	assert.Equal(t, result.PeakReserved, w.RecordedPeak)
	assert.Zero(t, w.RecordedMaps, "the file does not say which moves called the driver")
	again := firstPass(t, w)
	assert.Equal(t, result.PeakReserved, again.PeakReserved)
	assert.Equal(t, result.SegmentsCreated, again.SegmentsCreated)
}
