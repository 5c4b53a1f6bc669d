package whatif

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

var (
	plain    = Setup{Policy: alloc.Torch, PyTorch: true}
	stitched = Setup{Policy: alloc.Torch, PyTorch: true, Tuning: Tuning{}.With(KeyExpandable, "True")}
)

func load(t *testing.T, path string) (*timeline.Timeline, *Script) {
	snap, err := snapfile.ReadFile("../../" + path)
	require.NoError(t, err)
	l := timeline.New(snap, 0)
	s, err := NewScript(l, Plan{End: l.Now()})
	require.NoError(t, err)
	return l, s
}

func run(t *testing.T, s *Script, setup Setup, limit Limit) Outcome {
	out, err := s.Run(t.Context(), setup, limit)
	require.NoError(t, err)
	return out
}

// The figures are PyTorch's own, from replays on an H200: peak requested over peak reserved,
// and the lowest cap that it ran under, in steps of 2% of the first.
func TestTheModelOfExpandableSegmentsReservesWhatPyTorchDid(t *testing.T) {
	for _, c := range []struct {
		name       string
		requested  device.Size
		efficiency float64
		lowestCap  device.Size
	}{
		{"gather-streams", 2426622144, 90.3, 0},
		{"gpt2-fixed", 13292217032, 93.3, 102},
		{"llama-lora-recompute", 6318417568, 80.7, 104},
		{"moe-train", 11821128536, 95.3, 102},
	} {
		_, s := load(t, "bench/traces/"+c.name+".pickle.gz")
		assert.InDelta(t, c.efficiency, 100*float64(c.requested)/float64(run(t, s, stitched, Limit{}).PeakReserved), 0.05, c.name)
		if c.lowestCap > 0 {
			assert.True(t, run(t, s, stitched, Limit{c.requested * c.lowestCap / 100, true}).Fits, c.name)
			assert.False(t, run(t, s, stitched, Limit{c.requested * (c.lowestCap - 2) / 100, true}).Fits, c.name)
		}
	}
}

func TestAReplayAsRecordedEndsAsRecorded(t *testing.T) {
	for name, setup := range map[string]Setup{"expandable.pickle": stitched, "graph-pool.pickle": plain, "gpt2-stacks.pickle.gz": plain} {
		l, s := load(t, "snapshot/snapfile/testdata/"+name)
		assert.Equal(t, Outcome{true, slices.Max(l.Reserved)}, run(t, s, setup, Limit{}), name)
	}
}

func TestAResumedReplayReservesWhatTheRecordingDid(t *testing.T) {
	recorded := plain
	recorded.Recorded = true
	for _, path := range []string{"snapshot/snapfile/testdata/gpt2-stacks.pickle.gz", "bench/traces/moe-train.pickle.gz"} {
		snap, err := snapfile.ReadFile("../../" + path)
		require.NoError(t, err)
		events := snap.Traces[0].Events
		for _, cut := range []int{len(events) / 20, len(events) / 5, len(events) / 2, len(events) - 1} {
			snap.Traces[0].Events = events[cut:]
			l := timeline.New(snap, 0)
			s, err := NewScript(l, Plan{End: l.Now(), Resume: true})
			require.NoError(t, err)
			assert.Equal(t, Outcome{true, slices.Max(l.Reserved)}, run(t, s, recorded, Limit{Bytes: device.TiB}), "%s from %d", path, cut)
			if cut == len(events)-1 {
				assert.Less(t, run(t, s, recorded, Limit{}).PeakReserved, slices.Max(l.Reserved), "with no limit, the idle segments are left out")
			}
		}
	}
}

func TestAResumedReplayKeepsWhatWasTooLittleToSplitOff(t *testing.T) {
	const mib = device.MiB
	seg := snapshot.Segment{Addr: 1 << 30, Size: 20 * mib}
	next := seg.Addr
	for i, size := range []device.Size{5 * mib, mib / 2, 5 * mib, 19 * mib / 2} {
		seg.Blocks = append(seg.Blocks, snapshot.Block{Addr: next, Size: size, Requested: size, State: []snapshot.State{snapshot.Allocated, snapshot.Inactive}[i%2]})
		next = next.Add(size)
	}
	l := timeline.New(&snapshot.Snapshot{Segments: []snapshot.Segment{seg}}, 0)
	for request, fits := range map[device.Size]bool{19 * mib / 2: true, 10 * mib: false} {
		s, err := NewScript(l, Plan{End: l.Now(), Resume: true, Request: &Request{Size: request}})
		require.NoError(t, err)
		assert.Equal(t, fits, run(t, s, plain, Limit{Bytes: seg.Size}).Fits)
	}
}

func TestLeast(t *testing.T) {
	_, s := load(t, "snapshot/snapfile/testdata/gpt2-stacks.pickle.gz")
	least, err := s.Least(t.Context(), stitched, Limit{10 * device.GiB, true})
	require.NoError(t, err)
	assert.True(t, run(t, s, stitched, Limit{least, true}).Fits)
	assert.False(t, run(t, s, stitched, Limit{least * 98 / 100, true}).Fits)
}

func TestWhichReleasesWereTheProgramsOwn(t *testing.T) {
	here, there := trace.NewStack(trace.Frame{Line: 1}), trace.NewStack(trace.Frame{Line: 2})
	const size = 100 * device.MiB
	for name, c := range map[string]struct {
		release *trace.Stack
		next    trace.Event
		plan    Plan
		own     bool
	}{
		"before a cache hit":         {nil, trace.Event{Action: trace.Alloc}, Plan{ReleasesUnasked: true}, true},
		"before a failure":           {nil, trace.Event{Action: trace.OOM}, Plan{}, false},
		"from another line":          {there, trace.Event{Action: trace.SegmentAlloc, Stack: here}, Plan{Limit: size}, true},
		"from the request's line":    {here, trace.Event{Action: trace.SegmentAlloc, Stack: here}, Plan{}, false},
		"with room to spare":         {nil, trace.Event{Action: trace.SegmentAlloc}, Plan{Limit: 2 * size}, true},
		"at the limit":               {nil, trace.Event{Action: trace.SegmentAlloc}, Plan{Limit: 2*size - 1}, false},
		"by an allocator that saves": {nil, trace.Event{Action: trace.SegmentAlloc}, Plan{ReleasesUnasked: true}, false},
	} {
		c.next.Addr, c.next.Size = 1<<40, size
		l := timeline.New(&snapshot.Snapshot{Traces: []snapshot.Trace{{Events: []trace.Event{
			{Action: trace.SegmentFree, Addr: 1 << 30, Size: size, Stack: c.release}, c.next,
		}}}}, 0)
		var s Script
		s.addEmptyings(l, 2, c.plan)
		assert.Equal(t, c.own, len(s.ops) == 1, name)
	}
}

func TestALimitThatFellHoldsOnlyFromThenOn(t *testing.T) {
	const size = 100 * device.MiB
	var events []trace.Event
	for _, action := range []trace.Action{trace.SegmentAlloc, trace.Alloc, trace.FreeCompleted, trace.SegmentFree, trace.Snapshot} {
		events = append(events, trace.Event{Action: action, Addr: 1 << 30, Size: size})
	}
	l := timeline.New(&snapshot.Snapshot{Traces: []snapshot.Trace{{Events: events}}}, 0)
	for request, fits := range map[device.Size]bool{40 * device.MiB: true, 60 * device.MiB: false} {
		s, err := NewScript(l, Plan{End: 5, Limit: size / 2, Request: &Request{Size: request}})
		require.NoError(t, err)
		assert.Equal(t, Outcome{fits, size}, run(t, s, plain, Limit{Bytes: size / 2}))
	}
}

func TestParseTuning(t *testing.T) {
	for text, want := range map[string]string{
		"max_split_size_mb: 128,":                   "max_split_size_mb:128",
		"max_split_size_mb:64,max_split_size_mb:32": "max_split_size_mb:32",
		"roundup_power2_divisions:[256:4,>:1]":      "roundup_power2_divisions:[256:4,>:1]",
	} {
		tuning, whole := ParseTuning(text)
		assert.True(t, whole, text)
		assert.Equal(t, want, tuning.String())
	}
	tuning, whole := ParseTuning("from_the_future:1,expandable_segments:True,max_split_size_mb:40abc")
	assert.False(t, whole)
	assert.Equal(t, stitched.Tuning, tuning)
}

func TestLeanIsReplayedWithItsRecordedLeeway(t *testing.T) {
	_, s := load(t, "bench/traces/gpt2-fixed.pickle.gz")
	tuning, _ := ParseTuning("pages:False,leeway:0.2,leeway:0")
	strict := run(t, s, Setup{Policy: alloc.Lean, Tuning: tuning}, Limit{})
	relaxed := run(t, s, Setup{Policy: alloc.Lean, Tuning: tuning.Without(keyLeeway)}, Limit{})
	assert.Greater(t, relaxed.PeakReserved, strict.PeakReserved+strict.PeakReserved/100)
}
