package analysis_test

import (
	"fmt"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/perfetto"
	"github.com/segalloc/segalloc/snapshot/pprof"
	"github.com/segalloc/segalloc/trace"
)

// millionEvents allocates 100,000 blocks at a time, from 2,000 stacks of 41 frames, and ends with some of them live.
func millionEvents() *snapshot.Snapshot {
	const live, size = 100_000, 4096
	stacks := make([]*trace.Stack, 2000)
	for i := range stacks {
		frames := make([]trace.Frame, 40, 41)
		for j := range frames {
			frames[j] = inLinear
		}
		stacks[i] = trace.NewStack(append(frames, trace.Frame{Function: fmt.Sprint("f", i), File: "train.py", Line: i + 1})...)
	}
	blocks := make([]snapshot.Block, live)
	var events []trace.Event
	for i := range 4 * live {
		e := trace.Event{Addr: device.Ptr(size * (1 + i%live)), Size: size, Stack: stacks[i%len(stacks)], UnixMicro: int64(1 + i)}
		for j, action := range []trace.Action{trace.FreeRequested, trace.FreeCompleted, trace.Alloc} {
			if e.Action = action; i >= live || j == 2 {
				events = append(events, e)
			}
		}
		blocks[i%live] = snapshot.Block{Size: size, Requested: size, State: snapshot.Allocated, Stack: e.Stack}
	}
	snap := holding(size, blocks...)
	snap.Traces = []snapshot.Trace{{Events: events}}
	return snap
}

func BenchmarkReportsOnAMillionEvents(b *testing.B) {
	snap := millionEvents()
	measure := func(name string, report func() error) {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				require.NoError(b, report())
			}
		})
	}
	measure("stats", func() error { _, err := analysis.Stats(snap, analysis.StatsOptions{}); return err })
	measure("top", func() error {
		_, err := analysis.Top(snap, analysis.TopOptions{At: analysis.AtPeak, N: 20})
		return err
	})
	measure("diff", func() error { _, err := analysis.Diff(snap, snap, analysis.DiffOptions{N: 10}); return err })
	measure("pprof", func() error { return pprof.Write(io.Discard, snap) })
	measure("perfetto", func() error { return perfetto.Write(io.Discard, snap) })
}
