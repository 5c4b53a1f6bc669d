package perfetto_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/perfetto"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

type event struct {
	Ph, Cat, Name, S string
	Pid              int
	Ts               float64
	ID2              struct{ Local string }
	Args             struct {
		Bytes         int64
		Name, Address string
	}
}

// tracks converts snap, checks what a reader relies on, and returns a line of text for each track.
func tracks(t *testing.T, snap *snapshot.Snapshot) map[string]string {
	var file bytes.Buffer
	require.NoError(t, perfetto.Write(&file, snap))
	var parsed struct{ TraceEvents []event }
	require.NoError(t, json.Unmarshal(file.Bytes(), &parsed))
	got, open, last := map[string]string{}, map[string]event{}, map[string]float64{}
	for _, e := range parsed.TraceEvents {
		track := fmt.Sprintf("%d %s", e.Pid, e.Name)
		switch begun, isOpen := open[e.ID2.Local]; e.Ph {
		case "M":
			got[track] = e.Args.Name
		case "C":
			if before, ok := last[track]; ok {
				require.Greater(t, e.Ts, before, track)
			}
			got[track], last[track] = got[track]+fmt.Sprintf("%v:%d ", e.Ts, e.Args.Bytes), e.Ts
		case "i":
			got[track] += fmt.Sprintf("%v%s ", e.Ts, e.S)
		case "b":
			require.False(t, isOpen)
			open[e.ID2.Local] = e
		default:
			require.Equal(t, []any{"e", begun.Cat, begun.Name, begun.Pid}, []any{e.Ph, e.Cat, e.Name, e.Pid})
			require.Greater(t, e.Ts, begun.Ts)
			got[track] += fmt.Sprintf("%v-%v:%d ", begun.Ts, e.Ts, begun.Args.Bytes)
			delete(open, e.ID2.Local)
		}
	}
	assert.Empty(t, open)
	return got
}

// recording has its events at the given times.
func recording(times ...int64) *snapshot.Snapshot {
	stack := trace.NewStack(trace.Frame{Function: "train", File: "train.py", Line: 3})
	events := []trace.Event{
		{Action: trace.SegmentAlloc, Addr: 0x1000, Size: 4096}, {Action: trace.Alloc, Addr: 0x1000, Size: 1024, Stack: stack},
		{Action: trace.FreeRequested, Addr: 0x1000, Size: 1024}, {Action: trace.OOM, Size: device.GiB}, {Action: trace.FreeCompleted, Addr: 0x1000, Size: 1024},
	}
	for i, at := range times {
		events[i].UnixMicro = at
	}
	return &snapshot.Snapshot{
		Segments: []snapshot.Segment{{Addr: 0x1000, Size: 4096, Blocks: []snapshot.Block{{Addr: 0x1000, Size: 4096}}}},
		Traces:   []snapshot.Trace{{Events: events}},
	}
}

func TestTracks(t *testing.T) {
	const t0 = 1_700_000_000_000_000
	snap := recording(t0, t0+10, t0+20, t0+30, t0+40)
	snap.Devices = []snapshot.Device{{Name: "H100"}}
	snap.Annotations = []snapshot.Annotation{
		{Name: "older", End: true, UnixMicro: t0 + 2},
		{Name: "step", UnixMicro: t0 + 4}, {Name: "step", UnixMicro: t0 + 6}, {Name: "step", End: true, UnixMicro: t0 + 8},
	}
	snap.Segments = append(snap.Segments, snapshot.Segment{Device: 5, Addr: 0x1000, Size: 512, Pool: "kv", Blocks: []snapshot.Block{
		{Addr: 0x1000, Size: 512, State: snapshot.Allocated, Label: `"keys"`},
	}})
	assert.Equal(t, map[string]string{
		"1 process_name": "device 0: H100",
		"1 allocated":    "0:0 11:1024 21:0 43:0 ", "1 active": "0:0 11:1024 41:0 43:0 ", "1 reserved": "0:0 1:4096 43:4096 ",
		"1 segments of pool default": "1-43:4096 ", "1 train (train.py:3)": "11-41:1024 ", "1 out of memory: 1 GiB": "31p ",
		"1 older": "0-3:0 ", "1 step": "5-43:0 7-9:0 ",

		"2 process_name": "device 5",
		"2 allocated":    "0:512 2:512 ", "2 active": "0:512 2:512 ", "2 reserved": "0:512 2:512 ",
		"2 segments of pool kv": "0-2:512 ", `2 "keys"`: "0-2:512 ",
	}, tracks(t, snap))
}

func TestAPageHasASliceForEachAddress(t *testing.T) {
	snap := &snapshot.Snapshot{Source: snapshot.Segalloc, Traces: []snapshot.Trace{{Events: []trace.Event{
		{Action: trace.SegmentMap, Addr: 0x1000, Size: 4096},
		{Action: trace.SegmentUnmap, Addr: 0x1000, Size: 4096}, {Action: trace.SegmentMap, Addr: 0x8000, Size: 4096},
	}}}}
	assert.Equal(t, "1-2:4096 3-5:4096 ", tracks(t, snap)["1 pages of pool default"])
}

func TestEventsKeepTheirOrderWhateverTheirTimes(t *testing.T) {
	for want, times := range map[string][]int64{
		"2-5:1024 ":         nil,
		"1.001-1.004:1024 ": {7, 7, 7, 7, 7},
		"11-11.003:1024 ":   {100, 110, 50, 105, 1},
		"11-31:1024 ":       {100, 110, 0, -5, 130},
	} {
		assert.Equal(t, want, tracks(t, recording(times...))["1 train (train.py:3)"], times)
	}
	assert.Contains(t, tracks(t, recording(1, 2, 3, 4, math.MaxInt64))["1 train (train.py:3)"], "2-2.25")
}

func TestRecordings(t *testing.T) {
	for name, want := range map[string]string{"oom": "1 out of memory: 900 MiB", "expandable": "1 reserved", "graph-pool": "1 segments of pool (1, 0)"} {
		snap, err := snapfile.ReadFile("../snapfile/testdata/" + name + ".pickle")
		require.NoError(t, err)
		assert.Contains(t, tracks(t, snap), want)
	}
}

func TestNothingToWrite(t *testing.T) {
	assert.Empty(t, tracks(t, &snapshot.Snapshot{}))
	assert.ErrorIs(t, perfetto.Write(io.Discard, nil), device.ErrInvalid)
	assert.ErrorIs(t, perfetto.Write(nil, recording()), device.ErrInvalid)
	r, w := io.Pipe()
	require.NoError(t, r.Close())
	assert.ErrorIs(t, perfetto.Write(w, recording()), io.ErrClosedPipe)
}

// BenchmarkMillion writes a trace of a million events, from a thousand sites.
func BenchmarkMillion(b *testing.B) {
	stacks := make([]*trace.Stack, 1000)
	for i := range stacks {
		stacks[i] = trace.NewStack(trace.Frame{Function: "forward", File: "model.py", Line: i + 1})
	}
	actions := []trace.Action{trace.Alloc, trace.FreeRequested, trace.FreeCompleted}
	events := make([]trace.Event, 1_000_000)
	for i := range events {
		block := i / len(actions)
		events[i] = trace.Event{
			Action: actions[i%len(actions)], Addr: 0x7f0000000000, Size: device.MiB, Stack: stacks[block%len(stacks)], UnixMicro: int64(1 + block),
		}
	}
	snap := &snapshot.Snapshot{Traces: []snapshot.Trace{{Events: events}}}
	b.ReportAllocs()
	for b.Loop() {
		require.NoError(b, perfetto.Write(io.Discard, snap))
	}
}

func ExampleWrite() {
	snap, err := snapfile.ReadFile("../snapfile/testdata/oom.pickle")
	if err != nil {
		panic(err)
	}
	var file strings.Builder
	if err := perfetto.Write(&file, snap); err != nil {
		panic(err)
	}
	fmt.Println(strings.Count(file.String(), `"ph":"b","cat":"block"`), "blocks")
	// Output: 12 blocks
}
