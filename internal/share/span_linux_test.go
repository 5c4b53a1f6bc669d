package share

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
)

func TestASpanTakesOnlySegmentsThatFit(t *testing.T) {
	dev, err := host.Open(host.Config{})
	require.NoError(t, err)
	defer func() { assert.NoError(t, dev.Close()) }()
	unit := dev.Info().Granularity
	p, err := dev.Map(2 * unit)
	require.NoError(t, err)
	h, err := dev.Export(p, device.Direct)
	require.NoError(t, err)

	span := NewSpan(dev, 3*unit)
	require.NoError(t, span.Import([]device.Handle{h}))
	assert.ErrorIs(t, span.Import([]device.Handle{h}), device.ErrInvalid)
	assert.ErrorIs(t, span.Import([]device.Handle{{}}), device.ErrInvalid)
	assert.Equal(t, unit, span.Missing())
	assert.NoError(t, span.Unmap())
	assert.NoError(t, new(Span).Unmap())
}
