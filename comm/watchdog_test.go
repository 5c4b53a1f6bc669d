package comm_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/comm/internal/inprocess"
)

// These tests run on a fake clock.
const timeout = 10 * time.Second

func readDump(t *testing.T, failure error) *flight.Dump {
	t.Helper()
	var aborted *comm.AbortError
	require.ErrorAs(t, failure, &aborted)
	f, err := os.Open(aborted.Dump)
	require.NoError(t, err)
	d, err := flight.Read(f)
	require.NoError(t, errors.Join(err, f.Close()))
	return d
}

func TestTheWatchdogAborts(t *testing.T) {
	first := &comm.TimeoutError{Kind: comm.AllReduce, Sequence: 1, Timeout: timeout}
	for name, c := range map[string]struct {
		provoke func(actor) error
		cause   error
		states  []flight.State
	}{
		"work that hangs": {func(a actor) error {
			_, behind := a.start(), a.start()
			return outcome(behind)
		}, first, []flight.State{flight.Enqueued, flight.Enqueued}},
		"a launch that blocks": {func(a actor) error {
			a.fakeEngine.once("launch", a.fakeEngine.hang)
			return second(a.try(nil))
		}, &comm.TimeoutError{Kind: comm.AllReduce, Sequence: 1, Timeout: timeout, Launching: true}, []flight.State{flight.Launching}},
		"a caller that never gets the lock": {func(a actor) error {
			blocked, b := make(chan struct{}), a.stage.block(8)
			a.fakeEngine.once("register", func() error { close(blocked); return a.fakeEngine.hang() })
			pool, _ := a.stage.NewPool("invited", alloc.ByInvitation())
			_, _ = pool.Alloc(8, nil)
			go a.AddPool(a.stage.t.Context(), pool) //nolint:errcheck // it only holds the lock
			<-blocked
			return second(a.Batch(a.stage.t.Context(), nil, reduction(b)))
		}, &comm.TimeoutError{Timeout: timeout}, nil},
		"an error in the background, that nobody waits for": {func(a actor) error {
			a.start()
			a.fakeEngine.locked(func() { a.fakeEngine.lost = errEngine })
			<-a.Done()
			return a.Err()
		}, errors.Join(errEngine), []flight.State{flight.Enqueued}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s, dir, start := newStage(t), t.TempDir(), time.Now()
				s.block(8)
				a := s.group(comm.WithTimeout(timeout), comm.WithDumpDir(dir))
				require.Len(t, a.Segments(), 1)

				err := c.provoke(a)
				var aborted *comm.AbortError
				require.ErrorAs(t, err, &aborted)
				assert.ErrorIs(t, err, comm.ErrAborted)
				assert.Equal(t, c.cause, aborted.Cause)
				assert.Equal(t, errors.Is(err, comm.ErrTimeout), time.Since(start) >= timeout)
				assert.Equal(t, dir, filepath.Dir(aborted.Dump))
				d := readDump(t, err)
				assert.Equal(t, c.cause.Error(), d.Reason)
				var states []flight.State
				for _, op := range d.Ops {
					states = append(states, op.State)
				}
				assert.Equal(t, c.states, states)

				<-a.Done()
				assert.True(t, a.fakeEngine.destroyed)
				assert.Empty(t, a.Segments())
				assert.Equal(t, s.Hooks.Stats().Registrations, s.Hooks.Stats().Deregistrations)
				assert.ErrorIs(t, second(a.try(nil)), aborted)

				next := s.group()
				w := next.start()
				next.fakeEngine.finish()
				assert.NoError(t, outcome(w))
			})
		})
	}
}

func TestAnAdoptedCommunicatorIsAbortedOnlyWithATimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		adopt := func(options ...comm.Option) actor {
			p := newFakeEngine(0, 2)
			p.adopted = true
			return newStage(t).attach(p, options...)
		}
		watched, free := adopt(comm.WithTimeout(timeout)), adopt()
		hung, slow := watched.start(), free.start()
		time.Sleep(comm.DefaultTimeout + time.Second)
		assert.ErrorIs(t, outcome(hung), comm.ErrTimeout)
		assert.True(t, watched.fakeEngine.destroyed)
		assert.False(t, done(t, slow))

		free.Fail(errEngine)
		time.Sleep(timeout)
		assert.ErrorIs(t, outcome(slow), errEngine)
		assert.NotErrorIs(t, free.Err(), comm.ErrAborted)
		assert.False(t, free.fakeEngine.destroyed)
	})
}

func TestAnAdoptionThatFailsLeavesTheCommunicatorAlive(t *testing.T) {
	s, p := newStage(t), newFakeEngine(0, 2)
	s.block(8)
	s.block(size)
	p.adopted = true
	p.once("register", func() error { p.once("register", func() error { return errEngine }); return nil })
	p.once("deregister", func() error { time.Sleep(100 * time.Millisecond); return nil }) // time for an abort to overtake
	_, err := comm.Attach(t.Context(), s.Hooks, "test", p, comm.WithTimeout(time.Hour))
	var failed *comm.AttachError
	require.ErrorAs(t, err, &failed)
	<-failed.Done
	assert.ErrorIs(t, err, errEngine)
	assert.NotErrorIs(t, err, comm.ErrAborted)
	assert.False(t, p.destroyed)
}

func TestAttachingToAGroupThatAPeerHasAborted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, links := newStage(t), inprocess.Links(2)
		links[1].Announce(t.Context(), "late", []int{0, 1}, comm.PeerError{Member: 1})
		p := newFakeEngine(0, 2)
		p.id = "late"
		c, err := comm.Attach(t.Context(), s.Hooks, "test", p, comm.WithLink(slowFollow{links[0]}))
		assert.Nil(t, c)
		assert.ErrorContains(t, err, "rank 1 has aborted")
	})
}

// slowFollow returns once the abort that a notice sets off has begun.
type slowFollow struct{ comm.Link }

func (l slowFollow) Follow(group string, members []int, ended func(comm.PeerError)) func() {
	defer synctest.Wait()
	return l.Link.Follow(group, members, ended)
}

func TestAQueueThatMovesDoesNotTimeOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newStage(t)
		busy, behind := s.group(comm.WithTimeout(timeout)), s.group(comm.WithTimeout(timeout))
		apart := s.group(comm.WithTimeout(timeout), comm.Unordered())
		hung := apart.start()
		for range 5 {
			busy.start()
		}
		last := behind.start()
		for range 5 {
			time.Sleep(timeout * 3 / 4)
			busy.fakeEngine.finish()
		}
		assert.ErrorIs(t, second(hung.Done()), comm.ErrTimeout, "it waited for none of that")
		time.Sleep(timeout * 3 / 4)
		assert.NoError(t, errors.Join(busy.Err(), behind.Err()))
		assert.ErrorIs(t, outcome(last), comm.ErrTimeout)
	})
}

func TestAnIdleGroupDoesNotTimeOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := newStage(t).group(comm.WithTimeout(timeout))
		a.start()
		a.fakeEngine.finish()
		time.Sleep(2 * timeout)
		assert.NoError(t, a.Err())
	})
}

func TestTheTimeThatAProcessIsStoppedDoesNotCount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := newStage(t).group(comm.WithTimeout(timeout))
		w := a.start()
		time.Sleep(timeout / 2)
		a.fakeEngine.once("err", func() error { time.Sleep(3 * timeout); return nil }) // stops the watchdog
		time.Sleep(3*timeout + timeout/4)
		assert.False(t, done(t, w))
		time.Sleep(timeout / 2)
		assert.ErrorIs(t, second(w.Done()), comm.ErrTimeout, "the time before it does")
	})
}

func TestFailingWithAnotherGroupsErrorIsAFault(t *testing.T) {
	s := newStage(t)
	a := s.group()
	cause := fmt.Errorf("the other group: %w", &comm.PeerError{Member: 7})
	a.Fail(cause)
	assert.Equal(t, cause.Error(), readDump(t, a.Err()).Reason)
	assert.ErrorIs(t, a.Close(t.Context()), cause)
}

func TestADumpShowsTheMomentOfTheFailure(t *testing.T) {
	s := newStage(t)
	a, other := s.group(), s.group()
	w := other.start()
	a.Fail(errEngine)
	other.fakeEngine.finish()
	require.True(t, done(t, w))
	assert.Equal(t, flight.Enqueued, readDump(t, a.Err()).Ops[0].State)
}

func TestAGroupThatHasClosedCannotFail(t *testing.T) {
	a := newStage(t).group()
	require.NoError(t, a.Close(t.Context()))
	a.fakeEngine.locked(func() { a.fakeEngine.lost = errEngine })
	a.Fail(errEngine)
	assert.ErrorIs(t, a.Err(), alloc.ErrClosed)
	assert.NoError(t, a.Close(t.Context()))
}

func TestADumpThatCannotBeWrittenStopsNothing(t *testing.T) {
	file := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(file, nil, 0o600))
	a := newStage(t).group(comm.WithDumpDir(file))
	a.Fail(errEngine)
	<-a.Done()
	var aborted *comm.AbortError
	require.ErrorAs(t, a.Err(), &aborted)
	assert.Equal(t, &comm.AbortError{Cause: errEngine}, aborted)
}
