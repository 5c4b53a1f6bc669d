package alloc

import (
	"context"
	"fmt"

	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/alloc/internal/lockrank"
	"github.com/segalloc/segalloc/alloc/internal/wait"
	"github.com/segalloc/segalloc/trace"
)

// usesOf returns the block's list of uses, which it starts if there is none.
func (h *heap) usesOf(b *block) *fence.Uses {
	h.mu.AssertHeld()
	if b.Data.uses == nil {
		b.Data.uses = h.spareUses.Get()
	}
	return b.Data.uses
}

// freeSlowly frees any block that is not empty, or says why it cannot.
func (a *Allocator) freeSlowly(b Block) error {
	var freedAt *trace.Stack
	if owner := b.pool().alloc; owner.debug != nil || owner.events.On() {
		freedAt = owner.captureStack()
	}
	h := b.lockHeap()
	err := a.checkLive(h, b)
	if err == nil && b.generation&sliceMark != 0 {
		err = fmt.Errorf("alloc: %w: %v is a slice; free %v", ErrInvalid, b, handleOf(b.block))
	}
	if err != nil {
		h.unlock()
		return err
	}
	if freedAt != nil {
		b.block.Data.meta = b.block.Data.meta.Freed(freedAt)
	}
	var buffer [2]fence.Point
	size, uncached := b.block.Size(), h.isUncached(b.block)
	points, checked := h.free(b.block, buffer[:0])
	poolClosed := h.pool.closed
	var after effects
	h.takeEffects(&after)
	h.unlock()

	for _, p := range points {
		if h.pool.traits.EventPerFree || a.config.PromptFrees {
			p.Cover()
		} else {
			p.CoverFree(size)
		}
	}
	h.alloc.debug.add(checked) // This comes before the subscribers, since one that panics must not leave the block held.
	after.run()
	if uncached {
		h.releaseUncached()
	}
	if poolClosed {
		h.alloc.releaseClosedPools()
	}
	return h.alloc.debug.checkFreed(checked)
}

// free frees a live block. If its free is pending, it appends the points that the free waits for to a
// list, and the caller should have events cover them. In debug mode the caller passes checked to the debugger.
func (h *heap) free(b *block, list []fence.Point) (points []fence.Point, checked *checkedBlock) {
	h.requestFree(b)
	b.Data.pending, b.Data.borrowed = true, false
	h.shard.BeginPending(b.Segment().SizePool(), b.Size())
	h.record(b, trace.FreeRequested, trace.FreeRequested)
	if g := h.stream.capture.Load(); g != nil {
		g.hold(h, b) // The captured work may use the block.
	}
	checked = h.alloc.debug.intercept(h, b)
	uses := b.Data.uses
	if uses == nil {
		h.completeFree(b)
		return list, checked
	}
	list = append(list, uses.Freed()...)
	if uses.Ended() && !h.pool.inLockstep() {
		h.completeFree(b)
		return nil, checked
	}
	h.arena.UnmarkLongLived(b) // Otherwise new long-lived blocks would join it, and keep its segment in use.
	h.pending.Add(b, uses)
	h.notePending(b)
	h.noteHeapChanged()
	return list, checked
}

// completeFree returns a freed block whose uses have ended to the cache, unless one of them has failed.
func (h *heap) completeFree(b *block) {
	if uses := b.Data.uses; uses != nil && uses.Tainted() {
		h.keepTainted(b)
	} else {
		h.finishFree(b)
	}
}

// finishFree returns a pending block to the cache.
func (h *heap) finishFree(b *block) {
	if uses := b.Data.uses; uses != nil {
		b.Data.uses = nil
		h.spareUses.Put(uses)
	}
	h.record(b, trace.FreeCompleted, trace.FreeCompleted)
	b.Data.pending = false
	h.shard.EndPending(b.Segment().SizePool(), b.Size())
	h.returnToCache(b)
}

// pendingFrees counts the frees that a reap may complete. The caller holds the heap's lock.
func (h *heap) pendingFrees() int { return h.pending.Len() + len(h.tainted) }

// reap completes the pending frees whose uses have ended, and records in found what holds up the others. Only the frees up to
// a ticket are waited for, and in a lockstep pool only those complete. It reports whether one of them waits for a muted stream.
func (h *heap) reap(ctx context.Context, upTo fence.Ticket, found *wait.Blockers) (muted bool) {
	for lookAgain := true; lookAgain; {
		h.lock()
		count, conditions := h.pendingFrees(), h.pending.Conditions()
		h.unlock()
		if count == 0 {
			return false
		}
		lockrank.AssertNoneHeld()
		failed := conditions.Poll(ctx)
		lookAgain = false
		h.update(func() {
			lookAgain = h.pending.Requeue()
			if h.pool.inLockstep() {
				h.pending.Collect(upTo, h.completeFree)
			} else {
				h.pending.Collect(fence.AllTickets, h.completeFree)
			}
			if !h.pool.inLockstep() {
				h.returnTainted()
			}
			if !lookAgain {
				muted = h.pending.ReportBlockers(upTo, failed, found)
			}
		})
	}
	return muted
}

// reapFinished completes the pending frees that have finished, and waits for none.
func (h *heap) reapFinished() { h.reap(wait.Once, 0, new(wait.Blockers)) }

// reapPools reaps every heap of the chosen pools that has pending frees.
func (a *Allocator) reapPools(ctx context.Context, chosen poolFilter, found *wait.Blockers) {
	for _, h := range a.heapsWithPending(chosen) {
		h.reap(ctx, fence.AllTickets, found)
	}
}

// RecordStream says that work on s uses b, as PyTorch's record_stream does. After
// b is freed, it is not reused until s has finished all that was enqueued by then.
// Frees of less than 256 KiB share an event, so such a block may also wait for work that s gets a little later.
// It does not order s after b's own stream: that is the caller's job.
//
// If s is being captured, b is not reused for as long as the graph lives.
func (a *Allocator) RecordStream(b Block, s *Stream) error {
	s, err := a.Resolve(s)
	if err != nil {
		return err
	}
	return a.withUsableBlock(b, func(h *heap, b *block) {
		if g := s.capture.Load(); g != nil && g.hold(h, b) {
			return
		}
		if h.stream != s {
			h.usesOf(b).AddStream(s.timeline)
		}
	})
}
