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

// settle plays passes until one calls no driver, or until there have been so many.
func settle(t *testing.T, w *replay.Workload, most int) (passes []replay.Pass) {
	p, _ := newPlayer(t, w)
	for len(passes) < most {
		passes = append(passes, pass(t, p))
		if len(passes) > 5 && passes[len(passes)-1].SegmentsCreated == 0 {
			break
		}
	}
	return passes
}

func TestLeanStaysLeanOverManyPasses(t *testing.T) {
	workloads := map[string]*replay.Workload{}
	for _, r := range recordings {
		workloads[r.name] = recording(t, r.name)
	}
	files, err := filepath.Glob("../traces/more/*.gz")
	require.NoError(t, err)
	for _, file := range files {
		workloads[file] = recordingIn(t, "more/"+filepath.Base(file))
	}
	var sum float64
	for name, w := range workloads {
		passes := settle(t, w, 20)
		assert.GreaterOrEqual(t, efficiency(w, passes...), 80.0, name)
		sum += efficiency(w, passes...)
		if name == "gpt2-fixed" {
			assert.Zero(t, passes[4].SegmentsCreated, "a warm loop of fixed shapes")
		}
	}
	assert.GreaterOrEqual(t, sum/float64(len(workloads)), 89.0)
}

func TestTightOnTheRecordings(t *testing.T) {
	for _, r := range recordings {
		w := recording(t, r.name)
		assert.GreaterOrEqual(t, efficiency(w, firstPass(t, w, alloc.WithPolicy(alloc.Tight))), 97.5, r.name)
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
	for name, lean := range map[string]float64{"growing-batch": 90, "stranded-streams": 98, "pinned-segment": 98, "slivers": 67} {
		w := scenario(t, name)
		assert.GreaterOrEqual(t, efficiency(w, firstPass(t, w)), lean, name)
		assert.GreaterOrEqual(t, efficiency(w, firstPass(t, w, alloc.WithPolicy(alloc.Tight))), 98.0, name)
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
