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

func (d *groupDriver) anyShape() shape {
	h := &d.members[0].verifier
	sh := shape{
		kind:  pick(d.actor, []comm.Kind{comm.AllGather, comm.AllGather, comm.AllReduce, comm.ReduceScatter, comm.Broadcast, comm.AllToAll}),
		share: 4 * h.size(window/4), root: d.random.IntN(len(d.members)),
	}
	// NCCL uses registrations for large messages only. A reduction on the CPU is slow.
	if gpu, reduces := isGPU(d.Devices[0]), sh.kind == comm.AllReduce || sh.kind == comm.ReduceScatter; gpu && d.oneIn(2) || !reduces && d.oneIn(8) {
		sh.share = device.MiB * device.Size(1+d.random.IntN(2))
		if gpu {
			sh.share *= 2
		}
	}
	return sh
}

// part is one rank's operation and buffers in a collective.
type part struct {
	op     comm.Op
	tag    byte
	blocks []*block // the one that it receives in is first
}

// supply returns a buffer that is being filled.
type supply func(*groupRank, device.Size) (*block, error)

// prepare allocates and fills the buffers.
func (s *groupRank) prepare(sh shape, buffer supply, ranks int) (p part, err error) {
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
func (s *groupRank) buffer(size device.Size) (b *block, err error) {
	for range bufferTries {
		from := pick(s.actor, s.rank.pools)
		if from.private || s.oneIn(2) {
			from = s.rank.defaultPool
		}
		if b, err = s.filled(from, size, s.stream.Stream); err == nil || !expected(err) {
			break
		}
	}
	return b, err
}

// release frees all but so many of the buffers.
func (s *groupRank) release(p *part, leave int) {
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

// errCutShort is a collective that was issued, and that an abort of the group driver's has ended.
var errCutShort = errors.New("cut short")

// prepare returns every rank's part, or holds nothing.
func (d *groupDriver) prepare(sh shape, buffer supply) (parts []part, err error) {
	for _, s := range d.members {
		p, err := s.prepare(sh, buffer, len(d.members))
		if err != nil {
			d.release(parts)
			return nil, err
		}
		parts = append(parts, p)
	}
	return parts, nil
}

func (d *groupDriver) release(parts []part) {
	for i := range parts {
		d.members[i].release(&parts[i], 0)
		d.members[i].discard()
	}
}

// collective issues a collective on new buffers.
func (d *groupDriver) collective(sh shape, meanwhile func()) error {
	parts, err := d.prepare(sh, (*groupRank).buffer)
	if err != nil {
		return err
	}
	return d.issue(sh, parts, meanwhile)
}

// issue issues a collective on all ranks, enqueues reading it back, frees its buffers, and then calls meanwhile, if
// that is not nil. Whatever has happened by then, work that says it has succeeded must have the right bytes.
func (d *groupDriver) issue(sh shape, parts []part, meanwhile func()) (err error) {
	defer d.release(parts)
	calls := make([]comm.Call, len(d.members))
	for i, s := range d.members {
		calls[i] = comm.Call{Comm: d.group[i], After: s.stream.Stream, Ops: []comm.Op{parts[i].op}}
	}
	var works []*comm.Work
	issue := func() { works, err = comm.Together(context.Background(), calls...) }
	if d.shared {
		d.monitor.Together(len(calls), issue)
	} else {
		issue()
	}
	if err != nil {
		return err
	}
	result := sh.result(parts)
	for i, s := range d.members {
		s.release(&parts[i], 1)
		err = errors.Join(err, s.readResult(works[i], parts[i].blocks[0], result))
		s.release(&parts[i], 0)
	}
	sound := d.failure() == nil
	if meanwhile != nil {
		meanwhile()
	}
	for i, s := range d.members {
		switch failure := works[i].Wait(context.Background()); {
		case failure == nil:
			s.verifyReadbacks(0)
		case meanwhile != nil && sound && errors.Is(failure, comm.ErrAborted):
			err = errors.Join(err, fmt.Errorf("%w: %w", errCutShort, failure))
		default:
			err = errors.Join(err, failure)
		}
	}
	return err
}

func (s *groupRank) readResult(w *comm.Work, recv *block, tags []byte) error {
	err := w.Before(s.stream.Stream)
	size := recv.Size() / device.Size(len(tags))
	for i, tag := range tags {
		if err == nil {
			err = s.expect(slice(recv.Block, size*device.Size(i), size), tag, s.stream.Stream)
		}
	}
	return err
}
