package commtest

import (
	"bytes"
	"errors"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
)

func barrier(f fixture) {
	const delay = 50 * time.Millisecond
	start := time.Now() // before the last rank leaves the first barrier
	require.NoError(f, f.c.Barrier(f.ctx, f.s))
	if f.rank == f.size-1 {
		time.Sleep(delay)
	}
	require.NoError(f, f.c.Barrier(f.ctx, f.s))
	assert.GreaterOrEqual(f, time.Since(start), delay)
}

func exchange(f fixture) {
	for _, step := range []int{0, 7, 600_000} { // the last takes several rounds
		all, err := f.c.Exchange(f.ctx, pattern(f.rank%3*step, f.rank))
		require.NoError(f, err)
		require.Len(f, all, f.size)
		for rank, data := range all {
			assert.True(f, bytes.Equal(pattern(rank%3*step, rank), data), "from rank %d", rank)
		}
	}
}

// mistakes are made by one rank alone. If any were sent, the collective after them would hang or be wrong.
func mistakes(f fixture) {
	small, large := f.block(8), f.block(8*f.size+8)
	before := f.c.Sequence()
	if f.rank == 0 {
		for i, op := range []comm.Op{
			{Kind: comm.AllReduce, Send: small, Recv: small, Type: comm.Bool, Reduction: comm.Average},
			{Kind: comm.AllReduce, Send: small, Recv: large, Type: comm.Int32},
			{Kind: comm.AllGather, Send: small, Recv: large},
			{Kind: comm.ReduceScatter, Send: large, Recv: small, Type: comm.Int32},
			{Kind: comm.Broadcast, Recv: small, Peer: f.size},
			{Kind: comm.Reduce, Send: small, Recv: large, Type: comm.Int32},
			{Kind: comm.Gather, Send: small, Recv: large},
			{Kind: comm.Scatter, Send: large, Recv: small},
			{Kind: comm.AllToAll, Send: small, Recv: large},
			{Kind: comm.Permute, Send: small, Recv: large, Pairs: []comm.Pair{{}}},
			{Kind: comm.Send, Send: small},
		} {
			_, err := f.c.Batch(f.ctx, f.s, comm.Op{Kind: comm.Barrier}, op)
			assert.ErrorIs(f, err, alloc.ErrInvalid, "mistake %d", i)
		}
	}
	assert.Equal(f, before, f.c.Sequence())
	f.sums()
}

// sums checks that the group works, and has the members that it says.
func (f fixture) sums() {
	b, want := f.holding([]byte{byte(1 + f.c.Members()[f.rank])}), 0
	for _, member := range f.c.Members() {
		want += 1 + member
	}
	f.finish(f.c.AllReduce(f.ctx, b, b, comm.Uint8, comm.Sum, f.s))
	f.expect(b, []byte{byte(want)})
}

// chain never waits on the host. Each input is freed at once, and the next block, which
// would take its place, is overwritten while the collective may not have begun.
func chain(f fixture) {
	const links = 12
	n := device.Size(f.large())
	results := f.block(links * int(n))
	for i := range links {
		in, inErr := f.mem.Alloc(n, f.s)
		out, outErr := f.mem.Alloc(n, f.s)
		require.NoError(f, errors.Join(inErr, outErr, f.s.Fill(in, byte(i+f.rank))))
		w, err := f.c.AllReduce(f.ctx, in, out, comm.Uint8, comm.Max, f.s)
		require.NoError(f, errors.Join(err, f.mem.Free(in)))
		next, err := f.mem.Alloc(n, f.s)
		require.NoError(f, errors.Join(err, f.s.Fill(next, stale), f.mem.Free(next),
			w.Before(f.s), f.s.Copy(f.slice(results, i, int(n)), out), f.mem.Free(out)))
	}
	for i := range links {
		f.expect(f.slice(results, i, int(n)), bytes.Repeat([]byte{byte(i + f.size - 1)}, int(n)), i)
	}
}

func poolsThatAreNotTaken(f fixture) {
	p, err := f.mem.NewPool(f.Name(), alloc.ByInvitation())
	require.NoError(f, err)
	n := f.large()
	recv, err := p.Alloc(device.Size(n*f.size), f.s)
	require.NoError(f, err)
	f.finish(f.c.AllGather(f.ctx, f.fill(f.slice(recv, f.rank, n), pattern(n, f.rank)), recv, f.s))
	f.expect(recv, f.joined(func(rank int) []byte { return pattern(n, rank) }))

	// Only one rank's block is in such a pool now, and the engine must not get a mix of registered and unregistered memory.
	mixed := recv
	if f.rank > 0 {
		mixed = f.allocate(recv.Size())
	}
	if r := f.c.Registration(); r == comm.RegisterAll || r == comm.RegisterNothing {
		f.finish(f.c.AllGather(f.ctx, f.fill(f.slice(mixed, f.rank, n), pattern(n, f.rank+1)), mixed, f.s))
		f.expect(mixed, f.joined(func(rank int) []byte { return pattern(n, rank+1) }))
	}
	require.NoError(f, errors.Join(f.mem.Free(recv), p.Close()))
}
