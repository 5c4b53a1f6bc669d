package streamalloc_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

func TestABlockOfAPoolIsFreedAndTakenAgainByItsAddress(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	pool, err := r.mem.NewPool("p")
	require.NoError(t, err)
	for _, size := range []device.Size{1000, large} {
		p, err := r.AllocIn(pool, size, s.ID())
		require.NoError(t, err)
		assert.ErrorIs(t, r.AllocAt(pool, p, size, s.ID()), alloc.ErrInvalid)
		r.free(p, s)
		assert.ErrorIs(t, r.AllocAt(pool, p, size, 0), alloc.ErrInvalid)
		require.NoError(t, r.AllocAt(pool, p, size, s.ID()))
		assert.Equal(t, size, r.Lookup(p).Size())
		assert.Equal(t, size, pool.Stats().RequestedBytes.All.Current)
		require.NoError(t, r.Free(p))
	}
	p, err := r.AllocIn(pool, 0, s.ID())
	require.NoError(t, err)
	assert.Zero(t, p)
	r.destroy(s)
	require.NoError(t, pool.Close())
	assert.Zero(t, r.reserved())
}

func TestAllocAtWaitsForAStreamThatIsOutOfReach(t *testing.T) {
	r := newRig(t)
	other := r.stream()
	p, err := r.Alloc(1000, 0)
	require.NoError(t, err)
	require.NoError(t, r.RecordStream(p, other.ID()))
	r.destroy(other)
	require.NoError(t, r.Free(p))
	require.NoError(t, r.AllocAt(r.mem.DefaultPool(), p, 1000, 0))
	assert.EqualValues(t, 1, r.deviceWaits.Load())
}

func TestABadPoolIsRefused(t *testing.T) {
	r := newRig(t)
	for pool, want := range map[*alloc.Pool]error{nil: alloc.ErrInvalid, newRig(t).mem.DefaultPool(): alloc.ErrForeign} {
		p, err := r.AllocIn(pool, 1, 0)
		assert.ErrorIs(t, err, want)
		assert.Zero(t, p)
		assert.ErrorIs(t, r.AllocAt(pool, 512, 1, 0), want)
	}
}
