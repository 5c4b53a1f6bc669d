package hostmem

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
)

func TestPinnedMemoryWorksAsADevice(t *testing.T) {
	dev, err := sim.Open(sim.Config{Ordinal: 2, Multicast: true})
	require.NoError(t, err)
	m := Of(dev)
	assert.Equal(t, 2, m.Info().Ordinal)
	assert.False(t, m.Info().Multicast)
	size := m.Info().Granularity
	p, err := m.Map(size)
	require.NoError(t, err)
	assert.Equal(t, sim.Usage{HostBytes: size}, dev.Usage())

	s := m.DefaultStream()
	require.NoError(t, s.Fill(p, '.', 8))
	require.NoError(t, s.Upload(p.Add(1), []byte("ab")))
	require.NoError(t, s.Copy(p.Add(5), p.Add(1), 2))
	got := make([]byte, 8)
	require.NoError(t, s.Download(t.Context(), got, p))
	assert.Equal(t, ".ab..ab.", string(got))

	last := p.Add(size - 1)
	for _, err := range []error{s.Fill(last, 0, 2), s.Upload(last, got), s.Copy(p, last, 2), s.Copy(last, p, 2), s.Download(t.Context(), got, last)} {
		assert.ErrorIs(t, err, device.ErrInvalid)
	}
	require.NoError(t, m.Close())
	require.NoError(t, m.Unmap(p), "the device itself must stay open")
	assert.Zero(t, dev.Usage())
}

func TestADeviceWithoutPinnedMemoryMapsNone(t *testing.T) {
	dev, err := sim.Open(sim.Config{})
	require.NoError(t, err)
	_, err = Of(struct{ device.Device }{dev}).Map(2 * device.MiB)
	assert.ErrorIs(t, err, errors.ErrUnsupported)
}
