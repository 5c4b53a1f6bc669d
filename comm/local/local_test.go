package local

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/pagetest"
)

type rank struct {
	*segalloc.Memory
	comm *comm.Comm
}

func open(t *testing.T, backend segalloc.Backend, ordinal int) *segalloc.Memory {
	m, err := segalloc.Open(backend, ordinal)
	require.NoError(t, err)
	t.Cleanup(func() {
		_ = m.Hooks.Close(context.Background()) // it repeats failures that the test has caused
		assert.NoError(t, m.Close())
	})
	return m
}

func newRanks(t *testing.T, backend segalloc.Backend, n int) []rank {
	ranks, all := make([]rank, n), make([]*hooks.Hooks, n)
	for i := range ranks {
		ranks[i].Memory = open(t, backend, i)
		all[i] = ranks[i].Hooks
	}
	comms, err := New(t.Context(), all)
	require.NoError(t, err)
	for i, c := range comms {
		ranks[i].comm = c
	}
	return ranks
}

func together(ranks []rank, f func(rank) error) []error {
	errs := make([]error, len(ranks))
	var wg sync.WaitGroup
	for i, r := range ranks {
		wg.Go(func() { errs[i] = f(r) })
	}
	wg.Wait()
	return errs
}

func finish(w *comm.Work, err error) error {
	if err != nil {
		return err
	}
	return w.Wait(context.Background())
}

// gather all-gathers n bytes a rank in place, and returns the result.
func (r rank) gather(ctx context.Context, n device.Size, value byte) ([]byte, error) {
	recv, err := r.Alloc(n*device.Size(r.comm.Size()), nil)
	if err != nil {
		return nil, err
	}
	send, err := recv.Slice(n*device.Size(r.comm.Rank()), n)
	if err = errors.Join(err, r.DefaultStream().Fill(send, value)); err != nil {
		return nil, err
	}
	if err := finish(r.comm.AllGather(ctx, send, recv, nil)); err != nil {
		return nil, err
	}
	got := make([]byte, recv.Size())
	return got, errors.Join(r.DefaultStream().Download(ctx, got, recv), r.Free(recv))
}

func TestAllGatherWhileTheCacheIsEmptied(t *testing.T) {
	errs := together(newRanks(t, segalloc.Host, 3), func(r rank) error {
		for round := range byte(20) {
			n := 1 + 20000*int(round)
			got, err := r.gather(t.Context(), device.Size(n), round+byte(r.comm.Rank()))
			if err = errors.Join(err, r.EmptyCache()); err != nil {
				return err
			}
			for peer := range 3 {
				assert.Equal(t, n, bytes.Count(got[peer*n:][:n], []byte{round + byte(peer)}))
			}
		}
		return r.comm.Close(t.Context())
	})
	assert.NoError(t, errors.Join(errs...))
}

func TestItRunsWhereThereAreNoBytes(t *testing.T) {
	assert.NoError(t, errors.Join(together(newRanks(t, segalloc.Sim, 2), func(r rank) error {
		_, err := r.gather(t.Context(), 8, 1)
		return err
	})...))
}

func reduces[T number | uint16](t *testing.T, dataType comm.DataType, op comm.Reduction, in [][]T, want []T) {
	assert.NoError(t, errors.Join(together(newRanks(t, segalloc.Host, len(in)), func(r rank) error {
		data, encodeErr := binary.Append(nil, binary.NativeEndian, in[r.comm.Rank()])
		send, sendErr := r.Alloc(device.Size(len(data)), nil)
		recv, recvErr := r.Alloc(send.Size(), nil)
		uploadErr := r.DefaultStream().Upload(send, data)
		err := finish(r.comm.AllReduce(t.Context(), send, recv, dataType, op, nil))
		err = errors.Join(encodeErr, sendErr, recvErr, uploadErr, err, r.DefaultStream().Download(t.Context(), data, recv))
		got := make([]T, len(want))
		_, decodeErr := binary.Decode(data, binary.NativeEndian, got)
		assert.Equal(t, want, got, "%v of %v", op, dataType)
		return errors.Join(err, decodeErr)
	})...))
}

func TestAllReduce(t *testing.T) {
	reduces(t, comm.Int8, comm.Min, [][]int8{{-5, 7}, {3, -9}}, []int8{-5, -9})
	reduces(t, comm.Uint8, comm.Sum, [][]uint8{{200, 1}, {100, 2}}, []uint8{44, 3})
	reduces(t, comm.Int32, comm.Max, [][]int32{{-5, 7}, {3, -9}, {0, 8}}, []int32{3, 8})
	reduces(t, comm.Uint32, comm.Average, [][]uint32{{1}, {2}, {5}}, []uint32{2})
	reduces(t, comm.Int64, comm.Product, [][]int64{{1 << 33, -2}, {3, 9}}, []int64{3 << 33, -18})
	reduces(t, comm.Uint64, comm.Max, [][]uint64{{1 << 63}, {1}}, []uint64{1 << 63})
	reduces(t, comm.Float32, comm.Sum, [][]float32{{1.5, -2}, {4, 0.25}}, []float32{5.5, -1.75})
	reduces(t, comm.Float64, comm.Average, [][]float64{{1, 2}, {4, -2}}, []float64{2.5, 0})
	reduces(t, comm.Float16, comm.Sum, [][]uint16{{0x3c00}, {0x4000}}, []uint16{0x4200})  // 1 + 2
	reduces(t, comm.BFloat16, comm.Sum, [][]uint16{{0x3f80}, {0x4000}}, []uint16{0x4040}) // 1 + 2
}

// careless drops one kind of call, as faulty hooks would.
type careless struct {
	*engine
	skipRegister func(alloc.Segment) bool
}

func (c careless) Register(seg alloc.Segment) (hooks.Handle, error) {
	if c.skipRegister(seg) {
		return 0, nil
	}
	return c.engine.Register(seg)
}

func (careless) Deregister(hooks.Handle) error { return nil }

func TestItCatchesFaultyHooks(t *testing.T) {
	for name, c := range map[string]struct {
		skipRegister func(alloc.Segment) bool
		want         error
	}{
		"a missed registration":   {func(alloc.Segment) bool { return true }, ErrUnregistered},
		"a missed deregistration": {func(alloc.Segment) bool { return false }, ErrStale},
		"one of each":             {func(seg alloc.Segment) bool { return seg.ID == 2 }, ErrStale},
	} {
		t.Run(name, func(t *testing.T) {
			r := rank{Memory: open(t, segalloc.Sim, 0)}
			var err error
			r.comm, err = comm.Attach(t.Context(), r.Hooks, name, careless{newEngine(nil, newGroup("", 1), 0), c.skipRegister})
			require.NoError(t, err)
			if _, err = r.gather(t.Context(), 8, 1); err == nil {
				require.NoError(t, r.EmptyCache())
				_, err = r.gather(t.Context(), 8, 1) // a new segment at the same address
			}
			assert.ErrorIs(t, err, c.want)
		})
	}
}

func TestItRefusesABufferThatSpansAndIsMarkedRegistered(t *testing.T) {
	m, e := open(t, segalloc.Sim, 0), newEngine(nil, newGroup("", 1), 0)
	b := pagetest.Across(t, m.Allocator, pagetest.Spanning(t, m.Allocator, m.DefaultPool(), nil), 64)
	segments, err := m.SegmentsOf(b)
	require.NoError(t, err)
	for _, seg := range segments {
		_, err := e.Register(seg)
		require.NoError(t, err)
	}
	for registered, want := range map[bool]error{false: nil, true: ErrUnregistered} {
		buffer := comm.Buffer{Ptr: b.Ptr(), Size: b.Size(), Segment: segments[0], Registered: registered}
		tasks := []comm.Task{{Kind: comm.AllReduce, Send: buffer, Recv: buffer, Type: comm.Uint8}}
		e.group = newGroup("", 1) // A refusal fails the group.
		assert.ErrorIs(t, e.Launch(t.Context(), comm.Launch{Tasks: tasks, Stream: m.DefaultStream().Raw()}), want)
	}
}

func TestRanksThatDisagreeAllFail(t *testing.T) {
	for _, err := range together(newRanks(t, segalloc.Host, 2), func(r rank) error {
		_, err := r.gather(t.Context(), device.Size(8+r.comm.Rank()), 1)
		return err
	}) {
		assert.ErrorContains(t, err, "ranks disagree")
	}
}

func TestAbortFreesEveryRankThatWaitsForAMissingOne(t *testing.T) {
	ranks := newRanks(t, segalloc.Host, 3)
	registered := make(chan struct{})
	ranks[0].Hooks.Observe(func(e hooks.Event) {
		if !e.Deregister {
			close(registered)
		}
	})
	errs := together(ranks, func(r rank) error {
		if r.comm.Rank() == 2 {
			<-registered
			return ranks[0].comm.Abort(t.Context())
		}
		_, err := r.gather(t.Context(), 8, 1)
		return err
	})
	assert.ErrorIs(t, errs[0], comm.ErrAborted)
	assert.ErrorContains(t, errs[1], "rank 0 has aborted")
	assert.NoError(t, errs[2])
	assert.Empty(t, ranks[0].comm.Segments())
}

func TestNewUndoesItsWork(t *testing.T) {
	m, closed := open(t, segalloc.Sim, 0), open(t, segalloc.Sim, 1)
	_, err := m.Alloc(1, nil)
	require.NoError(t, errors.Join(err, closed.Close()))
	_, err = New(t.Context(), []*hooks.Hooks{m.Hooks, closed.Hooks})
	assert.ErrorIs(t, err, alloc.ErrClosed)
	assert.Equal(t, m.Hooks.Stats().Registrations, m.Hooks.Stats().Deregistrations)
	assert.Empty(t, m.Snapshot().Segments[0].Registered)
	for _, ranks := range [][]*hooks.Hooks{nil, {m.Hooks, nil}, {m.Hooks, m.Hooks.WithAllPools()}} {
		_, err = New(t.Context(), ranks)
		assert.ErrorIs(t, err, alloc.ErrInvalid)
	}
}
