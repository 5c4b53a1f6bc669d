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
		freedAt = owner.stacks.Capture()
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
	if freedAt != nil && b.block.Data.meta != nil { // The tail that Resize cuts off has none.
		b.block.Data.meta.FreedAt = freedAt
	}
	var buffer [2]fence.Point
	size, uncached := b.block.Size(), h.isUncached(b.block)
	points, checked := h.free(b.block, buffer[:0])
	poolClosed := h.pool.closed
	var after effects
	h.takeEffects(&after)
	h.unlock()

	for _, p := range points {
		if h.pool.traits.EventPerFree {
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
	h.noteHeapChanged()
	return list, checked
}

// completeFree returns a freed block whose uses have ended to the cache. If one of them
// has failed, a peer may still write to the block, so it stays pending until its segment goes.
func (h *heap) completeFree(b *block) {
	tainted := false
	if uses := b.Data.uses; uses != nil {
		tainted = uses.Tainted()
		b.Data.uses = nil
		h.spareUses.Put(uses)
	}
	if tainted && liesInRange(b) {
		h.withholdRange()
		tainted = false
	}
	if !tainted {
		h.record(b, trace.FreeCompleted, trace.FreeCompleted)
		b.Data.pending = false
		h.shard.EndPending(b.Segment().SizePool(), b.Size())
		h.returnToCache(b)
		return
	}
	seg := segmentOf(b)
	seg.taintedBlocks++
	if seg.taintedBlocks == seg.blocks.InUse() {
		h.withholdTainted(seg)
	}
}

// withholdTainted is for a segment in which only tainted blocks are left. It makes the
// segment idle so that it can be released, and keeps it from serving any request until then.
func (h *heap) withholdTainted(seg *segment) {
	var tainted []*block
	for b := range seg.blocks.Blocks() {
		if !b.Free() {
			tainted = append(tainted, b)
		}
	}
	seg.taintedBlocks = 0
	h.arena.Withhold(&seg.blocks)
	for _, b := range tainted {
		h.completeFree(b)
	}
}

// reap completes the pending frees whose uses have ended, and records in found what holds up the others. Only the frees up to
// a ticket are waited for, and in a lockstep pool only those complete. It reports whether one of them waits for a muted stream.
func (h *heap) reap(ctx context.Context, upTo fence.Ticket, found *wait.Blockers) (muted bool) {
	for lookAgain := true; lookAgain; {
		h.lock()
		count, conditions := h.pending.Len(), h.pending.Conditions()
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

// Hold stands for a use of blocks that is on none of the allocator's streams, such as a collective or
// another library's view. A block under a hold may be freed, but is not reused until the hold has ended.
type Hold struct{ hold fence.Hold }

// NewHold returns a hold for work that ends by itself. Errors call it by the name holder, and an
// allocation that has run out of memory waits for it.
//
// When the allocator wants a block back it calls poll, unless that is nil. The function should see whether the
// work has ended, and if so call Release or Taint. It must not wait or call the allocator, and calls can overlap.
func NewHold(holder string, poll func()) *Hold {
	return &Hold{fence.Hold{Holder: holder, Poll: poll, Kind: fence.Work}}
}

// NewExportHold returns a hold for blocks that other devices or libraries have mapped, for as long as the program
// likes. So no allocation waits for it, and [Pool.Pause] refuses the blocks' pool until it has ended. Close waits for it.
func NewExportHold(holder string) *Hold { return &Hold{fence.Hold{Holder: holder, Kind: fence.Export}} }

// Release ends the hold after its work has gone well. Only the first Release or Taint counts.
func (h *Hold) Release() { h.hold.Release() }

// Taint ends the hold after its work has failed: this device is done with the blocks, but a peer may still write
// to them. Once freed they are never handed out again. Their segment is released when nothing else in it is in use.
func (h *Hold) Taint() { h.hold.Taint() }

// Hold puts a live block under a hold.
func (a *Allocator) Hold(b Block, under *Hold) error {
	if under == nil {
		return fmt.Errorf("alloc: %w: nil hold", ErrInvalid)
	}
	return a.withUsableBlock(b, func(h *heap, b *block) { h.usesOf(b).AddHold(&under.hold) })
}
