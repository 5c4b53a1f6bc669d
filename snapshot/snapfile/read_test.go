package snapfile_test

import (
	"bytes"
	"compress/gzip"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

func load(t testing.TB, name string) []byte {
	data, err := os.ReadFile("testdata/" + name)
	require.NoError(t, err)
	return data
}

func gzipped(t *testing.T, data []byte) []byte {
	var b bytes.Buffer
	w := gzip.NewWriter(&b)
	_, err := w.Write(data)
	require.NoError(t, err)
	require.NoError(t, w.Close())
	return b.Bytes()
}

// The figures are those that Python's own unpickler gives.
func TestRecordings(t *testing.T) {
	type figures struct {
		segments, events    int
		reserved, allocated device.Size
		settings            string
	}
	for name, want := range map[string]figures{
		"oom.pickle":        {4, 33, 1677721600, 125829120, ""},
		"expandable.pickle": {5, 40, 1113587712, 1069548544, "expandable_segments:True"},
	} {
		plain := load(t, name)
		for _, data := range [][]byte{plain, gzipped(t, plain)} {
			snap, err := snapfile.Read(bytes.NewReader(data))
			require.NoError(t, err)
			got := figures{segments: len(snap.Segments), events: len(snap.Traces[0].Events), settings: snap.Settings}
			for _, seg := range snap.Segments {
				got.reserved += seg.Size
				for _, b := range seg.Blocks {
					if b.State == snapshot.Allocated {
						got.allocated += b.Size
					}
				}
			}
			assert.Equal(t, want, got, name)
		}
	}
}

func TestAnOOMEvent(t *testing.T) {
	snap, err := snapfile.Read(bytes.NewReader(load(t, "oom.pickle")))
	require.NoError(t, err)
	last := snap.Traces[0].Events[32]
	assert.Equal(t, trace.OOM, last.Action)
	assert.Equal(t, 900*device.MiB, last.Size)
	assert.Positive(t, last.DeviceFree)
}

// These write pickles by hand.
func str(s string) string         { return "\x8c" + string([]byte{byte(len(s))}) + s }
func num(n byte) string           { return "K" + string([]byte{n}) }
func list(items ...string) string { return "(" + strings.Join(items, "") + "l" }
func read(root string) (*snapshot.Snapshot, error) {
	return snapfile.Read(strings.NewReader("\x80\x04" + root + "."))
}

func dict(pairs ...string) string {
	out := "("
	for i := 0; i < len(pairs); i += 2 {
		out += str(pairs[i]) + pairs[i+1]
	}
	return out + "d"
}

func TestTheOldestLayout(t *testing.T) {
	snap, err := read(list(dict("device", num(1), "address", num(100), "total_size", num(30), "blocks", list(
		dict("size", num(10), "state", str("inactive")),
		dict("size", num(20), "state", str("active_allocated"), "history", list(dict("real_size", num(17)))),
	))))
	require.NoError(t, err)
	assert.Equal(t, &snapshot.Snapshot{Segments: []snapshot.Segment{{Device: 1, Addr: 100, Size: 30, Blocks: []snapshot.Block{
		{Addr: 100, Size: 10}, {Addr: 110, Size: 20, Requested: 17, State: snapshot.Allocated, Extra: `{"history":[{"real_size":17}]}`},
	}}}}, snap)
}

func TestOtherPickles(t *testing.T) {
	event := func(pairs ...string) string { return dict("device_traces", list(list(dict(pairs...)))) }
	for root, want := range map[string]string{
		num(3):                           "its top level is not a dict",
		dict("weights", list()):          `neither "segments" nor "device_traces"`,
		list(num(1)):                     "a segment is not a dict",
		dict("segments", num(1)):         `"segments" of its top level is not a list`,
		dict("device_traces", list("}")): "the trace of device 0 is not a list",
		event("action", str("alloc"), "size", num(1)):                              `an event has no "addr"`,
		event("action", str("alloc"), "addr", str("x"), "size", num(1)):            `"addr" of an event is not a 64-bit integer`,
		event("action", str("alloc"), "addr", num(1), "size", "J\xff\xff\xff\xff"): `"size" of an event is not a size`,
	} {
		_, err := read(root)
		assert.ErrorIs(t, err, snapfile.ErrNotSnapshot)
		assert.ErrorContains(t, err, want)
	}
}
