package alloc

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/alloc/internal/hostcopy"
	"github.com/segalloc/segalloc/alloc/internal/stats"
	"github.com/segalloc/segalloc/alloc/internal/wait"
	"github.com/segalloc/segalloc/device"
)

// Contents says what becomes of the data in a pool that is paused.
type Contents uint8

// The choices.
const (
	KeepContents    Contents = iota // in pinned host memory, until the pool resumes
	DiscardContents                 // the blocks come back undefined
)

// pause is what a paused pool needs to resume. The pool's turn guards it. It
// outlasts a resume, or a pause that was called off, if giving the host copy back fails.
type pause struct {
	contents Contents
	saved    *hostcopy.Copy
	// committed is set once the pool's memory may begin to go. Until then the pause can be called off.
	committed bool
	segments  []*segment // These are the pool's segments at that moment, oldest first.
}

func (p *Pool) errPaused() error { return fmt.Errorf("alloc: pool %q is %w", p.name, ErrPaused) }

// Paused reports whether the pool is paused, or is on its way there or back.
func (p *Pool) Paused() bool {
	p.alloc.lock()
	defer p.alloc.unlock()
	return p.paused
}

// isPausedInVain reports whether a pool that has finished still has a pause, and no block to resume for.
func (p *Pool) isPausedInVain() bool {
	a := p.alloc
	a.lockAll()
	defer a.unlockAll()
	return p.pause != nil && p.finished() && a.readGauges(&p.account)[stats.ActiveBlocks][stats.BothPools].Current == 0
}

func (p *Pool) setPause(to *pause) {
	p.alloc.lock()
	defer p.alloc.unlock()
	p.pause = to
}

// transition runs f, a pause or a resume, in the pool's turn.
func (p *Pool) transition(ctx context.Context, doing string, f func() error) error {
	a := p.alloc
	err := errors.Join(a.checkOpen(), a.checkNotInSegmentEvent(), context.Cause(ctx))
	if err == nil {
		queueing, cancel := a.bounded(ctx)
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
// It refuses a pool that has lent live blocks, that a capture is allocating from, that has a peer buffer or a block that another process has mapped, or that a
// graph's collective has used while that communicator exists.
//
// If it fails, the pool goes on as before, unless memory had begun to go or may still
// be being copied: then [Pool.Paused] is true, and either Pause or Resume can follow.
// A page comes back with one mapping, the one that it was last in use through.
// A ctx without a deadline gets the allocator's timeout for each wait.
func (p *Pool) Pause(ctx context.Context, contents Contents) error {
	return p.transition(ctx, "pausing", func() error {
		a := p.alloc
		_, canEvict := p.pager()
		switch {
		case contents > DiscardContents:
			return fmt.Errorf("%w: unknown contents %d", ErrInvalid, contents)
		case !canEvict:
			return errors.ErrUnsupported
		case !p.Paused() || !p.pause.committed:
			if err := p.preparePause(ctx, contents); err != nil {
				return err
			}
		case contents == KeepContents && p.pause.contents == DiscardContents:
			return fmt.Errorf("it is %w already, without its contents", ErrPaused)
		}
		if err := p.evict(ctx); err != nil {
			return err
		}
		a.config.log.Info("pool paused", "pool", p.name, "bytes", int64(p.Stats().PausedBytes), "host_bytes", int64(p.pause.saved.Size()))
		return nil
	})
}

// preparePause does the part of a pause that can be undone, and commits the pause if that works.
func (p *Pool) preparePause(ctx context.Context, contents Contents) (err error) {
	a := p.alloc
	if err := p.callOffPause(ctx); err != nil { // An earlier pause may have left something behind.
		return err
	}
	err = a.reconfigure(func() error {
		if err := p.checkCanPause(); err != nil {
			return err
		}
		p.paused = true
		p.pause = &pause{contents: contents, saved: hostcopy.New(a.dev, a.config.Timeout)}
		p.relistSegments()
		return nil
	})
	if err != nil {
		return err
	}
	defer func() { // The pause is called off when a hold's poll panics, too.
		if !p.pause.committed {
			err = errors.Join(err, p.callOffPause(context.Background()))
		}
	}()
	err = p.quiesce(ctx)
	if err == nil {
		err = p.unsharePages(ctx)
	}
	if err == nil && contents == KeepContents {
		a.debug.flush() // Debug mode may be writing a guard, and begins no other in a paused pool.
		err = p.pause.saved.Save(ctx, p.liveRanges())
	}
	if err == nil {
		a.debug.exclusively(p.commitPause)
	}
	return err
}

// unsharePages leaves each page of a pool that nothing touches with one mapping, because each evicted mapping gets memory of its own at the resume.
func (p *Pool) unsharePages(ctx context.Context) error {
	a := p.alloc
	return a.await(ctx, func(found *wait.Blockers) {
		var aliases []*mapping
		var points []fence.Point
		a.lock()
		p.lockRanges()
		for _, seg := range p.segments() {
			if seg.isAlias() {
				aliases, points = append(aliases, seg.mapping), append(points, seg.lastUse())
			}
		}
		p.unlockRanges()
		retired := a.retireSpare(aliases...)
		a.unlock()
		a.withdrawAll(retired)
		for _, point := range points {
			point.Poll(found)
		}
		a.retryUnmaps(slices.DeleteFunc(a.releasing(p.is), func(seg *segment) bool { return !seg.isAlias() }), found)
		found.Waiting = found.Failure == nil && (found.Waiting || len(retired) < len(aliases))
	})
}

func (p *Pool) commitPause() {
	a := p.alloc
	a.lockAll()
	defer a.unlockAll()
	p.pauses++
	p.pause.committed = true
	p.pause.segments = p.segments()
	for _, seg := range p.pause.segments {
		seg.state.Pause()
	}
	var paused device.Size
	for _, other := range a.pools {
		if other.paused {
			paused += a.peaks.Allocated(other.totals)
		}
	}
	a.budget.Paused(paused)
}

// callOffPause undoes a pause that has taken no memory, if there is one. The pool stays
// paused for as long as the pause's copies may be running, since an unmap under them would fault.
func (p *Pool) callOffPause(ctx context.Context) error {
	if p.Paused() {
		if err := p.pause.saved.Wait(ctx); p.pause.saved.Running() {
			return err
		}
		p.unpause()
	}
	return p.endPause(ctx)
}

func (p *Pool) unpause() {
	_ = p.alloc.reconfigure(func() error {
		p.paused = false
		p.relistSegments()
		return nil
	})
}

// segments returns the pool's segments that have not been retired, oldest first.
func (p *Pool) segments() (list []*segment) {
	p.alloc.mu.AssertHeld()
	for seg := range p.alloc.segments.byID.All() {
		if seg.pool == p {
			list = append(list, seg)
		}
	}
	return list
}

// checkCanPause is called under every lock.
func (p *Pool) checkCanPause() error {
	switch {
	case p.alloc.closed.Load() || p.finished() && p.heaps.Len() == 0:
		return ErrClosed
	case p.captures > 0:
		return fmt.Errorf("a graph is %w into it", ErrCapturing)
	}
	for _, seg := range p.segments() {
		if err := seg.checkCanPause(); err != nil {
			return err
		}
	}
	for h := range p.heaps.All() {
		for b := range h.blocks {
			if err := checkCanPause(b); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *segment) checkCanPause() error {
	for _, holder := range s.state.Capturers() {
		if !holder.Destroyed() {
			return fmt.Errorf("%w: a graph has captured a collective of %q on %v, which must keep its memory for as long as that communicator exists", ErrBusy, holder.Name, s.Segment)
		}
	}
	return s.state.Abandoned(&s.Segment)
}

func checkCanPause(b *block) error {
	if err := checkNotExported(b); err != nil {
		return err
	}
	if b.Data.borrowed {
		return fmt.Errorf("%w: it has lent %v to the default pool", ErrBusy, handleOf(b))
	}
	return nil
}

// quiesce waits until nothing touches the pool, and until its watchers would let go of it.
func (p *Pool) quiesce(ctx context.Context) error {
	a := p.alloc
	if err := a.awaitCallsUnderWay(ctx, p.is); err != nil {
		return err
	}
	var uses []*fence.Uses
	var segments []candidate
	a.lockAll()
	for _, seg := range p.segments() {
		segments = append(segments, candidate{segment: seg})
	}
	for h := range p.heaps.All() {
		for b := range h.blocks {
			if b.Data.uses != nil {
				uses = append(uses, b.Data.uses.Clone())
			}
		}
	}
	a.unlockAll()
	enqueued, r := workOn(a.allStreams()...), a.newReleaser()
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	return a.await(ctx, func(found *wait.Blockers) {
		for _, u := range uses {
			u.PollHolds(found)
		}
		enqueued.poll(found)
		for _, holder := range r.slowWatchers(ctx, r.alloc.claimedLeases(segments)) {
			found.AddHolder(holder.Name)
		}
	})
}

// liveRanges returns the runs of blocks that the program, or a graph, may still read.
func (p *Pool) liveRanges() (ranges []hostcopy.Range) {
	p.alloc.lockAll()
	defer p.alloc.unlockAll()
	for seg, parts := range p.alloc.layout() {
		if seg.pool != p {
			continue
		}
		inRun := false
		for _, part := range parts {
			b := part.block
			keep := isLive(b) || b.Data.uses != nil && b.Data.uses.LastingHold() != nil
			switch {
			case keep && inRun:
				ranges[len(ranges)-1].Size += part.size
			case keep:
				ranges = append(ranges, hostcopy.Range{Segment: uint64(seg.ID), Addr: part.addr, Size: part.size})
			}
			inRun = keep
		}
	}
	return ranges
}

// evict takes the memory from under every segment of the pause, from whatever state an earlier attempt has left it in.
func (p *Pool) evict(ctx context.Context) error {
	a := p.alloc
	if err := errors.Join(p.pause.saved.Wait(ctx), a.await(ctx, a.debug.reportFillsUnderWay)); err != nil {
		return err
	}
	for _, seg := range p.pause.segments {
		a.lock()
		if seg.backed { // A resume that has failed may have restored it.
			seg.state.Reopen(false)
		}
		a.unlock()
		a.withdraw(seg)
	}
	leaving := append(a.releasing(p.is), p.pause.segments...)
	return a.await(ctx, func(found *wait.Blockers) { a.retryUnmaps(leaving, found) })
}

// evictedBytes is called under the allocator's lock.
func (p *Pool) evictedBytes() (sum device.Size) {
	for _, seg := range p.segments() {
		if !seg.backed {
			sum += seg.Size
		}
	}
	return sum
}
