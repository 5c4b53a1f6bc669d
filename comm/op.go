package comm

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/alloc"
)

// Op is one operation of a batch. Its fields are the arguments of the method of
// [Comm] that has its Kind's name; the others are ignored.
type Op struct {
	Kind Kind
	// A broadcast's block is Recv. Its root may give a separate Send.
	Send, Recv alloc.Block
	// Type only has to divide the sizes, unless the operation reduces.
	Type      DataType
	Reduction Reduction
	Scale     float64 // for ScaledSum; a whole number if Type is an integer
	Peer      int     // the root, or the other end of a send or receive
	Pairs     []Pair
}

// Pair is one transfer of a permute, between ranks of the group.
type Pair struct{ From, To int }

// describePairs is the same for any order of the same pairs.
func describePairs(pairs []Pair) string {
	var words []string
	for _, p := range slices.SortedFunc(slices.Values(pairs), func(x, y Pair) int { return cmp.Compare(x.From, y.From) }) {
		words = append(words, fmt.Sprintf("%d>%d", p.From, p.To))
	}
	return strings.Join(words, " ")
}

// AllReduce leaves in every rank's recv the element-wise reduction of all their
// send blocks. To work in place, the two are the same.
//
// Like every operation, it runs on the group's own stream, after what has been
// enqueued on s, where nil is the default stream. See [Work] for how to wait for it, and [Inline].
func (c *Comm) AllReduce(ctx context.Context, send, recv alloc.Block, t DataType, r Reduction, s *alloc.Stream) (*Work, error) {
	return c.one(ctx, s, Op{Kind: AllReduce, Send: send, Recv: recv, Type: t, Reduction: r})
}

// AllGather copies every rank's send into every recv, in rank order. To work in
// place, send is this rank's slice of recv.
func (c *Comm) AllGather(ctx context.Context, send, recv alloc.Block, s *alloc.Stream) (*Work, error) {
	return c.one(ctx, s, Op{Kind: AllGather, Send: send, Recv: recv})
}

// ReduceScatter reduces the send blocks, and leaves the i-th slice of the result
// in rank i's recv. To work in place, recv is this rank's slice of send.
func (c *Comm) ReduceScatter(ctx context.Context, send, recv alloc.Block, t DataType, r Reduction, s *alloc.Stream) (*Work, error) {
	return c.one(ctx, s, Op{Kind: ReduceScatter, Send: send, Recv: recv, Type: t, Reduction: r})
}

// Broadcast copies the root's b into every other rank's.
func (c *Comm) Broadcast(ctx context.Context, b alloc.Block, root int, s *alloc.Stream) (*Work, error) {
	return c.one(ctx, s, Op{Kind: Broadcast, Recv: b, Peer: root})
}

// Reduce is AllReduce for the root alone. The other ranks' recv is ignored.
func (c *Comm) Reduce(ctx context.Context, send, recv alloc.Block, t DataType, r Reduction, root int, s *alloc.Stream) (*Work, error) {
	return c.one(ctx, s, Op{Kind: Reduce, Send: send, Recv: recv, Type: t, Reduction: r, Peer: root})
}

// Gather is AllGather for the root alone. The other ranks' recv is ignored.
func (c *Comm) Gather(ctx context.Context, send, recv alloc.Block, root int, s *alloc.Stream) (*Work, error) {
	return c.one(ctx, s, Op{Kind: Gather, Send: send, Recv: recv, Peer: root})
}

// Scatter copies the i-th slice of the root's send into rank i's recv. The other
// ranks' send is ignored. To work in place, the root's recv is its slice of send.
func (c *Comm) Scatter(ctx context.Context, send, recv alloc.Block, root int, s *alloc.Stream) (*Work, error) {
	return c.one(ctx, s, Op{Kind: Scatter, Send: send, Recv: recv, Peer: root})
}

// AllToAll copies the j-th slice of rank i's send into the i-th slice of rank j's
// recv. It cannot work in place. For uneven slices, make a batch of sends and receives.
func (c *Comm) AllToAll(ctx context.Context, send, recv alloc.Block, s *alloc.Stream) (*Work, error) {
	return c.one(ctx, s, Op{Kind: AllToAll, Send: send, Recv: recv})
}

// Permute copies, for each pair, send on one rank into recv on the other. Every
// rank calls it, with the same pairs. One that has no source gets zeros, and the
// send of one that has no target is ignored. It cannot work in place.
func (c *Comm) Permute(ctx context.Context, send, recv alloc.Block, pairs []Pair, s *alloc.Stream) (*Work, error) {
	return c.one(ctx, s, Op{Kind: Permute, Send: send, Recv: recv, Pairs: pairs})
}

// Send pairs with the next Recv from this rank on rank to, which must be of the same
// size. It holds up the group's later operations until then: ranks that send to
// each other, or around a ring, must put the send and the receive in one batch.
func (c *Comm) Send(ctx context.Context, b alloc.Block, to int, s *alloc.Stream) (*Work, error) {
	return c.one(ctx, s, Op{Kind: Send, Send: b, Peer: to})
}

// Recv is the other end of [Comm.Send].
func (c *Comm) Recv(ctx context.Context, b alloc.Block, from int, s *alloc.Stream) (*Work, error) {
	return c.one(ctx, s, Op{Kind: Recv, Recv: b, Peer: from})
}

// Barrier blocks until every rank has called it, and has finished what it had
// enqueued on s and on the group. In a batch, a barrier does not block the host.
func (c *Comm) Barrier(ctx context.Context, s *alloc.Stream) error {
	w, err := c.one(ctx, s, Op{Kind: Barrier})
	if err != nil {
		return err
	}
	return w.Wait(ctx)
}

// Batch enqueues operations as one. They run side by side, so none may write
// what another uses. Ranks must batch the same collectives, in the same order.
// Sends and receives cannot share a batch with a gather, scatter, all-to-all or
// permute, which are made of them. If one is not well formed, none is enqueued.
func (c *Comm) Batch(ctx context.Context, s *alloc.Stream, ops ...Op) (*Work, error) {
	return c.batch(ctx, s, make([]checked, len(ops)), ops)
}

func (c *Comm) batch(ctx context.Context, s *alloc.Stream, room []checked, ops []Op) (*Work, error) {
	at, err := c.prepare(ctx, s, room, ops)
	if err != nil {
		return nil, err
	}
	defer c.unstage(room)
	if err := c.stage(room, at.after); err != nil {
		return nil, err
	}
	return c.issue(ctx, room, at)
}

func (c *Comm) one(ctx context.Context, s *alloc.Stream, op Op) (*Work, error) {
	if op.Reduction == ScaledSum {
		return nil, fmt.Errorf("comm: %w", invalid("a scaled sum needs Op.Scale; see Comm.Batch"))
	}
	return c.batch(ctx, s, make([]checked, 1), []Op{op})
}
