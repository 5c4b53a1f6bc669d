package viewer_test

import (
	"bytes"
	"context"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/snapshot/viewer"
)

func oom(t *testing.T) *snapshot.Snapshot {
	snap, err := snapfile.ReadFile("../snapfile/testdata/oom.pickle")
	require.NoError(t, err)
	return snap
}

func TestRefusalsWriteNothing(t *testing.T) {
	var out bytes.Buffer
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	assert.ErrorIs(t, viewer.Write(t.Context(), &out, nil, viewer.Options{}), device.ErrInvalid)
	assert.ErrorIs(t, viewer.Write(t.Context(), nil, oom(t), viewer.Options{}), device.ErrInvalid)
	assert.ErrorIs(t, viewer.Write(t.Context(), &out, oom(t), viewer.Options{Limit: -1}), device.ErrInvalid)
	assert.ErrorIs(t, viewer.Write(t.Context(), &out, oom(t), viewer.Options{Device: new(2)}), analysis.ErrLacks)
	assert.ErrorIs(t, viewer.Write(ended, &out, oom(t), viewer.Options{}), context.Canceled)
	assert.Zero(t, out.Len())
}

func TestWriteErrorIsReturned(t *testing.T) {
	r, w := io.Pipe()
	require.NoError(t, r.Close())
	assert.ErrorIs(t, viewer.Write(t.Context(), w, oom(t), viewer.Options{}), io.ErrClosedPipe)
}

func TestSameSnapshotSamePage(t *testing.T) {
	snap := oom(t)
	var first, second bytes.Buffer
	var shares []float64
	require.NoError(t, viewer.Write(t.Context(), &first, snap, viewer.Options{}))
	require.NoError(t, viewer.Write(t.Context(), &second, snap, viewer.Options{
		Progress: func(done, total int) { shares = append(shares, float64(done)/float64(total)) },
	}))
	assert.True(t, bytes.Equal(first.Bytes(), second.Bytes()))
	assert.Equal(t, oom(t), snap, "the snapshot is not changed")
	assert.True(t, slices.IsSorted(shares), shares)
	assert.InDelta(t, 1, shares[len(shares)-1], 0)
}

func TestEverySourceIsInThePage(t *testing.T) {
	var page strings.Builder
	require.NoError(t, viewer.Write(t.Context(), &page, oom(t), viewer.Options{}))
	paths, err := filepath.Glob("../../internal/viewpage/page/*.*s")
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	for _, path := range paths {
		source, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, 1, strings.Count(page.String(), string(source)), path)
	}
}
