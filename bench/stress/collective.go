package stress

import (
	"context"
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
)

const bufferTries = 6

// shape is a collective. Each rank's input is all one byte, its tag.
type shape struct {
	kind  comm.Kind
	share device.Size // the least that a rank sends or receives
	root  int
}

func (l *leader) anyShape() shape {
	h := &l.sides[0].hand
	sh := shape{
		kind:  pick(l.actor, []comm.Kind{comm.AllGather, comm.AllGather, comm.AllReduce, comm.ReduceScatter, comm.Broadcast, comm.AllToAll}),
		share: 4 * h.size(window/4), root: l.random.IntN(len(l.sides)),
	}
	// NCCL uses registrations for large messages only. A reduction on the CPU is slow.
	if gpu, reduces := isGPU(l.Devices[0]), sh.kind == comm.AllReduce || sh.kind == comm.ReduceScatter; gpu && l.oneIn(2) || !reduces && l.oneIn(8) {
		sh.share = device.MiB * device.Size(1+l.random.IntN(2))
		if gpu {
			sh.share *= 2
		}
	}
	return sh
}

// part is one rank's in a collective.
type part struct {
	op     comm.Op
	tag    byte
	blocks []*block // the one that it receives in is first
}

// supply returns a buffer that is being filled.
type supply func(*side, device.Size) (*block, error)

// prepare allocates and fills the buffers.
func (s *side) prepare(sh shape, buffer supply, ranks int) (p part, err error) {
	whole := sh.share * device.Size(ranks)
	sizes := map[comm.Kind][]device.Size{
		comm.AllGather: {whole, sh.share}, comm.AllReduce: {sh.share, sh.share}, comm.ReduceScatter: {sh.share, whole},
		comm.Broadcast: {sh.share}, comm.AllToAll: {whole, whole},
	}[sh.kind]
	if s.oneIn(4) {
		s.lag(s.stream.Stream)
	}
	for _, size := range sizes {
		b, err := buffer(s, size)
		if err != nil {
			s.release(&p, 0)
			return part{}, err
		}
		p.blocks, p.tag = append(p.blocks, b), b.tag
	}
	p.op = comm.Op{Kind: sh.kind, Recv: p.blocks[0].Block, Type: comm.Uint8, Reduction: comm.Max, Peer: sh.root}
	if len(p.blocks) > 1 {
		p.op.Send = p.blocks[1].Block
	}
	return p, nil
}

// buffer tries several pools, since one may be full or paused.
func (s *side) buffer(size device.Size) (b *block, err error) {
	for range bufferTries {
		from := pick(s.actor, s.rank.pools)
		if from.private || s.oneIn(2) {
			from = s.rank.standard
		}
		if b, err = s.filled(from, size, s.stream.Stream); err == nil || !expected(err) {
			break
		}
	}
	return b, err
}

// release frees all but so many of the buffers.
func (s *side) release(p *part, leave int) {
	for ; len(p.blocks) > leave; p.blocks = p.blocks[:len(p.blocks)-1] {
		s.free(p.blocks[len(p.blocks)-1])
	}
}

// result returns the bytes of each equal slice of what every rank receives.
func (sh shape) result(parts []part) (tags []byte) {
	var most byte
	for _, p := range parts {
		tags, most = append(tags, p.tag), max(most, p.tag)
	}
	switch sh.kind {
	case comm.AllReduce, comm.ReduceScatter:
		return []byte{most}
	case comm.Broadcast:
		return tags[sh.root:][:1]
	}
	return tags
}

// errCutShort is a collective that was issued, and that an abort of the leader's has ended.
var errCutShort = errors.New("cut short")

// prepare returns every rank's part, or holds nothing.
func (l *leader) prepare(sh shape, buffer supply) (parts []part, err error) {
	for _, s := range l.sides {
		p, err := s.prepare(sh, buffer, len(l.sides))
		if err != nil {
			l.release(parts)
			return nil, err
		}
		parts = append(parts, p)
	}
	return parts, nil
}

func (l *leader) release(parts []part) {
	for i := range parts {
		l.sides[i].release(&parts[i], 0)
		l.sides[i].discard()
	}
}

// collective issues one on new buffers.
func (l *leader) collective(sh shape, meanwhile func()) error {
	parts, err := l.prepare(sh, (*side).buffer)
	if err != nil {
		return err
	}
	return l.issue(sh, parts, meanwhile)
}

// issue issues a collective on all ranks, enqueues reading it back, frees its buffers, and then calls meanwhile, if
// that is not nil. Whatever has happened by then, work that says it has succeeded must have the right bytes.
func (l *leader) issue(sh shape, parts []part, meanwhile func()) (err error) {
	defer l.release(parts)
	calls := make([]comm.Call, len(l.sides))
	for i, s := range l.sides {
		calls[i] = comm.Call{Comm: l.group[i], After: s.stream.Stream, Ops: []comm.Op{parts[i].op}}
	}
	var works []*comm.Work
	issue := func() { works, err = comm.Together(context.Background(), calls...) }
	if l.shared {
		l.witness.Together(len(calls), issue)
	} else {
		issue()
	}
	if err != nil {
		return err
	}
	result := sh.result(parts)
	for i, s := range l.sides {
		s.release(&parts[i], 1)
		err = errors.Join(err, s.readResult(works[i], parts[i].blocks[0], result))
		s.release(&parts[i], 0)
	}
	sound := l.failure() == nil
	if meanwhile != nil {
		meanwhile()
	}
	for i, s := range l.sides {
		switch failure := works[i].Wait(context.Background()); {
		case failure == nil:
			s.settle(0)
		case meanwhile != nil && sound && errors.Is(failure, comm.ErrAborted):
			err = errors.Join(err, fmt.Errorf("%w: %w", errCutShort, failure))
		default:
			err = errors.Join(err, failure)
		}
	}
	return err
}

func (s *side) readResult(w *comm.Work, recv *block, tags []byte) error {
	err := w.Before(s.stream.Stream)
	size := recv.Size() / device.Size(len(tags))
	for i, tag := range tags {
		if err == nil {
			err = s.expect(slice(recv.Block, size*device.Size(i), size), tag, s.stream.Stream)
		}
	}
	return err
}
