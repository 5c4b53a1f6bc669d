package alloc_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
)

// fickle is a device on whose new streams every other wait fails. In these tests only debug mode makes one.
type fickle struct {
	*host.Device
	waits    *atomic.Int64
	unwaited *atomic.Bool // a fill has had no wait after it that worked
}

type fickleStream struct {
	device.Stream
	fickle fickle
}

func (d fickle) NewStream() (device.Stream, error) {
	s, err := d.Device.NewStream()
	return fickleStream{s, d}, err
}

func (s fickleStream) Fill(dst device.Ptr, value byte, n device.Size) error {
	s.fickle.unwaited.Store(true)
	return s.Stream.Fill(dst, value, n)
}

func (s fickleStream) Synchronize(ctx context.Context) error {
	if s.fickle.waits.Add(1)%2 == 1 {
		return assert.AnError
	}
	s.fickle.unwaited.Store(false)
	return s.Stream.Synchronize(ctx)
}

func TestDebugModeLeavesNoFillRunningAfterAFailedWait(t *testing.T) {
	inner, err := host.Open(host.Config{})
	require.NoError(t, err)
	dev := fickle{inner, new(atomic.Int64), new(atomic.Bool)}
	a, err := alloc.New(dev, alloc.WithDebug())
	require.NoError(t, err)

	b, err := a.Alloc(100, nil)
	require.NoError(t, err)
	assert.False(t, dev.unwaited.Load(), "the guard")
	require.NoError(t, a.Free(b))
	assert.False(t, dev.unwaited.Load(), "the poison")
	assert.NoError(t, a.Close())
	assert.NoError(t, inner.Close())
}

// laggingFills is a device on whose new streams a fill can be made to start late, as on a busy GPU.
type laggingFills struct {
	*host.Device
	gate *atomic.Pointer[chan struct{}] // Unless it is nil, each fill waits for it to be closed.
}

type laggingStream struct {
	*host.Stream
	dev laggingFills
}

func (d laggingFills) NewStream() (device.Stream, error) {
	s, err := d.Device.NewStream()
	if err != nil {
		return nil, err
	}
	return laggingStream{s.(*host.Stream), d}, nil
}

func (s laggingStream) Fill(dst device.Ptr, value byte, n device.Size) error {
	if gate := s.dev.gate.Load(); gate != nil {
		if err := s.Launch(func() error { <-*gate; return nil }); err != nil {
			return err
		}
	}
	return s.Stream.Fill(dst, value, n)
}

func TestDebugModeKeepsMemoryMappedUnderItsOwnFill(t *testing.T) {
	inner, err := host.Open(host.Config{})
	require.NoError(t, err)
	dev, gate := laggingFills{inner, new(atomic.Pointer[chan struct{}])}, make(chan struct{})
	a, err := alloc.New(dev, alloc.WithDebug(), alloc.WithTimeout(100*time.Millisecond))
	require.NoError(t, err)
	b, err := a.Alloc(KiB, nil)
	require.NoError(t, err)

	dev.gate.Store(&gate)
	_ = a.Free(b) // It may report that the poison is late.
	assert.Error(t, a.EmptyCache())
	assert.Equal(t, 2*MiB, a.Stats().ReservedBytes.All.Current)

	close(gate)
	assert.ErrorIs(t, a.Close(), context.DeadlineExceeded, "the block could not be checked in time")
	assert.Zero(t, a.Stats().ReservedBytes.All.Current)
	assert.NoError(t, inner.Close())
}
