package snapfile_test

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"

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
	f.Add([]byte(with(",", ";", "\n", "\r\n", "1048576", `"1.048.576"`, "999,", "9.99E+02;")))
	f.Add(gzipped(f, []byte(log)))
	f.Fuzz(readsBack)
}
