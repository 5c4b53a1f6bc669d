package replay_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/replay"
	"github.com/segalloc/segalloc/snapshot"
)

// A label that is set after the allocation shows only in the free, or in the last state.
func TestAttributeFindsLabelsThatCameLate(t *testing.T) {
	open := func(options ...alloc.Option) *segalloc.Memory {
		m, err := segalloc.Open(segalloc.Sim, 0, append(options, alloc.WithHistory(100))...)
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, m.Close()) })
		return m
	}
	program := open(alloc.WithStacks())
	for _, label := range []string{"freed", "", "kept"} {
		b, err := program.Alloc(1, nil)
		require.NoError(t, err)
		require.NoError(t, program.SetLabel(b, label))
		if label != "kept" {
			require.NoError(t, program.Free(b))
		}
	}
	recorded := program.Snapshot()
	w, err := replay.FromSnapshot(recorded, replay.BusiestDevice)
	require.NoError(t, err)

	m := open()
	player, err := replay.NewPlayer(w, m.Allocator)
	require.NoError(t, err)
	var snap *snapshot.Snapshot
	var progress []int
	player.OnProgress = func(done int) { progress = append(progress, done) }
	player.OnEnd = func(error) { snap = m.Snapshot() }
	_, err = player.Pass()
	assert.InDelta(t, len(w.Ops), progress[len(progress)-1], 1024)
	require.NoError(t, err)
	w.Attribute(snap)
	assert.Equal(t, recorded.Segments, snap.Segments)
	var labels []string
	for i, e := range snap.Traces[0].Events {
		labels = append(labels, e.Label)
		assert.Same(t, recorded.Traces[0].Events[i].Stack, e.Stack)
	}
	assert.Equal(t, []string{"", "freed", "freed", "freed", "", "", "", "kept"}, labels)
}
