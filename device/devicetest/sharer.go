package devicetest

import (
	"errors"
	"sync/atomic"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
)

func (f fixture) sharer() device.Sharer { return optional[device.Sharer](f, f.Device) }

// another opens a second device.
func (f fixture) another() fixture {
	f.Device = f.backend.Open(f.T)
	f.Cleanup(func() { assert.NoError(f, f.Close()) })
	return f
}

// eachRoute calls test with an import of p by each route that is open. The direct one must be.
func (f fixture) eachRoute(to fixture, mapping func() device.Ptr, test func(p, q device.Ptr)) {
	for _, route := range []device.Route{device.Direct, device.ByDescriptor, device.ByFabric} {
		p := mapping()
		h, err := f.sharer().Export(p, route)
		if route != device.Direct && errors.Is(err, errors.ErrUnsupported) {
			f.Logf("no export by %v", route)
			continue
		}
		require.NoError(f, err)
		q, err := to.sharer().Import(h)
		require.NoError(f, err)
		if route == device.ByDescriptor {
			require.NoError(f, h.File.Close())
		}
		test(p, q)
	}
}

// counters returns shared host memory whose first counter is 0.
func (f fixture) counters() device.Ptr {
	p, err := f.sharer().MapShared(f.unit)
	if errors.Is(err, errors.ErrUnsupported) {
		f.Skip(err)
	}
	require.NoError(f, err)
	f.counter(p).Store(0)
	return p
}

func (f fixture) counter(p device.Ptr) *atomic.Uint64 {
	word, err := f.sharer().HostBytes(p, 8)
	require.NoError(f, err)
	return (*atomic.Uint64)(unsafe.Pointer(&word[0]))
}

func importsShareMemory(f fixture) {
	g := f.another()
	mine, theirs, last := f.stream(), g.stream(), 2*f.unit-2
	f.eachRoute(g, func() device.Ptr { return f.memory(2 * f.unit) }, func(p, q device.Ptr) {
		require.NoError(f, mine.Upload(p.Add(last), []byte{1, 2}))
		require.NoError(f, mine.Synchronize(f.Context()))
		require.NoError(f, theirs.Fill(q.Add(last), 3, 1))
		g.expect(theirs, q.Add(last), []byte{3, 2})
		f.expect(mine, p.Add(last), []byte{3, 2})

		require.NoError(f, f.Unmap(p))
		require.NoError(f, mine.Fill(f.memory(2*f.unit), 9, 2*f.unit))
		require.NoError(f, mine.Synchronize(f.Context()))
		g.expect(theirs, q.Add(last), []byte{3, 2})
		require.NoError(f, g.Unmap(q))
		assert.ErrorIs(f, g.Unmap(q), device.ErrInvalid)
	})
}

func importsAreApart(f fixture) {
	g, p := f.another(), f.memory(64*f.unit)
	h, err := f.sharer().Export(p, device.Direct)
	require.NoError(f, err)
	for _, to := range []fixture{g, f} {
		s, before := to.stream(), to.available()
		first, err := to.sharer().Import(h)
		require.NoError(f, err)
		second, err := to.sharer().Import(h)
		require.NoError(f, err)
		assert.Greater(f, to.available(), before-32*f.unit)
		require.NoError(f, to.Unmap(first))
		require.NoError(f, s.Fill(second, 5, 1))
		to.expect(s, second, []byte{5})
		require.NoError(f, to.Unmap(second))
	}
	f.expect(f.stream(), p, []byte{5})
	_, err = g.sharer().Import(h) // left for Close
	require.NoError(f, err)
}

func badSharing(f fixture) {
	sharer, g, p := f.sharer(), f.another(), f.memory(f.unit)
	for _, bad := range []device.Ptr{0, p + 512} {
		_, err := sharer.Export(bad, device.Direct)
		assert.ErrorIs(f, err, device.ErrInvalid)
	}
	_, err := sharer.Export(p, 0)
	assert.ErrorIs(f, err, device.ErrInvalid)

	h, err := sharer.Export(p, device.Direct)
	require.NoError(f, err)
	larger := h
	larger.Size *= 2
	for _, bad := range []device.Handle{{}, {Route: device.Direct, Size: f.unit}, {Route: device.ByDescriptor, Size: f.unit}, larger} {
		_, err := g.sharer().Import(bad)
		assert.ErrorIs(f, err, device.ErrInvalid)
	}
	q, err := g.sharer().Import(h)
	require.NoError(f, err)
	_, err = g.sharer().Export(q, device.Direct)
	assert.ErrorIs(f, err, device.ErrInvalid)
	if pager, ok := g.Device.(device.Pager); ok {
		assert.ErrorIs(f, pager.Evict(q), device.ErrInvalid)
	}
	require.NoError(f, errors.Join(g.Unmap(q), f.Unmap(p)))
	_, err = g.sharer().Import(h)
	assert.ErrorIs(f, err, device.ErrInvalid)
}

func countersOrder(f fixture) {
	g := f.another()
	mine, theirs := f.stream(), g.stream()
	f.eachRoute(g, f.counters, func(p, q device.Ptr) {
		require.NoError(f, mine.(device.Signaler).Signal(p, 1<<40))
		release := f.hold(mine)
		require.NoError(f, mine.(device.Signaler).Signal(p, 1<<41))
		require.NoError(f, theirs.(device.Signaler).Await(q, 1<<39))
		g.await(g.eventOn(theirs))
		require.NoError(f, theirs.(device.Signaler).Await(q, 1<<41))
		after := g.eventOn(theirs)
		g.stillRunning(after)
		release()
		g.await(after)
		assert.Equal(f, uint64(1<<41), g.counter(q).Load())
		f.await(f.eventOn(mine))
		require.NoError(f, errors.Join(f.sharer().UnmapHost(p), g.sharer().UnmapHost(q)))
	})
}

func countersYieldToTheCPU(f fixture) {
	p, s := f.counters(), f.stream()
	signaler := s.(device.Signaler)
	require.NoError(f, signaler.Await(p, 2))
	after := f.eventOn(s)
	f.counter(p).Store(1)
	f.stillRunning(after)
	f.counter(p).Store(1 << 62)
	f.await(after)

	for _, call := range []func(device.Ptr, uint64) error{signaler.Signal, signaler.Await} {
		for _, bad := range []device.Ptr{0, p + 4, f.memory(f.unit)} {
			assert.ErrorIs(f, call(bad, 1), device.ErrInvalid)
		}
		assert.ErrorIs(f, call(p, 1<<63), device.ErrInvalid)
	}
}
