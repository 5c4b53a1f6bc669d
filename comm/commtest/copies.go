package commtest

import (
	"bytes"
	"slices"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
)

// eachShape calls test for each size, in place and not, with the roots taking turns.
func (f fixture) eachShape(test func(n, root int, inPlace bool)) {
	for i, n := range f.shares() {
		test(n, 2*i%f.size, false)
		test(n, (2*i+1)%f.size, true)
	}
}

func allGather(f fixture) {
	f.eachShape(func(n, _ int, inPlace bool) {
		recv := f.block(n * f.size)
		f.finish(f.c.AllGather(f.ctx, f.fill(f.part(recv, n, inPlace), pattern(n, f.rank)), recv, f.s))
		f.expect(recv, f.joined(func(rank int) []byte { return pattern(n, rank) }), inPlace)
	})
}

func broadcast(f fixture) {
	f.eachShape(func(n, root int, inPlace bool) {
		b := f.holding(pattern(n, f.rank))
		if inPlace {
			f.finish(f.c.Broadcast(f.ctx, b, root, f.s))
		} else {
			from := b
			b = f.block(n)
			f.finish(f.c.Batch(f.ctx, f.s, comm.Op{Kind: comm.Broadcast, Send: from, Recv: b, Peer: root}))
		}
		f.expect(b, pattern(n, root), inPlace)
	})
}

func gather(f fixture) {
	f.eachShape(func(n, root int, inPlace bool) {
		var recv alloc.Block
		if f.rank == root {
			recv = f.block(n * f.size)
		}
		f.finish(f.c.Gather(f.ctx, f.fill(f.part(recv, n, inPlace && f.rank == root), pattern(n, f.rank)), recv, root, f.s))
		if f.rank == root {
			f.expect(recv, f.joined(func(rank int) []byte { return pattern(n, rank) }), inPlace)
		}
	})
}

func scatter(f fixture) {
	f.eachShape(func(n, root int, inPlace bool) {
		var send alloc.Block
		if f.rank == root {
			send = f.holding(f.joined(func(rank int) []byte { return pattern(n, rank) }))
		}
		recv := f.part(send, n, inPlace && f.rank == root)
		f.finish(f.c.Scatter(f.ctx, send, recv, root, f.s))
		f.expect(recv, pattern(n, f.rank), inPlace)
	})
}

func allToAll(f fixture) {
	for _, n := range f.shares() {
		send, recv := f.holding(f.joined(func(to int) []byte { return pattern(n, f.rank, to) })), f.block(n*f.size)
		f.finish(f.c.AllToAll(f.ctx, send, recv, f.s))
		f.expect(recv, f.joined(func(from int) []byte { return pattern(n, from, f.rank) }))
	}
}

func permute(f fixture) {
	var ring []comm.Pair
	for rank := range f.size {
		ring = append(ring, comm.Pair{From: rank, To: (rank + 1) % f.size})
	}
	for _, pairs := range [][]comm.Pair{ring, ring[1:], {{From: 0, To: 0}}, nil} {
		for _, n := range f.shares() {
			recv, want := f.block(n), make([]byte, n)
			f.finish(f.c.Permute(f.ctx, f.holding(pattern(n, f.rank)), recv, pairs, f.s))
			if i := slices.IndexFunc(pairs, func(p comm.Pair) bool { return p.To == f.rank }); i >= 0 {
				want = pattern(n, pairs[i].From)
			}
			f.expect(recv, want, pairs)
		}
	}
}

// sendsInOrder has the first rank send to the last, while any others do nothing.
func sendsInOrder(f fixture) {
	if f.size == 1 {
		f.Skip("one rank")
	}
	before, last := f.c.Sequence(), f.size-1
	sizes := []int{odd, odd, 0, f.large()}
	for i, n := range sizes {
		var w *comm.Work
		switch f.rank {
		case 0:
			w = f.finish(f.c.Send(f.ctx, f.holding(pattern(n, i)), last, f.s))
		case last:
			b := f.block(n)
			w = f.finish(f.c.Recv(f.ctx, b, 0, f.s))
			f.expect(b, pattern(n, i), i)
		default:
			continue
		}
		assert.Equal(f, comm.Sequence{Collective: before.Collective, PointToPoint: before.PointToPoint + uint64(i+1)}, w.Sequence())
	}
	w := f.finish(f.c.Batch(f.ctx, f.s, comm.Op{Kind: comm.Barrier}))
	assert.Equal(f, before.Collective+1, w.Sequence().Collective)
}

// unevenBatch lists every send before any receive, which one by one would deadlock.
func unevenBatch(f fixture) {
	length := func(from, to int) int { return (from + 2*to) % 3 * (f.large() + from) }
	var sends, receives []comm.Op
	for peer := range f.size {
		sends = append(sends, comm.Op{Kind: comm.Send, Send: f.holding(pattern(length(f.rank, peer)+1, f.rank, peer)), Peer: peer})
		receives = append(receives, comm.Op{Kind: comm.Recv, Recv: f.block(length(peer, f.rank) + 1), Peer: peer})
	}
	f.finish(f.c.Batch(f.ctx, f.s, append(sends, receives...)...))
	for peer, op := range receives {
		f.expect(op.Recv, pattern(length(peer, f.rank)+1, peer, f.rank), peer)
	}
}

func mixedBatch(f fixture) {
	const n = 4096
	next, previous := (f.rank+1)%f.size, (f.rank+f.size-1)%f.size
	mine, gathered, passed := f.holding(pattern(n, f.rank)), f.block(n*f.size), f.block(n)
	ones, flags := f.holding(bytes.Repeat([]byte{1}, n)), f.holding(bytes.Repeat([]byte{1}, n))
	before := f.c.Sequence()
	w := f.finish(f.c.Batch(f.ctx, f.s,
		comm.Op{Kind: comm.Send, Send: mine, Peer: next},
		comm.Op{Kind: comm.AllReduce, Send: ones, Recv: ones, Type: comm.Uint8, Reduction: comm.ScaledSum, Scale: 3},
		comm.Op{Kind: comm.AllGather, Send: mine, Recv: gathered},
		comm.Op{Kind: comm.Recv, Recv: passed, Peer: previous},
		comm.Op{Kind: comm.AllReduce, Send: flags, Recv: flags, Type: comm.Bool, Reduction: comm.Sum},
	))
	f.expect(ones, bytes.Repeat([]byte{byte(3 * f.size)}, n))
	f.expect(flags, bytes.Repeat([]byte{1}, n))
	f.expect(gathered, f.joined(func(rank int) []byte { return pattern(n, rank) }))
	f.expect(passed, pattern(n, previous))
	assert.Equal(f, comm.Sequence{Collective: before.Collective + 3, PointToPoint: before.PointToPoint + 2}, w.Sequence())
	f.finish(f.c.Batch(f.ctx, f.s))
}
