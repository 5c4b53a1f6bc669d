package snapfile_test

import (
	"bytes"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

var smallSnapshots = []string{
	`[{"address":1,"total_size":2,"blocks":[{"size":2,"state":"active_allocated","history":[{"real_size":1,"frames":[{}]}]}]}]`,
	`{"device_traces":[[{"action":"oom","size":1,"x":NaN},{"action":"oom","size":2,"x":NaN}]],"allocator_settings":{"A_ALLOC_CONF":"b"}}`,
	`{"host_traces":[{"action":"alloc","addr":1,"size":1,"time_us":3,"pool_id":[0,0],"frames":[{"name":"\n","line":-1}]}],"segments":[]}`,
}

// readsBack checks that what reads can be written, and then reads the same.
func readsBack(t *testing.T, data []byte) {
	snap, err := snapfile.Read(bytes.NewReader(data))
	if err != nil {
		require.NotContains(t, err.Error(), "\x1b")
		return
	}
	for _, ordinal := range timeline.Devices(snap) {
		require.GreaterOrEqual(t, slices.Min(timeline.New(snap, ordinal).Allocated), device.Size(0))
	}
	for _, format := range []snapfile.Format{{}, {JSON: true}} {
		require.Equal(t, snap, mustRead(t, written(t, snap, format)))
	}
}

func FuzzPickle(f *testing.F) {
	f.Add(load(f, "oom.pickle"))
	f.Add(load(f, "v1.pickle"))
	for _, text := range smallSnapshots {
		f.Add(written(f, mustRead(f, text), snapfile.Format{}))
	}
	f.Fuzz(readsBack)
}

func FuzzJSON(f *testing.F) {
	f.Add(load(f, "v1.json"))
	for _, text := range smallSnapshots {
		f.Add([]byte(text))
	}
	f.Fuzz(readsBack)
}

func FuzzLog(f *testing.F) {
	f.Add([]byte(log))
	f.Add([]byte(with(",", ";", "\n", "\r\n", "1048576", `"1048576"`)))
	f.Add([]byte(log[:len(log)-3]))
	f.Add([]byte(utf16LE(log)))
	f.Add(gzipped(f, []byte(log)))
	f.Fuzz(readsBack)
}

func FuzzPage(f *testing.F) {
	f.Add([]byte(page(string(load(f, "oom.pickle")))))
	f.Add([]byte(page(string(written(f, mustRead(f, plotted), snapfile.Format{})))))
	f.Add([]byte(page("\x80\x04].")))
	f.Fuzz(readsBack)
}

func FuzzProfilerTrace(f *testing.F) {
	f.Add([]byte(annotated))
	f.Add([]byte(chromeTrace(memory(2, 0x1000, -512, 1024, 4096), memory(2, 0x1100, 512, 512, 8192), failure(3, 1<<40, 512, 8192))))
	f.Add([]byte(`[{"ph":"i","name":"[memory]","ts":1.5e3,"args":{"Device Type":0,"Device Id":-1,"Bytes":4}}]`))
	f.Add([]byte(`{"deviceProperties":[{"id":0,"name":"\u00e9","totalGlobalMem":9}],"baseTimeNanoseconds":5,"traceEvents":[` + memory(1, 8, 8, 8, 8) + `]}`))
	f.Fuzz(readsBack)
}

func FuzzMemoryTimeline(f *testing.F) {
	f.Add([]byte(rawTimeline))
	f.Add([]byte(`[[1,2],[[0,1],[0,2]]]`))
	f.Fuzz(readsBack)
}
