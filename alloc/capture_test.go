package alloc_test

import (
	"errors"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/poll"
)

func TestCaptureTakesFromAPrivatePool(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRig(t, policy)
		s, other := r.stream(), r.stream()
		poolOf := func(b alloc.Block) string {
			seg, err := r.SegmentOf(b)
			require.NoError(t, err)
			return seg.Pool
		}
		r.useScratch(MiB, s) // so that the next would be a hit
		g := r.mustCapture(s, nil, func(g *alloc.Graph) {
			assert.Same(t, g, s.Capturing())
			assert.Equal(t, g.Pool().Name(), poolOf(r.allocOn(MiB, s)))
			assert.Equal(t, alloc.DefaultPoolName, poolOf(r.allocOn(MiB, other)))
			assert.ErrorIs(t, errOf(g.Pool().Alloc(MiB, other)), alloc.ErrInvalid)
		})
		assert.Nil(t, s.Capturing())
		assert.Equal(t, alloc.DefaultPoolName, poolOf(r.allocOn(MiB, s)))
		assert.ErrorIs(t, errOf(g.Pool().Alloc(MiB, s)), alloc.ErrInvalid)
	})
}

func TestStreamsThatMayJoinUnannouncedGetNoEvents(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRig(t, policy)
		s, old := r.stream(), r.stream()
		lent := r.allocOn(whole, nil)
		require.NoError(t, r.RecordStream(lent, old))
		g := r.mustCapture(s, nil, func(g *alloc.Graph) {
			require.NoError(t, g.ExpectAny())
			young := r.stream()
			r.useScratch(whole, young)
			r.orderAfter(old, s)
			r.orderAfter(young, s)

			r.dev.Intercept(func(c sim.Call) error {
				assert.NotContains(t, []device.StreamID{old.ID(), young.ID()}, c.Stream, "%v", c.Op)
				return nil
			})
			r.free(lent)
			r.useScratch(4*whole, r.DefaultStream())
			require.NoError(t, r.EmptyCache())
			require.NoError(t, g.Include(young))
			seg, err := r.SegmentOf(r.allocOn(MiB, young))
			require.NoError(t, err)
			assert.Equal(t, g.Pool().Name(), seg.Pool)
			r.dev.Intercept(nil)

			r.orderAfter(s, old)
			r.orderAfter(s, young)
		})
		assert.ErrorIs(t, g.ExpectAny(), alloc.ErrInvalid)
		require.NoError(t, r.EmptyCache())
		assert.Zero(t, r.DefaultPool().Stats().ReservedBytes.All.Current, "events are recorded again")
	})
}

func TestNothingDisturbsACapture(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRig(t, policy, endless, alloc.WithLimit(20*whole))
		s, other, weights := r.stream(), r.stream(), r.mustPool("weights")
		r.mustAllocIn(weights, MiB, s)
		r.useScratch(whole, s)
		own, shared := r.allocOn(2*whole, s), r.allocOn(whole, other)
		require.NoError(t, r.RecordStream(shared, s))
		earlier := r.mustCapture(s, nil, func(*alloc.Graph) { r.useScratch(MiB, s) })
		require.NoError(t, earlier.Launch(s))

		var calls atomic.Int32
		g := r.mustCapture(s, nil, func(g *alloc.Graph) {
			r.dev.Intercept(func(c sim.Call) error {
				if c.Stream == s.ID() {
					calls.Add(1)
				}
				return nil
			})
			defer r.dev.Intercept(nil)
			r.free(own, shared, r.allocOn(whole, s), r.allocOn(3*whole, other))
			assert.NoError(t, r.EmptyCache())
			assert.ErrorIs(t, errOf(r.Alloc(19*whole, other)), alloc.ErrOutOfMemory)
			assert.ErrorIs(t, errOf(r.Alloc(19*whole, s)), alloc.ErrOutOfMemory)
			assert.NoError(t, earlier.Close())
			assert.NoError(t, weights.Pause(t.Context(), alloc.KeepContents))
			assert.NoError(t, weights.Resume(t.Context()))
			assert.NoError(t, other.Close())
			done, err := friend.Of(s).Mark().Done()
			assert.False(t, done)
			assert.NoError(t, err)
			for _, err := range []error{
				s.Synchronize(t.Context()), s.Close(), s.Upload(alloc.Block{}, nil), s.Download(t.Context(), nil, alloc.Block{}),
				g.Launch(s), g.Close(), g.Pool().Pause(t.Context(), alloc.KeepContents), errOf(r.AnnounceCapture(s, nil)),
			} {
				assert.ErrorIs(t, err, alloc.ErrCapturing)
			}
		})
		assert.Zero(t, calls.Load(), "driver calls on the captured stream")
		assert.NoError(t, g.Launch(s))
	})
}

func TestNoWaitToSaveMemoryDuringACapture(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRig(t, policy, endless)
		s, busy, other := r.stream(), r.stream(), r.stream()
		b := r.allocOn(whole, busy)
		r.hold(busy)
		r.free(b)
		r.mustCapture(s, nil, func(*alloc.Graph) {
			r.allocOn(2*whole, s)
			r.allocOn(2*whole, other)
		})
		assert.True(t, r.isMapped(b))
	})
}

func TestWorkFromBeforeACaptureIsStillWaitedFor(t *testing.T) {
	r := newRig(t, torch, shortWaits)
	s, p := r.stream(), r.mustPool("p")
	r.mustAllocIn(p, MiB, s)
	b := r.allocOn(whole, s)
	release := r.hold(s)
	r.free(b)
	r.mustCapture(s, nil, func(*alloc.Graph) {
		assert.ErrorIs(t, r.EmptyCache(), alloc.ErrBusy)
		assert.ErrorIs(t, p.Pause(t.Context(), alloc.DiscardContents), alloc.ErrBusy)
		release()
		assert.NoError(t, r.EmptyCache())
		assert.False(t, r.isMapped(b))
	})
}

func TestAFreeFromBeforeACaptureCanSaveARequestInIt(t *testing.T) {
	r := newRig(t, torch, alloc.WithLimit(2*whole))
	s := r.stream()
	before, during := r.alloc(whole), r.alloc(whole)
	release := r.hold(s)
	require.NoError(t, errors.Join(r.RecordStream(before, s), r.RecordStream(during, s), r.Free(before)))
	r.mustCapture(s, nil, func(*alloc.Graph) {
		r.free(during)
		r.onCall(sim.OpQuery, 20, func() error { release(); return nil })
		assert.Equal(t, before.Ptr(), r.alloc(whole).Ptr())
	})
}

func TestPauseDoesNotWaitForACaptureThatBeginsMeanwhile(t *testing.T) {
	r := newRig(t)
	s, p := r.stream(), r.mustPool("p")
	recording, looking := make(chan struct{}), make(chan struct{})
	look := sync.OnceFunc(func() { close(looking) })
	r.dev.Intercept(func(c sim.Call) error {
		if c.Op == sim.OpRecord && c.Stream == s.ID() && !poll.IsClosed(recording) {
			close(recording)
			<-looking
		} else if c.Op == sim.OpRecord {
			look()
		}
		return nil
	})
	paused := inBackground(func() error { <-recording; return p.Pause(t.Context(), alloc.KeepContents) })
	r.mustCapture(s, nil, func(*alloc.Graph) { assert.NoError(t, <-paused) })
}

func TestCapturingAWrappedStreamSparesTheDefaultStream(t *testing.T) {
	r := newRig(t, torch)
	raw, err := r.dev.NewStream()
	require.NoError(t, err)
	s, err := r.WrapStream(raw)
	require.NoError(t, err)
	b := r.alloc(whole)
	r.mustCapture(s, nil, func(*alloc.Graph) {
		r.failEvery(sim.OpRecord)
		r.free(b)
		assert.NoError(t, r.EmptyCache())
	})
	r.dev.Intercept(nil)
	require.NoError(t, r.EmptyCache())
	assert.False(t, r.isMapped(b))
	require.NoError(t, errors.Join(s.Close(), raw.Close()))
}

func TestForkedCapture(t *testing.T) {
	r := newHostRig(t, torch)
	s, fork := r.stream(), r.stream()
	in, out := r.allocOn(KiB, s), r.allocOn(KiB, s)
	var first alloc.Block
	g := r.mustCapture(s, nil, func(g *alloc.Graph) {
		first = r.allocOn(KiB, s)
		require.NoError(t, errors.Join(s.Copy(first, in), g.Include(fork), g.Include(fork)))
		r.orderAfter(fork, s)
		second := r.allocOn(KiB, fork)
		require.NoError(t, fork.Copy(second, first))
		r.free(first)
		assert.NotEqual(t, first.Ptr(), r.useScratch(KiB, s).Ptr(), "the fork may still be reading it")
		require.NoError(t, fork.Copy(out, second))
		r.free(second)
		require.NoError(t, r.EmptyCache())
		r.orderAfter(s, fork)
	})
	assert.Nil(t, fork.Capturing())
	assert.ErrorIs(t, g.Include(fork), alloc.ErrInvalid)
	require.NoError(t, errors.Join(s.Fill(in, 7), g.Launch(s)))
	assert.True(t, r.holdsOnly(s, out, 7))
	r.mustCapture(s, g.Pool(), func(*alloc.Graph) { assert.Equal(t, first.Ptr(), r.useScratch(KiB, s).Ptr()) })
}

func TestAnnouncedCapture(t *testing.T) {
	r := newRig(t, shortWaits)
	s, elsewhere := r.stream(), r.stream()
	capturer := s.Raw().(device.Capturer)
	g, err := r.AnnounceCapture(s, nil)
	require.NoError(t, errors.Join(err, capturer.BeginCapture()))
	b := r.useScratch(whole, s)
	require.NoError(t, r.EmptyCache())
	exec, err := capturer.EndCapture()
	require.NoError(t, errors.Join(err, g.EndCapture(), g.EndCapture(), r.EmptyCache()))

	assert.False(t, friend.Of(g).Owned())
	assert.ErrorIs(t, g.Launch(s), alloc.ErrInvalid)
	require.NoError(t, errors.Join(exec.Launch(elsewhere.Raw()), exec.Close()))
	release := r.hold(elsewhere)
	assert.ErrorIs(t, g.Close(), alloc.ErrBusy, "it may have been launched on any stream")
	assert.True(t, r.isMapped(b))
	release()
	require.NoError(t, g.Close())
	assert.False(t, r.isMapped(b))
}

func TestACaptureAnnouncedTooLateDoesNoLastingHarm(t *testing.T) {
	r := newRig(t, torch)
	s := r.stream()
	b := r.useScratch(whole, s)
	capturer := s.Raw().(device.Capturer)
	require.NoError(t, capturer.BeginCapture())
	g, err := r.AnnounceCapture(s, nil)
	require.NoError(t, err)
	exec, err := capturer.EndCapture()
	require.NoError(t, errors.Join(err, g.EndCapture(), exec.Close()))
	assert.ErrorIs(t, r.EmptyCache(), alloc.ErrInvalid)
	require.NoError(t, r.EmptyCache())
	assert.False(t, r.isMapped(b))
}

func TestAFailedCaptureLeavesNothing(t *testing.T) {
	for name, c := range map[string]struct {
		failing sim.Op
		record  func(*rig, *alloc.Stream, *alloc.Graph) error
		want    error
	}{
		"no event":     {failing: sim.OpRecord, want: errInjected},
		"cannot begin": {failing: sim.OpBeginCapture, want: errInjected},
		"cannot end":   {failing: sim.OpEndCapture, want: errInjected},
		"error":        {want: errInjected, record: func(*rig, *alloc.Stream, *alloc.Graph) error { return errInjected }},
		"panic":        {record: func(*rig, *alloc.Stream, *alloc.Graph) error { panic("in the capture") }},
		"destroyed":    {want: alloc.ErrClosed, record: func(_ *rig, _ *alloc.Stream, g *alloc.Graph) error { return friend.Of(g).Destroy() }},
		"broken": {want: alloc.ErrInvalid, record: func(r *rig, s *alloc.Stream, _ *alloc.Graph) error {
			assert.Error(r.t, s.Raw().Synchronize(r.t.Context()))
			return nil
		}},
		"requirement": {want: errInjected, record: func(_ *rig, _ *alloc.Stream, g *alloc.Graph) error {
			friend.Of(g).Require(func() error { return errInjected })
			return nil
		}},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			s := r.stream()
			r.failEvery(c.failing)
			capture := func() {
				g, err := r.Capture(s, nil, func(g *alloc.Graph) error {
					if r.useScratch(whole, s); c.record == nil {
						return nil
					}
					return c.record(r, s, g)
				})
				assert.ErrorIs(t, err, c.want)
				assert.Nil(t, g)
			}
			if c.want == nil {
				assert.Panics(t, capture)
			} else {
				capture()
			}
			r.dev.Intercept(nil)
			assert.Nil(t, s.Capturing())
			assert.Len(t, r.Pools(), 1)
			assert.Zero(t, r.dev.Usage().Graphs+r.dev.Usage().Mappings)
			r.mustCapture(s, nil, func(*alloc.Graph) {})
		})
	}
}

func TestCaptureRefusals(t *testing.T) {
	r, other := newRig(t), newRig(t)
	s, closedStream := r.stream(), r.stream()
	closed, paused := r.mustPool("closed"), r.mustPool("paused")
	require.NoError(t, errors.Join(closedStream.Close(), closed.Close(), paused.Pause(t.Context(), alloc.KeepContents)))
	announce := func(s *alloc.Stream, p *alloc.Pool) error { return errOf(r.AnnounceCapture(s, p)) }
	g := r.mustCapture(s, nil, func(*alloc.Graph) {})
	pools := r.Pools()
	for name, c := range map[string]struct{ got, want error }{
		"default stream":          {announce(nil, nil), alloc.ErrInvalid},
		"zero stream":             {announce(new(alloc.Stream), nil), alloc.ErrForeign},
		"foreign stream":          {announce(other.stream(), nil), alloc.ErrForeign},
		"closed stream":           {announce(closedStream, nil), alloc.ErrClosed},
		"default pool":            {announce(s, r.DefaultPool()), alloc.ErrInvalid},
		"host pool":               {announce(s, r.HostPool()), alloc.ErrInvalid},
		"zero pool":               {announce(s, new(alloc.Pool)), alloc.ErrForeign},
		"foreign pool":            {announce(s, other.mustPool("p")), alloc.ErrForeign},
		"closed pool":             {announce(s, closed), alloc.ErrClosed},
		"paused pool":             {announce(s, paused), alloc.ErrPaused},
		"no function":             {errOf(r.Capture(s, nil, nil)), alloc.ErrInvalid},
		"ending our own":          {g.EndCapture(), alloc.ErrInvalid},
		"launch on foreign":       {g.Launch(other.stream()), alloc.ErrForeign},
		"launch on closed stream": {g.Launch(closedStream), alloc.ErrClosed},
	} {
		assert.ErrorIs(t, c.got, c.want, name)
	}
	assert.Equal(t, pools, r.Pools())
	assert.ErrorIs(t, announce(s, r.mustPool("lent", alloc.Lent())), alloc.ErrInvalid)
}

func TestCloseDuringACapture(t *testing.T) {
	r := newRig(t, shortWaits)
	s := r.stream()
	g := r.mustCapture(s, nil, func(g *alloc.Graph) {
		b := r.useScratch(MiB, s)
		err := r.Close()
		assert.ErrorIs(t, err, alloc.ErrBusy)
		assert.ErrorContains(t, err, g.String())
		assert.True(t, r.isMapped(b))
	})
	assert.ErrorIs(t, g.Launch(s), alloc.ErrClosed)
}

func TestASegmentIdleFromBeforeACaptureCanSaveARequestInIt(t *testing.T) {
	r := newRig(t, torch, alloc.WithLimit(2*whole))
	s, other := r.stream(), r.stream()
	before, during := r.allocOn(whole, s), r.allocOn(whole, s)
	release := r.hold(s)
	r.free(before)
	g := r.mustCapture(s, nil, func(*alloc.Graph) { r.free(during) })
	r.mustCapture(s, nil, func(*alloc.Graph) {
		require.NoError(t, g.Close())
		r.onCall(sim.OpQuery, 2000, func() error { release(); return nil })
		r.allocOn(whole, other)
	})
}

func TestACaptureGivesUpOnAStreamWhoseQueueIsFull(t *testing.T) {
	r := newRig(t, shortWaits)
	g, err := r.AnnounceCapture(r.stream(), nil)
	require.NoError(t, err)
	_, release := r.stallAt(sim.OpRecord)
	assert.ErrorIs(t, g.ExpectAny(), alloc.ErrBusy)
	release()
	require.NoError(t, g.EndCapture())
}
