package alloc_test

import (
	"context"
	"sync/atomic"
	"testing"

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
