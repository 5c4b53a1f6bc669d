//go:build linux

package peer_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/peer"
)

// second maps another block on each rank, and returns both ranks' old and new buffers.
func (w world) second() (buffers [2][2]*peer.Buffer, blocks [2][2]alloc.Block) {
	for i, r := range w {
		buffers[i][0], blocks[i][0] = r.buffer, r.recv
		r.recv = r.alloc(size)
	}
	for i, r := range w.mapped() {
		buffers[i][1], blocks[i][1] = r.buffer, r.recv
	}
	return buffers, blocks
}

func TestRanksThatCloseDifferentBuffersFail(t *testing.T) {
	w := newWorld(t, "a1 a2").mapped()
	buffers, blocks := w.second()
	errs := make([]error, 2)
	w.each(func(r *rank) { errs[r.index] = buffers[r.index][r.index].Close(t.Context()) })
	assert.ErrorContains(t, errors.Join(errs...), "is in another call")
	for i, r := range w {
		require.NoError(t, errors.Join(r.Free(blocks[i][i]), r.EmptyCache()))
		assert.NotEqual(t, blocks[i][i].Ptr(), r.alloc(size).Ptr(), "the other rank has it open")
	}
	w.each(func(r *rank) { assert.Error(t, buffers[r.index][1-r.index].Close(t.Context())) })
}

func TestAMapThatMeetsAnotherExchangeFails(t *testing.T) {
	w := newWorld(t, "a1 a2")
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
	defer cancel()
	w.each(func(r *rank) {
		if r.index == 1 {
			_, _ = r.comm.Exchange(ctx, []byte("{}")) // rank 0 may abort before it returns
			return
		}
		_, err := peer.Map(ctx, r.comm, r.recv, r.options...)
		assert.ErrorContains(t, err, "rank 1 is in another call")
		assert.Error(t, r.comm.Err())
	})
}

func TestRanksThatPermuteDifferentBuffersTimeOut(t *testing.T) {
	w := newWorld(t, "a1 a2")
	expire := w.timingOut()
	buffers, blocks := w.second()
	expire(0)
	w.each(func(r *rank) {
		_, err := buffers[r.index][r.index].Permute(t.Context(), r.send, blocks[r.index][r.index], swap, r.stream)
		if assert.Error(t, err); r.index == 0 {
			assert.ErrorIs(t, err, comm.ErrTimeout)
		}
		assert.NotErrorIs(t, buffers[r.index][0].Close(t.Context()), alloc.ErrBusy)
	})
}

// watchedContext says when a call first waits on it.
type watchedContext struct {
	context.Context
	waiting func()
}

func (c watchedContext) Done() <-chan struct{} { c.waiting(); return c.Context.Done() }

// It would move the target of a copy that the sender is about to make.
func TestAPermuteThatQueuedBehindAFailureEnqueuesNothing(t *testing.T) {
	w := newWorld(t, "a1 a2").mapped()
	r, pairs := w[1], []comm.Pair{pair(0, 1)}
	signals := r.buffer.Signals()
	r.buffer.DetectStuck(true)
	ctx, cancel := context.WithCancel(t.Context())
	first := make(chan error)
	go func() { first <- outcome(t)(r.buffer.Permute(ctx, r.send, r.recv, pairs, r.stream)) }()
	require.Eventually(t, func() bool { return r.buffer.Verdict() == peer.SenderNotStarted }, time.Minute, time.Millisecond)

	_, err := r.buffer.Permute(watchedContext{t.Context(), cancel}, r.send, r.recv, pairs, r.stream)
	assert.ErrorIs(t, err, context.Canceled)
	assert.ErrorIs(t, <-first, context.Canceled)
	assert.Equal(t, 2, *signals, "the first one's ready and finished")
}
