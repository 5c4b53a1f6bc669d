package analysis_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

// annotatedRun writes a snapshot without segments, in which each event and each annotation takes a microsecond.
type annotatedRun struct {
	snapshot.Snapshot
	clock int64
}

func newAnnotatedRun(ordinal int) *annotatedRun {
	return &annotatedRun{Snapshot: snapshot.Snapshot{Traces: []snapshot.Trace{{Device: ordinal}}}}
}

func (r *annotatedRun) event(action trace.Action, addr device.Ptr, size device.Size, frames ...trace.Frame) {
	r.clock++
	t := &r.Traces[0]
	t.Events = append(t.Events, trace.Event{Action: action, Device: t.Device, Addr: addr, Size: size, UnixMicro: r.clock, Stack: trace.NewStack(frames...)})
}

func (r *annotatedRun) mark(name string, end bool) {
	r.clock++
	r.Annotations = append(r.Annotations, snapshot.Annotation{Name: name, End: end, Device: r.Traces[0].Device, UnixMicro: r.clock})
}

func (r *annotatedRun) inside(name string, work func()) {
	r.mark(name, false)
	work()
	r.mark(name, true)
}

// spiking holds 1 KiB, and for a while some more.
func spiking(ordinal int, more device.Size) *snapshot.Snapshot {
	r := newAnnotatedRun(ordinal)
	r.event(trace.Alloc, 0x1000, 1024, inTrain)
	r.event(trace.Alloc, 0x10000, more, inLinear, inLayer, inEval)
	r.event(trace.FreeCompleted, 0x10000, more)
	return &r.Snapshot
}

func TestTopAtAnEvent(t *testing.T) {
	snap := spiking(0, 4096)
	for events, want := range []device.Size{0, 1024, 5120, 1024} {
		r, err := analysis.Top(snap, analysis.TopOptions{At: analysis.AtEvent(events)})
		require.NoError(t, err)
		assert.Equal(t, want, r.Allocated)
		assert.Equal(t, events, r.Moment)
	}
	r, err := analysis.Top(snap, analysis.TopOptions{At: analysis.AtEvent(2)})
	require.NoError(t, err)
	assert.Contains(t, r.String(), "Device 0, after 2 events: 5 KiB allocated")

	_, err = analysis.Top(snap, analysis.TopOptions{At: analysis.AtEvent(5)})
	require.ErrorIs(t, err, analysis.ErrLacks)
	assert.Contains(t, err.Error(), "has only 3 events")
	_, err = analysis.Top(snap, analysis.TopOptions{At: analysis.AtEvent(-1)})
	require.ErrorIs(t, err, device.ErrInvalid)
}

func TestTopByFileAndModule(t *testing.T) {
	for by, want := range map[analysis.Grouping][]string{
		analysis.ByFile:   {"4096/1 lib/layers.py", "1024/1 train.py"},
		analysis.ByModule: {"4096/1 torch/nn/modules/linear.py, called at lib/layers.py:5", "1024/1 (outside any module)"},
	} {
		r, err := analysis.Top(spiking(0, 4096), analysis.TopOptions{At: analysis.AtPeak, By: by})
		require.NoError(t, err)
		assert.Equal(t, want, holderLines(r))
	}
}

func TestTopByPhase(t *testing.T) {
	run := newAnnotatedRun(0)
	run.event(trace.Alloc, 0x1000, 512, inTrain)
	run.inside("ProfilerStep#1", func() {
		run.inside("encode", func() {
			run.event(trace.Alloc, 0x10000, 1024, inTrain)
			run.inside("attend", func() {
				run.event(trace.Alloc, 0x20000, 2048, inTrain)
				run.event(trace.Alloc, 0x30000, 65536, inTrain)
			})
			run.event(trace.FreeCompleted, 0x30000, 65536)
		})
		run.event(trace.Alloc, 0x40000, 4096, inLinear, inTrain)
		// The annotations of two threads overlap without nesting.
		run.mark("load", false)
		run.mark("decode", false)
		run.event(trace.Alloc, 0x50000, 8192, inTrain)
		run.mark("load", true)
		run.event(trace.Alloc, 0x60000, 16384, inTrain)
	})
	r, err := analysis.Top(&run.Snapshot, analysis.TopOptions{By: analysis.ByPhase})
	require.NoError(t, err)
	assert.Equal(t, []string{
		"16384/1 decode", "8192/1 load > decode", "4096/1 forward pass (inferred)", "2048/1 encode > attend", "1024/1 encode",
	}, holderLines(r))
	assert.Equal(t, analysis.Amount{Bytes: 512, Blocks: 1}, r.Unknown)
	assert.True(t, r.Inferred)
	assert.Equal(t, []analysis.Phase{
		{Name: "encode", Peak: 69120, PeakMoment: 4, Allocations: 3},
		{Name: "encode > attend", Peak: 69120, PeakMoment: 4, Allocations: 2},
	}, r.Phases[:2])
}

func TestTopByCategory(t *testing.T) {
	snap, err := snapfile.ReadFile("category/testdata/mlp.pickle.gz")
	require.NoError(t, err)
	r, err := analysis.Top(snap, analysis.TopOptions{By: analysis.ByCategory, At: analysis.AtPeak})
	require.NoError(t, err)
	held := map[string]device.Size{}
	sum := r.Unknown.Bytes
	for _, h := range r.Holders {
		held[h.Name] = h.Bytes
		sum += h.Bytes
	}
	// The model is an embedding, three blocks of two linear layers, and a linear head, all in float32.
	const parameters = 4 * (8000*512 + 3*(512*3072+3072+3072*512+512) + 512*8000 + 8000)
	assert.EqualValues(t, parameters, held["parameters"])
	assert.EqualValues(t, 2*parameters, held["optimizer state"])
	assert.Equal(t, r.Allocated, sum)
	assert.True(t, r.Inferred)
	assert.Contains(t, r.String(), "category (inferred)")
}

func TestRecordedCategoriesAreNotCalledInferred(t *testing.T) {
	snap := spiking(0, 4096)
	snap.Source = snapshot.MemoryTimeline
	snap.Traces[0].Events[0].Label = "PARAMETER"
	r, err := analysis.Top(snap, analysis.TopOptions{By: analysis.ByCategory, At: analysis.AtPeak})
	require.NoError(t, err)
	assert.Equal(t, []string{"1024/1 parameters"}, holderLines(r))
	assert.EqualValues(t, 4096, r.Unknown.Bytes)
	assert.False(t, r.Inferred)
	assert.NotContains(t, r.String(), "inferred")
}

func TestEveryGroupingAddsUp(t *testing.T) {
	snap, err := snapfile.ReadFile("../../snapshot/snapfile/testdata/gpt2-stacks.pickle.gz")
	require.NoError(t, err)
	for _, by := range analysis.Groupings() {
		d, err := analysis.Diff(snap, snap, analysis.DiffOptions{By: by, From: analysis.AtEvent(500), At: analysis.AtPeak, N: 2})
		require.NoError(t, err)
		sum := d.Rest.Bytes + d.Unknown.Bytes
		for _, c := range append(d.Grew, d.Shrank...) {
			sum += c.Bytes
		}
		assert.Positive(t, sum, by)
		assert.Equal(t, d.Change.Allocated, sum, by)
	}
}

// Two ranks end alike, on different devices, and differ only at their peaks.
func TestDiffAtThePeak(t *testing.T) {
	low, high := spiking(0, 4096), spiking(3, 6144)
	d, err := analysis.Diff(low, high, analysis.DiffOptions{})
	require.NoError(t, err)
	assert.Empty(t, d.Grew)

	d, err = analysis.Diff(low, high, analysis.DiffOptions{At: analysis.AtPeak})
	require.NoError(t, err)
	require.Len(t, d.Grew, 1)
	assert.Equal(t, "layer (lib/layers.py:5)", d.Grew[0].Name)
	assert.EqualValues(t, 2048, d.Grew[0].Bytes)
	assert.Contains(t, d.String(), "Each snapshot is taken at the peak.")

	_, err = analysis.Diff(low, holding(0x1000, heldBlock(512, "")), analysis.DiffOptions{At: analysis.AtPeak})
	require.ErrorIs(t, err, analysis.ErrLacks)
	assert.Contains(t, err.Error(), "the second snapshot")
}

// leaking runs steps that each leave 512 bytes behind. The fourth needs a segment, and a larger block than the others.
func leaking(steps int) *snapshot.Snapshot {
	run := newAnnotatedRun(0)
	run.event(trace.SegmentAlloc, 0x100000, device.MiB)
	run.event(trace.Alloc, 0x100000, 1024)
	for step := range device.Ptr(steps) {
		run.inside("step", func() {
			addr, size := device.Ptr(0x180000), 8*device.KiB
			if step == 3 {
				addr, size = 0x200000, device.MiB
				run.event(trace.SegmentAlloc, addr, size)
			}
			run.event(trace.Alloc, addr, size)
			run.event(trace.Alloc, 0x110000+512*step, 512)
			run.event(trace.FreeCompleted, addr, size)
		})
	}
	return &run.Snapshot
}

func TestSteps(t *testing.T) {
	snap := leaking(8)
	table, err := analysis.Steps(snap, analysis.StepsOptions{N: 3})
	require.NoError(t, err)
	require.Len(t, table.Steps, 8)
	assert.False(t, table.Inferred)
	assert.Equal(t, analysis.Step{
		Number: 4, Name: "step", StartMoment: 11, PeakMoment: 14, EndMoment: 15,
		Start: 2560, Peak: device.MiB + 3072, End: 3072, Reserved: 2 * device.MiB, Allocations: 2, DriverCalls: 1,
	}, table.Steps[3])
	assert.Contains(t, table.String(), `Device 0: 8 steps; the highest peak is 1.00 MiB, in step 4

    step  at start      peak    at end  change  reserved  allocations  driver calls  peak at event
  before       0 B     1 KiB     1 KiB  +1 KiB     1 MiB            1             1              2
       1     1 KiB  9.50 KiB  1.50 KiB  +512 B     1 MiB            2             0              4  step
(2 more)
       4  2.50 KiB  1.00 MiB     3 KiB  +512 B     2 MiB            2             1             14  step
(3 more)
       8  4.50 KiB    13 KiB     5 KiB  +512 B     2 MiB            2             0             26  step
`)

	r, err := analysis.Top(snap, analysis.TopOptions{At: analysis.AtEvent(table.Steps[3].PeakMoment)})
	require.NoError(t, err)
	assert.Equal(t, table.Steps[3].Peak, r.Allocated)
}

func TestStepsNeedALoop(t *testing.T) {
	for want, snap := range map[string]*snapshot.Snapshot{"shows no loop": spiking(0, 512), "has no trace": holding(0x1000, heldBlock(512, ""))} {
		_, err := analysis.Steps(snap, analysis.StepsOptions{})
		require.ErrorIs(t, err, analysis.ErrLacks)
		assert.Contains(t, err.Error(), want)
	}
}

func TestAPeakBeforeTheFirstStepIsTheHighest(t *testing.T) {
	table := analysis.StepTable{Before: &analysis.Step{Peak: 2048}, Steps: []analysis.Step{{Number: 1, Peak: 1024}}}
	assert.Contains(t, table.String(), "the highest peak is 2 KiB, before the first step")
}

func TestPhasesInsideAnOptimizersClosure(t *testing.T) {
	run := newAnnotatedRun(0)
	run.inside("Optimizer.step#SGD.step", func() {
		run.event(trace.Alloc, 0x10000, 4096, inLinear, inTrain)
		run.event(trace.Alloc, 0x20000, 1024, inTrain)
	})
	r, err := analysis.Top(&run.Snapshot, analysis.TopOptions{By: analysis.ByPhase})
	require.NoError(t, err)
	assert.Equal(t, []string{"4096/1 Optimizer.step#SGD.step > forward pass (inferred)", "1024/1 Optimizer.step#SGD.step"}, holderLines(r))
}

func TestAStepThatFailsIsNotPartOfTheOneBefore(t *testing.T) {
	snap, err := snapfile.ReadFile("category/testdata/mlp-fails.pickle.gz")
	require.NoError(t, err)
	table, err := analysis.Steps(snap, analysis.StepsOptions{})
	require.NoError(t, err)
	require.Len(t, table.Steps, 4)
	assert.Equal(t, table.Steps[2].Allocations, table.Steps[3].Allocations)
	assert.Equal(t, table.Steps[2].End, table.Steps[3].End)
	assert.Zero(t, table.Steps[3].Failures)
	require.NotNil(t, table.After)
	assert.Equal(t, 1, table.After.Failures)
}
