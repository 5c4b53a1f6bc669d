package alloc

import (
	"math"
	"slices"

	"github.com/segalloc/segalloc/snapshot"
)

// uses is the work, besides that of its own stream, which touches a block.
// Its lists do not change once the block is freed, and can then be read without a lock.
type uses struct {
	streams []streamUse
	first   [1]streamUse // room for the usual one
	pins    []*Pin
	graphs  []*Pin // they last as long as the program likes, so nothing waits for them
	shares  []*Pin // those of graphs that come from Share
	inquiry *Pin   // debug mode's
	spoiled bool   // by work that is not listed
	ticket  uint64 // heap.deferred at the free
}

type streamUse struct {
	stream *Stream
	until  epoch // set at the free
}

func (n *node) ensureUses() *uses {
	if n.uses == nil {
		n.uses = new(uses)
	}
	return n.uses
}

// ended goes by what is known already, and makes no driver call.
func (u *uses) ended() bool { return u.workEnded() && (u.inquiry == nil || !u.inquiry.held()) }

func (u *uses) inGraph() bool { return slices.ContainsFunc(u.graphs, (*Pin).held) }

func (u *uses) workEnded() bool {
	for _, use := range u.streams {
		if !use.stream.timeline.passed(use.until) {
			return false
		}
	}
	return !slices.ContainsFunc(u.pins, (*Pin).held) && !u.inGraph()
}

// note polls the work, and notes in left what has not ended.
func (u *uses) note(left *obstacles) {
	for _, use := range u.streams {
		use.note(left)
	}
	for _, p := range u.pins {
		if p.poll() {
			left.holder(p.holder)
		}
	}
}

// RecordStream says that work on s uses b, as PyTorch's record_stream does. After
// b is freed, it is not reused until s has finished all that was enqueued by then.
// It does not order s after b's own stream: that is the caller's job.
//
// If s is being captured, b is not reused for as long as the graph lives.
func (a *Allocator) RecordStream(b Block, s *Stream) error {
	s, err := a.Resolve(s)
	if err != nil {
		return err
	}
	return a.withUsableBlock(b, func(n *node) error {
		if g := s.capture.Load(); g != nil && g.hold(n) || n.heap.stream == s {
			return nil
		}
		u := n.ensureUses()
		// Streams that have closed since will touch nothing more.
		u.streams = slices.DeleteFunc(u.streams, func(use streamUse) bool {
			return use.stream == s || use.stream.timeline.over()
		})
		if u.streams == nil {
			u.streams = u.first[:0]
		}
		u.streams = append(u.streams, streamUse{stream: s})
		return nil
	})
}

// deferFree puts a revoked block that has uses on the pending list, unless they have ended already.
func (h *heap) deferFree(n *node) {
	u := n.uses
	for i := range u.streams {
		u.streams[i].until = u.streams[i].stream.timeline.now()
	}
	if !h.inLockstep() && u.ended() {
		h.endUses(n)
		return
	}
	h.deferred++
	n.state, u.ticket = snapshot.PendingFree, h.deferred
	h.pending = append(h.pending, n)
	h.countAwaited(n)
}

// mark records the events that a freed block waits for, now, so that it does not
// also wait for later work. It must be called with no lock held.
func (u *uses) mark() {
	for _, use := range u.streams {
		use.stream.timeline.advanceHere(use.until)
	}
}

// endUses completes the free of a block whose uses have ended, unless one of them failed.
func (h *heap) endUses(n *node) {
	failed := n.uses.failed()
	n.uses = nil
	if !failed {
		h.complete(n)
		return
	}
	n.state = snapshot.PendingFree // for good: it is on no list, and only condemn ends it
	n.seg.spoilage++
	h.idle.stir(n.seg)
}

// spoil treats every part of seg as a block that failed work has used.
func (h *heap) spoil(seg *segment) {
	for n := seg.first; n != nil && !seg.spoiled; n = n.next {
		switch {
		case n.state == snapshot.Inactive:
			h.carve(n, newRequest(n.size, n.size), unlimited, nil)
			h.revoke(n)
			n.ensureUses().spoiled = true
			h.endUses(n)
		case n.state == snapshot.Allocated:
			n.ensureUses().spoiled = true
		case n.uses != nil && n.uses.inquiry == nil: // what debug mode holds was freed before any graph
			n.uses.spoiled = true
		}
	}
}

// condemn makes a segment idle, and keeps it out of use, if spoiled blocks are all that is left in it.
func (h *heap) condemn(seg *segment) {
	var spoiled []*node
	for n := seg.first; n != nil; n = n.next {
		if n.state == snapshot.Allocated || n.uses != nil {
			return
		}
		if n.state == snapshot.PendingFree {
			spoiled = append(spoiled, n)
		}
	}
	for _, n := range spoiled {
		h.complete(n)
	}
	h.setOf(seg.first).remove(seg.first)
	seg.spoilage, seg.spoiled = 0, true
}

// reap completes the pending frees whose uses have ended. It notes in left what
// holds up the others, among the first upTo frees ever deferred. It takes its own locks.
func (h *heap) reap(upTo uint64, left *obstacles) {
	h.reaping.Lock()
	h.mu.Lock()
	waiting := h.awaitable()
	h.mu.Unlock()

	// Newest first, so that one call per stream covers all its epochs.
	var polled, failed []*Stream
	for _, u := range slices.Backward(waiting) {
		for _, use := range u.streams {
			s := use.stream
			if !slices.Contains(polled, s) {
				polled = append(polled, s)
				if err := unlessMuted(s.timeline.advance(use.until)); err != nil {
					left.fail(err)
					failed = append(failed, s)
				}
			}
			if u.ticket <= upTo && s.timeline.awaits(use.until) && !slices.Contains(failed, s) {
				left.stream(s.id)
			}
		}
		for _, p := range u.pins {
			if p.poll() && u.ticket <= upTo {
				left.holder(p.holder)
			}
		}
		if u.inquiry != nil && u.ticket <= upTo && u.workEnded() && u.inquiry.held() {
			left.holder(u.inquiry.holder)
		}
	}

	h.mu.Lock()
	h.awaited = 0
	h.pending = slices.DeleteFunc(h.pending, func(n *node) bool {
		if !n.uses.ended() || h.inLockstep() && n.uses.ticket > upTo {
			h.countAwaited(n)
			return false
		}
		h.endUses(n)
		return true
	})
	h.reaping.Unlock()
	h.unlock()
}

// awaitable returns the uses of the pending frees that end by themselves, oldest first.
func (h *heap) awaitable() (list []*uses) {
	for _, n := range h.pending {
		if !n.uses.inGraph() {
			list = append(list, n.uses)
		}
	}
	return list
}

// inLockstep reports whether pending frees complete only at fixed points. It needs any lock.
func (h *heap) inLockstep() bool { return !h.pool.reapsFreely() }

// reapsFreely reports whether p's pending frees may complete at any moment. It needs any lock.
func (p *Pool) reapsFreely() bool { return !p.lockstep || p.closed }

func (a *Allocator) reapAll(chosen poolFilter, left *obstacles) {
	for _, h := range a.allHeaps(chosen) {
		h.reap(math.MaxUint64, left)
	}
}
