package device_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/cuda"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/device/sim"
)

func TestADeviceThatDidNotOpenIsRefusedAndCanBeClosed(t *testing.T) {
	for _, d := range []device.Device{(*cuda.Device)(nil), (*host.Device)(nil), (*sim.Device)(nil), new(cuda.Device), new(host.Device), new(sim.Device)} {
		_, err := alloc.New(d)
		assert.ErrorIs(t, err, device.ErrInvalid, "%T", d)
		assert.NoError(t, d.Close(), "%T", d)
	}
}

func TestNilArgumentsAreErrors(t *testing.T) {
	h, err := host.Open(host.Config{})
	require.NoError(t, err)
	s, err := sim.Open(sim.Config{})
	require.NoError(t, err)
	var none context.Context
	for _, d := range []device.Device{h, s} {
		assert.ErrorIs(t, device.Bind(d, nil), device.ErrInvalid)
		assert.ErrorIs(t, d.DefaultStream().Synchronize(none), device.ErrInvalid)
		assert.ErrorIs(t, d.DefaultStream().Download(none, nil, 0), device.ErrInvalid)
		assert.NoError(t, d.Close())
	}
}

func TestRoundUp(t *testing.T) {
	for unit, want := range map[device.Size]device.Size{512: 1024, 1000: 1000, 1: 1000, 0: 1000, -512: 1000} {
		assert.Equal(t, want, device.Size(1000).RoundUp(unit))
	}
}
