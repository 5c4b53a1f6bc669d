package devicetest

import (
	"math"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
)

func (f fixture) pinner() device.Pinner { return optional[device.Pinner](f, f.Device) }

// hostMemory maps one unit, and leaves it for Close.
func (f fixture) hostMemory() (device.Ptr, []byte) {
	p, err := f.pinner().MapHost(f.unit)
	require.NoError(f, err)
	b, err := f.pinner().HostBytes(p, f.unit)
	require.NoError(f, err)
	require.Len(f, b, int(f.unit))
	return p, b
}

// expectHost waits for s and checks got, where the device moves bytes.
func (f fixture) expectHost(s device.Stream, want string, got []byte) {
	if assert.NoError(f, s.Synchronize(f.Context())) && f.Info().HoldsData {
		assert.Equal(f, want, string(got[:len(want)]))
	}
}

func hostMemoryIsApart(f fixture) {
	pinner, onDevice, size := f.pinner(), f.memory(f.unit), 16*f.unit
	for bad, want := range map[device.Size]error{
		0: device.ErrInvalid, -f.unit: device.ErrInvalid, f.unit + 1: device.ErrInvalid, math.MaxInt64: device.ErrInvalid,
		1 << 62: device.ErrOutOfMemory,
	} {
		_, err := pinner.MapHost(bad)
		assert.ErrorIs(f, err, want, "size %d", bad)
	}
	before := f.available()
	p, err := pinner.MapHost(size)
	require.NoError(f, err)
	assert.Greater(f, f.available(), before-size)

	whole, err := pinner.HostBytes(p, size)
	require.NoError(f, err)
	whole[size-2] = 7
	part, err := pinner.HostBytes(p.Add(size-2), 1)
	require.NoError(f, err)
	assert.Equal(f, []byte{7}, part)
	assert.Equal(f, 1, cap(part))
	_, err = pinner.HostBytes(0, 0)
	assert.NoError(f, err)
	for at, n := range map[device.Ptr]device.Size{p: -1, p + 1: size, onDevice: 1} {
		_, err := pinner.HostBytes(at, n)
		assert.ErrorIs(f, err, device.ErrInvalid)
	}

	assert.ErrorIs(f, f.Unmap(p), device.ErrInvalid)
	if pager, ok := f.Device.(device.Pager); ok {
		assert.ErrorIs(f, pager.Evict(p), device.ErrInvalid)
	}
	assert.ErrorIs(f, pinner.UnmapHost(onDevice), device.ErrInvalid)
	assert.ErrorIs(f, pinner.UnmapHost(p+512), device.ErrInvalid)
	require.NoError(f, pinner.UnmapHost(p))
	assert.ErrorIs(f, pinner.UnmapHost(p), device.ErrInvalid)
	_, err = pinner.HostBytes(p, 1)
	assert.ErrorIs(f, err, device.ErrInvalid)

	p, _ = f.hostMemory()
	require.NoError(f, f.Close())
	_, err = pinner.HostBytes(p, 1)
	assert.ErrorIs(f, err, device.ErrClosed)
	_, err = pinner.MapHost(f.unit)
	assert.ErrorIs(f, err, device.ErrClosed)
}

// relay returns work that moves five bytes from in to out: host to device, device to host, and host to host.
func (f fixture) relay(s device.Stream) (enqueue func(), in, out []byte) {
	first, in := f.hostMemory()
	second, _ := f.hostMemory()
	third, out := f.hostMemory()
	p := f.memory(f.unit)
	return func() {
		require.NoError(f, s.Copy(p+1, first, 5))
		require.NoError(f, s.Copy(second+3, p+1, 5))
		require.NoError(f, s.Copy(third, second+3, 5))
	}, in, out
}

func hostCopies(f fixture) {
	for _, s := range []device.Stream{f.DefaultStream(), f.stream()} {
		enqueue, in, out := f.relay(s)
		copy(in, "hello")
		enqueue()
		f.expectHost(s, "hello", out)
	}
}

func hostCopiesDoNotWait(f fixture) {
	s := f.stream()
	enqueue, in, out := f.relay(s)
	copy(in, "first")
	enqueue() // a first copy may load code, which waits for the device
	f.expectHost(s, "first", out)

	release := f.hold(s)
	enqueue()
	f.stillRunning(f.eventOn(s))
	copy(in, "later")
	release()
	f.expectHost(s, "later", out)
}
