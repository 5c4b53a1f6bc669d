package comm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm/internal/ranklist"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/deviceorder"
	"github.com/segalloc/segalloc/internal/failure"
)

// position is where a batch goes in the device's work.
type position struct {
	after *alloc.Stream
	step  *deviceorder.Step // nil outside a plan
	// producers is the work of other groups, in the plan's earlier steps, whose results the batch reads.
	producers []failure.Work
}

// checked is an operation without the blocks that this rank ignores, and with the others looked up.
type checked struct {
	Op
	send, recv Buffer
	share      device.Size // one rank's
	staging    *staging    // nil unless the engine gets other memory in place of a block
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", alloc.ErrInvalid, fmt.Sprintf(format, args...))
}

// prepare checks ops into room, which is as long. It sends nothing and changes nothing.
func (c *Comm) prepare(ctx context.Context, s *alloc.Stream, room []checked, ops []Op) (position, error) {
	s, err := c.alloc.Resolve(s)
	if err = cmp.Or(err, context.Cause(ctx)); err != nil {
		return position{}, c.named(err)
	}
	for i := range ops {
		room[i].Op = ops[i]
		if err := c.check(&room[i]); err != nil {
			return position{}, fmt.Errorf("%s: %s: %w", c.name, ops[i].Kind, err)
		}
	}
	if len(room) > 1 {
		err = cmp.Or(checkApart(spansOf(nil, room)), checkMix(ops))
	}
	return position{after: s}, c.named(cmp.Or(err, checkSelf(room, c.rank)))
}

func (c *Comm) check(op *checked) (err error) {
	switch {
	case op.Kind < AllReduce || op.Kind > Recv:
		return invalid("unknown operation")
	case op.Type.Size() == 0:
		return invalid("unknown %v", op.Type)
	case op.Kind.hasPeer() && (op.Peer < 0 || op.Peer >= c.size):
		return invalid("no rank %d among %d", op.Peer, c.size)
	case op.Kind == Permute:
		err = ranklist.CheckPairs(op.Pairs, c.size)
	case op.Kind.reduces():
		err = c.checkReduction(&op.Op)
	}
	if err != nil {
		return err
	}
	sends, receives := op.shares(c.rank, c.size)
	if sends == 0 {
		op.Send = alloc.Block{}
	}
	if receives == 0 {
		op.Recv = alloc.Block{}
	}
	if err := c.lookUp(&op.send, op.Send); err != nil {
		return err
	}
	if err := c.lookUp(&op.recv, op.Recv); err != nil {
		return err
	}
	return op.checkSizes(sends, receives, c.rank)
}

func (c *Comm) checkReduction(op *Op) error {
	t, r := op.Type, op.Reduction
	switch {
	case r > ScaledSum:
		return invalid("unknown %v", r)
	case t == Bool && (r == Average || r == ScaledSum):
		return invalid("bool has no %v", r)
	case r == ScaledSum && !fits(op.Scale, t):
		return invalid("a scale of %v does not fit %v", op.Scale, t)
	}
	return c.engine.CanReduce(asNumbers(t, r))
}

func fits(scale float64, t DataType) bool {
	if t.IsFloat() {
		return !math.IsNaN(scale) && !math.IsInf(scale, 0)
	}
	least, limit := 0.0, math.Ldexp(1, 8*int(t.Size()))
	if t == Int8 || t == Int32 || t == Int64 {
		least, limit = -limit/2, limit/2
	}
	return scale == math.Trunc(scale) && scale >= least && scale < limit
}

// shares returns how many shares the blocks hold on one rank. A block that it ignores has none.
func (op *checked) shares(rank, size int) (sends, receives int) {
	atRoot := func(n int) int {
		if rank != op.Peer {
			return 0
		}
		return n
	}
	switch op.Kind {
	case AllReduce:
		return 1, 1
	case AllGather:
		return 1, size
	case ReduceScatter:
		return size, 1
	case Broadcast:
		return atRoot(int(min(op.Send.Size(), 1))), 1
	case Reduce:
		return 1, atRoot(1)
	case Gather:
		return 1, atRoot(size)
	case Scatter:
		return atRoot(size), 1
	case AllToAll:
		return size, size
	case Permute:
		if slices.ContainsFunc(op.Pairs, func(p Pair) bool { return p.From == rank }) {
			return 1, 1
		}
		return 0, 1
	case Send:
		return 1, 0
	case Recv:
		return 0, 1
	}
	return 0, 0
}

func (op *checked) checkSizes(sends, receives, rank int) error {
	send, recv, unit := &op.send, &op.recv, op.Type.Size()
	if sends > 0 {
		op.share = send.Size / device.Size(sends)
	} else if receives > 0 {
		op.share = recv.Size / device.Size(receives)
	}
	switch {
	case send.Size != op.share*device.Size(sends):
		return invalid("%d bytes do not divide among %d ranks", send.Size, sends)
	case recv.Size != op.share*device.Size(receives):
		return invalid("sending %d bytes needs %d to receive into, not %d", send.Size, op.share*device.Size(receives), recv.Size)
	case (op.share|device.Size(send.Ptr|recv.Ptr))%unit != 0:
		return invalid("shares and addresses must be multiples of the %d-byte element", unit)
	case !send.overlaps(recv):
		return nil
	case op.Kind == AllToAll || op.Kind == Permute:
		return invalid("the blocks overlap, and it cannot work in place")
	}
	whole, part := *recv, send
	if sends > receives {
		whole, part = *send, recv
	}
	if sends != receives {
		whole = whole.slice(rank, op.share)
	}
	if part.Ptr != whole.Ptr {
		return invalid("the blocks overlap; in place, rank %d's share is at %v", rank, whole.Ptr)
	}
	return nil
}

// lookUp fills in a zero Buffer. It leaves the segment zero if the block spans pages.
func (c *Comm) lookUp(into *Buffer, b alloc.Block) (err error) {
	if b.Size() == 0 {
		return nil
	}
	into.Ptr, into.Size, into.Registered = b.Ptr(), b.Size(), c.registers(b)
	into.Segment, err = c.alloc.SegmentOf(b)
	switch {
	case into.Segment.Pool == alloc.HostPoolName:
		return invalid("%v is host memory", b)
	case errors.Is(err, alloc.ErrSpans):
		into.needsStaging = into.Registered && !c.canSpan(b)
		return nil
	}
	return err
}

// canSpan reports whether the engine can take the pages under a block as one registration.
func (c *Comm) canSpan(b alloc.Block) bool {
	if !c.TakesSpans() {
		return false
	}
	if mostPages := b.Size()/c.alloc.Device().Info().Granularity + 2; int(mostPages) <= c.features.LongestSpan {
		return true
	}
	segments, _ := c.alloc.SegmentsOf(b) // A block that has been freed is refused when it is held.
	return len(segments) <= c.features.LongestSpan
}

// checkSelf returns an error unless what the rank sends to itself is received in the same batch.
func checkSelf(ops []checked, rank int) error {
	var sent, received []device.Size
	for i := range ops {
		switch op := &ops[i]; {
		case op.Kind == Send && op.Peer == rank:
			sent = append(sent, op.share)
		case op.Kind == Recv && op.Peer == rank:
			received = append(received, op.share)
		}
	}
	if !slices.Equal(sent, received) {
		return invalid("a rank's sends to itself need receives of the same sizes in the same batch")
	}
	return nil
}

// span is memory that one operation uses.
type span struct {
	kind       Kind
	start, end device.Ptr
	written    bool
}

func spansOf(spans []span, ops []checked) []span {
	for i := range ops {
		op := &ops[i]
		send, recv := op.send, op.recv
		if send.overlaps(&recv) { // in place: one holds the other
			if send.Size > recv.Size {
				recv = send
			}
			send = Buffer{}
		}
		spans = append(spans, span{op.Kind, send.Ptr, send.Ptr.Add(send.Size), false}, span{op.Kind, recv.Ptr, recv.Ptr.Add(recv.Size), true})
	}
	return spans
}

// checkApart returns an error if a span that is written overlaps another.
func checkApart(spans []span) error {
	slices.SortFunc(spans, func(x, y span) int { return cmp.Compare(x.start, y.start) })
	var furthest, furthestWritten span
	for _, s := range spans {
		rival := furthestWritten
		if s.written {
			rival, furthestWritten = furthest, s
		}
		if s.start < rival.end {
			return invalid("a %s and a %s that would run side by side both use %v, and one writes it", rival.kind, s.kind, s.start)
		}
		if s.end > furthest.end {
			furthest = s
		}
	}
	return nil
}
