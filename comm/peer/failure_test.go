package peer_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/peer"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
)

// impatient is a group whose timeout can be cut short once its buffer is mapped.
type impatient struct {
	*comm.Comm
	timeout atomic.Int64
}

func (g *impatient) Timeout() time.Duration { return time.Duration(g.timeout.Load()) }

// timingOut maps, and returns a function that has one rank's permutes time out.
func (w world) timingOut() (expire func(rank int)) {
	groups := make([]impatient, len(w))
	w.each(func(r *rank) {
		g := &groups[r.index]
		g.Comm = r.comm
		g.timeout.Store(int64(time.Minute))
		var err error
		r.buffer, err = peer.MapOver(r.t.Context(), g, r.recv)
		assert.NoError(r.t, err)
	})
	return func(rank int) { groups[rank].timeout.Store(int64(20 * time.Millisecond)) }
}

func outcome(t *testing.T) func(*peer.Work, error) error {
	return func(work *peer.Work, err error) error {
		if err != nil {
			return err
		}
		return work.Wait(t.Context())
	}
}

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

// check has rank first time out, and both ranks give the verdict.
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
		assert.Equal(t, peer.StuckError{Seq: 2, Pair: pair(0, 1), Stage: j.want}, *stuck)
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

func TestAnAbortFreesTheStreamsAndSpoilsTheBlock(t *testing.T) {
	w := newWorld(t, "a1 a2").mapped()
	release := hold(t, w[0].stream.Raw())
	works := w.permute(pair(0, 1))
	r := w[1]
	require.NoError(t, works[1].Before(r.stream))
	require.NoError(t, r.comm.Abort(t.Context()))
	require.NoError(t, r.stream.Synchronize(t.Context()), "the sender is still stuck")
	assert.ErrorIs(t, works[1].Wait(t.Context()), comm.ErrAborted)
	assert.Error(t, works[0].Wait(t.Context()))
	assert.ErrorIs(t, outcome(t)(r.permute(swap...)), comm.ErrAborted)

	assert.ErrorIs(t, r.buffer.Close(t.Context()), comm.ErrAborted)
	assert.Zero(t, r.gpu.mappings())
	require.NoError(t, errors.Join(r.Free(r.recv), r.EmptyCache()))
	next := r.alloc(size)
	assert.NotEqual(t, r.recv.Ptr(), next.Ptr())
	require.NoError(t, r.stream.Fill(next, 5))

	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	assert.ErrorIs(t, w[0].buffer.Close(ctx), alloc.ErrBusy)
	release()
	assert.NotErrorIs(t, w[0].buffer.Close(t.Context()), alloc.ErrBusy)
	assert.True(t, r.holds(next, 5), "the late copy went to the spoiled block")
}

func TestAfterAFailureACopyWaitsAWhileForItsReceiver(t *testing.T) {
	w := newWorld(t, "a1 a1")
	expire := w.timingOut()
	require.NoError(t, errors.Join(w[0].stream.Fill(w[0].send, 2), w[1].stream.Fill(w[1].recv, 1), w[1].stream.Synchronize(t.Context())))
	hold(t, w[1].stream.Raw())
	works := w.permute(pair(0, 1))
	require.NoError(t, works[0].Before(w[0].stream))
	recv, err := w[1].gpu.Bytes(w[1].recv.Ptr(), 1)
	require.NoError(t, err)

	start := time.Now()
	w[0].comm.Fail(errInjected)
	assert.ErrorIs(t, works[0].Wait(t.Context()), errInjected)
	time.Sleep(50 * time.Millisecond)
	if first := recv[0]; time.Since(start) < time.Second {
		assert.EqualValues(t, 1, first)
	}
	expire(0)
	assert.NoError(t, w[0].stream.Synchronize(t.Context()))
}

func TestTheWaitForAPeersHostCanBeCancelled(t *testing.T) {
	w := newWorld(t, "a1 a2").mapped()
	ctx, cancel := context.WithCancel(t.Context())
	w[0].buffer.DetectStuck(true)
	go func() {
		assert.Eventually(t, func() bool { return w[0].buffer.Verdict() != 0 }, time.Minute, time.Millisecond)
		cancel()
	}()
	_, err := w[0].buffer.Permute(ctx, w[0].send, w[0].recv, swap, nil)
	assert.ErrorIs(t, err, context.Canceled)
	assert.ErrorIs(t, w[0].comm.Err(), context.Canceled)
	assert.ErrorAs(t, outcome(t)(w[1].permute(swap...)), new(*comm.PeerError))
}

func TestRanksThatDisagreeOnASizeFail(t *testing.T) {
	w := newWorld(t, "a1 a2").mapped()
	w[1].recv, _ = w[1].recv.Slice(0, 8)
	w.each(func(r *rank) {
		err := outcome(t)(r.permute(pair(0, 1)))
		if r.index == 0 {
			assert.ErrorContains(t, err, "rank 1 expects 8 bytes, not 4096")
		} else {
			assert.ErrorAs(t, err, new(*comm.PeerError))
		}
	})
}

func TestRanksThatDisagreeOnPairsFail(t *testing.T) {
	w := newWorld(t, "a1 a2").mapped()
	require.NoError(t, outcome(t)(w[1].permute()))
	w.each(func(r *rank) {
		err := outcome(t)(r.permute(pair(0, 1)))
		if assert.Error(t, err); r.index == 0 {
			assert.ErrorContains(t, err, "different pairs")
		}
	})
}

func TestACrashedStreamFailsBothRanks(t *testing.T) {
	w := newWorld(t, "a1 a2").mapped()
	crash := make(chan error)
	require.NoError(t, w[0].stream.Raw().(*host.Stream).Launch(func() error { return <-crash }))
	works := w.permute(pair(0, 1))
	crash <- errInjected
	assert.ErrorIs(t, works[0].Wait(t.Context()), device.ErrFault)
	assert.ErrorAs(t, works[1].Wait(t.Context()), new(*comm.PeerError))
}

func TestACloseThatPeersNeverJoinEndsWithItsContext(t *testing.T) {
	w := newWorld(t, "a1 a2").mapped()
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	assert.ErrorIs(t, w[0].buffer.Close(ctx), context.DeadlineExceeded)
	assert.NotErrorIs(t, w[0].buffer.Close(t.Context()), alloc.ErrBusy)
	assert.Zero(t, w[0].gpu.mappings())
	assert.Error(t, w[1].buffer.Err())
}
