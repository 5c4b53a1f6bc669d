package trace_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/trace"
)

func TestActionsHavePyTorchsNames(t *testing.T) {
	for _, name := range []string{
		"alloc", "free_requested", "free_completed", "segment_alloc", "segment_free",
		"segment_map", "segment_unmap", "snapshot", "oom", "annotate",
	} {
		assert.Equal(t, name, trace.ActionNamed(name).String())
	}
	assert.Equal(t, trace.Unknown, trace.ActionNamed("defragment"))
	assert.Equal(t, "unknown", trace.Action(200).String())
}

func TestRing(t *testing.T) {
	for _, c := range []struct {
		capacity int
		added    uint64
		kept     []uint64
	}{{3, 0, nil}, {3, 2, []uint64{1, 2}}, {3, 3, []uint64{1, 2, 3}}, {3, 7, []uint64{5, 6, 7}}, {1, 2, []uint64{2}}, {0, 2, nil}, {-1, 1, nil}} {
		r := trace.NewRing(c.capacity)
		for seq := range c.added {
			r.Add(trace.Event{Seq: seq + 1})
		}
		events, dropped := r.Events()
		var kept []uint64
		for _, e := range events {
			kept = append(kept, e.Seq)
		}
		assert.Equal(t, c.kept, kept)
		assert.Equal(t, c.added-uint64(len(kept)), dropped)
	}
}
