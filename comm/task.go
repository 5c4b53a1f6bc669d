package comm

import (
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

// Buffer is memory that a task uses, and the segment that it is in.
type Buffer struct {
	Ptr     device.Ptr
	Size    device.Size
	Segment alloc.Segment // zero if it spans pages
	// Registered says that the buffer lies in one registration: its segment's, or a span. See [Registration].
	Registered bool

	needsStaging bool // It spans pages that the engine cannot register as one, while its counterparts on the other ranks are registered.
}

func (b *Buffer) slice(i int, share device.Size) Buffer {
	return Buffer{Ptr: b.Ptr.Add(share * device.Size(i)), Size: share, Segment: b.Segment, Registered: b.Registered}
}

func (b *Buffer) overlaps(other *Buffer) bool {
	return b.Ptr < other.Ptr.Add(other.Size) && other.Ptr < b.Ptr.Add(b.Size)
}

// Task is an operation as an engine gets it: checked, and not empty.
//
// Its Kind is AllReduce, AllGather, ReduceScatter, Broadcast, Reduce, Send or Recv;
// the other kinds are made of these, unless the engine has [Features.AllToAll]. A rank may send to itself, within one launch.
// A broadcast has both buffers on every rank, and a reduce has Recv on the root alone.
// Type is never Bool, and is Uint8 where nothing is reduced.
type Task struct {
	Kind       Kind
	Send, Recv Buffer
	Type       DataType
	Reduction  Reduction
	Scale      float64
	Peer       int
}

// Launch is tasks that an engine runs as one: no send or receive waits for another to end.
type Launch struct {
	Tasks  []Task // good until the call returns
	Stream device.Stream
	// Captured says that the stream records the tasks in a graph. An engine
	// that cannot do that returns [errors.ErrUnsupported], having done nothing.
	Captured bool
}

// asNumbers returns what an engine is asked for in place of t and r.
func asNumbers(t DataType, r Reduction) (DataType, Reduction) {
	switch {
	case t != Bool:
		return t, r
	case r == Sum || r == Max:
		return Uint8, Max
	default:
		return Uint8, Min
	}
}

// checkMix refuses a batch in which a send could pair with a receive that is part of a collective.
func checkMix(ops []Op) error {
	var alone, composite Kind
	for i := range ops {
		switch kind := ops[i].Kind; kind {
		case Send, Recv:
			alone = kind
		case Gather, Scatter, AllToAll, Permute:
			composite = kind
		}
	}
	if alone != 0 && composite != 0 {
		return invalid("%v and %v cannot share a batch: their transfers could pair with each other", alone, composite)
	}
	return nil
}

// lowered is a batch as tasks, the memory that they leave to be zeroed, and the copies to and from their staging blocks.
type lowered struct {
	tasks               []Task
	zeros               []Buffer
	copiesIn, copiesOut []stagingCopy
}

func (l *lowered) reset() {
	l.tasks, l.zeros = l.tasks[:0], l.zeros[:0]
	l.copiesIn, l.copiesOut = l.copiesIn[:0], l.copiesOut[:0]
}

func (l *lowered) add(op *checked, rank, size int, wholeAllToAll bool) {
	if op.share == 0 {
		return
	}
	if op.staging != nil {
		l.addCopies(op, rank)
	}
	send, recv, root := op.send, op.recv, op.Peer
	switch op.Kind {
	case AllReduce, ReduceScatter, Reduce:
		t, r := asNumbers(op.Type, op.Reduction)
		l.tasks = append(l.tasks, Task{op.Kind, send, recv, t, r, op.Scale, root})
	case Barrier:
		l.tasks = append(l.tasks, Task{Kind: AllReduce, Send: recv, Recv: recv, Type: Uint8, Reduction: Max})
	case AllGather, Broadcast:
		if send.Size == 0 {
			send = recv
		}
		l.tasks = append(l.tasks, Task{Kind: op.Kind, Send: send, Recv: recv, Type: Uint8, Peer: root})
	case Send:
		l.send(send, op.Peer)
	case Recv:
		l.recv(recv, op.Peer)
	case Permute:
		l.permute(op, rank)
	case Gather:
		if rank != root {
			l.send(send, root)
			return
		}
		for peer := range size {
			l.pair(rank, peer, send, recv.slice(peer, op.share), peer == rank, true)
		}
	case Scatter:
		if rank != root {
			l.recv(recv, root)
			return
		}
		for peer := range size {
			l.pair(rank, peer, send.slice(peer, op.share), recv, true, peer == rank)
		}
	case AllToAll:
		if wholeAllToAll {
			l.tasks = append(l.tasks, Task{Kind: AllToAll, Send: send, Recv: recv, Type: Uint8})
			return
		}
		for peer := range size {
			l.pair(rank, peer, send.slice(peer, op.share), recv.slice(peer, op.share), true, true)
		}
	}
}

func (l *lowered) send(b Buffer, to int) {
	l.tasks = append(l.tasks, Task{Kind: Send, Send: b, Type: Uint8, Peer: to})
}

func (l *lowered) recv(b Buffer, from int) {
	l.tasks = append(l.tasks, Task{Kind: Recv, Recv: b, Type: Uint8, Peer: from})
}

// pair adds the traffic with one peer. A rank's own share needs none if it is in place.
func (l *lowered) pair(rank, peer int, send, recv Buffer, sends, receives bool) {
	if peer == rank && send.Ptr == recv.Ptr {
		return
	}
	if sends {
		l.send(send, peer)
	}
	if receives {
		l.recv(recv, peer)
	}
}

func (l *lowered) permute(op *checked, rank int) {
	received := false
	for _, p := range op.Pairs {
		if p.From == rank {
			l.send(op.send, p.To)
		}
		if p.To == rank {
			l.recv(op.recv, p.From)
			received = true
		}
	}
	if !received {
		l.zeros = append(l.zeros, op.recv)
	}
}
