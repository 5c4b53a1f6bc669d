package analysis_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// scaled multiplies every size and address in a snapshot.
func scaled(snap *snapshot.Snapshot, factor device.Size) *snapshot.Snapshot {
	for i := range snap.Segments {
		seg := &snap.Segments[i]
		seg.Addr *= device.Ptr(factor)
		seg.Size *= factor
		for j := range seg.Blocks {
			b := &seg.Blocks[j]
			b.Addr *= device.Ptr(factor)
			b.Size *= factor
			b.Requested *= factor
		}
	}
	for _, t := range snap.Traces {
		for i := range t.Events {
			e := &t.Events[i]
			e.Addr *= device.Ptr(factor)
			e.Size *= factor
			e.DeviceFree *= factor
		}
	}
	return snap
}

func withoutStacks(snap *snapshot.Snapshot) *snapshot.Snapshot {
	for i := range snap.Segments {
		for j := range snap.Segments[i].Blocks {
			snap.Segments[i].Blocks[j].Stack = nil
		}
	}
	for i := range snap.Traces[0].Events {
		snap.Traces[0].Events[i].Stack = nil
	}
	return snap
}

func withoutAnnotations(snap *snapshot.Snapshot) *snapshot.Snapshot {
	snap.Annotations = nil
	return snap
}

// Each pattern must be told at other sizes too, and from stacks alone and annotations alone.
func TestExplainOnCommonPatterns(t *testing.T) {
	for _, c := range []struct {
		name  string
		cause analysis.Cause // It is empty if nothing is wrong.
		mib   device.Size
		text  string
	}{
		{"modelled/one-forward", "", 0, "Nothing is wrong"},
		{"modelled/inference", "", 0, "Nothing is wrong"},
		{"modelled/warm-cache", "", 0, "Nothing is wrong"},
		{"modelled/leak-3-steps", analysis.Growth, 600, "Each of 3 steps left about"},
		{"modelled/leak-until-gc", analysis.Growth, 2000, "seems to wait for Python's garbage collector"},
		{"modelled/retries", analysis.Retries, 2500, "3 requests had to flush the cache"},
		{"modelled/mempool", analysis.Idle, 6000, "that pool was a MemPool"},
	} {
		for variant, change := range map[string]func(*snapshot.Snapshot) *snapshot.Snapshot{
			"as it is":       func(s *snapshot.Snapshot) *snapshot.Snapshot { return s },
			"no stacks":      withoutStacks,
			"no annotations": withoutAnnotations,
		} {
			for _, factor := range []device.Size{1, 7} {
				t.Run(fmt.Sprint(c.name, ", ", variant, ", times ", factor), func(t *testing.T) {
					e := explainUnder(t, scaled(change(recording(t, c.name)), factor), 0)
					assert.Contains(t, unwrapped(e), c.text)
					if c.cause == "" {
						assert.Empty(t, e.Findings, e.String())
						assert.Empty(t, e.Advice, e.String())
						return
					}
					require.Equal(t, []analysis.Cause{c.cause}, causesOf(e), e.String())
					assert.Equal(t, c.mib*factor*device.MiB, e.Findings[0].Bytes)
				})
			}
		}
	}
}

func TestExplainOnRecordingsOfThosePatterns(t *testing.T) {
	for _, c := range []struct {
		name  string
		cause analysis.Cause
		mib   device.Size
		text  string
	}{
		{"forward", "", 0, ""},
		{"forward-alloc-stacks", "", 0, ""},
		{"short-healthy", "", 0, ""},
		{"emptied", "", 0, ""},
		{"warm-cache", "", 0, "the replays start without that cache"},
		{"eval-leak", analysis.Growth, 8 * 64, "Each of 8 steps left about 64 MiB"},
		{"eval-leak-alloc-stacks", analysis.Growth, 8 * 64, "Each of 8 steps left about 64 MiB"},
		{"short-leak", analysis.Growth, 3 * 64, "from remember"},
		{"cycles", analysis.Growth, 10 * 64, "garbage collector"},
		{"retries", analysis.Retries, 1360, "1 request had to flush"},
		{"mempool", analysis.Idle, 2000, "that pool was a MemPool"},
		{"capture", analysis.Idle, 2000, "may be a MemPool or that of a graph being captured"},
	} {
		e := explainUnder(t, recording(t, c.name), 0)
		assert.Contains(t, unwrapped(e), c.text, c.name)
		if c.cause == "" {
			assert.Empty(t, e.Findings, e.String())
		} else if assert.NotEmpty(t, e.Findings, e.String()) {
			assert.Equal(t, c.cause, e.Findings[0].Cause, c.name)
			assert.Equal(t, c.mib, e.Findings[0].Bytes/device.MiB, c.name)
		}
		if e.Failure != nil {
			assert.False(t, e.Trials[0].Fits, "the recorded settings fail in the replay of %s too", c.name)
		}
	}
	assert.Empty(t, explainUnder(t, withoutStacks(recording(t, "emptied")), 0).Findings)
}

func TestATraceIsJudgedByItsPeak(t *testing.T) {
	e := explainUnder(t, recording(t, "modelled/inference"), 0)
	assert.Equal(t, 5408*device.MiB, e.PeakAllocated)
	assert.Equal(t, e.PeakAllocated, e.Allocated)
	assert.Contains(t, e.Summary, "up to 5.28 GiB was live")
}

func TestRetriesRevealTheLimit(t *testing.T) {
	e := explainUnder(t, recording(t, "modelled/retries"), 0)
	assert.Equal(t, [2]device.Size{5250 * device.MiB, 6000 * device.MiB}, [2]device.Size{e.Limit, e.LimitBelow})
	assert.Equal(t, 5250*device.MiB, e.Trials[0].PeakReserved)
	assert.False(t, e.Sound())

	for _, snap := range []*snapshot.Snapshot{recording(t, "retries"), withoutStacks(recording(t, "retries"))} {
		e := explainUnder(t, snap, 0)
		assert.LessOrEqual(t, e.Limit, 3300*device.MiB)
		assert.Greater(t, e.LimitBelow, 3300*device.MiB)
		// The program reserved these on the GPU when it had no cap, by default and with expandable segments.
		assert.Equal(t, 4078*device.MiB, e.Trials[0].NoRetriesFrom)
		assert.Equal(t, 2604*device.MiB, e.Trials[1].NoRetriesFrom)
		assert.Equal(t, []string{expandableLine, plugInLine}, settingsOf(e, true))
	}
}

func TestNoSavingIsClaimedFromAReplayThatDisagrees(t *testing.T) {
	e := explainUnder(t, recording(t, "gpt2-stacks.pickle.gz"), 0)
	assert.Equal(t, analysis.Advice{
		Message: "PyTorch, expandable_segments:True reserves 2.14 GiB at most, which is 242 MiB less.", Setting: expandableLine, Replayed: true,
	}, e.Advice[0])

	snap := recording(t, "gpt2-stacks.pickle.gz")
	snap.Settings = "max_split_size_mb:21" // The recording was not made with these.
	e = explainUnder(t, snap, 0)
	assert.Empty(t, settingsOf(e, true))
	assert.NotContains(t, e.String(), " less")
	assert.Contains(t, unwrapped(e), "where the recording has 2.38 GiB")

	assert.Empty(t, settingsOf(explainUnder(t, recording(t, "warm-cache"), 0), true))
}

func TestASavingIsAdvisedOnATraceThatBeginsMidRun(t *testing.T) {
	e := explainUnder(t, cut(recording(t, "gpt2-stacks.pickle.gz"), 2), 0)
	require.Empty(t, e.Findings)
	assert.Contains(t, settingsOf(e, true), expandableLine, e.String())
}

func TestPlacementSettingsAreNotCalledReplayedMidRun(t *testing.T) {
	e := explainUnder(t, cut(recording(t, "oom.pickle"), 50), 2*device.GiB)
	assert.Equal(t, []string{expandableLine, plugInLine}, settingsOf(e, true))
	require.Len(t, settingsOf(e, false), 1)
	assert.Contains(t, settingsOf(e, false)[0], "max_split_size_mb")
}

func TestALimitIsCheckedOnTheDeviceThatNeedsMost(t *testing.T) {
	e := explainUnder(t, recording(t, "modelled/two-devices"), 2*device.GiB)
	assert.Equal(t, 1, e.Device)
	assert.Contains(t, e.Summary, "live blocks alone reach 8 GiB")
}

func TestALimitThatNoGPUHasSuggestsOtherProcesses(t *testing.T) {
	for factor, suggests := range map[device.Size]bool{1: true, 5: true, 10: true, 2: false, 14: false} {
		e := explainUnder(t, scaled(recording(t, "modelled/crowded"), factor), 0)
		assert.Equal(t, []analysis.Cause{analysis.Full}, causesOf(e))
		if suggests {
			assert.Contains(t, e.Summary, "other processes or a cap", factor)
			assert.Contains(t, e.Advice[0].Message, "nvidia-smi", factor)
		} else {
			assert.NotContains(t, e.String(), "other processes", factor)
		}
	}

	snap := recording(t, "modelled/crowded")
	events := snap.Traces[0].Events
	events[slices.IndexFunc(events, func(e trace.Event) bool { return e.Action == trace.OOM })].DeviceFree = 70 * device.GiB
	assert.Contains(t, unwrapped(explainUnder(t, snap, 0)), "Raise the cap")
}

func TestARunIsNotSaidToBreakALimitThatItKeptTo(t *testing.T) {
	snap := recording(t, "expandable.pickle")
	snap.Settings = "large_segment_size_mb:900" // The recording was not made with these, and they need more.
	stats, err := analysis.Stats(snap, analysis.StatsOptions{})
	require.NoError(t, err)
	e := explainUnder(t, snap, stats.Devices[0].PeakReserved)
	assert.True(t, e.Sound(), e.String())
	assert.Contains(t, unwrapped(e), "the replays are left out")
}

func TestOtherProcessesAreNotBlamedForARequestThatNoGPUCouldServe(t *testing.T) {
	snap := recording(t, "modelled/crowded")
	events := snap.Traces[0].Events
	events[slices.IndexFunc(events, func(e trace.Event) bool { return e.Action == trace.OOM })].Size = 4000 * device.GiB
	assert.NotContains(t, unwrapped(explainUnder(t, snap, 0)), "other processes")
}

func TestGrowthIsHedgedWhereNothingTellsStepsFromLayers(t *testing.T) {
	e := explainUnder(t, withoutStacks(withoutAnnotations(recording(t, "modelled/one-forward"))), 0)
	assert.Contains(t, e.Summary, "unless those steps are the layers of one pass")
}
