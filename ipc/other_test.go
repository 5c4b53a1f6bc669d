//go:build !linux

package ipc_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/ipc"
)

func TestOtherSystemsAreUnsupported(t *testing.T) {
	dev, err := host.Open(host.Config{})
	require.NoError(t, err)
	a, err := alloc.New(dev)
	require.NoError(t, err)
	b, err := a.Alloc(1, nil)
	require.NoError(t, err)
	e := ipc.NewExporter(a)

	_, _, err = e.Export(b)
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	_, err = ipc.Open(t.Context(), dev, "")
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.NoError(t, errors.Join(a.Free(b), e.Close(), a.Close(), dev.Close()))
}
