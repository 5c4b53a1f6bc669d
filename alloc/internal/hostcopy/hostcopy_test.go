package hostcopy

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/device/sim"
)

var errDriver = errors.New("the driver has failed")

// simulated returns a device, and a range of each size on it.
func simulated(t *testing.T, sizes ...device.Size) (dev *sim.Device, ranges []Range) {
	dev, err := sim.Open(sim.Config{})
	require.NoError(t, err)
	for _, size := range sizes {
		p, err := dev.Map(size.RoundUp(dev.Info().Granularity))
		require.NoError(t, err)
		ranges = append(ranges, Range{Addr: p, Size: size})
	}
	return dev, ranges
}

func fail(dev *sim.Device, op sim.Op, err error) {
	dev.Intercept(func(c sim.Call) error {
		if c.Op == op {
			return err
		}
		return nil
	})
}

func assertNothingLeft(t *testing.T, dev *sim.Device) {
	assert.Zero(t, dev.Usage().HostBytes)
	assert.Zero(t, dev.Usage().Streams)
}

func TestLoadRestoresTheRangesOfSegmentsThatStillExist(t *testing.T) {
	dev, err := host.Open(host.Config{})
	require.NoError(t, err)
	defer func() { assert.NoError(t, dev.Close()) }()
	p, err := dev.Map(dev.Info().Granularity)
	require.NoError(t, err)
	memory, err := dev.Bytes(p, 8)
	require.NoError(t, err)
	copy(memory, "abcdefgh")

	c := New(dev, time.Minute)
	ranges := []Range{{Segment: 1, Addr: p, Size: 2}, {Segment: 2, Addr: p.Add(3), Size: 1}, {Segment: 1, Addr: p.Add(5), Size: 3}}
	require.NoError(t, c.Save(t.Context(), ranges))
	assert.EqualValues(t, 6, c.Size())
	copy(memory, "........")
	require.NoError(t, c.Load(t.Context(), map[uint64]bool{1: true}))
	assert.Equal(t, "ab...fgh", string(memory))
	assert.NoError(t, c.Discard(t.Context()))
}

func TestHostMemoryIsMappedInBoundedChunks(t *testing.T) {
	dev, ranges := simulated(t, 512*device.MiB, 512*device.MiB, 512, 3*device.GiB, 512, 512)
	var chunks []device.Size
	dev.Intercept(func(c sim.Call) error {
		if c.Op == sim.OpMapHost {
			chunks = append(chunks, c.Size)
		}
		return nil
	})
	c := New(dev, time.Minute)
	require.NoError(t, c.Save(t.Context(), ranges))
	assert.Equal(t, []device.Size{device.GiB, 2 * device.MiB, 3 * device.GiB, 2 * device.MiB}, chunks)
	require.NoError(t, c.Discard(t.Context()))
	assertNothingLeft(t, dev)
}

func TestDiscardLeavesNothingBehindWhateverHasFailed(t *testing.T) {
	for _, op := range []sim.Op{sim.OpNewStream, sim.OpMapHost, sim.OpCopy, sim.OpSynchronize, sim.OpCloseStream, sim.OpUnmapHost} {
		dev, ranges := simulated(t, 512)
		c := New(dev, time.Minute)
		fail(dev, op, errDriver)
		assert.ErrorIs(t, errors.Join(c.Save(t.Context(), ranges), c.Discard(t.Context())), errDriver, op)
		dev.Intercept(nil)
		assert.NoError(t, c.Discard(t.Context()), op)
		assertNothingLeft(t, dev)
	}
}

func TestHostMemoryStaysWhileCopiesMayBeRunning(t *testing.T) {
	dev, ranges := simulated(t, 512)
	c := New(dev, time.Minute)
	fail(dev, sim.OpSynchronize, errDriver)
	assert.ErrorIs(t, c.Save(t.Context(), ranges), errDriver)
	assert.ErrorIs(t, c.Discard(t.Context()), errDriver)
	assert.True(t, c.Running())
	assert.NotZero(t, dev.Usage().HostBytes)

	fail(dev, sim.OpSynchronize, device.ErrFault) // A stream that has crashed copies nothing more.
	assert.NoError(t, c.Discard(t.Context()))
	assertNothingLeft(t, dev)
}

func TestADeviceWithoutPinnedMemoryCanOnlySaveNothing(t *testing.T) {
	dev, ranges := simulated(t, 512)
	c := New(struct{ device.Device }{dev}, time.Minute)
	assert.NoError(t, c.Save(t.Context(), nil))
	assert.ErrorIs(t, c.Save(t.Context(), ranges), errors.ErrUnsupported)
}
