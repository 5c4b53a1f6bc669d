package comm_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/internal/friend"
)

func idle(t *testing.T, s *alloc.Stream) bool {
	ok, err := friend.Of(s).Mark().Done()
	require.NoError(t, err)
	return ok
}

func TestAnOperationRunsOnItsOwnStreamAfterTheCallers(t *testing.T) {
	s := newStage(t)
	a, caller, reader := s.group(), s.stream(), s.stream()
	computed := caller.Raw().(*sim.Stream).Hold()
	w, err := a.try(caller)
	require.NoError(t, err)
	a.fakeEngine.finish()
	assert.False(t, done(t, w))
	computed()
	assert.True(t, done(t, w))

	w, err = a.try(caller)
	require.NoError(t, errors.Join(err, w.Before(reader)))
	assert.True(t, idle(t, caller), "only a stream that asks waits")
	assert.False(t, idle(t, reader))
	defer caller.Raw().(*sim.Stream).Hold()()
	a.fakeEngine.finish()
	assert.True(t, idle(t, reader))
	assert.True(t, done(t, w), "what the caller enqueues later does not hold it up")
}

func TestBeforeReportsWorkThatHasFailed(t *testing.T) {
	a := newStage(t).group()
	good, bad := a.start(), a.start()
	a.fakeEngine.finish()
	require.True(t, done(t, good))
	a.Fail(errEngine)
	assert.NoError(t, good.Before(nil))
	assert.ErrorIs(t, bad.Before(nil), errEngine)
}

// capturedBefore records work on one stream, and has another wait for it.
func capturedBefore(t *testing.T, record func(actor, *alloc.Stream) (*comm.Work, error)) {
	s := newStage(t)
	a, main, side := s.group(), s.stream(), s.stream()
	var waits []sim.Call
	var w *comm.Work
	g, err := s.Capture(main, nil, func(g *alloc.Graph) (err error) {
		w, err = record(a, main)
		require.NoError(t, errors.Join(err, w.Before(main)))
		assert.ErrorIs(t, w.Before(side), alloc.ErrInvalid)

		require.NoError(t, g.Include(side))
		dev := s.Device().(*sim.Device)
		dev.Intercept(func(c sim.Call) error {
			if c.Op == sim.OpRecord || c.Op == sim.OpWait {
				waits = append(waits, c)
			}
			return nil
		})
		require.NoError(t, w.Before(side))
		dev.Intercept(nil)
		return main.Wait(side)
	})
	require.NoError(t, err)
	assert.Equal(t, []sim.Call{{Op: sim.OpRecord, Stream: main.ID()}, {Op: sim.OpWait, Stream: side.ID()}}, waits)
	assert.NoError(t, errors.Join(w.Before(side), g.Close()))
}

func TestBeforeOrdersTheStreamsOfACapture(t *testing.T) {
	capturedBefore(t, func(a actor, s *alloc.Stream) (*comm.Work, error) {
		g, err := a.Lock(t.Context())
		require.NoError(t, errors.Join(err, g.Use(s)))
		return g.Unlock()
	})
}

func TestADevicesGroupsRunInTheOrderOfIssue(t *testing.T) {
	s := newStage(t)
	a, b, free := s.group(), s.group(), s.group(comm.Unordered())
	first, apart, behind := a.start(), free.start(), b.start()
	b.fakeEngine.finish()
	free.fakeEngine.finish()
	assert.True(t, done(t, apart), "an unordered group waits for no other")
	assert.False(t, done(t, behind))

	hung, last := free.start(), a.start()
	a.fakeEngine.finish()
	a.fakeEngine.finish()
	assert.True(t, done(t, first) && done(t, behind) && done(t, last), "and none waits for it")
	assert.False(t, done(t, hung))
}

func TestTheOrderHoldsAfterALaunchThatFailed(t *testing.T) {
	s := newStage(t)
	a, broken, c := s.group(), s.group(), s.group()
	a.start()
	broken.fakeEngine.once("launch", func() error { return errEngine })
	require.ErrorIs(t, second(broken.try(nil)), errEngine)
	w := c.start()
	c.fakeEngine.finish()
	assert.False(t, done(t, w))
	a.fakeEngine.finish()
	assert.NoError(t, w.Wait(t.Context()))
}

func TestALaunchThatBlocksHoldsUpOnlyOrderedGroups(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newStage(t)
		stuck, waiting, free := s.group(), s.group(), s.group(comm.Unordered())
		stuck.fakeEngine.once("launch", stuck.fakeEngine.hang)
		go stuck.try(nil) //nolint:errcheck // it ends with the test
		synctest.Wait()
		free.start()

		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		defer cancel()
		assert.ErrorIs(t, second(waiting.Batch(ctx, nil, reduction(s.block(8)))), context.DeadlineExceeded)
		assert.NoError(t, waiting.Err())
		assert.Zero(t, waiting.Sequence())

		result := make(chan error)
		go func() { result <- second(waiting.try(nil)) }()
		synctest.Wait()
		require.NoError(t, waiting.Abort(t.Context()))
		assert.ErrorIs(t, <-result, comm.ErrAborted)
	})
}

func TestTwoRanksOfAGroupCannotShareAnAllocator(t *testing.T) {
	s, first, other := newStage(t), newFakeEngine(0, 2), newFakeEngine(1, 2)
	first.id, other.id = "same", "same"
	a := s.attach(first)
	assert.ErrorIs(t, second(comm.Attach(t.Context(), s.Hooks, "test", other)), alloc.ErrInvalid)
	assert.True(t, other.destroyed)
	assert.Len(t, a.Dump().Groups, 1)
	assert.NotEqual(t, s.group().ID(), s.group(comm.WithName("unnamed")).ID())
}

func TestEventsAreReusedThoughNobodyWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // where the watchdog does not get a turn
		s := newStage(t)
		a := s.group()
		for range 1000 {
			a.start()
			a.fakeEngine.finish()
		}
		assert.Less(t, s.Device().(*sim.Device).Usage().Events, 100)
	})
}

func TestAnAbortDoesNotWaitForTheCallersStream(t *testing.T) {
	s := newStage(t)
	a, b := s.group(), s.block(size)
	computed := s.DefaultStream().Raw().(*sim.Stream).Hold()
	w, err := a.Batch(t.Context(), nil, reduction(b), comm.Op{Kind: comm.Barrier})
	require.NoError(t, errors.Join(err, a.Abort(t.Context()), s.Free(b)))
	assert.ErrorIs(t, w.Wait(t.Context()), comm.ErrAborted)
	assert.NotEqual(t, b.Ptr(), s.block(size).Ptr(), "the work has yet to run")
	computed()
}

func TestBeforeOrdersTheStreamsOfACaptureAfterACollective(t *testing.T) { capturedBefore(t, actor.try) }

func TestInlineOperationsRunOnTheCallersStreamsInOrder(t *testing.T) {
	for _, options := range [][]comm.Option{{comm.Inline()}, {comm.Inline(), comm.Unordered()}} {
		s := newStage(t)
		a, first, second := s.group(options...), s.stream(), s.stream()
		computed := first.Raw().(*sim.Stream).Hold()
		earlier, err := a.try(first)
		require.NoError(t, err)
		later, err := a.try(second)
		require.NoError(t, err)
		a.fakeEngine.finish()
		a.fakeEngine.finish()
		assert.False(t, idle(t, second), "it waits for the group's last operation")
		computed()
		assert.True(t, done(t, earlier) && done(t, later))

		w, err := a.try(first)
		require.NoError(t, err)
		assert.False(t, idle(t, first))
		a.fakeEngine.finish()
		assert.True(t, idle(t, first) && done(t, w))
	}
}

func TestWaitingForTheLastOfManyGivesAllTheirEventsBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // so that the watchdog never looks
		s := newStage(t)
		a, dev := s.group(), s.Device().(*sim.Device)
		var events []int
		for range 3 {
			var w *comm.Work
			for range 10 {
				w = a.start()
			}
			for range 10 {
				a.fakeEngine.finish()
			}
			require.True(t, done(t, w))
			events = append(events, dev.Usage().Events)
		}
		assert.Equal(t, []int{events[0], events[0], events[0]}, events)
	})
}
