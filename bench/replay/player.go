package replay

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

// Pass is the outcome of running a workload once.
type Pass struct {
	PeakReserved device.Size `json:"peak_reserved_bytes"`
	// SegmentsCreated counts the maps: of whole segments, and of pages at each of their addresses.
	SegmentsCreated int64 `json:"segments_created"`
	// SegmentsCreatedLate counts those that the second half of the workload's Ops made.
	SegmentsCreatedLate int64 `json:"segments_created_late"`
	// Reclaims counts the allocations that released idle segments first.
	Reclaims int64 `json:"reclaims"`
	// NsPerOp is wall time over allocations and frees, driver calls included.
	NsPerOp float64 `json:"ns_per_op"`
}

// Player runs a workload on an allocator, as many times as asked.
type Player struct {
	// OnProgress, unless it is nil, is called now and then with how many of the pass's Ops are done.
	OnProgress func(done int)
	// OnEnd, unless it is nil, is called before a pass frees what is left: at the
	// end of the workload, or with the error of the operation that failed.
	OnEnd func(error)

	workload *Workload
	alloc    *alloc.Allocator
	streams  []*alloc.Stream
	blocks   []alloc.Block
}

// NewPlayer returns a player of w on a, and makes the streams that w needs. [Player.Close] closes them.
func NewPlayer(w *Workload, a *alloc.Allocator) (*Player, error) {
	if w == nil || a == nil || w.Slots < 0 || slices.ContainsFunc(w.Ops, func(op Op) bool {
		return int(op.Slot) >= w.Slots || int(op.Stream) >= w.Streams
	}) {
		return nil, fmt.Errorf("replay: %w: no allocator, or a workload whose slots or streams are out of range", alloc.ErrInvalid)
	}
	p := &Player{workload: w, alloc: a, streams: []*alloc.Stream{a.DefaultStream()}, blocks: make([]alloc.Block, w.Slots)}
	for len(p.streams) < w.Streams {
		s, err := a.NewStream()
		if err != nil {
			return nil, errors.Join(err, p.Close())
		}
		p.streams = append(p.streams, s)
	}
	return p, nil
}

// Pass runs the workload, then frees what is left; the cache stays warm.
// It resets the allocator's peak statistics first.
func (p *Player) Pass() (Pass, error) {
	p.alloc.ResetPeakStats()
	n := len(p.workload.Ops)
	before := p.alloc.Stats()
	early, err := p.run(0, n/2)
	halfway := p.alloc.Stats()
	var late time.Duration
	if err == nil {
		late, err = p.run(n/2, n)
	}
	after := p.alloc.Stats()
	return Pass{
		PeakReserved:        after.ReservedBytes.All.Peak,
		SegmentsCreated:     after.DeviceAllocs - before.DeviceAllocs,
		SegmentsCreatedLate: after.DeviceAllocs - halfway.DeviceAllocs,
		Reclaims:            after.Reclaims - before.Reclaims,
		NsPerOp:             float64(early+late) / float64(max(p.workload.Count, 1)),
	}, p.end(err)
}

// Latencies is a [Player.Pass] that returns the time that each of the workload's Ops took,
// with one reading of the clock. It does not call OnProgress.
func (p *Player) Latencies() ([]time.Duration, error) {
	p.alloc.ResetPeakStats()
	times := make([]time.Duration, len(p.workload.Ops))
	clear(times) // so that no operation pays for a page fault here
	start, last := time.Now(), time.Duration(0)
	for i := range times {
		if err := p.play(i, i+1); err != nil {
			return nil, p.end(err)
		}
		now := time.Since(start)
		times[i], last = now-last, now
	}
	return times, p.end(nil)
}

// end frees what a pass has left. It returns the pass's error, or else the first of its own.
func (p *Player) end(err error) error {
	if p.OnEnd != nil {
		p.OnEnd(err)
	}
	for i, b := range p.blocks {
		if freeErr := p.alloc.Free(b); err == nil {
			err = freeErr
		}
		p.blocks[i] = alloc.Block{}
	}
	return err
}

// progressEvery is how many operations pass between calls of OnProgress, so that it adds nothing to NsPerOp.
const progressEvery = 1024

// run plays Ops[from:to] with reports of progress, and returns how long that took.
func (p *Player) run(from, to int) (elapsed time.Duration, err error) {
	start := time.Now()
	for i := from; i < to && err == nil; i += progressEvery {
		if p.OnProgress != nil {
			p.OnProgress(i)
		}
		err = p.play(i, min(i+progressEvery, to))
	}
	return time.Since(start), err
}

// play makes the calls of Ops[from:to].
func (p *Player) play(from, to int) error {
	a, blocks, streams := p.alloc, p.blocks, p.streams
	for i, op := range p.workload.Ops[from:to] {
		var err error
		switch op.Kind {
		case Alloc:
			blocks[op.Slot], err = a.Alloc(op.Size, streams[op.Stream])
		case Free:
			if err = a.Free(blocks[op.Slot]); err == nil {
				blocks[op.Slot] = alloc.Block{}
			}
		case EmptyCache:
			err = a.EmptyCache()
		}
		if err != nil {
			p.namePinning(err, from+i)
			return fmt.Errorf("operation %d of %d: %w", from+i+1, len(p.workload.Ops), err)
		}
	}
	return nil
}

// namePinning labels the blocks in an out-of-memory error with the operations that allocated them.
func (p *Player) namePinning(err error, failed int) {
	oom, ok := errors.AsType[*alloc.OOMError](err)
	if !ok {
		return
	}
	for i, op := range p.workload.Ops[:failed] { // the last allocation in a slot is the live one
		for j := range oom.Pinning {
			if b := &oom.Pinning[j]; op.Kind == Alloc && p.blocks[op.Slot].Ptr() == b.Ptr {
				b.Label, b.Frames = fmt.Sprint("operation ", i+1), nil
			}
		}
	}
}

// Close closes the player's streams.
func (p *Player) Close() error {
	var errs []error
	for _, s := range p.streams {
		errs = append(errs, s.Close())
	}
	return errors.Join(errs...)
}
