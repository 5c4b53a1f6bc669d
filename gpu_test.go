//go:build gpu

package segalloc_test

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// The CPU writes each staging block at once, while the copies from earlier ones are still queued.
func TestGPUPinnedBlocksOutlastTheirCopies(t *testing.T) {
	const rounds, size = 200, device.MiB
	m := must(segalloc.Open(segalloc.CUDA, 0))
	s := must(m.NewStream())
	ballast, all := must(m.Alloc(4*device.GiB, s)), must(m.Alloc(rounds*size, s))
	var want []byte
	for i := range rounds {
		require.NoError(t, s.Fill(ballast, 0))
		staging := must(m.HostPool().Alloc(size, nil))
		want = append(want, bytes.Repeat([]byte{byte(i)}, int(size))...)
		copy(must(m.Bytes(staging)), want[i*int(size):])
		require.NoError(t, s.Copy(must(all.Slice(device.Size(i)*size, size)), staging))
		require.NoError(t, m.Free(staging))
	}
	back := must(m.HostPool().Alloc(all.Size(), nil))
	require.NoError(t, s.Copy(back, all))
	require.NoError(t, s.Synchronize(t.Context()))
	assert.True(t, bytes.Equal(want, must(m.Bytes(back))))
	require.NoError(t, m.Close())
}

func TestGPUDebugMode(t *testing.T) {
	m := must(segalloc.Open(segalloc.CUDA, 0, alloc.WithDebug()))
	s := must(m.NewStream())
	good, overrun := must(m.Alloc(1000, s)), must(m.Alloc(1000, s))
	require.NoError(t, s.Fill(good, 1))
	require.NoError(t, s.Raw().Fill(overrun.Ptr(), 1, 1001))
	require.NoError(t, m.Free(good))
	assert.ErrorContains(t, m.Free(overrun), "overrun")

	require.NoError(t, s.Raw().Fill(good.Ptr(), 1, 4))
	assert.ErrorContains(t, m.Check(), "write after free")

	must(m.Alloc(1, s))
	assert.ErrorIs(t, m.Close(), alloc.ErrLeak)
}

func TestGPUDumpOnOutOfMemory(t *testing.T) { checkDumpOnOOM(t, segalloc.CUDA) }
