//go:build gpu

package nccl

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/poll"
)

const (
	abortTrials = 10
	hangTime    = 300 * time.Millisecond // a collective that has not ended by then is hung
)

// churn keeps one goroutine allocating and freeing, and another emptying the cache.
type churn struct {
	pairs atomic.Int64
	stop  func()
}

func (r *rank) startChurn() *churn {
	s, err := r.Mem.NewStream()
	require.NoError(r, err)
	ctx, cancel := context.WithCancel(r.Context())
	var wg sync.WaitGroup
	c := &churn{stop: func() { cancel(); wg.Wait() }}
	r.Cleanup(c.stop)
	wg.Go(func() {
		random := rand.New(rand.NewPCG(1, uint64(r.Index)))
		for ctx.Err() == nil {
			b, err := r.Mem.Alloc(1+device.Size(random.Int64N(int64(64*device.MiB))), s)
			if !assert.NoError(r, err) || !assert.NoError(r, r.Mem.Free(b)) {
				return
			}
			c.pairs.Add(1)
			time.Sleep(200 * time.Microsecond)
		}
	})
	wg.Go(func() {
		for ctx.Err() == nil && assert.NoError(r, r.Mem.EmptyCache()) {
			time.Sleep(5 * time.Millisecond)
		}
	})
	return c
}

// abortScene is two ranks with registrations in use, and allocation going on.
type abortScene struct {
	*rank
	comm              *comm.Comm
	send, recv, spare alloc.Block
	churn             *churn
}

func eachAbortTrial(t *testing.T, play func(s *abortScene, trial int)) {
	for trial := range abortTrials {
		t.Run(fmt.Sprint("trial", trial), func(t *testing.T) {
			if testing.Short() && trial >= 3 {
				t.Skip("-short")
			}
			t.Parallel()
			runPair(t, processes, func(r *rank) {
				s := &abortScene{rank: r, comm: r.create(), send: r.Alloc(chunk)}
				s.recv, s.spare = s.receiveBlock(), s.receiveBlock()
				r.gather(s.comm, s.send, s.recv, "the buffer that will hang")
				r.gather(s.comm, s.send, s.spare, "the spare buffer")
				s.churn = r.startChurn()
				play(s, trial)
				s.checkAftermath()
			})
		})
	}
}

// receiveBlock returns a block for an all-gather's result. It spans pages if the group takes spans.
func (s *abortScene) receiveBlock() alloc.Block {
	if s.comm.TakesSpans() {
		return s.spanning(worldSize * chunk)
	}
	return s.Alloc(worldSize * chunk)
}

// launch starts an all-gather, and returns a channel for its outcome.
func (s *abortScene) launch(recv alloc.Block) <-chan error {
	outcome := make(chan error, 1)
	go func() {
		work, err := s.comm.AllGather(context.Background(), s.send, recv, s.Stream)
		if err == nil {
			err = work.Wait(context.Background())
		}
		outcome <- err
	}()
	return outcome
}

// abortHung checks that an operation hangs while allocation goes on, and that Abort ends it.
func (s *abortScene) abortHung(outcome <-chan error) {
	select {
	case err := <-outcome:
		require.FailNow(s, "the all-gather ended without its peer", "%v", err)
	case <-time.After(hangTime):
	}
	before := s.churn.pairs.Load()
	require.NoError(s, poll.For(10*time.Second, func() (bool, error) { return s.churn.pairs.Load() >= before+50, nil }), "allocation goes on during the hang")
	s.Post("aborting", nil)
	start := time.Now()
	require.NoError(s, s.comm.Abort(s.Context()))
	s.Note("abort took %v; %d allocations since the hang", time.Since(start).Round(time.Millisecond), s.churn.pairs.Load()-before)
	assert.ErrorIs(s, <-outcome, comm.ErrAborted)
	s.Post("aborted", nil)
}

func (s *abortScene) checkAftermath() {
	s.churn.stop()
	assert.Empty(s, s.comm.Segments())
	if s.lib.CanRevoke() {
		stats := s.Mem.Hooks.Stats()
		assert.Equal(s, stats.Registrations, stats.Deregistrations)
		assert.NotContains(s, s.NCCLLog(), leftover)
	}
	b, got := s.Alloc(4), make([]byte, 4)
	require.NoError(s, s.Stream.Fill(b, 9), "the GPU has not faulted")
	require.NoError(s, s.Stream.Download(s.Context(), got, b))
	assert.Equal(s, []byte{9, 9, 9, 9}, got)
	s.Free(b, s.send, s.recv, s.spare)
	require.NoError(s, s.Mem.EmptyCache())
	assert.Zero(s, s.Mem.Stats().ReservedBytes.All.Current)
}

func TestGPUAbortWithALatePeer(t *testing.T) {
	eachAbortTrial(t, func(s *abortScene, trial int) {
		s.Barrier()
		if s.Index == 0 {
			s.abortHung(s.launch(s.recv))
			return
		}
		// The peer launches during the abort, or after it.
		if s.Fetch([]string{"aborting", "aborted"}[trial%2]); trial%2 == 0 {
			time.Sleep(time.Duration(trial+2) * 60 * time.Millisecond)
		}
		outcome := s.launch(s.recv)
		time.Sleep(hangTime)
		require.NoError(s, s.comm.Abort(s.Context()))
		assert.ErrorIs(s, <-outcome, comm.ErrAborted)
	})
}

// NCCL's revoke waits for the other ranks in the process, however they end.
func TestGPUAbortAmongThreads(t *testing.T) {
	runPair(t, threads, func(r *rank) {
		send, recv := r.Alloc(chunk), r.Alloc(worldSize*chunk)
		for _, peerCloses := range []bool{false, true} {
			s := &abortScene{rank: r, comm: r.create(), send: send, churn: r.startChurn()}
			r.gather(s.comm, send, recv, "the buffer that will hang")
			if r.Barrier(); r.Index == 1 && peerCloses {
				require.NoError(r, s.comm.Close(r.Context()))
			}
			if r.Barrier(); r.Index == 0 {
				s.abortHung(s.launch(recv))
			}
			r.Barrier()
			require.NoError(r, s.comm.Abort(r.Context()))
			s.churn.stop()
			assert.Empty(r, s.comm.Segments())
		}
		assert.NotContains(r, r.NCCLLog(), leftover)
	})
}

func TestGPUAbortWithAStoppedPeer(t *testing.T) {
	eachAbortTrial(t, func(s *abortScene, trial int) {
		peer := s.peerPID()
		if s.Index == 1 {
			s.Fetch("aborted")
			require.NoError(s, s.comm.Abort(s.Context()))
			return
		}
		defer s.stopPeer(peer)()
		switch trial % 3 {
		case 0: // the kernel hangs
			s.abortHung(s.launch(s.recv))
		case 1: // the launch itself blocks, to set up a new registration with the peer
			fresh := s.receiveBlock()
			s.abortHung(s.launch(fresh))
			s.Free(fresh)
		case 2: // a deregistration blocks on the peer, and the launch waits behind it
			s.Free(s.spare)
			s.spare = alloc.Block{}
			time.Sleep(hangTime)
			s.abortHung(s.launch(s.recv))
		}
	})
}
