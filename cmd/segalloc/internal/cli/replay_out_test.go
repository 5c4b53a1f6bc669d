package cli_test

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

func TestReplayOutHasEveryPassAndWhatIsLiveAtTheEnd(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new", "out.json.gz")
	code, stdout, stderr := run(t, log, "replay", "-", "--backend", "sim", "--passes", "3", "--comms", "2", "--conf", "history:2", "--out", path)
	require.Zero(t, code, stderr)
	assert.Contains(t, stdout, "The snapshot is in "+path)
	snap, err := snapfile.ReadFile(path)
	require.NoError(t, err)
	line := timeline.New(snap, 0)
	assert.Empty(t, line.Notes)
	assert.Len(t, line.Blocks, 6)
	assert.Equal(t, 40*device.MiB, line.Allocated[line.Now()])
	require.Len(t, snap.Segments, 1)
	assert.Equal(t, []string{"local rank 0 of 1", "local rank 0 of 1 (2)"}, snap.Segments[0].Registered)
}

func TestReplayOutAtAFailure(t *testing.T) {
	path := filepath.Join(t.TempDir(), "out.pickle")
	code, _, stderr := run(t, "", "replay", "../../../../bench/replay/testdata/pinned-segment.csv", "--backend", "sim", "--policy", "torch", "--limit", "16GiB", "--passes", "2", "-o", path)
	assert.Equal(t, 3, code)
	assert.Contains(t, stderr, "the snapshot is in "+path)
	snap, err := snapfile.ReadFile(path)
	require.NoError(t, err)
	line := timeline.New(snap, 0)
	assert.Equal(t, []int{len(line.Events) - 1}, line.Failures)
	assert.Positive(t, line.Allocated[line.Now()])
	assert.Equal(t, 16*device.GiB, snap.Devices[0].Limit)
}

func TestReplayOutKeepsTheRecordingsStacksAndLabels(t *testing.T) {
	at := func(name string) *trace.Stack {
		return trace.NewStack(trace.Frame{Function: name, File: "a.py", Line: 1})
	}
	const size = 30 * device.MiB
	var recording bytes.Buffer
	require.NoError(t, snapfile.Write(&recording, &snapshot.Snapshot{
		Segments: []snapshot.Segment{{Addr: 1 << 40, Size: size, Blocks: []snapshot.Block{
			{Addr: 1 << 40, Size: size, Requested: size, State: snapshot.Allocated, Stack: at("old")},
		}}},
		Traces: []snapshot.Trace{{Events: []trace.Event{
			{Action: trace.Alloc, Addr: 2 << 40, Size: size, Stack: at("brief"), Label: "step"},
			{Action: trace.Alloc, Stack: at("empty")},
			{Action: trace.FreeCompleted, Addr: 2 << 40, Size: size, Stack: at("drop"), Label: "later"},
			{Action: trace.Alloc, Addr: 2 << 40, Size: 2 * size, Stack: at("large")},
		}}},
	}, snapfile.Format{}))
	story := func(args ...string) (events, blocks []string) {
		args = append([]string{"replay", "-", "--backend", "sim", "--policy", "torch", "--json", "--out", "-"}, args...)
		code, stdout, stderr := run(t, recording.String(), args...)
		assert.True(t, code == 3 || json.Valid([]byte(stderr)), stderr)
		snap, err := snapfile.Read(strings.NewReader(stdout))
		require.NoError(t, err)
		name := func(s *trace.Stack, label string) string {
			for _, f := range s.Frames() {
				label = f.Function + " " + label
			}
			return strings.TrimSpace(label)
		}
		for _, e := range snap.Traces[0].Events {
			if e.Action != trace.FreeRequested && e.Action != trace.SegmentFree {
				events = append(events, e.Action.String()+":"+name(e.Stack, e.Label))
			}
		}
		for _, seg := range snap.Segments {
			blocks = append(blocks, name(seg.Stack, "")+":"+name(seg.Blocks[0].Stack, seg.Blocks[0].Label))
		}
		return events, blocks
	}
	start := "segment_alloc:old,alloc:old,segment_alloc:brief,alloc:brief step,free_completed:drop step,"
	events, blocks := story("--passes", "2")
	assert.Equal(t, start+"segment_alloc:large,alloc:large,free_completed:,free_completed:,"+
		"alloc:old,alloc:brief step,free_completed:drop step,alloc:large", strings.Join(events, ","))
	assert.ElementsMatch(t, []string{"old:", "brief:old", "large:large"}, blocks)
	events, _ = story("--limit", "70MiB")
	assert.Equal(t, start+"oom:large", strings.Join(events, ","))
}

func TestReplayOutIsCheckedFirst(t *testing.T) {
	dir := t.TempDir()
	file := filepath.Join(dir, "file")
	require.NoError(t, os.WriteFile(file, []byte("not a recording"), 0o600))
	for out, want := range map[string]string{
		dir: "is a directory", dir + "/new/": "is a directory", file + "/out": "not a directory", file: "would replace the recording", "": "name a file",
		dir + "/" + strings.Repeat("n", 300): "too long",
	} {
		code, _, stderr := run(t, "", "replay", file, "--backend", "sim", "--out", out)
		assert.NotZero(t, code)
		assert.Contains(t, stderr, want)
	}
	code, _, _ := run(t, "", "replay", file, "--backend", "sim", "--out", dir+"/out")
	assert.Equal(t, 1, code)
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Len(t, left, 1)
}
