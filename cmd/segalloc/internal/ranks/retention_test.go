package ranks_test

import (
	"fmt"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks"
	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/peakcheck"
	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/rankfiles"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

func liveHeap() device.Size {
	runtime.GC()
	runtime.GC() // The second empties the pools of package sync.
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return device.Size(m.HeapAlloc)
}

// The heap is measured, and not only the snapshot's own pointer, since a row could keep the events or the stacks alone.
func TestNoSnapshotIsKept(t *testing.T) {
	const recording = "../../../../snapshot/snapfile/testdata/gpt2-stacks.pickle.gz"
	before := liveHeap()
	snap, err := snapfile.ReadFile(recording)
	require.NoError(t, err)
	oneSnapshot := liveHeap() - before
	runtime.KeepAlive(snap)

	for name, report := range map[string]func(rankfiles.Source) (any, error){
		"stats": func(src rankfiles.Source) (any, error) { return ranks.Stats(t.Context(), src, analysis.StatsOptions{}) },
		"top": func(src rankfiles.Source) (any, error) {
			return ranks.Top(t.Context(), src, analysis.TopOptions{At: analysis.AtPeak, WholeStacks: true})
		},
		"explain": func(src rankfiles.Source) (any, error) {
			return ranks.Explain(t.Context(), src, analysis.ExplainOptions{})
		},
		"check": func(src rankfiles.Source) (any, error) {
			return peakcheck.Run(t.Context(), src, peakcheck.Options{Max: device.MiB})
		},
	} {
		const files, settled = 10, 2
		var heaps []device.Size
		src := rankfiles.Source{Open: func(string) (*snapshot.Snapshot, error) {
			heaps = append(heaps, liveHeap())
			return snapfile.ReadFile(recording)
		}}
		for rank := range files {
			src.Args = append(src.Args, fmt.Sprint("rank", rank))
		}
		_, err := report(src)
		require.NoError(t, err)
		require.Len(t, heaps, files)
		perFile := (heaps[files-1] - heaps[settled]) / (files - 1 - settled)
		t.Logf("%s keeps %v of each snapshot of %v", name, perFile, oneSnapshot)
		assert.Less(t, perFile, oneSnapshot/20, name)
	}
}
