package sim_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/devicetest"
	"github.com/segalloc/segalloc/device/sim"
)

func open(t *testing.T, capacity device.Size) *sim.Device {
	d, err := sim.Open(sim.Config{Capacity: capacity})
	require.NoError(t, err)
	return d
}

func TestConformance(t *testing.T) {
	devicetest.Run(t, devicetest.Backend{
		Open: func(t *testing.T) device.Device { return open(t, 0) },
		Hold: func(_ *testing.T, s device.Stream) func() { return s.(*sim.Stream).Hold() },
	})
}

func TestCapacityAndAddressReuse(t *testing.T) {
	d := open(t, 6*device.MiB)
	p, err := d.Map(4 * device.MiB)
	require.NoError(t, err)
	_, err = d.Map(4 * device.MiB)
	require.ErrorIs(t, err, device.ErrOutOfMemory)
	require.NoError(t, d.Unmap(p))
	again, err := d.Map(4 * device.MiB)
	require.NoError(t, err)
	assert.Equal(t, p, again)

	_, err = sim.Open(sim.Config{Capacity: -1})
	assert.ErrorIs(t, err, device.ErrInvalid)
}

func TestAFaultedCallDoesNothing(t *testing.T) {
	d := open(t, 0)
	p, err := d.Map(2 * device.MiB)
	require.NoError(t, err)
	fault := errors.New("injected")
	var seen []sim.Call
	d.Intercept(func(c sim.Call) error { seen = append(seen, c); return fault })

	assert.ErrorIs(t, d.Unmap(p), fault)
	_, err = d.NewEvent()
	assert.ErrorIs(t, err, fault)
	assert.Equal(t, []sim.Call{{Op: sim.OpUnmap, Ptr: p}, {Op: sim.OpNewEvent}}, seen)
	assert.Equal(t, sim.Usage{Mappings: 1, Bytes: 2 * device.MiB}, d.Usage())

	d.Intercept(nil)
	assert.NoError(t, d.Unmap(p))
	assert.Zero(t, d.Usage())
}
