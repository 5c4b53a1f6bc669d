package category_test

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"flag"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis/category"
	"github.com/segalloc/segalloc/internal/site"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

var recordings = flag.String("recordings", "testdata", "a folder that bench/torch/categories.py has filled")

// tolerance is how far a category may be from what PyTorch's own tensors add up to.
const tolerance = 0.05

var measured = []category.Category{category.Parameters, category.Gradients, category.OptimizerState, category.Activations}

// mark is what PyTorch said of its tensors at one moment.
type mark struct {
	Name string
	// Calls is the number of allocations and frees since the process began.
	Calls    int
	Storages map[category.Category]map[device.Ptr]device.Size
}

func (m mark) bytes(c category.Category) (sum device.Size) {
	for _, size := range m.Storages[c] {
		sum += size
	}
	return sum
}

// bytesAt returns the bytes of each category at a moment, as far as PyTorch's figures are comparable.
func bytesAt(line *timeline.Timeline, table *category.Table, m timeline.Moment) map[category.Category]device.Size {
	sums := map[category.Category]device.Size{}
	for b := range line.Live(m) {
		// PyTorch's hooks do not see what activation checkpointing recomputes.
		recomputed := table.Of(b) == category.Activations && table.PassAt(b.From) == category.Backward
		if b.State(m) == snapshot.Allocated && !recomputed {
			sums[table.Of(b)] += b.Requested
		}
	}
	sums[category.Parameters] += sums[category.ProbablyParameters]
	return sums
}

// recording is a snapshot with its marks. The last mark is at the end of the trace.
type recording struct {
	snap  *snapshot.Snapshot
	Marks []mark
}

func readRecording(t *testing.T, path string) *recording {
	snap, err := snapfile.ReadFile(path)
	require.NoError(t, err)
	packed, err := os.ReadFile(strings.TrimSuffix(path, ".pickle.gz") + ".json.gz")
	require.NoError(t, err)
	text, err := gzip.NewReader(bytes.NewReader(packed))
	require.NoError(t, err)
	r := &recording{snap: snap}
	require.NoError(t, json.NewDecoder(text).Decode(r))
	return r
}

// moments returns the moment of each mark, which is negative for one that is older than the trace.
func (r *recording) moments() []timeline.Moment {
	afterCall := []timeline.Moment{0}
	for i, e := range r.snap.Traces[0].Events {
		if e.Action == trace.Alloc || e.Action == trace.FreeRequested {
			afterCall = append(afterCall, timeline.Moment(i+1))
		}
	}
	missing := r.Marks[len(r.Marks)-1].Calls - (len(afterCall) - 1)
	moments := make([]timeline.Moment, len(r.Marks))
	for i, m := range r.Marks {
		moments[i] = -1
		if m.Calls >= missing {
			moments[i] = afterCall[m.Calls-missing]
		}
	}
	return moments
}

// markAtPeak lists each block that is live at the peak under what PyTorch said of it at any mark in its life.
func (r *recording) markAtPeak(line *timeline.Timeline, moments []timeline.Moment) mark {
	peak := mark{Name: "at the peak", Storages: map[category.Category]map[device.Ptr]device.Size{}}
	for _, c := range measured {
		peak.Storages[c] = map[device.Ptr]device.Size{}
		for b := range line.Live(line.Peak) {
			for i, m := range r.Marks {
				size, listed := m.Storages[c][b.Addr]
				if listed && b.State(moments[i]) == snapshot.Allocated && b.State(line.Peak) == snapshot.Allocated {
					peak.Storages[c][b.Addr] = size
				}
			}
		}
	}
	return peak
}

// worstErrors returns the largest error of each measured category over the marks, as a share of the most that it truly holds.
func (r *recording) worstErrors() map[category.Category]float64 {
	line := timeline.New(r.snap, 0)
	table := category.New(line)
	most := map[category.Category]device.Size{}
	worst := map[category.Category]device.Size{}
	moments := r.moments()
	marks := r.Marks
	// What is live at a peak before the first mark may be gone by then.
	if slices.ContainsFunc(moments, func(m timeline.Moment) bool { return 0 <= m && m <= line.Peak }) {
		marks = append(slices.Clone(marks), r.markAtPeak(line, moments))
		moments = append(moments, line.Peak)
	}
	for i, moment := range moments {
		if moment < 0 {
			continue
		}
		inferred := bytesAt(line, table, moment)
		for _, c := range measured {
			truth := marks[i].bytes(c)
			most[c] = max(most[c], truth)
			if off := inferred[c] - truth; max(off, -off) > max(worst[c], -worst[c]) {
				worst[c] = off
			}
		}
	}
	shares := map[category.Category]float64{}
	for _, c := range measured {
		if c == category.Activations && most[c] == 0 {
			continue // Inference saves nothing, so PyTorch has no figure for its activations.
		}
		// A category that is truly empty or tiny is measured against a hundredth of the peak.
		shares[c] = float64(worst[c]) / float64(max(most[c], line.Allocated[line.Peak]/100))
	}
	return shares
}

// rewriteStacks replaces each stack by the frames of it that are kept.
func (r *recording) rewriteStacks(keep func(trace.Frame) bool) {
	rewritten := map[*trace.Stack]*trace.Stack{}
	rewrite := func(s **trace.Stack) {
		if _, ok := rewritten[*s]; !ok {
			rewritten[*s] = trace.NewStack(slices.DeleteFunc(slices.Clone((*s).Frames()), func(f trace.Frame) bool { return !keep(f) })...)
		}
		*s = rewritten[*s]
	}
	for i := range r.snap.Traces[0].Events {
		rewrite(&r.snap.Traces[0].Events[i].Stack)
	}
	for _, segment := range r.snap.Segments {
		for i := range segment.Blocks {
			rewrite(&segment.Blocks[i].Stack)
		}
	}
}

func pythonStacks(r *recording)  { r.rewriteStacks(site.IsPython) }
func noStacks(r *recording)      { r.rewriteStacks(func(trace.Frame) bool { return false }) }
func noAnnotations(r *recording) { r.snap.Annotations = nil }

func noStacksOnFrees(r *recording) {
	for i := range r.snap.Traces[0].Events {
		if e := &r.snap.Traces[0].Events[i]; e.Action != trace.Alloc {
			e.Stack = nil
		}
	}
}

// lateStart drops the first half of the marks, as if recording had begun there.
func lateStart(r *recording) {
	start := max(r.moments()[len(r.Marks)/2-1], 0)
	events := r.snap.Traces[0].Events[start:]
	r.snap.Traces[0].Events = events
	for _, segment := range r.snap.Segments {
		for i, b := range segment.Blocks {
			if !slices.ContainsFunc(events, func(e trace.Event) bool { return e.Action == trace.Alloc && e.Addr == b.Addr }) {
				segment.Blocks[i].Stack = nil
			}
		}
	}
}

// variants are other ways in which the same run could have been recorded.
var variants = []struct {
	name      string
	edits     []func(*recording)
	stackless bool
}{
	{name: "as recorded"},
	{name: "Python stacks alone", edits: []func(*recording){pythonStacks, noAnnotations}},
	{name: "no stacks on frees", edits: []func(*recording){pythonStacks, noStacksOnFrees, noAnnotations}},
	{name: "late start", edits: []func(*recording){lateStart}},
	{name: "no stacks", edits: []func(*recording){noStacks}, stackless: true},
	{name: "sizes alone", edits: []func(*recording){noStacks, noAnnotations}, stackless: true},
}

// eachRecording runs a subtest for each recording in the folder.
func eachRecording(t *testing.T, test func(t *testing.T, path string)) {
	paths, err := filepath.Glob(filepath.Join(*recordings, "*.pickle.gz"))
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	for _, path := range paths {
		t.Run(strings.TrimSuffix(filepath.Base(path), ".pickle.gz"), func(t *testing.T) { test(t, path) })
	}
}

func TestAgreesWithPyTorch(t *testing.T) {
	eachRecording(t, func(t *testing.T, path string) {
		for _, variant := range variants {
			t.Run(variant.name, func(t *testing.T) {
				if variant.stackless && strings.Contains(filepath.Base(path), "fsdp") {
					t.Skip("without stacks, the parameters that FSDP gathers look like activations")
				}
				r := readRecording(t, path)
				for _, edit := range variant.edits {
					edit(r)
				}
				shares := r.worstErrors()
				var report []string
				for _, c := range measured {
					report = append(report, fmt.Sprintf("%s %+.1f%%", c, 100*shares[c]))
					assert.LessOrEqual(t, math.Abs(shares[c]), tolerance, c)
				}
				t.Log(t.Name(), strings.Join(report, ", "))
			})
		}
	})
}

// Each mark of the last whole step becomes a snapshot of its own, with stacks and no trace.
func TestAgreesWithPyTorchWithoutATrace(t *testing.T) {
	eachRecording(t, func(t *testing.T, path string) {
		r := readRecording(t, path)
		whole := timeline.New(r.snap, 0)
		if len(whole.Failures) > 0 || slices.ContainsFunc(whole.Blocks, func(b timeline.Block) bool { return b.From == 0 }) || !whole.HasStacks() {
			t.Skip("only a recording of the whole run has a stack for each block")
		}
		moments := r.moments()
		for i := len(r.Marks) - 4; i < len(r.Marks)-1; i++ {
			line := timeline.New(&snapshot.Snapshot{Segments: whole.At(moments[i])}, 0)
			table := category.New(line)
			require.Equal(t, category.StacksOnly, table.Basis)
			inferred := bytesAt(line, table, line.Now())
			for _, c := range measured[:3] {
				truth := r.Marks[i].bytes(c)
				assert.InDelta(t, float64(truth), float64(inferred[c]), tolerance*float64(r.Marks[i].bytes(category.Parameters)), "%s %s", c, r.Marks[i].Name)
			}
		}
	})
}
