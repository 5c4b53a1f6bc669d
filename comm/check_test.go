package comm_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
)

func TestWhatIsWellFormed(t *testing.T) {
	s := newStage(t)
	a, whole := s.attach(newFakeEngine(1, 3)), s.block(1024)
	pinned, err := s.HostPool().Alloc(8, nil)
	require.NoError(t, err)
	freed := s.block(8)
	require.NoError(t, s.Free(freed))
	at := func(offset, n device.Size) alloc.Block {
		b, err := whole.Slice(offset, n)
		require.NoError(t, err)
		return b
	}
	type batch = []comm.Op
	op := func(kind comm.Kind, send, recv alloc.Block, peer int, pairs ...comm.Pair) comm.Op {
		return comm.Op{Kind: kind, Send: send, Recv: recv, Type: comm.Int32, Peer: peer, Pairs: pairs}
	}
	one := func(kind comm.Kind, send, recv alloc.Block, peer int, pairs ...comm.Pair) batch {
		return batch{op(kind, send, recv, peer, pairs...)}
	}
	x, y, three, other := at(0, 8), at(8, 8), at(0, 24), at(512, 24) // y is this rank's slice of three
	reduces := func(t comm.DataType, r comm.Reduction, scale float64) batch {
		return batch{{Kind: comm.AllReduce, Send: x, Recv: x, Type: t, Reduction: r, Scale: scale}}
	}
	scaled := func(t comm.DataType, scale float64) batch { return reduces(t, comm.ScaledSum, scale) }
	send := func(b alloc.Block, to int) comm.Op { return op(comm.Send, b, freed, to) }
	recv := func(b alloc.Block, from int) comm.Op { return op(comm.Recv, freed, b, from) }
	pair := func(from, to int) comm.Pair { return comm.Pair{From: from, To: to} }

	for i, c := range []struct {
		ops     batch
		mistake string
	}{
		{one(0, x, x, 0), "unknown operation"},
		{one(comm.Recv+1, x, x, 0), "unknown operation"},
		{one(comm.AllReduce, pinned, pinned, 0), "host memory"},
		{one(comm.AllReduce, x, y, 99), ""},
		{one(comm.AllReduce, x, at(8, 12), 0), "needs 8 to receive into, not 12"},
		{one(comm.AllReduce, alloc.Block{}, x, 0), "needs 0 to receive into"},
		{one(comm.AllReduce, x, at(4, 8), 0), "overlap"},
		{one(comm.AllReduce, at(0, 6), at(0, 6), 0), "4-byte element"},
		{one(comm.AllReduce, x, at(10, 8), 0), "4-byte element"},

		{one(comm.AllGather, y, three, 0), ""},
		{one(comm.AllGather, x, three, 0), "in place, rank 1's share"},
		{one(comm.AllGather, x, at(512, 16), 0), "needs 24"},
		{one(comm.ReduceScatter, three, y, 0), ""},
		{one(comm.ReduceScatter, three, at(16, 8), 0), "in place, rank 1's share"},
		{one(comm.ReduceScatter, at(512, 16), x, 0), "do not divide among 3"},
		{one(comm.ReduceScatter, at(512, 18), at(0, 6), 0), "4-byte element"},

		{one(comm.Broadcast, freed, x, 0), ""},
		{one(comm.Broadcast, alloc.Block{}, x, 1), ""},
		{one(comm.Broadcast, y, x, 1), ""},
		{one(comm.Broadcast, other, x, 1), "needs 24"},
		{one(comm.Broadcast, x, x, 3), "no rank 3"},
		{one(comm.Reduce, x, freed, 0), ""},
		{one(comm.Reduce, x, alloc.Block{}, 1), "needs 8"},
		{one(comm.Reduce, x, x, -1), "no rank -1"},
		{one(comm.Gather, x, freed, 2), ""},
		{one(comm.Gather, y, three, 1), ""},
		{one(comm.Gather, x, three, 1), "in place"},
		{one(comm.Scatter, freed, x, 2), ""},
		{one(comm.Scatter, three, y, 1), ""},
		{one(comm.Scatter, three, x, 1), "in place"},

		{one(comm.AllToAll, three, other, 0), ""},
		{one(comm.AllToAll, three, three, 0), "cannot work in place"},
		{one(comm.Permute, freed, x, 0, pair(0, 1)), ""},
		{one(comm.Permute, x, x, 0, pair(1, 0)), "cannot work in place"},
		{one(comm.Permute, x, y, 0, pair(0, 1), pair(0, 2)), "rank 0 sends twice"},
		{one(comm.Permute, x, y, 0, pair(0, 2), pair(1, 2)), "rank 2 receives twice"},
		{one(comm.Permute, x, y, 0, pair(0, 3)), "outside 3 ranks"},

		{reduces(comm.Bool, comm.Sum, 0), ""},
		{reduces(comm.Bool, comm.Average, 0), "bool has no average"},
		{reduces(comm.Float8E5M2+1, comm.Sum, 0), "unknown data type"},
		{reduces(comm.Int8, comm.ScaledSum+1, 0), "unknown reduction"},
		{scaled(comm.Bool, 1), "bool has no scaled sum"},
		{scaled(comm.Int8, -128), ""},
		{scaled(comm.Int8, 128), "does not fit"},
		{scaled(comm.Uint8, 255), ""},
		{scaled(comm.Uint8, -1), "does not fit"},
		{scaled(comm.Int64, 1<<63), "does not fit"},
		{scaled(comm.Int32, 0.5), "does not fit"},
		{scaled(comm.Int32, math.NaN()), "does not fit"},
		{scaled(comm.Float32, 0.5), ""},
		{scaled(comm.Float32, math.Inf(1)), "does not fit"},

		{batch{send(x, 3)}, "no rank 3"},
		{batch{send(x, 1)}, "to itself"},
		{batch{send(x, 1), recv(other, 1)}, "to itself"},
		{batch{recv(y, 1), send(x, 1)}, ""},
		{batch{send(three, 0), send(y, 2)}, ""},
		{batch{recv(x, 0), recv(y, 2)}, ""},
		{batch{recv(x, 0), recv(at(4, 8), 2)}, "one writes it"},
		{batch{recv(three, 0), send(y, 2)}, "one writes it"},
		{batch{send(three, 0), send(at(4, 4), 0), recv(at(16, 4), 2)}, "one writes it"},
		{batch{op(comm.AllGather, y, three, 0), send(x, 0)}, "one writes it"},
		{batch{op(comm.AllGather, y, three, 0), send(other, 0), {Kind: comm.Barrier}}, ""},
		// Round a ring, each send would meet the all-to-all's receive.
		{batch{send(at(64, 8), 2), op(comm.AllToAll, three, other, 0), recv(at(72, 8), 0)}, "cannot share a batch"},
		{batch{op(comm.Gather, x, freed, 0), send(y, 0)}, "cannot share a batch"},
		{batch{op(comm.Gather, x, freed, 0), op(comm.Scatter, freed, y, 0)}, ""},
	} {
		before := a.Sequence()
		_, err := a.Batch(t.Context(), nil, c.ops...)
		if c.mistake == "" {
			assert.NoError(t, err, "row %d", i)
			continue
		}
		assert.ErrorIs(t, err, alloc.ErrInvalid, "row %d", i)
		assert.ErrorContains(t, err, c.mistake, "row %d", i)
		assert.Equal(t, before, a.Sequence(), "row %d", i)
	}
	assert.ErrorContains(t, second(a.AllReduce(t.Context(), x, x, comm.Int8, comm.ScaledSum, nil)), "needs Op.Scale")
	assert.NoError(t, a.Err())
}

func TestBadOptionsEndTheEngine(t *testing.T) {
	s := newStage(t)
	for i, option := range []comm.Option{
		comm.WithTimeout(0), comm.WithMembers(), comm.WithMembers(0), comm.WithMembers(1, 1), comm.WithMembers(-1, 0),
	} {
		p := newFakeEngine(0, 2)
		assert.ErrorIs(t, second(comm.Attach(t.Context(), s.Hooks, "test", p, option)), alloc.ErrInvalid, i)
		assert.True(t, p.destroyed, i)
	}
}
