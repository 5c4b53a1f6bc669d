package replay_test

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/replay"
	"github.com/segalloc/segalloc/device"
)

func efficiency(w *replay.Workload, passes ...replay.Pass) float64 {
	var peak device.Size
	for _, p := range passes {
		peak = max(peak, p.PeakReserved)
	}
	return 100 * float64(w.PeakRequested) / float64(peak)
}

func firstPass(t *testing.T, w *replay.Workload, options ...alloc.Option) replay.Pass {
	p, _ := newPlayer(t, w, options...)
	return pass(t, p)
}

func TestLeanOnTheRecordings(t *testing.T) {
	var first, all, firstReclaims, thirdReclaims float64
	for _, r := range recordings {
		w := recording(t, r.name)
		p, _ := newPlayer(t, w)
		passes := []replay.Pass{pass(t, p), pass(t, p), pass(t, p)}
		assert.GreaterOrEqual(t, efficiency(w, passes[0]), 94.0, r.name)
		first, all = first+efficiency(w, passes[0]), all+efficiency(w, passes...)
		firstReclaims, thirdReclaims = firstReclaims+float64(passes[0].Reclaims), thirdReclaims+float64(passes[2].Reclaims)
		if r.name == "gpt2-fixed" {
			assert.Zero(t, passes[2].SegmentsCreated, "a warm loop of fixed shapes")
		}
	}
	n := float64(len(recordings))
	assert.GreaterOrEqual(t, first/n, 98.0)
	assert.GreaterOrEqual(t, all/n, 97.0)
	assert.LessOrEqual(t, firstReclaims/n, 60.0)
	assert.LessOrEqual(t, thirdReclaims/n, 25.0)
}

func TestLeanOnOtherWorkloads(t *testing.T) {
	files, err := filepath.Glob("../traces/more/*.gz")
	require.NoError(t, err)
	if len(files) == 0 {
		t.Skip("the recordings are in the repository, and not in the module")
	}
	var sum float64
	for _, file := range files {
		w := recordingIn(t, "more/"+filepath.Base(file))
		got := efficiency(w, firstPass(t, w))
		assert.GreaterOrEqual(t, got, 90.0, file)
		sum += got
	}
	assert.GreaterOrEqual(t, sum/float64(len(files)), 96.0)
}

func TestTightOnTheRecordings(t *testing.T) {
	for _, r := range recordings {
		w := recording(t, r.name)
		assert.GreaterOrEqual(t, efficiency(w, firstPass(t, w, alloc.WithPolicy(alloc.Tight))), 98.0, r.name)
	}
}

func TestTheRecordingsFitInFourPercentOverTheirPeak(t *testing.T) {
	for _, r := range recordings {
		w := recording(t, r.name)
		limit := w.PeakRequested * 104 / 100
		for _, policy := range []alloc.Policy{alloc.Lean, alloc.Tight} {
			assert.LessOrEqual(t, firstPass(t, w, alloc.WithPolicy(policy), alloc.WithLimit(limit)).PeakReserved, limit)
		}
	}
}

func scenario(t *testing.T, name string) *replay.Workload {
	w, err := replay.ReadFile("testdata/"+name+".csv", replay.BusiestDevice)
	require.NoError(t, err)
	return w
}

func TestScenarios(t *testing.T) {
	for name, policy := range map[string]alloc.Policy{
		"growing-batch": alloc.Lean, "stranded-streams": alloc.Lean, "pinned-segment": alloc.Tight, "slivers": alloc.Tight,
	} {
		w := scenario(t, name)
		assert.GreaterOrEqual(t, efficiency(w, firstPass(t, w, alloc.WithPolicy(policy))), 98.0, name)
		assert.Less(t, efficiency(w, firstPass(t, w, alloc.WithPolicy(alloc.Torch))), 70.0, name)
	}
	for _, policy := range []alloc.Policy{alloc.Lean, alloc.Tight, alloc.Torch} {
		got := firstPass(t, scenario(t, "sawtooth"), alloc.WithPolicy(policy), alloc.WithConf("max_split_size_mb:128,expandable_segments:True"))
		assert.Less(t, got.PeakReserved, 500*device.MiB, policy)
	}
}

func TestRunningOutInAScenarioNamesThePinningBlocks(t *testing.T) {
	for name, limit := range map[string]device.Size{"pinned-segment": 16 * device.GiB, "slivers": 22 * device.GiB} {
		p, _ := newPlayer(t, scenario(t, name), alloc.WithPolicy(alloc.Torch), alloc.WithLimit(limit))
		_, err := p.Pass()
		require.ErrorIs(t, err, alloc.ErrOutOfMemory)
		assert.Regexp(t, `fragmented \(block \S+ \(.*\) "operation \d+" pins a segment`, err.Error())
	}
}
