package snapfile_test

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

type figures struct {
	Segments  int
	Reserved  device.Size `json:"reserved_bytes"`
	Allocated device.Size `json:"allocated_bytes"`
	Events    int
}

func figuresOf(snap *snapshot.Snapshot) figures {
	f := figures{Segments: len(snap.Segments)}
	for _, seg := range snap.Segments {
		f.Reserved += seg.Size
		f.Allocated += seg.Bytes(snapshot.Allocated)
	}
	for _, t := range snap.Traces {
		f.Events += len(t.Events)
	}
	return f
}

// The figures are those that Python's own unpickler gives.
func TestRecordings(t *testing.T) {
	want := map[string]figures{
		"testdata/oom.pickle":            {4, 1677721600, 125829120, 33},
		"testdata/expandable.pickle":     {5, 1113587712, 1069548544, 40},
		"testdata/graph-pool.pickle":     {10, 150994944, 106976256, 39},
		"testdata/gpt2-stacks.pickle.gz": {41, 2552233984, 339904512, 4734},
	}
	for path, f := range want {
		t.Run(filepath.Base(path), func(t *testing.T) {
			t.Parallel()
			snap, err := snapfile.ReadFile(path)
			require.NoError(t, err)
			assert.Equal(t, f, figuresOf(snap))
		})
	}
}

func TestAnOOMEvent(t *testing.T) {
	last := mustRead(t, load(t, "oom.pickle")).Traces[0].Events[32]
	assert.Equal(t, trace.OOM, last.Action)
	assert.EqualValues(t, 33, last.Seq)
	assert.Equal(t, 900*device.MiB, last.Size)
	assert.Positive(t, last.DeviceFree)
}

// Python finds a file that has been through JSON and back equal to what it was, but for our
// header. The layouts before 2.3 also gain the keys that later ones always have.
func TestAConversionLosesNothing(t *testing.T) {
	oldLayout := filepath.Join(t.TempDir(), "2023.pickle")
	python(t, `
import pickle, sys
history = [{"addr": 1024, "real_size": 500, "frames": [{"filename": "a.py", "name": "f", "line": 3}]}]
blocks = [{"size": 512, "requested_size": 500, "state": "active_allocated", "history": history}, {"size": 1536, "requested_size": 0, "state": "inactive"}]
segment = {"device": 0, "address": 1024, "total_size": 2048, "allocated_size": 512, "active_size": 512, "requested_size": 500, "stream": 0, "segment_type": "small", "blocks": blocks}
pickle.dump({"segments": [segment], "device_traces": [[]]}, open(sys.argv[1], "wb"))
`, oldLayout)
	paths := []string{oldLayout, "testdata/oom.pickle", "testdata/expandable.pickle", "testdata/graph-pool.pickle", "testdata/gpt2-stacks.pickle.gz", "testdata/metadata-dict.pickle.gz"}
	var args []string
	for _, path := range paths {
		snap, err := snapfile.ReadFile(path)
		require.NoError(t, err)
		out := filepath.Join(t.TempDir(), "out")
		require.NoError(t, snapfile.WriteFile(out, mustRead(t, written(t, snap, snapfile.Format{JSON: true}))))
		args = append(args, path, out)
	}
	assert.Equal(t, strings.Repeat("True\n", len(args)/2), python(t, `
import gzip, pickle, sys
for old, new in zip(sys.argv[1::2], sys.argv[2::2]):
    old, new = pickle.load((gzip.open if old.endswith(".gz") else open)(old, "rb")), pickle.load(open(new, "rb"))
    del new["segalloc"]
    old["segments"].sort(key=lambda g: (g["device"], g["address"]))
    for was, now in zip(old["segments"], new["segments"]):
        if "is_expandable" not in was:
            del now["is_expandable"], now["segment_pool_id"], now["frames"]
            for b in now["blocks"]:
                del b["address"], b["frames"]
    print(old == new)
`, args...))
}

func TestMetadataThatIsADictIsALabel(t *testing.T) {
	snap := mustRead(t, load(t, "metadata-dict.pickle.gz"))
	events := snap.Traces[0].Events
	labelled := slices.IndexFunc(events, func(e trace.Event) bool { return e.Label != "" })
	require.Positive(t, labelled)
	assert.Equal(t, "phase=forward", events[labelled].Label)

	events[labelled].Label = "changed"
	assert.Equal(t, "changed", mustRead(t, written(t, snap, snapfile.Format{})).Traces[0].Events[labelled].Label)
}

// However Python is asked to save a snapshot, it reads the same.
func TestWhatPythonWrites(t *testing.T) {
	dir := t.TempDir()
	python(t, `
import io, json, pickle, pickletools, sys
s = pickle.load(open(sys.argv[1], "rb"))
unshared = json.loads(json.dumps(s))
fast = pickle.Pickler(out := io.BytesIO(), 3)
fast.fast = True
fast.dump(s)
files = [pickle.dumps(s, p) for p in range(2, 6)] + [
    pickle._dumps(s, 2), pickle.dumps(unshared), pickletools.optimize(pickle.dumps(s, 2)), out.getvalue(), pickle.dumps(s) + b"\n",
    json.dumps(s).encode(), json.dumps(s, indent="\t").replace("\n", "\r\n").encode("utf-8-sig"), json.dumps(s, indent=4).encode("utf-16")]
for i, data in enumerate(files):
    open(f"{sys.argv[2]}/{i}", "wb").write(data)
`, "testdata/graph-pool.pickle", dir)
	want := mustRead(t, load(t, "graph-pool.pickle"))
	paths, _ := filepath.Glob(dir + "/*")
	require.Len(t, paths, 12)
	for _, path := range paths {
		snap, err := snapfile.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, want, snap, path)
		assert.Len(t, stacksOf(snap), len(stacksOf(want)), "equal stacks are shared in %s", path)
	}
	assert.Less(t, len(stacksOf(want)), 39)
}

func stacksOf(snap *snapshot.Snapshot) map[*trace.Stack]bool {
	all := map[*trace.Stack]bool{}
	for _, e := range snap.Traces[0].Events {
		all[e.Stack] = true
	}
	for _, seg := range snap.Segments {
		for _, b := range seg.Blocks {
			all[b.Stack] = true
		}
	}
	return all
}

// PyTorch's C++ pickler writes protocol 2, fills a container with one instruction, and only then memoizes it.
func TestTheCppPickler(t *testing.T) {
	str := func(s string) string { return "X" + string([]byte{byte(len(s)), 0, 0, 0}) + s }
	first := "}(" + str("frames") + "q\x01](}(" + str("name") + str("f") + "ueq\x02" + str("size") + "q\x03K\x08" + str("addr") + "q\x04K\x01" +
		str("action") + "q\x05" + str("alloc") + "q\x06uq\x07"
	other := "}(h\x05h\x06h\x04\x8a\x08\x00\x00\x00\x00\x00\x00\x00\xffh\x03K\x09h\x01h\x02u"
	events := mustRead(t, "\x80\x02}("+str("device_traces")+"q\x00](](e]("+first+strings.Repeat(other, 3000)+"h\x07eeu.").Traces[0].Events
	require.Len(t, events, 3002)
	stack := trace.NewStack(trace.Frame{Function: "f"})
	assert.Equal(t, []trace.Event{
		{Seq: 3001, Action: trace.Alloc, Device: 1, Addr: 0xff << 56, Size: 9, Stack: stack},
		{Seq: 3002, Action: trace.Alloc, Device: 1, Addr: 1, Size: 8, Stack: stack},
	}, events[3000:])
}

func TestTheOldestLayout(t *testing.T) {
	const history = `"history":[{"addr":110,"real_size":17,"frames":[{"filename":"a.py","name":"f","line":3}],"cpp_frames":[{"name":"g"}]}]`
	snap := mustRead(t, `[{"device": 1, "address": 100, "total_size": 60, "blocks": [
		{"size": 10, "state": "inactive"}, {"size": 20, "state": "active_allocated", `+history+`}, {"size": 30, "state": "active_awaiting_free"}]}]`)
	assert.Equal(t, &snapshot.Snapshot{Segments: []snapshot.Segment{{Device: 1, Addr: 100, Size: 60, Blocks: []snapshot.Block{
		{Addr: 100, Size: 10},
		{Addr: 110, Size: 20, Requested: 17, State: snapshot.Allocated, Stack: trace.NewStack(trace.Frame{Function: "f", File: "a.py", Line: 3}), Extra: "{" + history + "}"},
		{Addr: 130, Size: 30, Requested: 30, State: snapshot.PendingFree},
	}}}}, snap)
}

// Each is read twice over, since an event that is like an earlier one takes a shorter way.
func TestOddEvents(t *testing.T) {
	extra := func(text trace.Extra) *trace.Recorded { return &trace.Recorded{Extra: text} }
	const alloc = `"action": "alloc", "addr": 1, "size": 2, `
	for text, want := range map[string]trace.Event{
		alloc + `"time_us": 5, "stream": -1`:                  {UnixMicro: 5, Stream: 1<<64 - 1},
		alloc + `"time_us": 5.0, "stream": null`:              {UnixMicro: 5, Recorded: extra(`{"stream":null}`)},
		alloc + `"time_us": NaN, "x": -Infinity`:              {Recorded: extra(`{"time_us":NaN,"x":-1e999}`)},
		alloc + `"time_us": 0, "time_us": -7`:                 {UnixMicro: -7},
		alloc + `"user_metadata": "\u00e9\ud83d\ude00\"\\"`:   {Label: `é😀"\`},
		alloc + `"user_metadata": {"k": [1]}`:                 {Label: "k=[1]", Recorded: extra(`{"user_metadata":{"k":[1]}}`)},
		alloc + `"user_metadata": {"z": "é", "a": 2}`:         {Label: "a=2, z=é", Recorded: extra(`{"user_metadata":{"z":"é","a":2}}`)},
		alloc + `"user_metadata": {}`:                         {Recorded: extra(`{"user_metadata":{}}`)},
		alloc + `"pool_id": [1, 0]`:                           {Recorded: &trace.Recorded{PoolID: trace.PoolID{1, 0}}},
		alloc + `"pool_id": [0, 0], "frames": []`:             {Recorded: extra(`{"pool_id":[0,0],"frames":[]}`)},
		alloc + `"frames": ["a.py:1"]`:                        {Recorded: extra(`{"frames":["a.py:1"]}`)},
		alloc + `"frames": [{"line": 18446744073709551615}]`:  {Stack: trace.NewStack(trace.Frame{Extra: `{"line":18446744073709551615}`})},
		alloc + `"frames": [{"name": "f", "filename": null}]`: {Stack: trace.NewStack(trace.Frame{Function: "f", Extra: `{"filename":null}`})},
	} {
		snap := mustRead(t, `{"device_traces": [null, [{`+text+`}, {`+strings.Replace(text, `1, "size": 2`, `3, "size": 4`, 1)+`}]]}`)
		want.Action, want.Device = trace.Alloc, 1
		second := want
		want.Seq, want.Addr, want.Size, second.Seq, second.Addr, second.Size = 1, 1, 2, 2, 3, 4
		assert.Equal(t, []snapshot.Trace{{Device: 1, Events: []trace.Event{want, second}}}, snap.Traces, text)
		for _, f := range formats {
			assert.Equal(t, snap, mustRead(t, written(t, snap, f)), text)
		}
	}
}

// A long trace is stored in several parts.
func TestALongTrace(t *testing.T) {
	snap := repeated(20_000, trace.Event{Action: trace.Alloc, Device: 1})
	snap.Traces[0].Device = 1
	events := snap.Traces[0].Events
	for i := range events {
		e := &events[i]
		e.Addr, e.Size, e.UnixMicro = device.Ptr(i), device.Size(i%9000), int64(i-50)
		if i%3 == 0 {
			e.Stack = trace.NewStack(trace.Frame{Line: i / 6000 % 2})
		}
		if i == 9999 {
			e.Action, e.Label = trace.OOM, "new"
		}
		if i > 12_000 {
			e.Seq += 7
		}
	}
	assert.True(t, reflect.DeepEqual(snap, mustRead(t, written(t, snap, snapfile.Format{})))) // a diff would take minutes
}

func TestOddSnapshots(t *testing.T) {
	for text, want := range map[string]snapshot.Snapshot{
		`[]`: {},
		`{"segments": null, "device_traces": [[], [], []]}`:                       {IdleDevices: 2},
		`{"segments": [], "host_traces": [[7]], "external_annotations": 1}`:       {Extra: `{"host_traces":[[7]],"external_annotations":1}`},
		`{"segments": [], "allocator_settings": {"PYTORCH_HIP_ALLOC_CONF": "a"}}`: {Settings: "a", SettingsExtra: `{"PYTORCH_HIP_ALLOC_CONF":"a"}`},
		`{"segments": [{"device": 1, "address": 1, "total_size": 2, "allocated_size": 2}, {"address": 5, "total_size": 1e3, "segment_type": "huge"}]}`: {
			Segments: []snapshot.Segment{{Addr: 5, Size: 1000, Extra: `{"segment_type":"huge"}`}, {Device: 1, Addr: 1, Size: 2, Extra: `{"allocated_size":2}`}},
		},
		`{"device_traces": [[{"action": "annotate"}, {"action": "new", "size": -1}]]}`: {Traces: []snapshot.Trace{{Events: []trace.Event{
			{Seq: 1, Action: trace.Annotate}, {Seq: 2, Recorded: &trace.Recorded{Action: "new", Extra: `{"size":-1}`}},
		}}}},
	} {
		assert.Equal(t, &want, mustRead(t, text), text)
		assert.Equal(t, &want, mustRead(t, written(t, &want, snapfile.Format{})), text)
	}
}

func TestAStreamThatTrickles(t *testing.T) {
	for ending, f := range formats {
		snap, err := snapfile.Read(iotest.DataErrReader(iotest.OneByteReader(bytes.NewReader(written(t, everything(), f)))))
		require.NoError(t, err)
		assert.Equal(t, everything(), snap, ending)
	}
}

func TestAStreamThatFails(t *testing.T) {
	files := [][]byte{[]byte(log)}
	for _, f := range formats {
		files = append(files, written(t, everything(), f))
	}
	for _, data := range files {
		for _, n := range []int{0, 1, len(data) / 2, len(data)} {
			_, err := snapfile.Read(io.MultiReader(bytes.NewReader(data[:n]), iotest.ErrReader(os.ErrDeadlineExceeded)))
			assert.ErrorIs(t, err, os.ErrDeadlineExceeded)
		}
	}
}

func TestSeveralGzipMembers(t *testing.T) {
	data := load(t, "oom.pickle")
	assert.Equal(t, mustRead(t, data), mustRead(t, bytes.Join([][]byte{gzipped(t, data[:1]), gzipped(t, nil), gzipped(t, data[1:]), make([]byte, 500)}, nil)))
}

func TestAnUnknownActionWithASizeIsNoted(t *testing.T) {
	snap := mustRead(t, `{"device_traces":[[{"action":"mark"},{"action":"ALLOC","addr":512,"size":512}]]}`)
	want := []string{`events with an unknown action, such as "ALLOC", are passed over, so the figures of the trace may be wrong`}
	assert.Equal(t, want, snap.Notes)
	assert.Equal(t, want, mustRead(t, written(t, snap, snapfile.Format{})).Notes)
	assert.Empty(t, mustRead(t, `{"device_traces":[[{"action":"mark"}]]}`).Notes)
}
