package devicetest

import (
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
)

func (f fixture) pager() device.Pager { return optional[device.Pager](f, f.Device) }

func evictKeepsAddresses(f fixture) {
	pager, s, size := f.pager(), f.stream(), 64*f.unit
	p := f.memory(size)
	require.NoError(f, s.Fill(p, 1, 2))
	require.NoError(f, s.Synchronize(f.Context()))
	require.NoError(f, pager.Restore(p))
	f.expect(s, p, []byte{1, 1})

	before := f.available()
	require.NoError(f, pager.Evict(p))
	require.NoError(f, pager.Evict(p))
	assert.GreaterOrEqual(f, f.available(), before+size)
	q := f.memory(size)
	assert.True(f, p.Add(size) <= q || q.Add(size) <= p, "%v overlaps %v", p, q)
	assert.ErrorIs(f, s.Fill(p, 0, 1), device.ErrInvalid)
	assert.ErrorIs(f, s.Copy(q, p, 1), device.ErrInvalid)

	before = f.available()
	require.NoError(f, pager.Restore(p))
	assert.LessOrEqual(f, f.available(), before-size)
	require.NoError(f, s.Fill(p, 2, size))
	f.expect(s, p.Add(size-2), []byte{2, 2})

	require.NoError(f, pager.Evict(p))
	require.NoError(f, f.Unmap(p))
	for _, bad := range []device.Ptr{0, p, q + 512} {
		assert.ErrorIs(f, pager.Evict(bad), device.ErrInvalid)
		assert.ErrorIs(f, pager.Restore(bad), device.ErrInvalid)
	}
	require.NoError(f, pager.Evict(q)) // left for Close
}

func restoreRunsOut(f fixture) {
	pager, size := f.pager(), (f.available() / 5 * 3).RoundUp(f.unit)
	p := f.memory(size)
	require.NoError(f, pager.Evict(p))
	q := f.memory(size)
	assert.ErrorIs(f, pager.Restore(p), device.ErrOutOfMemory)
	require.NoError(f, f.Unmap(q))
	assert.NoError(f, pager.Restore(p))
}

func evictDoesNotWait(f fixture) {
	pager, s, p := f.pager(), f.stream(), f.memory(f.unit)
	release := f.hold(s)
	busy := f.eventOn(s)
	require.NoError(f, pager.Evict(p))
	require.NoError(f, pager.Restore(p))
	f.stillRunning(busy)
	release()
	f.await(busy)
}
