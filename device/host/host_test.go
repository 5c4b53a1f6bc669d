package host_test

import (
	"errors"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/devicetest"
	"github.com/segalloc/segalloc/device/host"
)

func open(t *testing.T) *host.Device {
	d, err := host.Open(host.Config{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, d.Close()) })
	return d
}

func hold(t *testing.T, s device.Stream) func() {
	gate := make(chan struct{})
	require.NoError(t, s.(*host.Stream).Launch(func() error { <-gate; return nil }))
	return func() { close(gate) }
}

func TestConformance(t *testing.T) {
	devicetest.Run(t, devicetest.Backend{Open: func(t *testing.T) device.Device { return open(t) }, Hold: hold})
}

func TestConformanceWhenShareable(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("needs Linux")
	}
	devicetest.Run(t, devicetest.Backend{Hold: hold, Open: func(t *testing.T) device.Device {
		d, err := host.Open(host.Config{Shareable: true})
		require.NoError(t, err)
		p, err := d.Map(2 * device.MiB)
		require.NoError(t, err)
		h, err := d.Export(p, device.ByDescriptor) // so that the suite cannot skip this route
		require.NoError(t, err)
		require.NoError(t, errors.Join(h.File.Close(), d.Unmap(p)))
		return d
	}})
}

func TestMemoryUnmappedTooEarlyFailsTheStream(t *testing.T) {
	d := open(t)
	s := d.DefaultStream()
	p, err := d.Map(2 * device.MiB)
	require.NoError(t, err)
	release := hold(t, s)
	require.NoError(t, s.Fill(p, 1, 8))
	e, err := d.NewEvent()
	require.NoError(t, err)
	require.NoError(t, e.Record(s))
	require.NoError(t, d.Unmap(p))
	release()

	assert.ErrorContains(t, s.Synchronize(t.Context()), "not inside one mapping")
	done, err := e.Done()
	assert.False(t, done)
	assert.ErrorIs(t, err, device.ErrFault)
}

func TestMoreThanTheMachineHasCanBeMapped(t *testing.T) {
	d := open(t)
	p, err := d.Map(256 * device.GiB)
	require.NoError(t, err)
	last := p.Add(256*device.GiB - 2)
	b, err := d.Bytes(last, 2)
	require.NoError(t, err)
	b[1] = 7
	got := make([]byte, 2)
	require.NoError(t, d.DefaultStream().Download(t.Context(), got, last))
	assert.Equal(t, []byte{0, 7}, got)
	_, err = d.Bytes(last, 3)
	assert.ErrorIs(t, err, device.ErrInvalid)
}

var _ interface {
	device.Pager
	device.Pinner
} = (*host.Device)(nil)

func TestEvictedContentsAreLost(t *testing.T) {
	d := open(t)
	p, err := d.Map(2 * device.MiB)
	require.NoError(t, err)
	b, err := d.Bytes(p, 2)
	require.NoError(t, err)
	copy(b, "hi")
	require.NoError(t, d.Evict(p))
	_, err = d.Bytes(p, 2)
	assert.ErrorContains(t, err, "evicted")
	require.NoError(t, d.Restore(p))
	b, err = d.Bytes(p, 2)
	require.NoError(t, err)
	assert.Equal(t, []byte{0, 0}, b)
}

func TestAGraphRunsKernelsAndChecksRanges(t *testing.T) {
	d := open(t)
	p, err := d.Map(2 * device.MiB)
	require.NoError(t, err)
	stream, err := d.NewStream()
	require.NoError(t, err)
	s, runs := stream.(*host.Stream), 0
	require.NoError(t, s.BeginCapture())
	require.NoError(t, s.Launch(func() error { runs++; return nil }))
	require.NoError(t, s.Fill(p, 1, 8))
	g, err := s.EndCapture()
	require.NoError(t, err)
	require.NoError(t, g.Launch(s))
	require.NoError(t, g.Launch(s))
	require.NoError(t, s.Synchronize(t.Context()))
	assert.Equal(t, 2, runs)

	release := hold(t, s)
	require.NoError(t, g.Launch(s))
	require.NoError(t, d.Evict(p))
	assert.ErrorIs(t, g.Launch(s), device.ErrInvalid)
	release()
	assert.ErrorIs(t, s.Synchronize(t.Context()), device.ErrFault, "the launch that was already enqueued")
}
