package alloc_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
)

func TestAnExportedBlockKeepsItsMemoryAndNothingWaitsForIt(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRig(t, policy)
		b, hold := r.alloc(20*MiB), alloc.NewExportHold("peers")
		require.NoError(t, r.Hold(b, hold))
		assert.ErrorContains(t, r.DefaultPool().Pause(t.Context(), alloc.DiscardContents), `"peers" has mapped`)
		r.free(b)
		assert.ErrorIs(t, r.DefaultPool().Pause(t.Context(), alloc.DiscardContents), alloc.ErrBusy)
		assert.ErrorIs(t, r.Hold(b, hold), alloc.ErrFreed)

		other := r.alloc(20 * MiB)
		assert.NotEqual(t, b.Ptr(), other.Ptr())
		r.free(other)
		require.NoError(t, r.EmptyCache())
		assert.Equal(t, 20*MiB, r.reserved())

		hold.Release()
		require.NoError(t, r.EmptyCache())
		assert.Zero(t, r.reserved())
		assert.NoError(t, r.DefaultPool().Pause(t.Context(), alloc.DiscardContents))
	})
}

func TestCloseNamesWhoHasExportedABlock(t *testing.T) {
	r := newRig(t, shortWaits)
	b, hold := r.alloc(KiB), alloc.NewExportHold("peers")
	assert.ErrorIs(t, r.Hold(b, nil), alloc.ErrInvalid)
	require.NoError(t, r.Hold(b, hold))
	var busy *alloc.BusyError
	require.ErrorAs(t, r.Close(), &busy)
	assert.Equal(t, []string{"peers"}, busy.Holders)
	assert.NotZero(t, r.dev.Usage())
	hold.Taint()
}

func TestCloseWaitsForAnExportBehindAnotherHold(t *testing.T) {
	r := newRig(t, shortWaits)
	b := r.alloc(4 * MiB)
	first, second := alloc.NewExportHold("first"), alloc.NewExportHold("second")
	require.NoError(t, errors.Join(r.Hold(b, first), r.Hold(b, second), r.Free(b)))
	first.Release()
	assert.ErrorContains(t, r.Close(), `"second"`)
	second.Release()
}
