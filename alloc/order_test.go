package alloc_test

import (
	"errors"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/internal/failure"
	"github.com/segalloc/segalloc/internal/friend"
)

func TestAStreamWaitsForAnother(t *testing.T) {
	r := newHostRig(t)
	side := r.stream()
	for value, c := range []struct{ first, second *alloc.Stream }{{side, r.stream()}, {nil, side}, {side, nil}} {
		first, second := orExit(r.Resolve(c.first)), orExit(r.Resolve(c.second))
		b := r.allocOn(KiB, first)
		release := r.stallStream(first)
		require.NoError(t, errors.Join(first.Fill(b, byte(value+1)), c.second.Wait(c.first)))
		assert.False(t, orExit(friend.Of(second).Mark().Done()))
		release()
		assert.True(t, r.holdsOnly(second, b, byte(value+1)))
	}
}

func TestAWaitCoversNoLaterWork(t *testing.T) {
	r := newRig(t)
	first, second, third := r.stream(), r.stream(), r.stream()
	require.NoError(t, second.Wait(first))
	r.hold(first)
	require.NoError(t, third.Wait(first), "which records the same event again")
	assert.True(t, orExit(friend.Of(second).Mark().Done()))
	assert.False(t, orExit(friend.Of(third).Mark().Done()))
}

func TestWaitsReuseOneEventAndMakeNoGarbage(t *testing.T) {
	r := newRig(t)
	first, second := r.stream(), r.stream()
	calls := r.countCalls()
	assert.Zero(t, testing.AllocsPerRun(99, func() {
		if second.Wait(first) != nil {
			t.Fail()
		}
	}))
	assert.Equal(t, map[sim.Op]int{sim.OpNewEvent: 1, sim.OpRecord: 100, sim.OpWait: 100}, calls)
}

func TestWaitsThatMakeNoDriverCall(t *testing.T) {
	r := newRig(t)
	s, closed, foreign := r.stream(), r.stream(), newRig(t).stream()
	require.NoError(t, closed.Close())
	var none *alloc.Stream
	calls := r.countCalls()
	for name, c := range map[string]struct{ got, want error }{
		"for itself":          {s.Wait(s), nil},
		"default for nil":     {r.DefaultStream().Wait(nil), nil},
		"nil for nil":         {none.Wait(nil), nil},
		"for a closed stream": {s.Wait(closed), alloc.ErrClosed},
		"by a closed stream":  {closed.Wait(s), alloc.ErrClosed},
		"closed for itself":   {closed.Wait(closed), alloc.ErrClosed},
		"for a foreign one":   {s.Wait(foreign), alloc.ErrForeign},
	} {
		assert.ErrorIs(t, c.got, c.want, name)
	}
	assert.Empty(t, calls)
	require.NoError(t, r.Close())
	assert.ErrorIs(t, s.Wait(nil), alloc.ErrClosed)
}

func TestAWaitThatTheDriverFailsLosesNoEvent(t *testing.T) {
	for _, op := range []sim.Op{sim.OpNewEvent, sim.OpRecord, sim.OpWait} {
		r := newRig(t)
		s := r.stream()
		r.onCall(op, 1, func() error { return errInjected })
		assert.ErrorIs(t, s.Wait(nil), errInjected)
		assert.NoError(t, s.Wait(nil))
		assert.Equal(t, 1, r.dev.Usage().Events)
	}
}

func TestAStreamMayCloseWhileAnotherIsMadeToWaitForIt(t *testing.T) {
	r := newRig(t)
	first, second := r.stream(), r.stream()
	r.onCall(sim.OpWait, 1, first.Close)
	require.NoError(t, second.Wait(first))
	assert.Zero(t, r.dev.Usage().Events)
}

func TestWaitsForkAndJoinACapture(t *testing.T) {
	r := newHostRig(t)
	s, side, third := r.stream(), r.stream(), r.stream()
	out := r.allocOn(KiB, s)
	g := r.mustCapture(s, nil, func(g *alloc.Graph) {
		require.NoError(t, errors.Join(side.Wait(s), third.Wait(side), s.Wait(s)))
		assert.Same(t, g, third.Capturing())
		scratch := r.allocOn(KiB, third)
		assert.Equal(t, g.Pool().Name(), orExit(r.SegmentOf(scratch)).Pool)
		require.NoError(t, errors.Join(third.Fill(scratch, 7), side.Wait(third), s.Wait(side), s.Copy(out, scratch)))
	})
	assert.Nil(t, third.Capturing())
	require.NoError(t, errors.Join(g.Launch(side), s.Wait(side)))
	assert.True(t, r.holdsOnly(s, out, 7))
}

func TestAWaitThatWouldBreakACaptureIsRefused(t *testing.T) {
	for name, r := range map[string]*rig{"sim": newRig(t), "host": newHostRig(t)} {
		t.Run(name, func(t *testing.T) {
			raw := orExit(r.Device().NewStream())
			s, outside, second, wrapped := r.stream(), r.stream(), r.stream(), orExit(r.WrapStream(raw))
			r.mustCapture(s, nil, func(g *alloc.Graph) {
				assert.ErrorIs(t, s.Wait(outside), alloc.ErrCapturing)
				assert.ErrorIs(t, s.Wait(nil), alloc.ErrCapturing)
				assert.ErrorIs(t, r.DefaultStream().Wait(s), alloc.ErrCapturing)
				assert.NoError(t, outside.Wait(nil))
				r.mustCapture(second, nil, func(*alloc.Graph) { assert.ErrorIs(t, second.Wait(s), alloc.ErrCapturing) })

				require.NoError(t, errors.Join(wrapped.Wait(s), s.Wait(wrapped)))
				assert.ErrorIs(t, outside.Wait(nil), alloc.ErrCapturing, "the default stream may synchronise with a wrapped one")
				assert.ErrorIs(t, r.DefaultStream().Wait(outside), alloc.ErrCapturing)

				require.NoError(t, g.ExpectAny())
				assert.ErrorIs(t, second.Wait(outside), alloc.ErrCapturing)
				assert.NoError(t, errors.Join(second.Wait(s), s.Wait(second)))
			})
			assert.NoError(t, errors.Join(s.Wait(outside), wrapped.Close(), raw.Close()))
		})
	}
}

func TestWaitsBreakNoCaptureThatBeginsMeanwhile(t *testing.T) {
	r := newRig(t)
	s, outside := r.stream(), r.stream()
	var waiter sync.WaitGroup
	defer waiter.Wait()
	waiter.Go(func() {
		for range 5000 {
			if err := s.Wait(outside); err != nil {
				assert.ErrorIs(t, err, alloc.ErrCapturing)
			}
		}
	})
	for range 100 {
		require.NoError(t, r.mustCapture(s, nil, func(*alloc.Graph) {}).Close())
	}
}

// reportedFailure is a failure that the program has been given as an error.
type reportedFailure struct{ *fakeFailure }

func (reportedFailure) Reported() bool { return true }

func TestAStreamInheritsTheFailuresOfOneThatItWaitsFor(t *testing.T) {
	for name, c := range map[string]struct{ before, after failure.Record }{
		"running":  {after: newFailure(failure.Stopped)},
		"failed":   {before: newFailure(failure.Stopped)},
		"reported": {before: reportedFailure{newFailure(failure.Stopped)}},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			first, second, third, early := r.stream(), r.stream(), r.stream(), r.stream()
			require.NoError(t, early.Wait(first))
			hold := alloc.NewHold("collective", nil)
			friend.Of(hold).AwaitedBy(first, new(failure.Source), 1)
			if c.before != nil {
				friend.Of(hold).Fail(c.before)
			}
			for range 100 { // The lists would double each time if they took repeats.
				require.NoError(t, errors.Join(second.Wait(first), first.Wait(second)))
			}
			require.NoError(t, third.Wait(second))
			assert.Equal(t, friend.Of(first).Awaited(nil), friend.Of(third).Awaited(nil), "another group's collective depends on these")
			if c.after != nil {
				friend.Of(hold).Fail(c.after)
			}
			assert.ErrorIs(t, third.Synchronize(t.Context()), errInjected)
			assert.NoError(t, early.Synchronize(t.Context()))
			third.ClearFailure()
			assert.NoError(t, third.Synchronize(t.Context()))
			assert.ErrorIs(t, second.Synchronize(t.Context()), errInjected)
			assert.ErrorIs(t, r.Synchronize(), errInjected, "a wait for the whole device gives no results either")
			first.ClearFailure()
			second.ClearFailure()
			assert.NoError(t, r.Synchronize())
		})
	}
}
