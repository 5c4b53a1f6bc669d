//go:build linux

package peer_test

import (
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/comm/peer"
	"github.com/segalloc/segalloc/device"
)

// jam is a way for a transfer from rank 0 to rank 1 to get stuck.
type jam struct {
	name   string
	absent int // a rank that does not call, or -1
	held   int // a rank whose stream hangs, or -1
	want   peer.Stage
}

var jams = []jam{
	{"the receiver never calls", 1, -1, peer.ReceiverNotReady},
	{"the sender never calls", 0, -1, peer.SenderNotStarted},
	{"the receiver's stream hangs", -1, 1, peer.ReceiverNotReady},
	{"the sender's stream hangs", -1, 0, peer.SenderNotStarted},
	{"the copy hangs", -1, -1, peer.CopyUnfinished},
}

// check has rank first time out, and both ranks give the diagnosis.
func (j jam) check(t *testing.T, w world, first int, hold func(device.Stream)) {
	expire := w.timingOut()
	w.checkPermute(swap...)
	if j.held >= 0 {
		hold(w[j.held].stream.Raw())
	} else if j.want == peer.CopyUnfinished {
		w[0].buffer.StallCopies(1, hold)
	}
	go func() {
		assert.Eventually(t, func() bool { return w[first].buffer.Verdict() == j.want }, 10*time.Second, time.Millisecond)
		expire(first)
	}()
	errs := make([]error, 2)
	w.each(func(r *rank) {
		if r.buffer.DetectStuck(true); r.index != j.absent {
			errs[r.index] = outcome(t)(r.permute(pair(0, 1)))
		}
	})
	if j.absent >= 0 {
		errs[j.absent] = w[j.absent].buffer.Err()
	}
	for rank, err := range errs {
		var stuck *peer.StuckError
		require.ErrorAs(t, err, &stuck)
		assert.Equal(t, peer.StuckError{Sequence: 2, Pair: pair(0, 1), Stage: j.want}, *stuck)
		assert.ErrorIs(t, err, comm.ErrTimeout)
		assert.Equal(t, rank != first, errors.As(err, new(*comm.PeerError)))
	}
}

func eachJam(t *testing.T, test func(t *testing.T, j jam, first int)) {
	for _, j := range jams {
		for first, who := range []string{"sender", "receiver"} {
			if first != j.absent {
				t.Run(j.name+" and the "+who+" times out", func(t *testing.T) { test(t, j, first) })
			}
		}
	}
}

func TestTheDetectorSaysWhereATransferIsStuck(t *testing.T) {
	eachJam(t, func(t *testing.T, j jam, first int) {
		j.check(t, newWorld(t, "a1 a1"), first, func(s device.Stream) { hold(t, s) })
	})
}

func TestWithoutTheSendersDetectorATimeoutHasNoVerdict(t *testing.T) {
	for name, receiverDetects := range map[string]bool{"nor the receiver's": false, "but the receiver's": true} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "a1 a1")
			expire := w.timingOut()
			w[1].buffer.DetectStuck(receiverDetects)
			w[0].buffer.StallCopies(1, func(s device.Stream) { hold(t, s) })
			works := w.permute(pair(0, 1))
			assert.Eventually(t, func() bool { return w[1].buffer.Verdict() == 0 }, time.Minute, time.Millisecond)
			expire(1)
			err := works[1].Wait(t.Context())
			assert.ErrorIs(t, err, comm.ErrTimeout)
			assert.NotErrorAs(t, err, new(*peer.StuckError))
			assert.Eventually(t, func() bool { return w[1].comm.Err() != nil }, time.Minute, time.Millisecond)
		})
	}
}

func TestAHungCopyIsInTheErrorAndTheDump(t *testing.T) {
	w := newWorld(t, "a1 a2")
	expire := w.timingOut()
	hold(t, w[1].stream.Raw())
	work := w.permute(pair(0, 1))[0]
	expire(0)
	const want = "permute 1, which copies to rank 1, has not ended"
	assert.ErrorContains(t, work.Wait(t.Context()), want)
	require.Eventually(t, func() bool { return w[0].comm.Err() != nil }, time.Minute, time.Millisecond)
	assert.Contains(t, fmt.Sprint(flight.Analyze(w[0].comm.Dump())), want)
}

// A collective that waits behind the permute has the same timeout, so either can be first.
func TestTheDetectorAlsoExplainsTheGroupsTimeout(t *testing.T) {
	for name, cause := range map[string]error{"a timeout": &comm.TimeoutError{}, "but no other failure": errInjected} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "a1 a1").mapped()
			r := w[0]
			r.buffer.DetectStuck(true)
			r.buffer.StallCopies(1, func(s device.Stream) { hold(t, s) })
			work := w.permute(pair(0, 1))[0]
			require.Eventually(t, func() bool { return r.buffer.Verdict() == peer.CopyUnfinished }, time.Minute, time.Millisecond)
			r.buffer.Age(r.comm.Timeout() * 6 / 10)
			require.NoError(t, r.buffer.Err())
			r.comm.Fail(cause)
			err := work.Wait(t.Context())
			assert.ErrorIs(t, err, cause)
			assert.ErrorContains(t, err, peer.CopyUnfinished.String())
			assert.Equal(t, errors.Is(cause, comm.ErrTimeout), errors.As(err, new(*peer.StuckError)))
		})
	}
}

// troubled is a group whose Err can be replaced.
type troubled struct {
	*comm.Comm
	err atomic.Pointer[func() error]
}

func (g *troubled) Err() error {
	if f := g.err.Load(); f != nil {
		return (*f)()
	}
	return g.Comm.Err()
}

func TestACopyThatAnAbortHasSetGoingIsNotBlamed(t *testing.T) {
	w := newWorld(t, "a1 a1")
	r, groups := w[0], []*troubled{{Comm: w[0].comm}, {Comm: w[1].comm}}
	w.each(func(r *rank) {
		var err error
		r.buffer, err = peer.MapOver(t.Context(), groups[r.index], r.recv)
		assert.NoError(t, err)
	})
	r.buffer.DetectStuck(true)
	r.buffer.StallCopies(1, func(s device.Stream) { hold(t, s) })
	revoke := hold(t, w[1].stream.Raw())
	work := w.permute(pair(0, 1))[0]
	r.buffer.Age(r.comm.Timeout() * 6 / 10)
	require.NoError(t, r.buffer.Err())
	groups[0].err.Store(new(func() error {
		revoke()
		assert.Eventually(t, func() bool { return r.buffer.Verdict() == peer.CopyUnfinished }, time.Minute, time.Millisecond)
		return comm.ErrTimeout
	}))
	var stuck *peer.StuckError
	require.ErrorAs(t, work.Wait(t.Context()), &stuck)
	assert.Equal(t, peer.ReceiverNotReady, stuck.Stage)
}
