package segalloc_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm/local"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/cuda"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/hooks"
)

func TestOnlyAutoFallsBack(t *testing.T) {
	if _, err := cuda.Load(); err == nil {
		t.Skip("this machine has a GPU")
	}
	_, err := segalloc.Open(segalloc.CUDA, 0)
	assert.ErrorIs(t, err, cuda.ErrUnavailable)
	m, err := segalloc.Open(segalloc.Auto, 0)
	require.NoError(t, err)
	assert.Equal(t, "host:0", m.Device().Info().String())
	assert.ErrorIs(t, m.Fallback, cuda.ErrUnavailable)
	assert.NoError(t, m.Close())
}

func TestOpenRefusesBadArguments(t *testing.T) {
	_, err := segalloc.Open("tpu", 0)
	assert.ErrorIs(t, err, alloc.ErrInvalid)
	_, err = segalloc.Open(segalloc.Host, -1)
	assert.ErrorIs(t, err, alloc.ErrInvalid)
	_, err = segalloc.Open(segalloc.Sim, 0, alloc.WithLimit(-1))
	assert.ErrorIs(t, err, alloc.ErrInvalid)
}

func TestCloseEndsEverythingOnceItIsIdle(t *testing.T) {
	m, err := segalloc.Open(segalloc.Sim, 0, alloc.WithTimeout(200*time.Millisecond))
	require.NoError(t, err)
	b, err := m.Alloc(1, nil)
	require.NoError(t, err)
	comms, err := local.New(t.Context(), []*hooks.Hooks{m.Hooks})
	require.NoError(t, err)
	assert.Equal(t, []string{"local rank 0 of 1"}, m.Snapshot().Segments[0].Registered)

	dev := m.Device().(*sim.Device)
	release := dev.DefaultStream().(*sim.Stream).Hold()
	assert.ErrorIs(t, m.Close(), alloc.ErrBusy)
	assert.True(t, dev.Mapped(b.Ptr(), 1))
	release()
	assert.NoError(t, m.Close())
	assert.NoError(t, m.Close())
	assert.Zero(t, dev.Usage())
	assert.ErrorIs(t, comms[0].Err(), alloc.ErrClosed)
	assert.Equal(t, hooks.Stats{Registrations: 1, Deregistrations: 1}, m.Hooks.Stats())
}

func ExampleOpen() {
	mem, err := segalloc.Open(segalloc.Host, 0)
	if err != nil {
		panic(err)
	}
	block, err := mem.Alloc(1000, nil)
	if err != nil {
		panic(err)
	}
	stats := mem.Stats()
	fmt.Println(block.Size(), stats.AllocatedBytes.All.Current, stats.ReservedBytes.All.Current)
	fmt.Println(mem.Free(block), mem.Close())
	// Output:
	// 1000 B 1 KiB 2 MiB
	// <nil> <nil>
}

func TestCloseClosesACrashedDevice(t *testing.T) {
	m, err := segalloc.Open(segalloc.Sim, 0)
	require.NoError(t, err)
	_, err = m.Alloc(1, nil)
	require.NoError(t, err)
	dev := m.Device().(*sim.Device)
	dev.Intercept(func(sim.Call) error { return device.ErrFault })
	assert.ErrorIs(t, m.Close(), device.ErrFault)
	assert.Zero(t, dev.Usage())
}
