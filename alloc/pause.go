package alloc

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
)

// Contents says what becomes of the data in a pool that is paused.
type Contents uint8

// The choices.
const (
	KeepContents    Contents = iota // in pinned host memory, until the pool resumes
	DiscardContents                 // the blocks come back undefined
)

// pause is what a paused pool needs to resume. It can outlast a pause or a resume, if giving it back fails.
type pause struct {
	contents Contents
	segments []*segment // oldest first
	failed   bool       // before it took any memory, and its copies may still be running
	hostCopy
}

func (p *Pool) errPaused() error { return fmt.Errorf("alloc: pool %q is %w", p.name, ErrPaused) }

// Paused reports whether the pool is paused, or is on its way there or back.
func (p *Pool) Paused() bool {
	if p.unmade() {
		return false
	}
	p.alloc.mu.Lock()
	defer p.alloc.mu.Unlock()
	return p.paused
}

// pausedInVain reports whether a closed pool still has a pause, and nothing to resume for.
func (p *Pool) pausedInVain() bool {
	p.alloc.lockAll()
	defer p.alloc.unlockAll()
	return p.pause != nil && p.closed && p.graphs == 0 && p.total(bothKinds, activeBlocks) == 0
}

// setPause needs the turn, and takes a.mu.
func (p *Pool) setPause(to *pause) {
	p.alloc.mu.Lock()
	defer p.alloc.mu.Unlock()
	p.pause = to
}

// transition runs f, a pause or a resume, in its turn.
func (p *Pool) transition(ctx context.Context, doing string, f func() error) error {
	switch {
	case p.unmade():
		return errNoPool
	case ctx == nil:
		return errNoContext
	}
	err := errors.Join(p.alloc.checkOpen(), context.Cause(ctx))
	if err == nil {
		queueing, cancel := p.alloc.bounded(ctx)
		defer cancel()
		err = p.inTurn(queueing, f)
	}
	if cause := context.Cause(ctx); err != nil && cause != nil && !errors.Is(err, cause) {
		err = fmt.Errorf("%w: %w", err, cause)
	}
	return p.named(doing, err)
}

// Pause gives the pool's memory back to the device, and keeps its addresses and
// its blocks. It first waits for the work on all of the allocator's streams, and
// for collectives on the pool's blocks. Subscribers and communicators see each
// segment freed. Until Resume, blocks can be freed, and every other use is [ErrPaused].
// Work that the caller enqueues on them by address would fault.
//
// It refuses a pool that has lent live blocks, that has a peer buffer, or that a
// graph's collective has used while that communicator exists.
//
// If it fails, the pool goes on as before, unless memory had begun to go or may still
// be being copied: then [Pool.Paused] is true, and either Pause or Resume can follow.
// A ctx without a deadline gets the allocator's timeout for each wait.
func (p *Pool) Pause(ctx context.Context, contents Contents) error {
	return p.transition(ctx, "pausing", func() error {
		a := p.alloc
		_, pages := a.dev.(device.Pager)
		switch {
		case contents > DiscardContents:
			return fmt.Errorf("%w: unknown contents %d", ErrInvalid, contents)
		case !pages:
			return errors.ErrUnsupported
		case !p.Paused() || p.pause.failed:
			if err := p.prepare(ctx, contents); err != nil {
				return err
			}
		case contents < p.pause.contents:
			return fmt.Errorf("it is %w already, without its contents", ErrPaused)
		}
		err := p.evict(ctx)
		if err == nil {
			a.config.log.Info("pool paused", "pool", p.name, "bytes", int64(p.Stats().PausedBytes), "host_bytes", int64(p.pause.size()))
		}
		return err
	})
}

// prepare does the part of a pause that can be undone.
func (p *Pool) prepare(ctx context.Context, contents Contents) error {
	a := p.alloc
	undo := p.forgetPause
	if p.Paused() { // by one that has failed
		undo = p.callOff
	}
	if err := undo(ctx); err != nil {
		return err
	}
	if err := a.change(p.markPaused); err != nil {
		return err
	}
	p.setPause(&pause{contents: contents, hostCopy: hostCopy{alloc: a}})
	err := p.quiesce(ctx)
	if err == nil && contents == KeepContents {
		a.debug.flush() // it may be writing a guard, and begins no other in a paused pool
		err = p.pause.save(ctx, p.liveRanges())
	}
	if err != nil {
		return errors.Join(err, p.callOff(context.Background()))
	}
	a.debug.exclusively(func() {
		a.lockAll()
		defer a.unlockAll()
		p.pauses++
		p.pause.segments = p.segments()
		for _, seg := range p.pause.segments {
			seg.pausing = true
		}
	})
	return nil
}

// callOff undoes a pause that has taken no memory. The pool stays paused for
// as long as its copies may be running, since an unmap under them would fault.
func (p *Pool) callOff(ctx context.Context) error {
	if err := p.pause.settle(ctx); p.pause.copying {
		p.pause.failed = true
		return err
	}
	p.unpause()
	return p.forgetPause(ctx)
}

// segments returns the pool's, oldest first. It needs a.mu.
func (p *Pool) segments() []*segment {
	return slices.DeleteFunc(p.alloc.segmentsByAge(), func(seg *segment) bool { return seg.pool != p })
}

// markPaused needs every lock.
func (p *Pool) markPaused() error {
	switch {
	case p.alloc.closed.Load() || p.closed && p.graphs+len(p.heaps) == 0:
		return ErrClosed
	case p.captures > 0:
		return fmt.Errorf("a graph is %w into it", ErrCapturing)
	}
	for _, seg := range p.segments() {
		for _, k := range seg.keepers {
			if k.captured && !k.watch.gone {
				return fmt.Errorf("%w: a graph has captured a collective of %q on %v, which must keep its memory for as long as that communicator exists", ErrBusy, k.watch.name, seg.Segment)
			}
		}
		if by := seg.abandonedBy(); by != nil {
			return abandoned(seg, by)
		}
		for n := seg.first; n != nil; n = n.next {
			if by := n.sharedBy(); by != nil {
				return fmt.Errorf("%w: %q has mapped %v into other devices", ErrBusy, by.holder, seg.Segment)
			}
			if n.borrowed && n.state == snapshot.Allocated {
				return fmt.Errorf("%w: it has lent %v to the default pool", ErrBusy, n.block())
			}
		}
	}
	p.paused = true
	return nil
}

func (p *Pool) unpause() {
	_ = p.alloc.change(func() error {
		p.paused = false
		return nil
	})
}

// quiesce waits until nothing touches the pool, and its watchers would let go of it.
func (p *Pool) quiesce(ctx context.Context) error {
	a := p.alloc
	if err := a.awaitEnqueues(ctx, p.is); err != nil {
		return err
	}
	var work uses
	var held []candidate
	a.lockAll()
	for _, seg := range p.segments() {
		held = append(held, candidate{segment: seg})
		for n := seg.first; n != nil; n = n.next {
			if n.uses != nil {
				work.pins = append(work.pins, n.uses.pins...)
			}
		}
	}
	a.unlockAll()
	enqueued := usesUpToNow(a.allStreams()...)
	alive := answered{}
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	return await(ctx, func(now *obstacles) {
		work.note(now)
		for _, u := range enqueued {
			u.noteRunning(now)
		}
		for _, w := range a.slowWatchers(ctx, held, alive) {
			now.holder(w.name)
		}
	})
}

// liveRanges returns the runs of live blocks. It takes every lock.
func (p *Pool) liveRanges() (ranges []savedRange) {
	p.alloc.lockAll()
	defer p.alloc.unlockAll()
	for _, seg := range p.segments() {
		for n := seg.first; n != nil; n = n.next {
			switch {
			case !n.worthKeeping():
			case n.prev != nil && n.prev.worthKeeping():
				ranges[len(ranges)-1].size += n.size
			default:
				ranges = append(ranges, savedRange{seg: seg, ptr: n.ptr, size: n.size})
			}
		}
	}
	return ranges
}

// worthKeeping reports whether the program, or a graph, may still read n.
func (n *node) worthKeeping() bool {
	return n.state == snapshot.Allocated || n.uses != nil && n.uses.inGraph()
}

// evict takes the memory from under every segment of the pause, from any state.
func (p *Pool) evict(ctx context.Context) error {
	a := p.alloc
	if err := p.pause.settle(ctx); err != nil {
		return err
	}
	for _, seg := range p.pause.segments {
		a.mu.Lock()
		if seg.phase == inService {
			a.withdrawAndUnlock(seg)
			continue
		}
		if seg.phase == evicted && seg.backed {
			seg.phase = recalling
		}
		a.mu.Unlock()
	}
	leaving := slices.DeleteFunc(a.allReleasing(), func(seg *segment) bool { return seg.pool != p })
	leaving = append(leaving, p.pause.segments...)
	return a.awaitBounded(ctx, func(now *obstacles) { a.followUp(leaving, now) })
}

// evictedBytes needs every lock.
func (p *Pool) evictedBytes() (sum device.Size) {
	for _, h := range p.heaps {
		for _, seg := range h.segments {
			if !seg.backed {
				sum += seg.Size
			}
		}
	}
	return sum
}
