package alloc_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
)

// The tail that is cut off has no stack of its own, and its use on the other stream sends its free down the slow path.
func TestABlockThatAnotherStreamUsesShrinksWhileStacksAreRecorded(t *testing.T) {
	r := newRig(t, alloc.WithConf("stacks:True"))
	r.RecordHistory(16)
	b := r.alloc(30 * MiB)
	require.NoError(t, r.RecordStream(b, r.stream()))
	shrunk, err := r.Resize(b, 20*MiB)
	require.NoError(t, err)
	assert.Equal(t, b.Ptr(), shrunk.Ptr())
	r.free(shrunk)
}
