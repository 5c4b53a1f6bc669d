package analysis_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/trace"
)

const optimizerStep = "Optimizer.step#Adam.step"

// take allocates some MiB, and returns the function that frees them.
func (r *annotatedRun) take(mib device.Size, frames ...trace.Frame) (free func()) {
	addr := device.Ptr(r.clock+1) << 34
	r.event(trace.Alloc, addr, mib*device.MiB, frames...)
	return func() { r.event(trace.FreeCompleted, addr, mib*device.MiB) }
}

func (r *annotatedRun) assertNoGrowth(t *testing.T) {
	t.Helper()
	e := explainUnder(t, &r.Snapshot, 0)
	assert.NotContains(t, causesOf(e), analysis.Growth, e.String())
}

func callOf(function string) trace.Frame {
	return trace.Frame{Function: function, File: "train.py", Line: 1}
}

func TestTheGradientsOfABackwardPassThatCallsPythonAreNoLeak(t *testing.T) {
	for _, root := range []trace.Frame{
		{Function: "unpack_hook", File: "lib/torch/utils/checkpoint.py"},
		{Function: "apply", File: "lib/torch/autograd/function.py"},
	} {
		r := newAnnotatedRun(0)
		r.take(100, callOf("main"))
		for range 12 {
			free := r.take(50, callOf("recompute"), root)
			r.take(20)
			free()
		}
		r.assertNoGrowth(t)
	}
}

func TestTheLayersBeforeTheOnlyOptimizerStepAreNoLeak(t *testing.T) {
	r := newAnnotatedRun(0)
	for range 24 {
		free := r.take(50)
		r.take(20)
		free()
	}
	r.inside(optimizerStep, func() { r.take(1)() })
	r.assertNoGrowth(t)
}

func TestThePeaksOfTheFirstStepMayRise(t *testing.T) {
	r := newAnnotatedRun(0)
	for i := range device.Size(24) {
		r.take(100+10*i, callOf(fmt.Sprint("layer", i)))()
	}
	r.inside(optimizerStep, func() { r.take(1)() })
	r.assertNoGrowth(t)
}

func TestMicrobatchesThatWaitForTheirBackwardPassesAreNoLeak(t *testing.T) {
	r := newAnnotatedRun(0)
	for step := range device.Size(2) {
		var frees []func()
		for range 8 {
			r.inside("forward", func() {
				for range 4 {
					r.take(5)()
				}
				frees = append(frees, r.take(100+step))
			})
		}
		for _, free := range slices.Backward(frees) {
			r.take(3)()
			free()
		}
	}
	r.assertNoGrowth(t)
}

func TestALeakOfThreeStepsIsFoundAfterTheProgramHasFreedIt(t *testing.T) {
	r := newAnnotatedRun(0)
	var frees []func()
	for range 3 {
		r.inside("train_step", func() {
			r.take(900, callOf("forward"))()
			frees = append(frees, r.take(100, callOf("remember")))
			r.take(10, callOf("update"))()
		})
	}
	for _, free := range frees {
		free()
	}
	e := explainUnder(t, &r.Snapshot, 0)
	require.Equal(t, []analysis.Cause{analysis.Growth}, causesOf(e), e.String())
	assert.Equal(t, 300*device.MiB, e.Findings[0].Bytes)
}

func TestMarkedForwardPassesThatKeepTheirGraphsAreALeak(t *testing.T) {
	r := newAnnotatedRun(0)
	for range 5 {
		r.inside("## forward ##", func() {
			r.take(64, callOf("forward"), callOf("main"))()
			r.take(32, callOf("project"), callOf("forward"), callOf("main"))
		})
	}
	e := explainUnder(t, &r.Snapshot, 0)
	require.Equal(t, []analysis.Cause{analysis.Growth}, causesOf(e), e.String())
	assert.Equal(t, 160*device.MiB, e.Findings[0].Bytes)
}
