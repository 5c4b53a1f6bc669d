package snapfile_test

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"io"
	"math"
	"os"
	"os/exec"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

// formats has each format under the ending that asks for it.
var formats = map[string]snapfile.Format{
	".pickle": {}, ".pickle.gz": {Gzip: true}, ".json": {JSON: true}, ".json.gz": {JSON: true, Gzip: true},
}

func load(t testing.TB, name string) []byte {
	data, err := os.ReadFile("testdata/" + name)
	require.NoError(t, err)
	return data
}

func gzipped(t testing.TB, data []byte) []byte {
	var b bytes.Buffer
	w := gzip.NewWriter(&b)
	_, err := w.Write(data)
	require.NoError(t, err)
	require.NoError(t, w.Close())
	return b.Bytes()
}

func unpacked(t testing.TB, name string) string {
	r, err := gzip.NewReader(bytes.NewReader(load(t, name)))
	require.NoError(t, err)
	data, err := io.ReadAll(r)
	require.NoError(t, err)
	return string(data)
}

// utf16LE returns text as PowerShell saves it.
func utf16LE(text string) string {
	var data []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
		data = binary.LittleEndian.AppendUint16(data, unit)
	}
	return string(data)
}

func written(t testing.TB, snap *snapshot.Snapshot, f snapfile.Format) []byte {
	var b bytes.Buffer
	require.NoError(t, snapfile.Write(&b, snap, f))
	return b.Bytes()
}

func mustRead[T string | []byte](t testing.TB, data T) *snapshot.Snapshot {
	snap, err := snapfile.Read(bytes.NewReader([]byte(data)))
	require.NoError(t, err)
	return snap
}

func refusal[T string | []byte](data T) error {
	_, err := snapfile.Read(bytes.NewReader([]byte(data)))
	return err
}

// python runs a script and returns what it prints.
func python(t *testing.T, script string, args ...string) string {
	if _, err := exec.LookPath("python3"); err != nil {
		t.Skip("there is no python3")
	}
	var stderr strings.Builder
	cmd := exec.Command("python3", append([]string{"-c", script}, args...)...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(t, err, stderr.String())
	return string(out)
}

// everything returns a snapshot that has each field of the model set somewhere.
func everything() *snapshot.Snapshot {
	snap := firstRelease()
	snap.Traces[0].RegistrationsFrom = 41
	snap.Traces[0].Registrations = []snapshot.Registration{
		{Holder: "world", Segment: 3, Addr: 0xff00000000200000, Size: 8 * device.GiB, From: 1},
		{Holder: "tp", Segment: 7, Addr: 0x7f0000000000, Size: 2 * device.MiB, From: 42, Until: 51, FromUnixMicro: 1798174666059868, UntilUnixMicro: 1798174666059870},
	}
	snap.Traces[1].RegistrationsFrom = 4
	snap.Traces[1].Initial = []snapshot.Block{{Addr: 1 << 52, Size: 700, Requested: 700, State: snapshot.Allocated, Label: "PARAMETER"}}
	snap.Traces[1].Totals = []snapshot.Total{{Allocated: 700, Reserved: 2048}, {Seq: 4, Allocated: 900, Reserved: 4096}}
	snap.Notes = []string{"its last row is cut short"}
	return snap
}

// firstRelease returns the snapshot that the files testdata/v1.* hold. It has each field that the model had when they were written.
func firstRelease() *snapshot.Snapshot {
	const base, stream = 0x7f0000000000, math.MaxUint64 - 1
	main := trace.Frame{Function: "main.main", File: "/src/main.go", Line: 12}
	deep := trace.NewStack(trace.Frame{Function: "naïve \"<f>\"\\\n\x1b😀", File: "??", Line: -1, Extra: `{"fx_node_op":"call_function"}`}, main)
	shallow := trace.NewStack(main)
	inPool := &trace.Recorded{PoolID: trace.PoolID{0, 3}, Extra: `{"compile_context":"N/A","forward_frames":["a","b"]}`}
	return &snapshot.Snapshot{
		Source: snapshot.Segalloc,
		Devices: []snapshot.Device{{
			Ordinal: 1, Backend: "sim", Name: "a simulated GPU", Capacity: 80 * device.GiB, Limit: 2 * device.GiB,
			Pools: []snapshot.Pool{{Name: "default", Policy: "lean"}, {Name: "kv", Policy: "torch", Limit: device.GiB}},
		}},
		Segments: []snapshot.Segment{
			{ID: 7, Device: 1, Addr: base, Size: 2 * device.MiB, Stream: stream, Pool: "kv", PoolID: trace.PoolID{0, 3}, Small: true, Expandable: true,
				Paused: true, Releasing: true, Registered: []string{"world", "tp"}, Stack: shallow, Extra: `{"expandable_segment_size":2097152}`,
				Blocks: []snapshot.Block{
					{Addr: base, Size: 512, Requested: 100, State: snapshot.Allocated, Label: "weights", Stack: deep, Extra: `{"note":null}`},
					{Addr: base + 512, Size: 512, Requested: 512, State: snapshot.PendingFree},
					{Addr: base + 1024, Size: 2*device.MiB - 1024, Requested: 9},
				}},
			{Device: 1, Addr: 0xff00000000200000, Size: 8 * device.GiB, Blocks: []snapshot.Block{{Addr: 0xff00000000200000, Size: 8 * device.GiB}}},
		},
		Traces: []snapshot.Trace{
			{Device: 1, Dropped: 40, Events: []trace.Event{
				{Seq: 41, Action: trace.SegmentAlloc, Device: 1, Stream: stream, Addr: base, Size: 2 * device.MiB, UnixMicro: 1798174666059868, Pool: "kv", Stack: shallow, Recorded: inPool},
				{Seq: 42, Action: trace.Alloc, Device: 1, Stream: stream, Addr: base, Size: 100, UnixMicro: 1798174666059869, Pool: "kv", Label: "weights", Stack: deep, Recorded: inPool},
				{Seq: 50, Action: trace.OOM, Device: 1, Size: 1 << 62, DeviceFree: 5 * device.MiB},
				{Seq: 51, Device: 1, Recorded: &trace.Recorded{Action: "register"}},
			}},
			{Device: 9, Dropped: 3},
		},
		IdleDevices:  2,
		HostSegments: []snapshot.Segment{{Device: -1, Addr: 4096, Size: 512, Blocks: []snapshot.Block{{Addr: 4096, Size: 512, State: snapshot.Allocated}}}},
		HostEvents:   []trace.Event{{Seq: 1, Action: trace.Alloc, Device: -1, Addr: 4096, Size: 500}},
		Annotations:  []snapshot.Annotation{{Name: "step", Device: 1, UnixMicro: 5}, {Name: "step", End: true, Device: 1, UnixMicro: 6, Extra: `{"thread":2}`}},

		Settings:      "expandable_segments:True",
		SettingsExtra: `{"max_split_size":-1,"garbage_collection_threshold":0.0,"roundup_power2_divisions":{"1":0}}`,
		Extra:         `{"job":{"ranks":[0,1],"huge":-123456789012345678901234567890,"rate":1e-07,"done":false}}`,
	}
}
