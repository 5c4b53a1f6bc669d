package segcu_test

import (
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorgonia.org/cu"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	segcu "github.com/segalloc/segalloc/contrib/cu"
	"github.com/segalloc/segalloc/contrib/cu/cudevice"
	"github.com/segalloc/segalloc/contrib/cu/internal/cutest"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/cuda"
	"github.com/segalloc/segalloc/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Run(func() { cutest.Main(m) }) }

func onBothBackEnds(t *testing.T, test func(*testing.T, *alloc.Allocator, *segcu.Bridge)) {
	for name, open := range map[string]func() (device.Device, error){
		"cuda": func() (device.Device, error) { return cuda.Open(cuda.Config{}) },
		"cu":   func() (device.Device, error) { return cudevice.Open(cudevice.Config{}) },
	} {
		t.Run(name, func(t *testing.T) {
			dev, err := open()
			require.NoError(t, err)
			a, err := alloc.New(dev)
			require.NoError(t, err)
			t.Cleanup(func() {
				assert.NoError(t, a.Close())
				assert.NoError(t, dev.Close())
			})
			b, err := segcu.New(a)
			require.NoError(t, err)
			test(t, a, b)
		})
	}
}

func block(t *testing.T, a *alloc.Allocator, s *alloc.Stream) alloc.Block {
	b, err := a.Alloc(device.KiB, s)
	require.NoError(t, err)
	return b
}

func TestDoMakesThePrimaryContextCurrentOnAnyThread(t *testing.T) {
	primary, err := cu.Device(0).RetainPrimaryCtx()
	require.NoError(t, err)
	defer func() { assert.NoError(t, cu.Device(0).ReleasePrimaryCtx()) }()
	current := func() string {
		c, err := cu.CurrentContext()
		assert.NoError(t, err)
		return c.String()
	}
	onBothBackEnds(t, func(t *testing.T, _ *alloc.Allocator, b *segcu.Bridge) {
		var wg sync.WaitGroup
		for range 8 {
			wg.Go(func() {
				runtime.LockOSThread()
				defer runtime.UnlockOSThread()
				before := current()
				assert.NoError(t, b.Do(func() error {
					assert.Equal(t, primary.String(), current())
					return nil
				}))
				assert.Equal(t, before, current())
			})
		}
		wg.Wait()
	})
}

func TestStreamsPassBothWays(t *testing.T) {
	onBothBackEnds(t, func(t *testing.T, a *alloc.Allocator, b *segcu.Bridge) {
		var made cu.Stream
		require.NoError(t, b.Do(func() (err error) {
			made, err = cu.MakeStream(cu.NonBlocking)
			return err
		}))
		wrapped, err := b.WrapStream(made)
		require.NoError(t, err)
		ours, err := a.NewStream()
		require.NoError(t, err)

		for i, s := range []*alloc.Stream{wrapped, ours, a.DefaultStream()} {
			theirs, err := b.Stream(s)
			require.NoError(t, err)
			back, err := b.WrapStream(theirs)
			require.NoError(t, err)
			assert.Same(t, s, back)

			data, value, got := block(t, a, s), byte(i+1), make([]byte, 3)
			p, err := b.Ptr(data, s)
			require.NoError(t, err)
			require.NoError(t, s.Fill(data, 9))
			require.NoError(t, b.Do(func() error { return cu.MemsetD8Async(p, value, 2, theirs) }))
			require.NoError(t, s.Download(t.Context(), got, data))
			assert.Equal(t, []byte{value, value, 9}, got)
		}
		require.NoError(t, wrapped.Close())
		assert.NoError(t, b.Do(made.Destroy), "closing the wrapper leaves the stream alive")
		_, err = b.Stream(wrapped)
		assert.ErrorIs(t, err, alloc.ErrClosed)
		assert.NoError(t, a.Close(), "nothing still looks at the destroyed stream")
	})
}

func TestABlockIsNotReusedUnderWorkOnAnotherStream(t *testing.T) {
	onBothBackEnds(t, func(t *testing.T, a *alloc.Allocator, b *segcu.Bridge) {
		side, err := a.NewStream()
		require.NoError(t, err)
		data := block(t, a, nil)
		cutest.Hold(t, side.Raw())
		_, err = b.Ptr(data, side)
		require.NoError(t, err)
		require.NoError(t, a.Free(data))
		assert.NotEqual(t, data.Ptr(), block(t, a, nil).Ptr())
		_, err = b.Ptr(data, side)
		assert.ErrorIs(t, err, alloc.ErrFreed)
	})
}

func TestAStreamOfAnotherContextIsRefused(t *testing.T) {
	onBothBackEnds(t, func(t *testing.T, _ *alloc.Allocator, b *segcu.Bridge) {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		other, err := cu.Device(0).MakeContext(cu.SchedAuto)
		require.NoError(t, err)
		defer func() { assert.NoError(t, other.Destroy()) }()
		s, err := cu.MakeStream(cu.NonBlocking)
		require.NoError(t, err)
		_, err = b.WrapStream(s)
		assert.ErrorIs(t, err, alloc.ErrInvalid)
		assert.ErrorContains(t, err, "primary context")
	})
}

func TestBadArgumentsAreRefused(t *testing.T) {
	host, err := segalloc.Open(segalloc.Host, 0)
	require.NoError(t, err)
	defer func() { assert.NoError(t, host.Close()) }()
	for _, a := range []*alloc.Allocator{nil, host.Allocator} {
		_, err := segcu.New(a)
		assert.ErrorIs(t, err, alloc.ErrInvalid)
	}
	onBothBackEnds(t, func(t *testing.T, _ *alloc.Allocator, b *segcu.Bridge) {
		assert.ErrorIs(t, b.Do(nil), alloc.ErrInvalid)
		_, err := b.Ptr(block(t, host.Allocator, nil), nil)
		assert.ErrorIs(t, err, alloc.ErrForeign)
		_, err = b.Stream(host.DefaultStream())
		assert.ErrorIs(t, err, alloc.ErrForeign)
	})
}
