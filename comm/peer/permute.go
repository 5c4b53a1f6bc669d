package peer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/internal/ranklist"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/poll"
)

// Permute moves, for each pair, the send of one rank into the recv of the other. A
// rank that no pair leads to gets zeros. Every rank must call it with the same pairs, and
// in the same order as its other permutes and collectives. Ranks that use two buffers
// in different orders wait for each other until the timeout.
//
// recv is this rank's block or a slice of it. send is any device memory of that size
// that does not overlap it; it may be freed at once, and is ignored on a rank that has
// no target. The two ranks of a pair must give the same size. Copies use blocks that span
// pages as they are, and a communicator that takes no spans stages them.
//
// It runs on the buffer's own stream, after earlier permutes and after the work
// that is on s now, where nil is the default stream. The copy waits until the receiver's stream has
// got there, and the receiver waits for the copy. There is no barrier. Pairs that cannot
// be copied go through the communicator, in the same permute: see [Buffer.Copies].
//
// The call waits until the ranks that it copies to and from have called too, so give each rank its own
// goroutine. The host can run ahead until the driver's queue is full, which took 70 to 200 permutes on an
// H200. It then blocks in the driver, where the group's timeout frees it and ctx does not.
//
// Bad arguments are an error that changes nothing. Any later error, such as the end of
// ctx during that wait, fails the buffer and its communicator.
func (b *Buffer) Permute(ctx context.Context, send, recv alloc.Block, pairs []comm.Pair, s *alloc.Stream) (*Work, error) {
	sends := slices.ContainsFunc(pairs, func(p comm.Pair) bool { return p.From == b.rank })
	if !sends {
		send = alloc.Block{}
	}
	s, err := b.checkPermute(send, recv, pairs, s)
	if err == nil && sends && send.Size() != recv.Size() {
		err = invalid("send has %d bytes and recv %d", send.Size(), recv.Size())
	}
	if err = cmp.Or(err, context.Cause(ctx)); err != nil {
		return nil, fmt.Errorf("%s: permute: %w", b.name, err)
	}
	if err := b.takeTurn(ctx); err != nil {
		return nil, err
	}
	defer func() { <-b.turn }()
	if err := context.Cause(b.alive); err != nil { // a sender may yet read where the last one's bytes go
		return nil, err
	}
	w, err := b.begin(send, recv, pairs, s)
	if err != nil {
		return nil, fmt.Errorf("%s: permute: %w", b.name, err)
	}
	p := permute{b, w, send, recv}
	if err = p.copy(ctx); err == nil {
		err = p.sendTheRest(ctx, pairs)
	}
	p.failWith(err) // before the stream can be seen to pass it
	p.failWith(p.finish())
	if err := context.Cause(b.alive); err != nil {
		return nil, err
	}
	return w, nil
}

func (b *Buffer) checkPermute(send, recv alloc.Block, pairs []comm.Pair, s *alloc.Stream) (*alloc.Stream, error) {
	s, streamErr := b.alloc.Resolve(s)
	segment, sendErr := b.alloc.SegmentOf(send)
	if errors.Is(sendErr, alloc.ErrSpans) { // A copy reads across pages, and the communicator stages the block.
		sendErr = nil
	}
	if err := cmp.Or(streamErr, sendErr, ranklist.CheckPairs(pairs, len(b.peers))); err != nil {
		return nil, err
	}
	n := recv.Size()
	switch {
	case s.Capturing() != nil:
		return nil, fmt.Errorf("the stream is %w", alloc.ErrCapturing)
	case n > 0 && (recv.Ptr() < b.block.Ptr() || recv.Ptr().Add(n) > b.block.Ptr().Add(b.block.Size())):
		return nil, invalid("%v is not inside the buffer", recv)
	case send.Ptr() < recv.Ptr().Add(n) && recv.Ptr() < send.Ptr().Add(send.Size()):
		return nil, invalid("send and recv overlap")
	case segment.Pool == alloc.HostPoolName:
		return nil, invalid("%v is host memory", send)
	}
	return s, nil
}

func (b *Buffer) takeTurn(ctx context.Context) error {
	if poll.IsClosed(b.closing) {
		return errClosed
	}
	if err := b.poll(); err != nil {
		return err
	}
	select {
	case b.turn <- struct{}{}:
		return nil
	case <-b.closing:
		return errClosed
	case <-ctx.Done():
		return fmt.Errorf("%s: permute: %w", b.name, context.Cause(ctx))
	}
}

// begin does the last that can fail without harm, and numbers the work. It needs the turn.
func (b *Buffer) begin(send, recv alloc.Block, pairs []comm.Pair, s *alloc.Stream) (*Work, error) {
	w := &Work{buffer: b, seq: b.seq + 1, from: noRank, to: noRank, detect: b.detect.Load(), since: time.Now()}
	for _, pair := range pairs {
		if pair.From == b.rank {
			w.to = pair.To
		}
		if pair.To == b.rank {
			w.from = pair.From
		}
	}
	w.hold = alloc.NewHold(b.name, func() {
		if b.finished() >= w.seq {
			w.hold.Release()
		}
	})
	w.outcome = alloc.NewHold(b.name, func() { _ = b.poll() })
	err := cmp.Or(b.alloc.Hold(send, w.hold), b.alloc.Hold(recv, w.hold))
	if err == nil {
		err = device.Bind(b.alloc.Device(), func(o device.Orderer) error {
			if err := o.Record(b.after, s.Raw()); err != nil {
				return err
			}
			return o.Wait(b.stream.Raw(), b.after)
		})
	}
	if err == nil {
		w.end, err = b.event()
	}
	if err != nil {
		w.hold.Release()
		return nil, err
	}
	if b.Copies(w.from) {
		w.watchEarlierReads(s)
	}
	b.seq++
	b.mu.Lock()
	defer b.mu.Unlock()
	b.unfinished = append(b.unfinished, w)
	return w, nil
}

// permute is one being enqueued, with the turn held.
type permute struct {
	*Buffer
	work       *Work
	send, recv alloc.Block
}

func (p permute) failWith(err error) {
	if err != nil && p.poll() == nil { // which may know the cause
		p.fail(fmt.Errorf("permute %d: %w", p.work.seq, err))
	}
}

// copy takes the steps of the transfers that go by copy, in the order that the package comment gives.
func (p permute) copy(ctx context.Context) error {
	w := p.work
	if p.Copies(w.from) {
		if err := p.announceReady(); err != nil {
			return err
		}
	}
	if p.Copies(w.to) {
		if err := p.push(ctx); err != nil {
			return err
		}
	}
	if !p.Copies(w.from) {
		return nil
	}
	sender := p.peers[w.from].page
	theirs := &sender.pairs[p.rank]
	if err := p.awaitHost(ctx, &theirs.sent); err != nil {
		return err
	}
	w.senderDetects.Store(theirs.watched.Load() == w.seq)
	return p.signaler.Await(sender.address(&theirs.done), w.seq)
}

func (p permute) announceReady() error {
	mine := &p.page.pairs[p.work.from]
	if err := p.signal(&mine.ready); err != nil {
		return err
	}
	mine.offset.Store(uint64(max(p.recv.Ptr(), p.block.Ptr()) - p.block.Ptr())) // an empty block has no address
	mine.size.Store(uint64(p.recv.Size()))
	mine.posted.Store(p.work.seq)
	return nil
}

func (p permute) push(ctx context.Context) error {
	w := p.work
	receiver := p.peers[w.to].page
	mine, theirs := &p.page.pairs[w.to], &receiver.pairs[p.rank]
	if err := p.awaitHost(ctx, &theirs.posted); err != nil {
		return err
	}
	if n := device.Size(theirs.size.Load()); n != p.send.Size() {
		return invalid("rank %d expects %d bytes, not %d", w.to, n, p.send.Size())
	}
	if !p.skipReady {
		if err := p.signaler.Await(receiver.address(&theirs.ready), w.seq); err != nil {
			return err
		}
	}
	if w.detect {
		if err := p.signal(&mine.started); err != nil {
			return err
		}
		mine.watched.Store(w.seq)
	}
	dst := p.peers[w.to].memory.Start().Add(p.layout.ranks[w.to].Offset + device.Size(theirs.offset.Load()))
	if err := p.stream.Raw().Copy(dst, p.send.Ptr(), p.send.Size()); err != nil {
		return err
	}
	if err := p.signal(&mine.done); err != nil {
		return err
	}
	mine.sent.Store(w.seq)
	return nil
}

func (p permute) signal(own *atomic.Uint64) error {
	return p.signaler.Signal(p.page.address(own), p.work.seq)
}

// awaitHost waits for a peer's host to reach this permute. The monitor times it out.
func (p permute) awaitHost(ctx context.Context, counter *atomic.Uint64) error {
	return poll.Until(ctx, func() (bool, error) {
		seq := counter.Load()
		if seq > p.work.seq {
			return false, invalid("the ranks were given different pairs")
		}
		return seq == p.work.seq, context.Cause(p.alive)
	})
}

// sendTheRest does what is left: the pairs that go through the communicator, a rank's pair with itself, and zeros.
func (p permute) sendTheRest(ctx context.Context, pairs []comm.Pair) (err error) {
	w, raw := p.work, p.stream.Raw()
	copied := func(pair comm.Pair) bool { return p.layout.copies(pair.From, pair.To) }
	relayed := func(pair comm.Pair) bool { return pair.From != pair.To && !copied(pair) }
	if slices.ContainsFunc(pairs, relayed) && !slices.ContainsFunc(pairs, copied) {
		return p.join(p.group.Permute(ctx, p.send, p.recv, pairs, p.stream))
	}
	var ops []comm.Op
	if w.to != noRank && relayed(comm.Pair{From: p.rank, To: w.to}) {
		ops = append(ops, comm.Op{Kind: comm.Send, Send: p.send, Peer: w.to})
	}
	switch {
	case w.from == noRank:
		err = raw.Fill(p.recv.Ptr(), 0, p.recv.Size())
	case w.from == p.rank:
		err = raw.Copy(p.recv.Ptr(), p.send.Ptr(), p.send.Size())
	case !p.Copies(w.from):
		ops = append(ops, comm.Op{Kind: comm.Recv, Recv: p.recv, Peer: w.from})
	}
	if err != nil || len(ops) == 0 {
		return err
	}
	return p.join(p.group.Batch(ctx, p.stream, ops...))
}

// join makes the communicator's work part of this one.
func (p permute) join(relayed *comm.Work, err error) error {
	if err != nil {
		return err
	}
	p.work.relayed = relayed
	return relayed.Before(p.stream)
}

// finish marks the end of the work, however much of it was enqueued.
func (p permute) finish() error {
	var err error
	if p.page != nil {
		err = p.signal(&p.page.finished)
	}
	err = errors.Join(err, p.work.end.Record(p.stream.Raw()))
	p.work.enqueued.Store(err == nil)
	return err
}
