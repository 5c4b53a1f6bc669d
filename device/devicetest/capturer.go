package devicetest

import (
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
)

func (f fixture) capturer(s device.Stream) device.Capturer { return optional[device.Capturer](f, s) }

// capture records what work enqueues on s. Another goroutine ends the capture.
func (f fixture) capture(s device.Stream, work func()) (g device.Graph) {
	c := f.capturer(s)
	require.NoError(f, c.BeginCapture())
	work()
	ended := make(chan error)
	go func() {
		var err error
		g, err = c.EndCapture()
		ended <- err
	}()
	require.NoError(f, <-ended)
	f.Cleanup(func() { assert.NoError(f, g.Close()) })
	return g
}

func graphsReplay(f fixture) {
	s, other, p := f.stream(), f.stream(), f.memory(f.unit)
	require.NoError(f, s.Upload(p, []byte("a..")))
	g := f.capture(s, func() {
		require.NoError(f, s.Copy(p+2, p+1, 1))
		require.NoError(f, s.Copy(p+1, p, 1))
		require.NoError(f, s.Fill(p, 'b', 1))
	})
	f.expect(s, p, []byte("a.."))
	require.NoError(f, g.Launch(s))
	f.expect(s, p, []byte("ba."))

	release := f.hold(other)
	require.NoError(f, g.Launch(other))
	f.stillRunning(f.eventOn(other))
	require.NoError(f, g.Close())
	release()
	f.expect(other, p, []byte("bba"))
	assert.ErrorIs(f, g.Launch(s), device.ErrClosed)

	assert.NoError(f, f.capture(s, func() {}).Launch(f.DefaultStream()), "an empty graph")
}

func capturesFork(f fixture) {
	s, side, far, p := f.stream(), f.stream(), f.stream(), f.memory(f.unit)
	require.NoError(f, s.Upload(p, []byte("....")))
	g := f.capture(s, func() {
		require.NoError(f, s.Fill(p, 'x', 1))
		require.NoError(f, side.Wait(f.eventOn(s)))
		require.NoError(f, side.Copy(p+1, p, 1))
		require.NoError(f, far.Wait(f.eventOn(side)))
		require.NoError(f, far.Copy(p+2, p+1, 1))
		require.NoError(f, s.Wait(f.eventOn(far))) // which is behind all of side's work
		require.NoError(f, s.Copy(p+3, p+2, 1))
	})
	require.NoError(f, side.Synchronize(f.Context()))
	f.expect(s, p, []byte("...."))
	require.NoError(f, g.Launch(s))
	f.expect(s, p, []byte("xxxx"))
}

func graphsCopyHostMemory(f fixture) {
	s := f.stream()
	enqueue, in, out := f.relay(s)
	g := f.capture(s, enqueue)
	for _, text := range []string{"first", "later"} {
		copy(in, text)
		require.NoError(f, g.Launch(s))
		f.expectHost(s, text, out)
	}
}

func graphsSurviveEviction(f fixture) {
	pager, s, p := f.pager(), f.stream(), f.memory(f.unit)
	g := f.capture(s, func() {
		require.NoError(f, s.Fill(p, 5, 2))
		require.NoError(f, s.Copy(p+2, p, 2))
	})
	require.NoError(f, pager.Evict(p))
	f.memory(f.unit) // takes the memory that p had
	require.NoError(f, pager.Restore(p))
	require.NoError(f, g.Launch(s))
	f.expect(s, p, []byte{5, 5, 5, 5})
}

func capturesSurviveOtherWork(f fixture) {
	s, other, p := f.stream(), f.stream(), f.memory(f.unit)
	earlier := f.eventOn(s)
	g := f.capture(s, func() {
		require.NoError(f, s.Fill(p, 3, 1))
		f.await(earlier)
		require.NoError(f, f.Unmap(f.memory(f.unit)))
		require.NoError(f, other.Upload(p+1, []byte{4}))
		f.expect(other, p+1, []byte{4})
		assert.ErrorContains(f, s.Upload(p, []byte{9}), "an upload cannot be captured")
		assert.ErrorIs(f, f.capturer(s).BeginCapture(), device.ErrInvalid)
	})
	require.NoError(f, g.Launch(s))
	f.expect(s, p, []byte{3, 4})
}

func capturesBreak(f fixture) {
	s, side, busy, p := f.stream(), f.stream(), f.stream(), f.memory(f.unit)
	c := f.capturer(s)
	earlier := f.capture(s, func() { require.NoError(f, s.Fill(p, 1, 1)) })
	f.hold(busy)
	outside := f.eventOn(busy)
	refused := func(err error) { assert.ErrorIs(f, err, device.ErrInvalid) }
	fork := func() {
		require.NoError(f, side.Wait(f.eventOn(s)))
		require.NoError(f, side.Fill(p, 2, 1))
	}
	for name, deed := range map[string]func(){
		"synchronize":          func() { refused(s.Synchronize(f.Context())) },
		"download":             func() { refused(s.Download(f.Context(), make([]byte, 1), p)) },
		"query":                func() { _, err := f.eventOn(s).Done(); refused(err) },
		"launch":               func() { refused(earlier.Launch(s)) },
		"wait for the outside": func() { refused(s.Wait(outside)) },
		"never join":           fork,
		"synchronize a fork": func() {
			fork()
			require.NoError(f, s.Wait(f.eventOn(side)))
			refused(side.Synchronize(f.Context()))
		},
		"work after the join": func() {
			fork()
			require.NoError(f, s.Wait(f.eventOn(side)))
			require.NoError(f, side.Fill(p, 2, 1))
		},
	} {
		require.NoError(f, c.BeginCapture(), name)
		require.NoError(f, s.Fill(p, 2, 1), name)
		deed()
		g, err := c.EndCapture()
		assert.ErrorIs(f, err, device.ErrInvalid, name)
		assert.Nil(f, g, name)
		assert.NoError(f, s.Synchronize(f.Context()), name)
		assert.NoError(f, side.Synchronize(f.Context()), name)
	}
}

func badCaptures(f fixture) {
	s := f.stream()
	_, err := f.capturer(s).EndCapture()
	assert.ErrorIs(f, err, device.ErrInvalid)
	if c, ok := f.DefaultStream().(device.Capturer); ok {
		assert.ErrorIs(f, c.BeginCapture(), device.ErrInvalid)
	}

	var inside device.Event
	g := f.capture(s, func() { inside = f.eventOn(s) })
	_, err = inside.Done()
	assert.ErrorIs(f, err, device.ErrInvalid)
	require.NoError(f, inside.Record(s))
	f.await(inside)

	other := f.backend.Open(f.T)
	defer func() { assert.NoError(f, other.Close()) }()
	assert.ErrorIs(f, g.Launch(other.DefaultStream()), device.ErrInvalid)
	assert.ErrorIs(f, g.Launch(nil), device.ErrInvalid)
	require.NoError(f, s.Close())
	assert.ErrorIs(f, g.Launch(s), device.ErrClosed)
	assert.ErrorIs(f, f.capturer(s).BeginCapture(), device.ErrClosed)
}
