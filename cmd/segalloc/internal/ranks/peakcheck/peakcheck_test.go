package peakcheck_test

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/peakcheck"
	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/ranktest"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

const (
	MiB = device.MiB
	GiB = device.GiB
)

func check(t *testing.T, o peakcheck.Options, args ...string) *peakcheck.Report {
	r, err := peakcheck.Run(t.Context(), ranktest.Source(args...), o)
	require.NoError(t, err)
	assert.Equal(t, r.OK, !r.Exceeded() && r.Err() == nil)
	return r
}

func against(t *testing.T, baseline, tolerance string) peakcheck.Options {
	allowed, err := peakcheck.ParseTolerance(tolerance)
	require.NoError(t, err)
	return peakcheck.Options{Baseline: baseline, Tolerance: allowed}
}

func TestTheBudgetIsExact(t *testing.T) {
	for _, size := range []device.Size{512, 3 * MiB, 70*GiB + 512} {
		path := ranktest.Rank{Device: 2, Weights: size, Activations: size}.Write(t, t.TempDir(), "a.pickle")
		assert.True(t, check(t, peakcheck.Options{Max: 2 * size}, path).OK)
		r := check(t, peakcheck.Options{Max: 2*size - 1}, path)
		assert.True(t, r.Exceeded())
		assert.Contains(t, r.Summary, "which is 1 B over the budget")
	}
}

func TestEachDeviceHasTheWholeBudget(t *testing.T) {
	path := ranktest.Rank{Device: 1, Activations: GiB, OnDevice0: 2 * GiB}.Write(t, t.TempDir(), "a.pickle")
	assert.True(t, check(t, peakcheck.Options{Max: 2 * GiB}, path).OK)
	assert.Contains(t, check(t, peakcheck.Options{Max: GiB}, path).String(), "The largest holders on device 0 of a.pickle:\n  2 GiB  barrier (train.py:7)\n")
	assert.True(t, check(t, peakcheck.Options{Max: GiB, Device: new(1)}, path).OK)
}

func TestTheToleranceIsExact(t *testing.T) {
	folder := t.TempDir()
	baseline := ranktest.Rank{Weights: 1000 * MiB}.Write(t, folder, "main.pickle")
	for tolerance, allowed := range map[string]device.Size{
		"0": 0, "0%": 0, "0.1%": MiB, "2.3 %": 23 * MiB, "57%": 570 * MiB, "200%": 2000 * MiB, "100MiB": 100 * MiB, "1024": 1024,
	} {
		for excess, passes := range map[device.Size]bool{0: true, 512: false} {
			path := ranktest.Rank{Weights: 1000 * MiB, Logits: allowed + excess}.Write(t, folder, "branch.pickle")
			assert.Equal(t, passes, check(t, against(t, baseline, tolerance), path).OK, tolerance)
		}
	}
	smaller := ranktest.Rank{Weights: 900 * MiB}.Write(t, folder, "branch.pickle")
	assert.Contains(t, check(t, against(t, baseline, "0"), smaller).String(), "ok      branch.pickle       0  900 MiB  1000 MiB  -100 MiB")
	assert.True(t, check(t, against(t, smaller, "99999999999999999999999%"), baseline).OK)

	for _, bad := range []string{"", "%", "-1%", "-5", "0.05", "1e3%", "1/2%", "NaN%", "lots"} {
		_, err := peakcheck.ParseTolerance(bad)
		assert.Error(t, err, bad)
	}
}

func TestWhatGrewSurvivesAnEditAndAnotherCheckout(t *testing.T) {
	folder := t.TempDir()
	before := ranktest.Rank{Weights: 4 * GiB, Activations: GiB, Checkout: "/ci/17"}
	baseline := before.Write(t, folder, "main.pickle")
	for shift, want := range map[int]string{0: "forward (/ci/18/train.py:7)", 3: "forward (/ci/18/train.py)"} {
		after := ranktest.Rank{Weights: 4 * GiB, Activations: 2 * GiB, Checkout: "/ci/18", Shift: shift}
		grew := check(t, against(t, baseline, "2%"), after.Write(t, folder, "branch.pickle")).Files[0].Devices[0].Change.Grew
		require.Len(t, grew, 1)
		assert.Equal(t, want, grew[0].Name)
		assert.Equal(t, GiB, grew[0].Extra)
	}
}

func TestABaselineFolderIsMatchedByRank(t *testing.T) {
	baseline := t.TempDir()
	folder := t.TempDir()
	for rank := range 11 {
		stage := ranktest.Rank{Device: rank % 8, Weights: device.Size(20-rank) * GiB, OnDevice0: 2 * MiB}
		stage.Write(t, baseline, fmt.Sprintf("monday/rank%d.pickle", rank))
		stage.Device = (rank + 3) % 8
		if rank == 10 {
			stage.Logits = GiB
		}
		stage.Write(t, folder, fmt.Sprintf("snapshot_%d.json", rank))
	}
	o := against(t, baseline, "2%")
	r := check(t, o, folder)
	assert.Equal(t, "Failed: device 5 of snapshot_10.json grew by 1 GiB, which is 819.20 MiB more than the tolerance of 2% allows.", r.Summary)

	alone := ranktest.Rank{Weights: 17 * GiB}.Write(t, t.TempDir(), "rank3/snapshot.pickle")
	assert.True(t, check(t, o, alone).OK)

	unknown := ranktest.Rank{Weights: GiB}.Write(t, t.TempDir(), "rank11.pickle")
	r = check(t, o, alone, unknown)
	assert.ErrorIs(t, r.Err(), analysis.ErrLacks)
	assert.Contains(t, r.Notes, "only the baseline has ranks 0-2, 4-10")

	ranktest.WriteText(t, baseline, "monday/rank3.pickle", "")
	assert.ErrorContains(t, check(t, o, alone).Err(), "rank3.pickle: the file is empty")
}

func TestDevicesAgainstTheBaseline(t *testing.T) {
	folder := t.TempDir()
	baseline := ranktest.Rank{Device: 1, Weights: GiB, OnDevice0: 4 * GiB}.Write(t, folder, "main.pickle")
	swapped := ranktest.Rank{Device: 1, Weights: 4 * GiB, OnDevice0: GiB}.Write(t, folder, "branch.pickle")
	assert.Contains(t, check(t, against(t, baseline, "2%"), swapped).Summary, "device 1 of branch.pickle grew by 3 GiB")

	baseline = ranktest.Rank{Device: 1, Weights: 4 * GiB}.Write(t, folder, "main.pickle")
	assert.Contains(t, check(t, against(t, baseline, "2%"), swapped).Summary, "device 0 of branch.pickle grew by 1 GiB")
}

func TestAPartOfARunPassesOnlyIfAskedTo(t *testing.T) {
	rank := ranktest.Rank{Weights: GiB, Activations: GiB}
	whole := rank.Write(t, t.TempDir(), "whole.pickle")
	for reason, keep := range map[string]func([]trace.Event) []trace.Event{
		"no trace":                  func([]trace.Event) []trace.Event { return nil },
		"begins mid-run":            func(events []trace.Event) []trace.Event { return events[len(events)-3:] },
		"stops before the snapshot": func(events []trace.Event) []trace.Event { return events[:4] },
	} {
		snap, path := rank.Snapshot(), filepath.Join(t.TempDir(), "a.pickle")
		snap.Traces[0].Events = keep(snap.Traces[0].Events)
		require.NoError(t, snapfile.WriteFile(path, snap))

		for _, r := range []*peakcheck.Report{check(t, peakcheck.Options{Max: 2 * GiB}, path), check(t, against(t, path, "0"), whole)} {
			assert.ErrorIs(t, r.Err(), analysis.ErrLacks)
			assert.ErrorContains(t, r.Err(), reason)
		}
		assert.True(t, check(t, peakcheck.Options{Max: GiB - 1}, path).Exceeded(), reason)

		r := check(t, peakcheck.Options{Max: 2 * GiB, Partial: true}, path)
		assert.True(t, r.OK, reason)
		assert.Contains(t, r.Summary, "the peak may have been higher")
		assert.Contains(t, r.String(), "at least")
	}
}

func TestAPeakIsNotHeldAgainstALastState(t *testing.T) {
	folder := t.TempDir()
	rank := ranktest.Rank{Weights: GiB, Activations: GiB}
	traced := rank.Write(t, folder, "traced.pickle")
	rank.NoTrace = true
	o := against(t, rank.Write(t, folder, "a.pickle"), "0")
	o.Partial = true
	r := check(t, o, traced)
	assert.True(t, r.OK)
	assert.Contains(t, r.String(), "their last states are compared")
}

func TestAFileWithNothingInItDoesNotPass(t *testing.T) {
	folder := t.TempDir()
	good := ranktest.Rank{Weights: GiB}.Write(t, folder, "rank0.pickle")
	for _, empty := range []ranktest.Rank{{}, {Activations: GiB, NoTrace: true}} {
		path := empty.Write(t, folder, "rank1.pickle")
		r := check(t, peakcheck.Options{Max: GiB}, folder)
		assert.ErrorIs(t, r.Err(), analysis.ErrLacks)
		assert.Equal(t, "Failed: rank 1 could not be checked.", r.Summary)

		_, err := peakcheck.Run(t.Context(), ranktest.Source(good), against(t, path, "2%"))
		assert.ErrorContains(t, err, "the baseline: "+path)
	}
}
