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
