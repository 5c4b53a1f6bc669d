package replay_test

import (
	"cmp"
	"math/rand/v2"
	"path/filepath"
	"slices"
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

func play(t *testing.T, w *replay.Workload, count int, options ...alloc.Option) (passes []replay.Pass) {
	p, _ := newPlayer(t, w, options...)
	for range count {
		passes = append(passes, pass(t, p))
	}
	return passes
}

// recordingsIn returns the recordings in some folders of bench/traces, by file.
func recordingsIn(t *testing.T, folders ...string) map[string]*replay.Workload {
	recording(t, recordings[0].name) // This skips the test where there are none.
	workloads := map[string]*replay.Workload{}
	for _, folder := range folders {
		files, err := filepath.Glob(filepath.Join("../traces", folder, "*.gz"))
		require.NoError(t, err)
		require.NotEmpty(t, files)
		for _, file := range files {
			workloads[filepath.Base(file)] = recordingIn(t, filepath.Join(folder, filepath.Base(file)))
		}
	}
	return workloads
}

func mean(values []float64) (sum float64) {
	for _, v := range values {
		sum += v
	}
	return sum / float64(len(values))
}

func upperMedian(values []int64) int64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

func TestLeanIsLeanAndQuiet(t *testing.T) {
	var first, all []float64
	var late, later []int64
	for name, w := range recordingsIn(t, ".", "long") {
		passes := play(t, w, 10)
		first, all = append(first, efficiency(w, passes[0])), append(all, efficiency(w, passes...))
		assert.GreaterOrEqual(t, efficiency(w, passes[0]), 93.0, name)
		var maps int64
		for _, p := range passes[1:] {
			maps += p.SegmentsCreated
		}
		late, later = append(late, passes[0].SegmentsCreatedLate), append(later, maps)
		if name == "gpt2-fixed.pickle.gz" {
			assert.Zero(t, passes[0].SegmentsCreatedLate+passes[4].SegmentsCreated, "a warm loop of fixed shapes")
		}
	}
	assert.GreaterOrEqual(t, mean(first), 97.0)
	assert.GreaterOrEqual(t, mean(all), 96.5)
	assert.LessOrEqual(t, upperMedian(late), int64(20))
	assert.LessOrEqual(t, upperMedian(later), int64(100))
}

func TestALoopThatRemapsOnlyAFewAddressesSettles(t *testing.T) {
	for _, file := range []string{"gather-streams.pickle.gz", "more/gan.csv.gz", "more/bert-varlen.csv.gz"} {
		w := recordingIn(t, file)
		passes := play(t, w, 15)
		assert.Zero(t, passes[14].SegmentsCreated, file)
		assert.GreaterOrEqual(t, efficiency(w, passes...), 95.0, file)
	}
}

func TestLeanOnMoreModels(t *testing.T) {
	var first []float64
	for _, w := range recordingsIn(t, "more") {
		first = append(first, efficiency(w, firstPass(t, w)))
	}
	assert.GreaterOrEqual(t, mean(first), 96.5)
}

func TestLeanWithoutPagesStaysLeanOverManyPasses(t *testing.T) {
	var all []float64
	for name, w := range recordingsIn(t, ".", "more") {
		all = append(all, efficiency(w, play(t, w, 6, alloc.WithPages(false))...))
		assert.GreaterOrEqual(t, all[len(all)-1], 80.0, name)
	}
	assert.GreaterOrEqual(t, mean(all), 89.0)
}

func TestTightOnTheRecordings(t *testing.T) {
	var first []float64
	for _, w := range recordingsIn(t, ".", "long") {
		first = append(first, efficiency(w, firstPass(t, w, alloc.WithPolicy(alloc.Tight))))
	}
	assert.GreaterOrEqual(t, mean(first), 98.0)
}

func TestTheRecordingsFitInSixPercentOverTheirPeak(t *testing.T) {
	for _, w := range recordingsIn(t, ".", "long", "more") {
		limit := w.PeakRequested * 106 / 100
		for _, policy := range []alloc.Policy{alloc.Lean, alloc.Tight} {
			assert.LessOrEqual(t, firstPass(t, w, alloc.WithPolicy(policy), alloc.WithLimit(limit)).PeakReserved, limit)
		}
	}
}

func TestMixedLifetimes(t *testing.T) {
	var all []float64
	for _, name := range []string{"lifetimes", "lifetimes-8-laps", "moe-retained", "repeat-query", "scratch-then-keep", "shuffle", "stream-pool"} {
		w := scenario(t, "mixed/"+name)
		passes := play(t, w, 10)
		all = append(all, efficiency(w, passes...))
		assert.GreaterOrEqual(t, efficiency(w, passes...), 85.0, name)
		if name == "lifetimes" {
			assert.Less(t, passes[9].SegmentsCreated, int64(w.Count), "fewer maps than calls")
		}
		for _, percent := range []device.Size{120, 150} {
			play(t, w, 2, alloc.WithLimit(w.PeakRequested*percent/100))
		}
	}
	assert.GreaterOrEqual(t, mean(all), 94.0)
}

// randomWorkload has small blocks that last among large ones that pass.
func randomWorkload(seed uint64) *replay.Workload {
	random := rand.New(rand.NewPCG(seed, 16))
	w := &replay.Workload{Streams: 1 + random.IntN(3), Slots: 4 + random.IntN(40)}
	sizes := make([]device.Size, w.Slots)
	var live device.Size
	for range 300 {
		slot := min(random.IntN(w.Slots), random.IntN(w.Slots))
		op := replay.Op{Kind: replay.Free, Slot: uint32(slot)}
		if sizes[slot] == 0 {
			op.Kind, op.Stream = replay.Alloc, uint16(random.IntN(w.Streams))
			op.Size = 1 + device.Size(random.Int64N(int64(device.GiB)>>(slot*10/w.Slots)))
		}
		live += op.Size - sizes[slot]
		sizes[slot] = op.Size
		w.Ops, w.PeakRequested = append(w.Ops, op), max(w.PeakRequested, live)
	}
	return w
}

// In the last two workloads, a small block pins a page that was made long before the limit was near.
func TestMoreRoomNeverTurnsSuccessIntoFailure(t *testing.T) {
	for _, seed := range []uint64{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 70, 76} {
		w, policy := randomWorkload(seed), []alloc.Policy{alloc.Lean, alloc.Tight}[seed%2]
		var fitted device.Size
		for _, percent := range []device.Size{100, 101, 102, 103, 104, 106, 108, 110, 115, 120, 150, 200} {
			p, _ := newPlayer(t, w, alloc.WithPolicy(policy), alloc.WithLimit(w.PeakRequested*percent/100))
			if _, err := p.Pass(); err == nil {
				fitted = cmp.Or(fitted, percent)
			} else {
				require.ErrorIs(t, err, alloc.ErrOutOfMemory)
				assert.Zero(t, fitted, "seed %d fits in %d%% of its peak, and not in %d%%", seed, fitted, percent)
			}
		}
		assert.True(t, fitted > 0 && fitted <= 106, "seed %d needs %d%%", seed, fitted)
	}
}

func scenario(t *testing.T, name string) *replay.Workload {
	w, err := replay.ReadFile("testdata/"+name+".csv", replay.BusiestDevice)
	require.NoError(t, err)
	return w
}

func TestScenarios(t *testing.T) {
	for name, lean := range map[string]float64{"growing-batch": 98, "stranded-streams": 98, "pinned-segment": 98, "slivers": 98} {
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
