package alloc_test

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
)

// These tests run Check beside other calls.

// slowReads is a device that calls a function, once, before the next read on a stream that was made while on was set.
type slowReads struct {
	*host.Device
	on     bool
	before atomic.Pointer[func()]
}

type slowReadStream struct {
	device.Stream
	dev *slowReads
}

func (d *slowReads) NewStream() (device.Stream, error) {
	s, err := d.Device.NewStream()
	if !d.on {
		return s, err
	}
	return slowReadStream{s, d}, err
}

func (s slowReadStream) Download(ctx context.Context, dst []byte, src device.Ptr) error {
	if f := s.dev.before.Swap(nil); f != nil {
		(*f)()
	}
	return s.Stream.Download(ctx, dst, src)
}

func TestCheckLeavesAloneWhatAGraphPutsOverAFreedBlock(t *testing.T) {
	inner, err := host.Open(host.Config{})
	require.NoError(t, err)
	dev := &slowReads{Device: inner}
	a, err := alloc.New(dev, alloc.WithDebug())
	require.NoError(t, err)
	r := &rig{Allocator: a, t: t}
	s := r.stream()
	dev.on = true // The next stream is debug mode's own.
	p := r.mustPool("p")
	old := r.mustAllocIn(p, 1000, s)

	listed, gate := make(chan struct{}), make(chan struct{})
	dev.before.Store(new(func() { close(listed); <-gate }))
	checked := inBackground(a.Check)
	<-listed
	letCheckRead := sync.OnceFunc(func() { close(gate) })
	time.AfterFunc(100*time.Millisecond, letCheckRead) // The free may wait for Check.
	var fresh alloc.Block
	g, err := a.Capture(s, p, func(*alloc.Graph) (err error) {
		require.NoError(t, a.Free(old))
		fresh, err = a.Alloc(4000, s)
		return errors.Join(err, s.Fill(fresh, 7))
	})
	require.NoError(t, err)
	require.NoError(t, errors.Join(g.Launch(s), s.Synchronize(t.Context())))
	letCheckRead()

	assert.NoError(t, <-checked)
	assert.True(t, r.holdsOnly(s, fresh, 7))
	assert.NoError(t, errors.Join(a.Free(fresh), a.Close(), inner.Close()))
}

func TestACheckThatEndsDuringCloseLeavesItTheLeaks(t *testing.T) {
	dev, err := host.Open(host.Config{})
	require.NoError(t, err)
	var log nosyLog
	a, err := alloc.New(dev, alloc.WithDebug(), log.option(slog.LevelError))
	require.NoError(t, err)
	r := &rig{Allocator: a, t: t}
	r.alloc(KiB)
	release := r.stallStream(r.stream())
	checked := inBackground(a.Check)
	time.Sleep(50 * time.Millisecond) // This lets Check begin to wait for the stream.
	log.peek = func() {               // Close logs the leaks before it returns them.
		release()
		assert.NotErrorIs(t, <-checked, alloc.ErrLeak)
	}
	assert.ErrorIs(t, a.Close(), alloc.ErrLeak)
	assert.NoError(t, dev.Close())
}
