package alloc_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
)

func TestASharedBlockKeepsItsMemoryAndNothingWaitsForIt(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRig(t, policy)
		b, pin := r.alloc(20*MiB), alloc.NewPin("peers", nil)
		require.NoError(t, r.Share(b, pin))
		assert.ErrorContains(t, r.DefaultPool().Pause(t.Context(), alloc.DiscardContents), `"peers" has mapped`)
		r.free(b)
		assert.ErrorIs(t, r.DefaultPool().Pause(t.Context(), alloc.DiscardContents), alloc.ErrBusy)
		assert.ErrorIs(t, r.Share(b, pin), alloc.ErrFreed)

		other := r.alloc(20 * MiB)
		assert.NotEqual(t, b.Ptr(), other.Ptr())
		r.free(other)
		require.NoError(t, r.EmptyCache())
		assert.Equal(t, 20*MiB, r.reserved())

		pin.Release()
		require.NoError(t, r.EmptyCache())
		assert.Zero(t, r.reserved())
		assert.NoError(t, r.DefaultPool().Pause(t.Context(), alloc.DiscardContents))
	})
}

func TestCloseNamesWhoSharesABlock(t *testing.T) {
	r := newRig(t, shortWaits)
	b, pin := r.alloc(KiB), alloc.NewPin("peers", nil)
	assert.ErrorIs(t, r.Share(b, nil), alloc.ErrInvalid)
	require.NoError(t, r.Share(b, pin))
	var busy *alloc.BusyError
	require.ErrorAs(t, r.Close(), &busy)
	assert.Equal(t, []string{"peers"}, busy.Holders)
	assert.NotZero(t, r.dev.Usage())
	pin.Spoil()
}
