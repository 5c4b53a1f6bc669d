package analysis_test

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

var (
	inLinear = trace.Frame{Function: "forward", File: "site-packages/torch/nn/modules/linear.py", Line: 134}
	inLayer  = trace.Frame{Function: "layer", File: "lib/layers.py", Line: 5}
	inTrain  = trace.Frame{Function: "train", File: "train.py", Line: 20}
	inEval   = trace.Frame{Function: "evaluate", File: "train.py", Line: 40}
)

func holding(addr device.Ptr, blocks ...snapshot.Block) *snapshot.Snapshot {
	return &snapshot.Snapshot{Segments: []snapshot.Segment{tiled(snapshot.Segment{}, addr, blocks...)}}
}

func holderLines(r *analysis.Ranking) (lines []string) {
	for _, h := range r.Holders {
		lines = append(lines, fmt.Sprintf("%d/%d %s", h.Bytes, h.Blocks, h.Name))
	}
	return lines
}

func TestTopGroups(t *testing.T) {
	snap := holding(0x1000,
		heldBlock(4096, "a", inLinear, inLayer, inTrain), heldBlock(2048, "b", inLayer, inEval), heldBlock(1024, "", inTrain),
		heldBlock(512, "a"), heldBlock(1024, ""), snapshot.Block{Size: 512, State: snapshot.PendingFree, Stack: trace.NewStack(inTrain)})
	for _, c := range []struct {
		options analysis.TopOptions
		want    []string
		unknown device.Size
	}{
		{analysis.TopOptions{}, []string{"6144/2 layer (lib/layers.py:5)", "1024/1 train (train.py:20)", "512/1 [a]"}, 1024},
		{analysis.TopOptions{Skip: []string{"lib/"}, N: 2}, []string{"5120/2 train (train.py:20)", "2048/1 evaluate (train.py:40)"}, 1024},
		{analysis.TopOptions{By: analysis.ByStack, N: 2}, []string{"4096/1 layer (lib/layers.py:5)", "2048/1 layer (lib/layers.py:5)"}, 1024},
		{analysis.TopOptions{By: analysis.ByLabel}, []string{"4608/2 [a]", "2048/1 [b]"}, 2048},
		{analysis.TopOptions{By: analysis.BySize, N: 3}, []string{"4096/1 blocks of 4 KiB", "2048/1 blocks of 2 KiB", "2048/2 blocks of 1 KiB"}, 0},
	} {
		r, err := analysis.Top(snap, c.options)
		require.NoError(t, err)
		assert.Equal(t, c.want, holderLines(r))
		assert.Equal(t, c.unknown, r.Unknown.Bytes)
	}

	snap.Source = snapshot.Segalloc
	r, err := analysis.Top(snap, analysis.TopOptions{N: 1, WholeStacks: true})
	require.NoError(t, err)
	assert.Equal(t, `Device 0, now: 8.50 KiB allocated in 5 blocks, 512 B pending, 9 KiB reserved

   bytes  share  blocks  stack
   4 KiB  47.1%       1  layer (lib/layers.py:5)
                           forward (torch/nn/modules/linear.py:134)
                           layer (lib/layers.py:5)
                           train (train.py:20)
3.50 KiB  41.2%       3  (3 more)
   1 KiB  11.8%       1  (no stack)
                           1 block of 1 KiB

Note: a block has no stack if it is older than the recording, or if the backward pass made it and
      stacks="python" was set.
`, r.String())
}

func TestTopWithoutStacks(t *testing.T) {
	for _, c := range []struct {
		source snapshot.Source
		label  string
		by     analysis.Grouping
		note   string
	}{
		{snapshot.PyTorch, "", analysis.BySize, "_record_memory_history"},
		{snapshot.Segalloc, "kv", analysis.ByLabel, "SEGALLOC_CONF=stacks:True"},
		{snapshot.RMM, "", analysis.BySize, "cannot hold stacks"},
	} {
		snap := holding(0x1000, heldBlock(512, c.label))
		snap.Source = c.source
		r, err := analysis.Top(snap, analysis.TopOptions{})
		require.NoError(t, err)
		assert.Equal(t, c.by, r.By)
		assert.Len(t, r.Holders, 1)
		assert.Contains(t, r.Notes[0], c.note)
	}
}

func TestTopAtEachMoment(t *testing.T) {
	event := func(action trace.Action, addr device.Ptr, size device.Size, at trace.Frame) trace.Event {
		return trace.Event{Action: action, Addr: addr, Size: size, Stack: trace.NewStack(at)}
	}
	snap := holding(0x1000, heldBlock(512, "", inLayer), snapshot.Block{Size: 8192})
	snap.Traces = []snapshot.Trace{{Events: []trace.Event{
		event(trace.OOM, 0, device.GiB, inTrain),
		event(trace.Alloc, 0x1000, 4096, inTrain), event(trace.FreeCompleted, 0x1000, 4096, inLinear),
		event(trace.Alloc, 0x1000, 1024, inEval), event(trace.OOM, 0, device.GiB, inTrain), event(trace.FreeCompleted, 0x1000, 1024, inLinear),
		event(trace.Alloc, 0x1000, 512, inLayer),
	}}}
	for at, want := range map[analysis.When]string{
		analysis.AtNow: "512/1 layer (lib/layers.py:5)", analysis.AtPeak: "4096/1 train (train.py:20)", analysis.AtFailure: "1024/1 evaluate (train.py:40)",
	} {
		r, err := analysis.Top(snap, analysis.TopOptions{At: at})
		require.NoError(t, err)
		assert.Equal(t, []string{want}, holderLines(r))
	}

	snap.Traces[0].Events = snap.Traces[0].Events[6:]
	_, err := analysis.Top(snap, analysis.TopOptions{At: analysis.AtFailure})
	assert.ErrorIs(t, err, analysis.ErrLacks)
	assert.ErrorContains(t, err, "no request failed")
	snap.Traces = nil
	_, err = analysis.Top(snap, analysis.TopOptions{At: analysis.AtPeak})
	assert.ErrorIs(t, err, analysis.ErrLacks)
	assert.ErrorContains(t, err, "_record_memory_history")
	for _, bad := range []analysis.TopOptions{{At: "soon"}, {By: "colour"}, {N: -1}} {
		_, err = analysis.Top(snap, bad)
		assert.ErrorIs(t, err, device.ErrInvalid)
	}
}

func TestTopNamesTheDevicesThatItLeavesOut(t *testing.T) {
	snap := holding(0x1000, heldBlock(512, "", inTrain))
	snap.Segments = append(snap.Segments, tiled(snapshot.Segment{Device: 3}, 0x1000, heldBlock(1024, "", inEval)))
	r, err := analysis.Top(snap, analysis.TopOptions{})
	require.NoError(t, err)
	assert.Equal(t, 3, r.Device)
	assert.Contains(t, r.String(), "also has device 0")
}

func TestTopAddsUpOnRecordings(t *testing.T) {
	paths, err := filepath.Glob("../../snapshot/snapfile/testdata/*.pickle*")
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	for _, path := range paths {
		snap, err := snapfile.ReadFile(path)
		require.NoError(t, err)
		for _, at := range []analysis.When{analysis.AtNow, analysis.AtPeak} {
			r, err := analysis.Top(snap, analysis.TopOptions{At: at, N: 2})
			require.NoError(t, err)
			sum := r.Rest.Bytes + r.Unknown.Bytes
			for _, h := range r.Holders {
				sum += h.Bytes
				assert.Contains(t, []string{"train.py", "model.py", "/src/main.go"}, h.Site.File)
			}
			assert.Equal(t, r.Allocated, sum, path)
		}
	}
}
