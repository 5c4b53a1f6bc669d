package analysis_test

import (
	"context"
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

// recording opens one of testdata's, or else one of snapfile's.
func recording(t testing.TB, name string) *snapshot.Snapshot {
	t.Helper()
	path := filepath.Join("testdata", name+".pickle.gz")
	if filepath.Ext(name) != "" {
		path = filepath.Join("../../snapshot/snapfile/testdata", name)
	}
	snap, err := snapfile.ReadFile(path)
	require.NoError(t, err)
	return snap
}

func explainUnder(t testing.TB, snap *snapshot.Snapshot, limit device.Size) *analysis.Explanation {
	t.Helper()
	e, err := analysis.Explain(t.Context(), snap, analysis.ExplainOptions{Limit: limit})
	require.NoError(t, err)
	return e
}

func causesOf(e *analysis.Explanation) (causes []analysis.Cause) {
	for _, f := range e.Findings {
		causes = append(causes, f.Cause)
	}
	return causes
}

// settingsOf returns the lines to paste that were replayed, or those that were not.
func settingsOf(e *analysis.Explanation, replayed bool) (lines []string) {
	for _, a := range e.Advice {
		if a.Setting != "" && a.Replayed == replayed {
			lines = append(lines, a.Setting)
		}
	}
	return lines
}

const expandableLine = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"

func TestExplainNamesTheFourPinningBlocks(t *testing.T) {
	e := explainUnder(t, recording(t, "oom.pickle"), 0)
	require.Equal(t, []analysis.Cause{analysis.Pinned}, causesOf(e))
	assert.Equal(t, 4*370*device.MiB, e.Findings[0].Bytes)
	var want []analysis.Culprit
	for _, addr := range []device.Ptr{139621400838144, 139621837045760, 139622273253376, 139622709460992} {
		want = append(want, analysis.Culprit{
			Addr: addr, Size: 30 * device.MiB, SegmentAddr: addr, SegmentSize: 400 * device.MiB,
			Site: "<lambda> (train.py:5) in keep_small_in_large (train.py:9)",
		})
		assert.Contains(t, e.String(), fmt.Sprintf("30 MiB at %v pins a segment of 400 MiB", addr))
	}
	assert.Equal(t, want, e.Findings[0].Blocks)
	assert.Equal(t, 900*device.MiB, e.Failure.Requested)
	assert.Equal(t, [2]device.Size{1600 * device.MiB, 2500 * device.MiB}, [2]device.Size{e.Limit, e.LimitBelow})
	assert.Equal(t, []string{expandableLine, "PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:256", plugInLine}, settingsOf(e, true))
	assert.False(t, e.Sound())
}

// Each row is where its causes fire, and where all the others must not.
func TestExplainOnPyTorchsRecordings(t *testing.T) {
	type causes = []analysis.Cause
	for _, c := range []struct {
		name    string
		limit   device.Size
		want    causes
		bytes   device.Size // of the first, in whole MiB
		summary string
	}{
		{"pinned-device", 0, causes{analysis.Pinned}, 1480, "Other settings would have fitted"},
		{"stranded", 0, causes{analysis.Stranded}, 1480, "cache stranded on streams"},
		{"pending", 0, causes{analysis.PendingFrees}, 1400, "lost to pending frees"},
		{"private", 0, causes{analysis.PrivatePools}, 1201, "No setting of PyTorch's that was tried would have fitted under 1.18 GiB, the least"},
		{"one-pass", 0, causes{analysis.Full}, 4015, "really full"},
		{"varlen-expandable", 0, causes{analysis.Full}, 5302, "really full"},
		{"varlen-capped", 0, causes{analysis.Full, analysis.Pinned}, 5302, "If it was under 6.15 GiB, memory was really full; if not, 367.38 MiB was lost to pinned segments. Other settings may have fitted."},
		{"varlen-capped", 6552 * device.MiB, causes{analysis.Pinned}, 367, "Other settings would have fitted under a limit of 6.40 GiB."},
		{"varlen-capped", 6000 * device.MiB, causes{analysis.Full}, 5302, "No setting of PyTorch's that was tried would have fitted"},
		{"growing-expandable", 4216 * device.MiB, causes{analysis.Growth, analysis.Full}, 0, "grows from step to step"},
		{"leak", 0, causes{analysis.Growth}, 0, "No request failed, but live memory grows"},
		{"healthy", 0, nil, 0, "Nothing is wrong"},
		{"healthy", 4 * device.GiB, nil, 0, "It would fit under a limit of 4 GiB"},
		{"healthy", 2 * device.GiB, causes{analysis.Full}, 2904, "it would not fit under a limit of 2 GiB"},
		{"expandable.pickle", 0, nil, 0, "Nothing is wrong"},
		{"graph-pool.pickle", 0, nil, 0, "Nothing is wrong"},
		{"gpt2-stacks.pickle.gz", 0, nil, 0, "Nothing is wrong"},
	} {
		t.Run(fmt.Sprint(c.name, " ", c.limit), func(t *testing.T) {
			e := explainUnder(t, recording(t, c.name), c.limit)
			require.Equal(t, c.want, causesOf(e), e.String())
			assert.Contains(t, e.Summary, c.summary)
			assert.Equal(t, c.want == nil, e.Sound())
			if c.bytes > 0 {
				assert.Equal(t, c.bytes, e.Findings[0].Bytes/device.MiB)
			}
			if e.Failure != nil {
				assert.False(t, e.Trials[0].Fits, "the recorded settings fail in the replay too")
			}
		})
	}
}

// The programs were run again on the GPU under each setting, to see which got past the request.
func TestExplainAgreesWithPyTorchOnWhatFits(t *testing.T) {
	const expandable, divisions = "expandable_segments:True", "roundup_power2_divisions:4"
	split := func(sizes ...int) (confs []string) {
		for _, mb := range sizes {
			confs = append(confs, fmt.Sprint("max_split_size_mb:", mb))
		}
		return confs
	}
	for _, c := range []struct {
		name   string
		capMiB device.Size
		fitted []string
	}{
		{"oom.pickle", 2048, append(split(256, 128, 64, 32), expandable, divisions)},
		{"stranded", 2048, append(split(256, 128, 64, 32), expandable)},
		{"pending", 2048, append(split(512, 256, 128, 64, 32), expandable)},
		{"varlen-capped", 6552, append(split(64, 32), expandable)},
		{"private", 2048, nil},
		{"one-pass", 4096, nil},
	} {
		var fits []string
		for _, trial := range explainUnder(t, recording(t, c.name), c.capMiB*device.MiB).Trials {
			if trial.Fits && trial.Allocator == "pytorch" {
				fits = append(fits, trial.Conf)
			}
		}
		assert.ElementsMatch(t, c.fitted, fits, c.name)
	}
}

func TestExplainInfersTheLimit(t *testing.T) {
	for name, capMiB := range map[string]device.Size{"stranded": 2048, "one-pass": 4096, "varlen-capped": 6552, "growing-expandable": 4216} {
		e := explainUnder(t, recording(t, name), 0)
		assert.LessOrEqual(t, e.Limit, capMiB*device.MiB, name)
		assert.Greater(t, e.LimitBelow, capMiB*device.MiB, name)
	}
	full := explainUnder(t, recording(t, "pinned-device"), 0)
	assert.InDelta(t, 2048, int(full.Limit/device.MiB), 4)
	assert.Zero(t, full.LimitBelow)

	snap := recording(t, "oom.pickle")
	snap.Settings = "per_process_memory_fraction:0.014"
	e := explainUnder(t, snap, 0)
	assert.EqualValues(t, 1983, e.Limit/device.MiB)
	assert.Equal(t, "PYTORCH_CUDA_ALLOC_CONF=per_process_memory_fraction:0.014,expandable_segments:True", e.Advice[0].Setting)
}

func TestExplainOffersNoSettingToADeviceThatWasSurelyFull(t *testing.T) {
	e := explainUnder(t, recording(t, "one-pass"), 0)
	require.NotZero(t, e.Trials[1].Needs, "it fits at the very top of the range")
	assert.Empty(t, settingsOf(e, true))
}

func TestExplainSaysThatPyTorchDidNotLookAgain(t *testing.T) {
	assert.Contains(t, unwrapped(explainUnder(t, recording(t, "pending"), 0)), "did not search its cache again")
}

func TestAFailureDuringACaptureIsInTheGraphsPool(t *testing.T) {
	snap := recording(t, "private")
	events := snap.Traces[0].Events
	private := snap.Segments[slices.IndexFunc(snap.Segments, func(s snapshot.Segment) bool { return s.Private() })]
	events[slices.IndexFunc(events, func(e trace.Event) bool { return e.Action == trace.OOM })].Stream = private.Stream
	assert.NotContains(t, causesOf(explainUnder(t, snap, 0)), analysis.PrivatePools)
}

func TestExplainWithMoreMemory(t *testing.T) {
	e := explainUnder(t, recording(t, "oom.pickle"), 3*device.GiB)
	assert.Equal(t, []analysis.Cause{analysis.Pinned}, causesOf(e), "the cause is that of the failure that happened")
	assert.Contains(t, e.Summary, "It would have fitted under a limit of 3 GiB.")
	assert.Equal(t, analysis.Advice{Message: "With a limit of 3 GiB, the recorded settings get past this request.", Replayed: true}, e.Advice[0])
}

// cut leaves the part of a trace from one percentage of the way to its last failure, or else its end.
func cut(snap *snapshot.Snapshot, percent int) *snapshot.Snapshot {
	events := snap.Traces[0].Events
	end := slices.IndexFunc(events, func(e trace.Event) bool { return e.Action == trace.OOM })
	if end < 0 {
		end = len(events)
	}
	snap.Traces[0].Events = events[end*percent/100:]
	return snap
}

func TestATraceThatBeginsMidRunFailsInTheReplayToo(t *testing.T) {
	for name, capMiB := range map[string]device.Size{"oom.pickle": 2048, "stranded": 2048, "varlen-capped": 6552} {
		for _, percent := range []int{50, 90} {
			e := explainUnder(t, cut(recording(t, name), percent), capMiB*device.MiB)
			assert.False(t, e.Trials[0].Fits, e.String())
			assert.Equal(t, expandableLine, e.Advice[0].Setting, name)
			assert.True(t, e.Advice[0].Replayed, name)
			assert.Contains(t, unwrapped(e), "the replays start with those blocks where they were")
		}
	}
}

func TestExplainCallsNothingReplayedIfTheReplayDoesNotFail(t *testing.T) {
	e := explainUnder(t, cut(recording(t, "pending"), 100), 0) // that the frees came too late is lost
	assert.True(t, e.Trials[0].Fits)
	assert.False(t, slices.ContainsFunc(e.Advice, func(a analysis.Advice) bool { return a.Replayed }))
	assert.Equal(t, []string{expandableLine, plugInLine}, settingsOf(e, false))
	assert.NotContains(t, e.Summary, "fitted")
}

func TestTheEndOfAStepDoesNotShowThatTheCacheIsIdle(t *testing.T) {
	e := explainUnder(t, cut(recording(t, "healthy"), 90), 0)
	assert.True(t, e.Sound(), e.String())
	assert.Empty(t, e.Advice)
}

func TestFreePagesOfExpandableSegmentsAreNotPinned(t *testing.T) {
	e := explainUnder(t, recording(t, "growing-expandable"), 0)
	require.Equal(t, analysis.Pinned, e.Findings[0].Cause)
	assert.Empty(t, e.Findings[0].Blocks)

	snap := recording(t, "varlen-expandable") // it was taken after the error had freed nearly everything
	snap.Traces = nil
	e = explainUnder(t, snap, 0)
	assert.Equal(t, "Nothing is wrong in this one moment: 65 MiB of 5.27 GiB reserved is live, and 5.15 GiB could be given back.", e.Summary)
}

func TestARequestThatCannotHaveFailedIsBlamedOnNothing(t *testing.T) {
	for _, c := range []struct {
		name           string
		request, limit device.Size
	}{
		{"varlen-capped", 1000 * device.MiB, 0},          // idle segments would have gone
		{"oom.pickle", 300 * device.MiB, 0},              // a free piece would have done
		{"oom.pickle", 900 * device.MiB, 8 * device.GiB}, // the limit had room
	} {
		snap := recording(t, c.name)
		snap.Traces = nil
		e, err := analysis.Explain(t.Context(), snap, analysis.ExplainOptions{Request: c.request, Limit: c.limit})
		require.NoError(t, err)
		assert.Contains(t, e.Summary, "would not fail in the state that the file shows", c)
		assert.Nil(t, e.Failure, c)
		assert.Empty(t, e.Findings, c)
		assert.Empty(t, e.Advice, c)
		assert.Equal(t, c.limit, e.Limit)
	}
}

// Each row changes the end of oom.pickle.
func TestExplainOnOtherFailures(t *testing.T) {
	type causes = []analysis.Cause
	gone := func(snap *snapshot.Snapshot, _ *trace.Event) { // a segment of 1 GiB, just before the failure
		events := snap.Traces[0].Events
		made, freed := trace.Event{Action: trace.SegmentAlloc, Addr: 1 << 40, Size: device.GiB}, trace.Event{Action: trace.SegmentFree, Addr: 1 << 40, Size: device.GiB}
		snap.Traces[0].Events = slices.Insert(events, len(events)-1, made, freed)
	}
	idleOn := func(stream device.StreamID) func(*snapshot.Snapshot, *trace.Event) {
		return func(snap *snapshot.Snapshot, _ *trace.Event) {
			snap.Segments = append(snap.Segments, tiled(snapshot.Segment{Stream: stream}, 1<<48, snapshot.Block{Size: 2 * device.GiB}))
		}
	}
	for name, c := range map[string]struct {
		change func(*snapshot.Snapshot, *trace.Event)
		want   causes
		text   string
	}{
		"a small request": {func(_ *snapshot.Snapshot, e *trace.Event) { e.Size, e.DeviceFree = 512, 0 },
			causes{analysis.Pinned}, "in them. A request of up to 1 MiB can use only the small segments"},
		"a giant one": {func(_ *snapshot.Snapshot, e *trace.Event) { e.Size = device.TiB },
			causes{analysis.Full, analysis.Pinned}, "it is larger than the whole limit of 138.38 GiB"},
		"another process took what was given back": {func(s *snapshot.Snapshot, e *trace.Event) { e.DeviceFree = 0; gone(s, e) },
			causes{analysis.Pinned, analysis.Outside}, "have taken 1 GiB since"},
		"what was given back is still free": {func(s *snapshot.Snapshot, e *trace.Event) {
			e.Size, e.DeviceFree = 1200*device.MiB, device.GiB
			gone(s, e)
		},
			causes{analysis.Pinned}, ""},
		"a cap that was lowered":         {gone, causes{analysis.Pinned}, ""},
		"idle segments that were kept":   {idleOn(0), causes{analysis.Idle, analysis.Pinned}, "before a capture begins"},
		"the same, on some other stream": {idleOn(7), causes{analysis.Idle, analysis.Pinned}, "2 GiB is in 1 segment with no live block"},
	} {
		snap := recording(t, "oom.pickle")
		c.change(snap, &snap.Traces[0].Events[len(snap.Traces[0].Events)-1])
		e := explainUnder(t, snap, 0)
		assert.Equal(t, c.want, causesOf(e), "%s\n%v", name, e)
		assert.Contains(t, unwrapped(e), c.text, name)
	}
}

func TestExplainWithoutATrace(t *testing.T) {
	snap := recording(t, "oom.pickle")
	snap.Traces = nil
	e := explainUnder(t, snap, 0)
	assert.Equal(t, []analysis.Cause{analysis.Pinned}, causesOf(e))
	assert.Empty(t, e.Trials)
	assert.Equal(t, []string{expandableLine}, settingsOf(e, false))
	assert.Contains(t, e.String(), "_record_memory_history")

	for request, want := range map[device.Size]analysis.Cause{900 * device.MiB: analysis.Pinned, 100 * device.GiB: analysis.Full} {
		e, err := analysis.Explain(t.Context(), snap, analysis.ExplainOptions{Request: request, Limit: 2 * device.GiB})
		require.NoError(t, err)
		assert.Equal(t, want, e.Findings[0].Cause)
		assert.Equal(t, -1, e.Failure.Event)
	}
}

func TestExplainTakesTheLastFailureAndSaysIfTheProgramWentOn(t *testing.T) {
	snap := recording(t, "oom.pickle")
	events := snap.Traces[0].Events
	failure := events[len(events)-1]
	early := failure
	early.Size = device.TiB
	snap.Traces[0].Events = slices.Concat([]trace.Event{early}, events, []trace.Event{
		{Action: trace.Alloc, Addr: events[0].Addr.Add(30 * device.MiB), Size: 2 * device.MiB},
		{Action: trace.FreeCompleted, Addr: events[0].Addr.Add(30 * device.MiB), Size: 2 * device.MiB},
	})
	e := explainUnder(t, snap, 0)
	assert.Equal(t, failure.Size, e.Failure.Requested)
	assert.Contains(t, settingsOf(e, true), expandableLine)
	assert.Contains(t, strings.Join(e.Notes, "\n"), "2 requests failed")
	assert.Contains(t, strings.Join(e.Notes, "\n"), "1 allocation after the failure")
}

func TestExplainKeepsAFilesTextOutOfTheShellAndTheTerminal(t *testing.T) {
	snap := recording(t, "oom.pickle")
	snap.Settings = "backend:native,x:$(reboot),expandable_segments_reserve_by_class:[`id`:1],expandable_segments_reserve_by_class:[a:1],\x1bc:1"
	hostile := trace.NewStack(trace.Frame{Function: "f\x1b[2J\nreplayed", File: "a\u202e.py", Line: 1})
	for i := range snap.Traces[0].Events {
		snap.Traces[0].Events[i].Stack = hostile
	}
	e := explainUnder(t, snap, 0)
	assert.Equal(t, "PYTORCH_CUDA_ALLOC_CONF='backend:native,expandable_segments_reserve_by_class:[a:1],expandable_segments:True'", e.Advice[0].Setting)
	assert.Contains(t, e.String(), `f\x1b[2J\nreplayed`)
	assert.False(t, strings.ContainsAny(e.String(), "\x1b\u202e"))
}

func TestExplainChoosesTheDeviceThatFailed(t *testing.T) {
	snap, failed := recording(t, "healthy"), recording(t, "oom.pickle")
	for _, seg := range failed.Segments {
		seg.Device = 3
		snap.Segments = append(snap.Segments, seg)
	}
	snap.Traces = append(snap.Traces, snapshot.Trace{Device: 3, Events: failed.Traces[0].Events})
	assert.Equal(t, 3, explainUnder(t, snap, 0).Device)
	e, err := analysis.Explain(t.Context(), snap, analysis.ExplainOptions{Device: new(0)})
	require.NoError(t, err)
	assert.True(t, e.Sound())
}

func TestExplainRefusesBadInput(t *testing.T) {
	snap := recording(t, "oom.pickle")
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	for _, c := range []struct {
		ctx     context.Context
		snap    *snapshot.Snapshot
		options analysis.ExplainOptions
		want    error
	}{
		{t.Context(), nil, analysis.ExplainOptions{}, device.ErrInvalid},
		{t.Context(), snap, analysis.ExplainOptions{Limit: -1}, device.ErrInvalid},
		{t.Context(), snap, analysis.ExplainOptions{Request: 1 << 62}, device.ErrInvalid},
		{t.Context(), snap, analysis.ExplainOptions{Device: new(1)}, analysis.ErrLacks},
		{cancelled, snap, analysis.ExplainOptions{}, context.Canceled},
	} {
		_, err := analysis.Explain(c.ctx, c.snap, c.options)
		assert.ErrorIs(t, err, c.want)
	}

	text, err := json.Marshal(explainUnder(t, new(snapshot.Snapshot), 0))
	require.NoError(t, err)
	assert.Contains(t, string(text), `"findings":[],"trials":[],"advice":[]`)
}
