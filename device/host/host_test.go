package host_test

import (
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
