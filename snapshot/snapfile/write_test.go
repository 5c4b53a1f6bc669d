package snapfile_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

func TestFormatOf(t *testing.T) {
	for path, want := range map[string]snapfile.Format{
		"": {}, "a": {}, "json": {}, "a.json/b": {}, "a.gz.pickle": {}, "A.JSON": {JSON: true}, "a.Gz": {Gzip: true}, "a.Json.GZ": {JSON: true, Gzip: true},
	} {
		assert.Equal(t, want, snapfile.FormatOf(path), path)
	}
}

// A field that is added to the model fails this until everything has it, and then the round trip until files do.
func TestEverythingHasEveryField(t *testing.T) {
	set := map[string]bool{}
	var visit func(v reflect.Value)
	visit = func(v reflect.Value) {
		switch v.Kind() {
		case reflect.Pointer:
			visit(v.Elem())
		case reflect.Slice:
			for i := range v.Len() {
				visit(v.Index(i))
			}
		case reflect.Struct:
			for field, value := range v.Fields() {
				name := v.Type().Name() + "." + field.Name
				set[name] = set[name] || !value.IsZero()
				visit(value)
			}
		default:
		}
	}
	visit(reflect.ValueOf(everything()))
	require.Contains(t, set, "Frame.Line")
	delete(set, "Stack.foreign") // A handle means nothing outside its process, so no file has one.
	for name, isSet := range set {
		assert.True(t, isSet, name)
	}
}

func TestRoundTrip(t *testing.T) {
	for ending, f := range formats {
		path := filepath.Join(t.TempDir(), "a"+ending)
		require.NoError(t, snapfile.WriteFile(path, everything()))
		snap, err := snapfile.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, everything(), snap, ending)
		events := snap.Traces[0].Events
		assert.Same(t, snap.Segments[0].Blocks[0].Stack, events[1].Stack)
		assert.Same(t, events[0].Recorded, events[1].Recorded)

		data, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, data, written(t, snap, f), "the same bytes again")
		assert.Equal(t, f == snapfile.Format{JSON: true}, json.Valid(data))
		assert.Equal(t, new(snapshot.Snapshot), mustRead(t, written(t, new(snapshot.Snapshot), f)))
	}
}

// These files must never be rewritten.
func TestVersion1StaysReadable(t *testing.T) {
	for _, name := range []string{"v1.pickle", "v1.json"} {
		assert.Equal(t, firstRelease(), mustRead(t, load(t, name)), name)
	}
}

func TestRegistrationsWithoutEventsAreKept(t *testing.T) {
	snap := &snapshot.Snapshot{Traces: []snapshot.Trace{{Device: 2, RegistrationsFrom: 1, Registrations: everything().Traces[0].Registrations}}}
	for ending, f := range formats {
		assert.Equal(t, snap, mustRead(t, written(t, snap, f)), ending)
	}
}

func TestAbsurdRegistrationsAreRefused(t *testing.T) {
	const file = `{"segments": [], "segalloc": {"version": 1, "registrations": [{"device": 0, "complete_from_seq": 1, "held": [{"holder": "a", "addr": 0, `
	for rest, want := range map[string]string{
		`"size": 1, "from_seq": 5, "until_seq": 4`:   "registration 0 ends before it begins",
		`"size": 1, "from_seq": 5, "until_seq": "x"`: `"until_seq" of a registration is not`,
		`"size": 1`: `a registration has no "from_seq"`,
		`"size": 4611686018427387904, "from_seq": 5`: "beyond any device",
	} {
		assert.ErrorContains(t, refusal(file+rest+"}]}]}}"), want)
	}
}

func TestANewerVersion(t *testing.T) {
	err := refusal(`{"segments": "of some new kind", "segalloc": {"version": 2}}`)
	assert.ErrorIs(t, err, snapfile.ErrVersion)
	assert.EqualError(t, err, "written by a newer segalloc: the file is of format version 2, and this build reads up to 1")
}

func repeated(n int, e trace.Event) *snapshot.Snapshot {
	events := make([]trace.Event, n)
	for i := range events {
		e.Seq++
		events[i] = e
	}
	return &snapshot.Snapshot{Traces: []snapshot.Trace{{Events: events}}}
}

// This holds a pickle to what PyTorch's viewer can take, and the JSON to the same contents.
func TestPythonAndTheViewer(t *testing.T) {
	snap := everything()
	snap.Segments[0].Blocks[1].Label = "bad \xff\xed\xa0\x80"
	snap.Traces = append(snap.Traces, repeated(5000, trace.Event{Action: trace.Alloc, Stack: snap.Segments[0].Stack}).Traces...)
	dir := t.TempDir()
	require.NoError(t, errors.Join(snapfile.WriteFile(dir+"/p", snap), snapfile.WriteFile(dir+"/j.json", snap)))
	out := python(t, `
import json, pickle, pickletools, sys
data = open(sys.argv[1], "rb").read()
known = """PROTO FRAME STOP MARK NONE NEWTRUE NEWFALSE BININT BININT1 BININT2 LONG1 BINFLOAT BINUNICODE SHORT_BINUNICODE EMPTY_LIST
    APPENDS EMPTY_DICT SETITEMS TUPLE2 MEMOIZE BINGET LONG_BINGET""".split()
ops = list(pickletools.genops(data))
assert ops[0][1] == 4 and all(op.name in known for op, _, _ in ops)
assert not any(op.name == "LONG1" and data[at + 1] == 0 for op, _, at in ops)
assert sum(op.name == "APPENDS" and after.name == "MARK" for (op, _, _), (after, _, _) in zip(ops, ops[1:])) == 4
s = pickle.loads(data)
assert json.loads(json.dumps(s)) == json.load(open(sys.argv[2], encoding="utf-8"))
dicts = s["segments"] + [b for g in s["segments"] for b in g["blocks"]] + sum(s["device_traces"], [])
assert len(set(map(id, dicts))) == len(dicts)
g = s["segments"][0]
assert g["frames"] is s["device_traces"][0][-1]["frames"]
print([len(t) for t in s["device_traces"]], [g[k] for k in ("allocated_size", "active_size", "requested_size", "segment_pool_id", "stream")])
print(ascii(g["blocks"][1]["label"]), s["device_traces"][1][1]["user_metadata"], sorted(s["device_traces"][1][2]))
`, dir+"/p", dir+"/j.json")
	assert.Equal(t, `[5000, 4, 0, 0] [512, 1024, 612, (0, 3), 18446744073709551614]
'bad \ufffd' weights ['action', 'device_free', 'seq', 'size', 'stream']
`, out)
}

func TestWhatCannotBeWritten(t *testing.T) {
	for want, spoil := range map[string]func(*snapshot.Snapshot){
		"the device ordinal 1073741824 is not between -1 and 4095": func(s *snapshot.Snapshot) { s.Segments[0].Device = 1 << 30 },
		"the device ordinal -1 is not between 0 and 4095":          func(s *snapshot.Snapshot) { s.Traces[0].Device = -1 },
		"device 1 has two traces":                                  func(s *snapshot.Snapshot) { s.Traces[1].Device = 1 },
		"the size -1 is negative":                                  func(s *snapshot.Snapshot) { s.Segments[0].Blocks[0].Size = -1 },
		"negative capacity or limit":                               func(s *snapshot.Snapshot) { s.Devices[0].Pools[0].Limit = -1 },
		"event 1: a size of 1 EiB is beyond any device":            func(s *snapshot.Snapshot) { s.Traces[0].Events[1].Size = 1 << 60 },
		"a string of more than 16 MiB":                             func(s *snapshot.Snapshot) { s.Settings = strings.Repeat("x", 16<<20+1) },
		`the Extra "[1]": it is not a JSON object`:                 func(s *snapshot.Snapshot) { s.Extra = "[1]" },
		"the JSON is truncated":                                    func(s *snapshot.Snapshot) { s.Segments[1].Extra = `{"a"` },
		"nested too deeply": func(s *snapshot.Snapshot) {
			s.Extra = trace.Extra(`{"a":` + strings.Repeat("[", 101) + strings.Repeat("]", 101) + "}")
		},
	} {
		snap, dir := everything(), t.TempDir()
		spoil(snap)
		err := snapfile.WriteFile(dir+"/a.json.gz", snap)
		assert.ErrorIs(t, err, device.ErrInvalid, want)
		assert.ErrorContains(t, err, want)
		left, err := os.ReadDir(dir)
		require.NoError(t, err)
		assert.Empty(t, left)
	}
	_, err := snapfile.Read(nil)
	for _, err := range []error{
		err, snapfile.Write(io.Discard, nil, snapfile.Format{}), snapfile.Write(nil, everything(), snapfile.Format{}),
		snapfile.WriteFile("", everything()), snapfile.WriteFile(t.TempDir()+"/a", nil),
	} {
		assert.ErrorIs(t, err, device.ErrInvalid)
	}
}

// The model goes before an Extra that has the same key, unless it has nothing to say.
func TestTheModelAndAnExtraShareAKey(t *testing.T) {
	snap := mustRead(t, `{"device_traces": [[{"action": "snapshot", "user_metadata": {"step": 1}}]]}`)
	asJSON := snapfile.Format{JSON: true}
	assert.Contains(t, string(written(t, snap, asJSON)), `"stream":0,"user_metadata":{"step":1}}`)
	snap.Traces[0].Events[0].Label = "new"
	assert.Contains(t, string(written(t, snap, asJSON)), `"stream":0,"user_metadata":"new"}`)
}

// full fails once it has taken so many bytes.
type full struct{ room int }

func (f *full) Write(p []byte) (int, error) {
	if f.room -= len(p); f.room < 0 {
		return 0, bytes.ErrTooLarge
	}
	return len(p), nil
}

func TestAWriterThatFails(t *testing.T) {
	snap := repeated(5000, trace.Event{Action: trace.Alloc})
	for _, f := range formats {
		size := len(written(t, snap, f))
		for _, room := range []int{0, size / 2, size - 1} {
			assert.ErrorIs(t, snapfile.Write(&full{room}, snap, f), bytes.ErrTooLarge)
		}
	}
}
