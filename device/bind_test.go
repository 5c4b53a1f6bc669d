package device_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
)

func TestBindRefusesANilFunction(t *testing.T) {
	d, err := sim.Open(sim.Config{})
	require.NoError(t, err)
	assert.ErrorIs(t, device.Bind(d, nil), device.ErrInvalid)
	assert.NoError(t, d.Close())
}
