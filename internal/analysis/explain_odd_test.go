package analysis_test

import (
	"math"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

func anyOf[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// oddSnapshot returns one that the readers let through and that no allocator would write, and options for it.
func oddSnapshot(r *rand.Rand) (*snapshot.Snapshot, analysis.ExplainOptions) {
	const mib = device.MiB
	huge := r.IntN(4) == 0
	size := func() device.Size {
		if huge && r.IntN(8) == 0 {
			return anyOf[device.Size](r, 1<<40, 1<<45, 1<<56)
		}
		return anyOf(r, 0, 1, 512, mib, mib+1, 2*mib, 20*mib, 100*mib, 130*mib, 400*mib)
	}
	addr := func() device.Ptr {
		return anyOf[device.Ptr](r, 0, 1<<32, 1<<32, 1<<32, 1<<63, math.MaxUint64-1<<29).Add(device.Size(r.IntN(6)) * 100 * mib)
	}
	snap := &snapshot.Snapshot{Source: snapshot.Source(r.IntN(3)), Settings: anyOf(r, "", "", "expandable_segments:True", "max_split_size_mb:20", "roundup_power2_divisions:2",
		"garbage_collection_threshold:0.1,per_process_memory_fraction:0.5", "large_segment_size_mb:1000000000,expandable_segments:True", "throw_on_cudamalloc_oom:True", "policy:tight")}
	pool := func() string { return "" }
	if snap.Source == snapshot.Segalloc {
		pool = func() string { return anyOf(r, "default", "default", "a", "b") }
		limit := func() device.Size { return anyOf(r, 0, 0, size(), math.MaxInt64) }
		snap.Devices = []snapshot.Device{{Capacity: limit(), Limit: limit()}}
		for range r.IntN(3) {
			snap.Devices[0].Pools = append(snap.Devices[0].Pools, snapshot.Pool{Name: pool(), Policy: anyOf(r, "", "torch", "lean", "tight"), Limit: limit()})
		}
	}
	for range r.IntN(4) {
		blocks := make([]snapshot.Block, r.IntN(4))
		for i := range blocks {
			blocks[i] = snapshot.Block{Size: size(), State: snapshot.State(r.IntN(3))}
			blocks[i].Requested = anyOf(r, blocks[i].Size, size())
		}
		snap.Segments = append(snap.Segments, tiled(snapshot.Segment{
			Stream: device.StreamID(r.IntN(2)), Pool: pool(), PoolID: anyOf(r, trace.PoolID{}, trace.PoolID{}, trace.PoolID{0, 1}),
			Small: r.IntN(4) == 0, Expandable: r.IntN(8) == 0, Paused: r.IntN(8) == 0,
		}, addr(), blocks...))
	}
	events := make([]trace.Event, r.IntN(30))
	for i := range events {
		events[i] = trace.Event{
			Action: anyOf(r, trace.Alloc, trace.FreeCompleted, trace.Action(r.IntN(11))), Addr: addr(), Size: size(),
			Stream: device.StreamID(r.IntN(2)), Pool: pool(), DeviceFree: anyOf(r, size(), size(), -1, math.MaxInt64),
		}
	}
	snap.Traces = []snapshot.Trace{{Events: events}}
	return snap, analysis.ExplainOptions{Limit: anyOf(r, 0, size(), device.GiB), Request: anyOf(r, 0, 0, size())}
}

var nonsense = regexp.MustCompile(`[ (]-\d|%!|\b0 (live |other |private )?(segment|block|stream|pool)s|limit of 0 B`)

func FuzzExplain(f *testing.F) {
	for seed := range uint64(150) {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, seed uint64) {
		snap, options := oddSnapshot(rand.New(rand.NewPCG(seed, 0)))
		e, err := analysis.Explain(t.Context(), snap, options)
		require.NoError(t, err)
		text := unwrapped(e)
		require.NotRegexp(t, nonsense, text)
		served := strings.Contains(e.Summary, "would not fail") && !strings.Contains(e.Summary, "would not fit")
		require.Equal(t, e.Sound(), strings.HasPrefix(e.Summary, "Nothing is wrong") || served, text)
		require.True(t, e.LimitBelow == 0 || e.LimitBelow > e.Limit, text)
		for _, finding := range e.Findings {
			require.True(t, finding.Bytes > 0 || finding.Cause == analysis.Full, text)
		}
		for _, a := range e.Advice {
			require.True(t, !a.Replayed || slices.ContainsFunc(e.Trials, func(trial analysis.Trial) bool {
				return (trial.Fits || trial.Needs > 0) && (strings.HasPrefix(a.Message, trial.Name) || trial.AsRecorded && a.Setting == "")
			}), text)
		}
		if strings.Contains(e.Summary, "Other settings would") {
			require.NotEmpty(t, settingsOf(e, true), text)
		}
	})
}

func TestReplaysThatTakeTooLongAreLeftOut(t *testing.T) {
	analysis.SetReplayTimeout(t, 0)
	e := explainUnder(t, recording(t, "oom.pickle"), 0)
	require.Empty(t, e.Trials)
	require.Equal(t, []string{expandableLine}, settingsOf(e, false))
	require.Contains(t, unwrapped(e), "10 of the 10 replays took too long")
}

func TestALimitThatNoReplayHasTestedDoesNotPass(t *testing.T) {
	snap := recording(t, "healthy")
	unlimited := explainUnder(t, snap, 0)
	require.True(t, unlimited.Sound(), unlimited.Summary)
	analysis.SetReplayTimeout(t, 0)

	below := explainUnder(t, snap, unlimited.PeakAllocated+1)
	require.False(t, below.Sound(), below.String())
	require.Contains(t, below.Summary, "it may not fit under a limit")
	require.True(t, explainUnder(t, snap, device.TiB).Sound(), "the recording itself shows that this limit has room")
}

func TestATraceWithTooManyStreamsIsNotReplayed(t *testing.T) {
	snap := recording(t, "oom.pickle")
	for i := range 2000 {
		snap.Traces[0].Events = slices.Insert(snap.Traces[0].Events, 0, trace.Event{Action: trace.Alloc, Addr: 512, Size: 512, Stream: device.StreamID(i)})
	}
	require.Contains(t, unwrapped(explainUnder(t, snap, 0)), "othing was replayed: the trace has more than 1024 streams")
}

// BenchmarkExplainAMillionEvents repeats the steps of a recording, and ends with a request that fails under a cap.
func BenchmarkExplainAMillionEvents(b *testing.B) {
	snap := recording(b, "varlen-capped")
	recorded := snap.Traces[0].Events
	failure := slices.IndexFunc(recorded, func(e trace.Event) bool { return e.Action == trace.OOM })
	var events, step []trace.Event
	freed := map[device.Ptr]bool{}
	for _, e := range slices.Backward(recorded[:failure]) { // the blocks that came and went
		if e.Action == trace.FreeRequested || e.Action == trace.FreeCompleted || e.Action == trace.Alloc && freed[e.Addr] {
			step, freed[e.Addr] = append(step, e), e.Action != trace.Alloc
		}
	}
	for slices.Reverse(step); len(events) < 1e6; {
		events = append(events, step...)
	}
	snap.Traces[0].Events = slices.Concat(events, recorded)
	for b.Loop() {
		require.NotNil(b, explainUnder(b, snap, 0).Failure)
	}
}
