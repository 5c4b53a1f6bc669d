package analysis_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

const plugInLine = "python -m segalloc_torch train.py"

func plugInLines(e *analysis.Explanation) []string {
	return slices.DeleteFunc(append(settingsOf(e, true), settingsOf(e, false)...), func(line string) bool { return !strings.Contains(line, "segalloc_torch") })
}

func TestThePlugInIsOfferedWhenItsReplayFits(t *testing.T) {
	for _, c := range []struct {
		why, name string
		limit     device.Size
		want      string
	}{
		{"PyTorch's settings fit too", "oom.pickle", 0, plugInLine},
		{"lean fits, though tight needs less", "varlen-capped", 6552 * device.MiB, plugInLine},
		{"only tight fits", "varlen-capped", 6388 * device.MiB, "SEGALLOC_CONF=policy:tight " + plugInLine},
		{"nothing failed, but would under the limit", "healthy", 2980 * device.MiB, plugInLine},
		{"it fits only higher in the limit's range", "varlen-capped", 0, ""},
		{"nothing fits", "private", 0, ""},
		{"nothing is wrong", "healthy", 4 * device.GiB, ""},
	} {
		e := explainUnder(t, recording(t, c.name), c.limit)
		assert.Equal(t, c.want, strings.Join(plugInLines(e), "\n"), "%s\n%v", c.why, e)
	}
}

func TestThePlugInIsOfferedOnlyToThoseOnPyTorchsAllocator(t *testing.T) {
	for _, source := range []snapshot.Source{snapshot.RMM, snapshot.Segalloc} {
		snap := recording(t, "oom.pickle")
		snap.Source = source
		assert.Empty(t, plugInLines(explainUnder(t, snap, 2*device.GiB)), source)
	}
}

func TestTheSummarySaysWhenOnlySegallocFits(t *testing.T) {
	e := explainUnder(t, recording(t, "healthy"), 2980*device.MiB)
	assert.Contains(t, e.Summary, "No setting of PyTorch's that was tried would have fitted. It would have fitted on segalloc.")
	assert.Equal(t, []string{plugInLine}, settingsOf(e, true))
}

func TestOurDumpsOfAPyTorchProgramSpeakOfPyTorch(t *testing.T) {
	p := newProgram(t, alloc.WithPolicy(alloc.Torch))
	p.pin(nil)
	p.fail(1300)
	snap := p.Snapshot()
	text := unwrapped(explainUnder(t, snap, 0))
	assert.Contains(t, text, "in a pool of their own")
	assert.Contains(t, text, "in PyTorch, call torch.cuda.memory._record_memory_history()")

	marked := *snap
	marked.SettingsExtra = `{"PYTORCH_CUDA_ALLOC_CONF":"backend:segalloc"}`
	assert.Contains(t, unwrapped(explainUnder(t, &marked, 0)), "torch.cuda.empty_cache()")

	stack := trace.NewStack(
		trace.Frame{Function: "segalloc_torch::Allocator::allocate(unsigned long)", File: "shim.cpp"}, inLinear, inTrain,
		trace.Frame{Function: "main", File: "/src/segalloc/contrib/pytorch/segalloc_torch/__main__.py", Line: 30})
	for i := range snap.Traces[0].Events {
		snap.Traces[0].Events[i].Stack = stack
	}
	snap.Segments[0].Blocks[0].Stack = stack
	e := explainUnder(t, snap, 0)
	assert.Equal(t, "train (train.py:20)", e.Failure.Site)
	assert.Equal(t, "[weights] train (train.py:20)", e.Findings[0].Blocks[0].Site)
	assert.Contains(t, unwrapped(e), "torch.cuda.empty_cache()")
	r, err := analysis.Top(snap, analysis.TopOptions{})
	require.NoError(t, err)
	assert.Equal(t, "train (train.py:20)", r.Holders[0].Name)
}
