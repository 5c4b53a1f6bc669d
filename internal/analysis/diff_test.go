package analysis_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

func TestDiff(t *testing.T) {
	before := holding(0x1000, heldBlock(1024, "", inLinear, inLayer, inTrain), heldBlock(2048, "", inLayer, inEval), heldBlock(512, "", inTrain))
	after := holding(0x9000, heldBlock(512, "", inTrain), heldBlock(1024, "", inLinear, inLayer, inTrain), heldBlock(4096, "", inLinear, inLayer, inTrain),
		heldBlock(1024, "", inEval), heldBlock(512, ""), snapshot.Block{Size: 1024})
	d, err := analysis.Diff(before, after, analysis.DiffOptions{N: 1})
	require.NoError(t, err)
	assert.Equal(t, `             before  after     change
reserved   3.50 KiB  8 KiB  +4.50 KiB
allocated  3.50 KiB  7 KiB  +3.50 KiB
segments          1      1          0
blocks            3      5         +2

change  blocks  after  stack
+4 KiB      +1  5 KiB  layer (lib/layers.py:5)
                         in forward (torch/nn/modules/linear.py:134)
                         from train (train.py:20)
-2 KiB      -1    0 B  layer (lib/layers.py:5)
                         from evaluate (train.py:40)
+1 KiB      +1         (1 more)
+512 B      +1  512 B  (no stack)
`, d.String())
	assert.Equal(t, d.Change.Allocated, d.Grew[0].Bytes+d.Shrank[0].Bytes+d.Rest.Bytes+d.Unknown.Bytes)

	d, err = analysis.Diff(before, after, analysis.DiffOptions{By: analysis.BySite})
	require.NoError(t, err)
	assert.Equal(t, analysis.Amount{Bytes: 2048}, d.Grew[0].Amount)
	assert.Empty(t, d.Shrank)
}

func TestDiffMatchesStacksOfDifferentProcesses(t *testing.T) {
	run := func(n int, operator string) *snapshot.Snapshot {
		snap := holding(device.Ptr(n)<<20, heldBlock(512, "",
			trace.Frame{Function: operator, File: "??"},
			trace.Frame{Function: "_PyEval_EvalFrameDefault", File: "Python/bytecodes.c", Line: n},
			trace.Frame{Function: "forward", File: fmt.Sprintf("<eval_with_key>.%d", n), Line: 4},
			trace.Frame{Function: "<module>", File: fmt.Sprintf("/tmp/ipykernel_%d/77.py", n), Line: 1}))
		snap.Segments[0].Device = n
		return snap
	}
	all := analysis.DiffOptions{}
	d, err := analysis.Diff(run(1, "at::_ops::mm::call()"), run(2, "at::_ops::mm::call()"), all)
	require.NoError(t, err)
	assert.Contains(t, d.String(), "Nothing that is allocated grew or shrank.")
	d, err = analysis.Diff(run(1, "at::_ops::mm::call()"), run(2, "at::_ops::add::call()"), all)
	require.NoError(t, err)
	assert.Len(t, d.Grew, 1)
	assert.Len(t, d.Shrank, 1)

	_, err = analysis.Diff(run(1, ""), run(2, ""), analysis.DiffOptions{Device: new(1)})
	assert.ErrorIs(t, err, analysis.ErrLacks)
	assert.ErrorContains(t, err, "the second snapshot")
}

func TestDiffSaysWhatASnapshotLacks(t *testing.T) {
	log := &snapshot.Snapshot{Source: snapshot.RMM, Traces: []snapshot.Trace{{Events: []trace.Event{{Action: trace.Alloc, Addr: 0x1000, Size: 2048}}}}}
	d, err := analysis.Diff(log, holding(0x1000, heldBlock(512, "", inTrain)), analysis.DiffOptions{})
	require.NoError(t, err)
	assert.Equal(t, device.Size(-2048), d.Unknown.Bytes)
	assert.Contains(t, d.String(), "the first snapshot has no segments")
	assert.Contains(t, d.String(), "no block of the first snapshot has a stack")

	d, err = analysis.Diff(log, holding(0x1000, heldBlock(512, "")), analysis.DiffOptions{})
	require.NoError(t, err)
	assert.Equal(t, analysis.BySize, d.By)
	assert.Equal(t, device.Size(2048), d.Shrank[0].BlockSize)
}
