package snapfile_test

import (
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/snapshot/snapfile"
)

// These time a recording with Python stacks, repeated. bench/snapshots compares the reader with Python's.
func BenchmarkFiles(b *testing.B) {
	snap := mustRead(b, load(b, "gpt2-stacks.pickle.gz"))
	t := &snap.Traces[0]
	for i := 0; len(t.Events) < 100_000; i++ {
		e := t.Events[i]
		e.Seq, e.UnixMicro = uint64(len(t.Events)+1), e.UnixMicro+1e7
		t.Events = append(t.Events, e)
	}
	for _, ending := range []string{".pickle", ".pickle.gz", ".json", ".json.gz"} {
		data := written(b, snap, formats[ending])
		run := func(name string, once func() error) {
			b.Run(name+ending, func(b *testing.B) {
				b.ReportAllocs()
				for b.Loop() {
					require.NoError(b, once())
				}
				b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*len(t.Events)), "ns/event")
			})
		}
		run("read", func() error { return refusal(data) })
		run("write", func() error { return snapfile.Write(io.Discard, snap, formats[ending]) })
	}
}
