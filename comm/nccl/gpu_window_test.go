//go:build gpu

package nccl

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
)

// windowScene is a group with a lockstep pool whose blocks are in windows, where NCCL has those.
type windowScene struct {
	*rank
	comm             *comm.Comm
	pool             *alloc.Pool
	send, recv, both alloc.Block
}

func runWithWindows(t *testing.T, option comm.Option, play func(*windowScene)) {
	runPair(t, processes, func(r *rank) {
		pool, err := r.Mem.NewPool("lockstep", alloc.Lockstep())
		require.NoError(r, err)
		s := &windowScene{rank: r, comm: r.create(option), pool: pool}
		s.allocate()
		play(s)
	})
}

func (s *windowScene) allocate() {
	var errs [3]error
	s.send, errs[0] = s.pool.Alloc(chunk, s.Stream)
	s.recv, errs[1] = s.pool.Alloc(worldSize*chunk, s.Stream)
	s.both, errs[2] = s.pool.Alloc(worldSize*chunk, s.Stream)
	require.NoError(s, errors.Join(errs[:]...))
	made, err := s.comm.RegisterWindows(s.Context(), s.pool)
	require.NoError(s, err)
	assert.Equal(s, s.Shared && s.lib.Version() >= windowVersion, made, "NCCL has made windows")
	s.checkGather(s.send, s.recv, func() { s.gatherOnce(s.comm, s.send, s.recv) })
}

func (s *windowScene) expectResult(work *comm.Work, err error, b alloc.Block, shares ...byte) {
	require.NoError(s, err)
	got := make([]byte, b.Size())
	require.NoError(s, errors.Join(work.Before(s.Stream), s.Stream.Download(s.Context(), got, b)))
	for i, value := range shares {
		assert.Equal(s, int(chunk), bytes.Count(got[i*int(chunk):][:chunk], []byte{value}), "share %d", i)
	}
}

func TestGPUWindows(t *testing.T) {
	t.Run("kernels", func(t *testing.T) { runWithWindows(t, nil, (*windowScene).useAndRenew) })
	t.Run("copy_engines", func(t *testing.T) { runWithWindows(t, comm.CopyEngines(), (*windowScene).useAndRenew) })
}

func (s *windowScene) useAndRenew() {
	for range 2 {
		require.NoError(s, s.Stream.Fill(s.both, byte(1+s.Index)))
		work, err := s.comm.AllToAll(s.Context(), s.both, s.recv, s.Stream)
		s.expectResult(work, err, s.recv, 1, 2)
		s.reduceEqualValues()

		s.Free(s.send, s.recv, s.both)
		require.NoError(s, s.pool.EmptyCache())
		require.Zero(s, s.reserved())
		s.allocate()
	}
	s.closeAndCheck(s.comm)
}

// reduceEqualValues runs the reductions that leave equal values as they are, and a sum of zeros.
func (s *windowScene) reduceEqualValues() {
	for _, dataType := range []comm.DataType{comm.Float32, comm.BFloat16, comm.Float16, comm.Float64, comm.Int32} {
		for _, reduction := range []comm.Reduction{comm.Sum, comm.Average, comm.Max} {
			value := byte(0x3c)
			if reduction == comm.Sum {
				value = 0
			}
			require.NoError(s, errors.Join(s.Stream.Fill(s.both, value), s.Stream.Fill(s.recv, 1), s.Stream.Fill(s.send, 1)))
			work, err := s.comm.AllReduce(s.Context(), s.both, s.recv, dataType, reduction, s.Stream)
			s.expectResult(work, err, s.recv, value, value)
			work, err = s.comm.ReduceScatter(s.Context(), s.both, s.send, dataType, reduction, s.Stream)
			s.expectResult(work, err, s.send, value)
		}
	}
}

func TestGPUAbortWithWindows(t *testing.T) {
	runWithWindows(t, nil, func(s *windowScene) {
		if s.Barrier(); s.Index == 0 {
			work, err := s.comm.AllGather(s.Context(), s.send, s.recv, s.Stream)
			require.NoError(s, err)
			time.Sleep(hangTime)
			ctx, cancel := context.WithTimeout(s.Context(), 8*time.Second)
			defer cancel()
			require.NoError(s, s.comm.Abort(ctx))
			assert.ErrorIs(s, work.Wait(ctx), comm.ErrAborted)
		}
		s.Barrier()
		require.NoError(s, s.comm.Abort(s.Context()))
		if s.lib.CanRevoke() {
			assert.NotContains(s, s.NCCLLog(), leftover)
		}
		s.Free(s.send, s.recv, s.both)
		require.NoError(s, s.pool.EmptyCache())
		assert.Zero(s, s.reserved())
	})
}
