//go:build linux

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
	fail    func(*comm.Comm, error)
}

func (g *impatient) Fail(err error) { g.fail(g.Comm, err) }

func (g *impatient) Timeout() time.Duration { return time.Duration(g.timeout.Load()) }

// timingOut maps, and returns a function that has one rank's permutes time out.
func (w world) timingOut() (expire func(rank int)) { return w.failingBy((*comm.Comm).Fail) }

// failingBy is timingOut, with fail in place of each group's Fail.
func (w world) failingBy(fail func(*comm.Comm, error)) (expire func(rank int)) {
	groups := make([]impatient, len(w))
	w.each(func(r *rank) {
		g := &groups[r.index]
		g.Comm, g.fail = r.comm, fail
		g.timeout.Store(int64(time.Minute))
		var err error
		r.buffer, err = peer.MapOver(r.t.Context(), g, r.recv, r.options...)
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

func TestAnAbortFreesTheStreamsAndTaintsTheBlock(t *testing.T) {
	w := newWorld(t, "a1 a2").mapped()
	release := hold(t, w[0].stream.Raw())
	works := w.permute(pair(0, 1))
	r := w[1]
	require.NoError(t, works[1].Before(r.stream))
	require.NoError(t, r.comm.Abort(t.Context()))
	require.ErrorIs(t, r.stream.Synchronize(t.Context()), comm.ErrAborted, "the sender is still stuck")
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
	assert.True(t, r.holds(next, 5), "the late copy went to the tainted block")
}

func TestAfterAFailureACopyWaitsAWhileForItsReceiver(t *testing.T) {
	peer.WaitForNoticeWithoutLimit(t)
	w := newWorld(t, "a1 a1")
	expire := w.timingOut()
	require.NoError(t, errors.Join(w[0].stream.Fill(w[0].send, 2), w[1].stream.Fill(w[1].recv, 1), w[1].stream.Synchronize(t.Context())))
	hold(t, w[1].stream.Raw())
	works := w.permute(pair(0, 1))
	require.NoError(t, works[0].Before(w[0].stream))
	recv, err := w[1].comm.Allocator().Bytes(w[1].recv)
	require.NoError(t, err)

	w[0].comm.Fail(errInjected)
	assert.ErrorIs(t, works[0].Wait(t.Context()), errInjected)
	time.Sleep(50 * time.Millisecond)
	assert.EqualValues(t, 1, recv[0])
	expire(0)
	assert.ErrorIs(t, w[0].stream.Synchronize(t.Context()), errInjected)
}

func TestAStreamThatACopyHasOvertakenReportsTheFailure(t *testing.T) {
	w := newWorld(t, "a1 a2").mapped()
	sender, receiver := w[0], w[1]
	saved := receiver.alloc(size)
	require.NoError(t, errors.Join(sender.stream.Fill(sender.send, 2), receiver.stream.Fill(receiver.recv, 1), receiver.stream.Synchronize(t.Context())))
	release := hold(t, receiver.stream.Raw())
	require.NoError(t, receiver.stream.Copy(saved, receiver.recv))
	require.NoError(t, w.permute(pair(0, 1))[0].Before(sender.stream))

	sender.comm.Fail(errInjected)
	require.ErrorIs(t, sender.stream.Synchronize(t.Context()), errInjected, "the copy has run")
	release()
	assert.ErrorContains(t, receiver.stream.Synchronize(t.Context()), "work that has failed")
	receiver.stream.ClearFailure()
	assert.True(t, receiver.holds(saved, 2), "its earlier work did read the wrong bytes")
}

func TestAStreamThatWasReadyInTimeKeepsItsResults(t *testing.T) {
	w := newWorld(t, "a1 a2").mapped()
	release := hold(t, w[0].stream.Raw())
	w.permute(pair(0, 1))
	w.permute(pair(0, 1))
	require.NoError(t, w[1].stream.Synchronize(t.Context()), "it does not wait for the permutes")
	w[0].comm.Fail(errInjected)
	release()
	assert.Error(t, w[0].buffer.Close(t.Context()))
	assert.NoError(t, w[1].stream.Synchronize(t.Context()))
}

func TestWhatAFreedStreamPassesOnIsNoSuccess(t *testing.T) {
	for name, places := range map[string]string{"on the machine": "a1 a2 a3", "beyond it": "a1 a2 b1"} {
		t.Run(name, func(t *testing.T) {
			const lag = 50 * time.Millisecond
			peer.WaitForNoticeWithoutLimit(t)
			w := newWorld(t, places)
			expire := w.failingBy(func(c *comm.Comm, err error) {
				if c.Rank() == 1 { // its word is slow to travel
					time.AfterFunc(lag, func() { c.Fail(err) })
					return
				}
				time.Sleep(lag) // they are slow to notice
				c.Fail(err)
			})
			hold(t, w[0].stream.Raw())
			require.NoError(t, w.permute(pair(0, 1))[1].Before(w[1].stream))
			_, err := w[1].comm.Batch(t.Context(), w[1].stream, comm.Op{Kind: comm.Send, Send: w[1].recv, Peer: 2})
			require.NoError(t, err)
			got, err := w[2].comm.Batch(t.Context(), w[2].stream, comm.Op{Kind: comm.Recv, Recv: w[2].send, Peer: 1})
			require.NoError(t, err)
			expire(1)
			assert.ErrorIs(t, got.Wait(t.Context()), comm.ErrAborted)
			assert.ErrorIs(t, w[1].stream.Synchronize(t.Context()), comm.ErrTimeout)
		})
	}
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

func TestACrashedStreamIsNoticedWithoutAPoll(t *testing.T) {
	w := newWorld(t, "a1 a2").mapped()
	crash := make(chan error)
	require.NoError(t, w[0].stream.Raw().(*host.Stream).Launch(func() error { return <-crash }))
	w.permute(pair(0, 1))
	crash <- errInjected
	<-w[1].comm.Done()
	assert.ErrorIs(t, w[0].buffer.Err(), device.ErrFault)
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

// undying is a group whose abort never ends, as when it waits for the device.
type undying struct{ *comm.Comm }

func (undying) Done() <-chan struct{} { return nil }

func TestRanksThatShareCountersNeedNotWaitForTheAbort(t *testing.T) {
	w := newWorld(t, "a1 a1 a2")
	w.each(func(r *rank) {
		var err error
		r.buffer, err = peer.MapOver(t.Context(), undying{r.comm}, r.recv, r.options...)
		assert.NoError(t, err)
	})
	assert.False(t, w[0].buffer.AllHaveFailed())
	w[0].comm.Fail(errInjected)
	assert.Eventually(t, w[0].buffer.AllHaveFailed, 10*time.Second, time.Millisecond)
}
