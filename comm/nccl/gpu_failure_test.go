//go:build gpu

package nccl

import (
	"context"
	"os"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/internal/gputest"
)

// stopPeer is called by rank 0. It returns once the signal has reached all of the peer's threads.
func (r *rank) stopPeer(pid int) (resume func()) {
	require.NoError(r, syscall.Kill(pid, syscall.SIGSTOP))
	time.Sleep(50 * time.Millisecond)
	return func() { assert.NoError(r, syscall.Kill(pid, syscall.SIGCONT)) }
}

func (r *rank) peerPID() int {
	pid, err := strconv.Atoi(string(r.swap([]byte(strconv.Itoa(os.Getpid())))))
	require.NoError(r, err)
	return pid
}

// Rank 1 is stopped while it waits for an all-gather, and rank 0 aborts without having joined it. The ranks have no link of the application's.
func TestGPUAStoppedPeerSeesNoResultAfterAnAbort(t *testing.T) {
	for name, apart := range map[string]bool{"one_machine": false, "two_machines": true} {
		t.Run(name, func(t *testing.T) {
			runJob(t, gputest.Job{Layout: processes, Apart: apart}, func(r *rank) {
				c, send, recv, peer := r.create(), r.Alloc(chunk), r.Alloc(worldSize*chunk), r.peerPID()
				r.gather(c, send, recv, "a group that works")
				if r.Barrier(); r.Index == 0 {
					r.Fetch("launched")
					resume := r.stopPeer(peer)
					defer resume()
					start := time.Now()
					require.NoError(r, c.Abort(r.Context()))
					r.Note("the abort took %v", time.Since(start).Round(time.Millisecond))
					return
				}
				work, err := c.AllGather(r.Context(), send, recv, r.Stream)
				require.NoError(r, err)
				require.NoError(r, work.Before(r.Stream))
				r.Post("launched", nil)
				assert.ErrorIs(r, r.Stream.Download(r.Context(), make([]byte, 8), recv), comm.ErrAborted)
				require.NoError(r, c.Abort(r.Context()))
				assert.NoError(r, r.Stream.Synchronize(r.Context()), "the program has dealt with it")
			})
		})
	}
}

func TestGPUBlocksOfFailedWorkComeBackWhenThePeerHasStopped(t *testing.T) {
	runPair(t, processes, func(r *rank) {
		if !r.Shared {
			r.Note("the ranks pose as machines, so neither can write to the other's memory after an abort")
			return
		}
		c, peer := r.create(), r.peerPID()
		small := r.Alloc(chunk / 32)
		r.Alloc(small.Size())                                                              // It keeps the segment from being released.
		work, err := c.AllReduce(r.Context(), small, small, comm.Int8, comm.Sum, r.Stream) // NCCL connects at the first, which would block.
		require.NoError(r, err)
		require.NoError(r, work.Wait(r.Context()))
		if r.Barrier(); r.Index == 1 {
			r.Fetch("refused")
			require.NoError(r, c.Abort(r.Context()))
			r.Post("stopped", nil)
			return
		}
		resume := r.stopPeer(peer)
		_, err = c.AllReduce(r.Context(), small, small, comm.Int8, comm.Sum, r.Stream)
		require.NoError(r, err)
		require.NoError(r, c.Abort(r.Context()))
		r.Free(small)
		require.NoError(r, r.Mem.SetLimit(r.reserved()))
		_, err = r.Mem.Alloc(small.Size(), r.Stream)
		assert.ErrorIs(r, err, alloc.ErrOutOfMemory)
		assert.ErrorContains(r, err, "failed work")
		resume()
		r.Post("refused", nil)
		r.Fetch("stopped")
		assert.Equal(r, small.Ptr(), r.Alloc(small.Size()).Ptr())
	})
}

// Without its support for host memory, NCCL's revoke waits for a peer that is stopped. That must hold up neither the caller nor another group.
func TestGPUARevokeThatWaitsForAStoppedPeer(t *testing.T) {
	runJob(t, gputest.Job{Layout: processes, Env: []string{"NCCL_CUMEM_HOST_ENABLE=0"}}, func(r *rank) {
		c, send, recv, peer := r.create(), r.Alloc(chunk), r.Alloc(worldSize*chunk), r.peerPID()
		r.gather(c, send, recv, "a group that works")
		if r.Barrier(); r.Index == 0 {
			resume := r.stopPeer(peer)
			_, err := c.AllGather(r.Context(), send, recv, r.Stream)
			require.NoError(r, err)
			ctx, cancel := context.WithTimeout(r.Context(), 3*time.Second)
			defer cancel()
			r.Note("the abort has returned %v", c.Abort(ctx))

			id, err := r.lib.NewUniqueID()
			require.NoError(r, err)
			alone, err := r.lib.Create(r.Context(), r.Mem.Hooks, id, 0, 1)
			require.NoError(r, err)
			require.NoError(r, alone.Barrier(r.Context(), r.Stream))
			require.NoError(r, alone.Close(r.Context()))
			resume()
		}
		r.Barrier()
		require.NoError(r, c.Abort(r.Context()))
		assert.Empty(r, c.Segments())
	})
}
