package alloc

import (
	"github.com/segalloc/segalloc/alloc/internal/arena"
	"github.com/segalloc/segalloc/alloc/internal/history"
	"github.com/segalloc/segalloc/alloc/internal/label"
	"github.com/segalloc/segalloc/alloc/internal/policy"
	"github.com/segalloc/segalloc/alloc/internal/reentry"
	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/trace"
)

// Alloc returns size bytes for use on stream s, where nil is the default stream.
// The contents are undefined. Zero bytes give the empty block. The block is in
// the default pool, or while s is being captured, in the graph's pool.
//
// The block may have been freed on s a moment ago, with work on it still
// running. To use it on another stream, order that stream after s and call
// [Allocator.RecordStream].
//
// When memory cannot be had, the error is an [*OOMError]. A size of 2^60 or more
// gets one at once, with no event, count or call to the handler.
func (a *Allocator) Alloc(size device.Size, s *Stream) (Block, error) {
	return a.defaultPool.allocate(size, s, nil)
}

// allocate serves a hit under the heap's lock alone, and leaves everything else to the slow path.
func (p *Pool) allocate(size device.Size, s *Stream, l *label.Label) (Block, error) {
	a := p.alloc
	if s == nil {
		s = a.defaultStream
	}
	h := s.heapIn(p)
	if h == nil || size <= 0 || size >= sizes.MaxRequest || a.callbacks.Inside(reentry.Subscriber) {
		return p.allocateSlowly(size, sizes.Alignment, s, l)
	}
	rounded := sizes.Align(size)
	sizePool := sizes.PoolOf(rounded)
	h.lock()
	var found fit
	switch {
	case h.needsSlowPath(s, sizePool):
	case sizePool == sizes.Large && h.usesPages:
		found = h.pagedFit(rounded)
	case sizePool == sizes.Large && h.arena.UseFirstFit:
		found = h.firstFit(h, rounded)
	default:
		found.block = h.arena.BestFit(sizePool, rounded)
	}
	if found.block == nil {
		h.unlock()
		return p.allocateSlowly(size, sizes.Alignment, s, l)
	}
	b := h.allocateFrom(found, size, rounded, p.traits.LeastRest[sizePool], l.Meta(nil))
	if !h.hasEffects() {
		h.unlock()
		return b, nil
	}
	var after effects
	h.takeEffects(&after)
	h.unlock()
	a.freeOnPanic(&b, after.run)
	return b, nil
}

// needsSlowPath reports whether a request on s must take the slow path even if the cache could serve it. The caller holds the heap's lock.
func (h *heap) needsSlowPath(s *Stream, sizePool sizes.Pool) bool {
	return h.fastPathStream != s ||
		h.pending.Len() > 0 && (h.pool.traits.PollBeforeSearch || h.awaited.tooLarge || sizePool == sizes.Small && h.alloc.config.PromptFrees)
}

// freeOnPanic calls f. If a callback panics in it, the program never gets the block *b, so that block is freed.
func (a *Allocator) freeOnPanic(b *Block, f func()) {
	returned := false
	defer func() {
		if !returned {
			_ = a.Free(*b) // The panic is the error that counts.
		}
	}()
	f()
	returned = true
}

// fit is a block that can serve a request.
type fit struct {
	block *block
	// taken says that the block has been cut to size and put in use already, as one in a range is when it is counted on its pages.
	// That changes no fragment: as in PyTorch's expandable segments, the holes of a range count as none.
	taken bool
	// longLived says that the block is expected to live long. Its segment's bytes beyond uncharged are then waste.
	longLived bool
	uncharged device.Size
}

func newFit(b *block, bounds policy.Bounds) fit {
	return fit{block: b, longLived: !bounds.ShortLived, uncharged: bounds.Uncharged}
}

// bounds returns the placer's bounds for the heap's next request.
func (h *heap) bounds(size device.Size) policy.Bounds {
	h.mu.AssertHeld()
	return h.placer.Bounds(size, h.shard.ActiveBytes())
}

// firstFit searches a heap, which is h or an orphan, for h's next request. It looks
// for a segment that costs nothing, and then for one that the allowance pays for.
func (h *heap) firstFit(in *heap, size device.Size) fit {
	bounds := h.bounds(size)
	b := in.arena.FirstFit(size, bounds.Uncharged, bounds.Largest)
	if b == nil {
		b = in.arena.FirstFit(size, h.placer.Affordable(bounds, h.arena.Waste()), bounds.Largest)
	}
	return newFit(b, bounds)
}

// allocateFrom hands out the first rounded bytes of a free block, and splits off the rest unless it is below leastRest.
func (h *heap) allocateFrom(found fit, requested, rounded, leastRest device.Size, meta *label.Meta) Block {
	h.mu.AssertHeld()
	b, d, seg := found.block, &found.block.Data, found.block.Segment()
	var fragments arena.Fragments
	if !found.taken {
		if seg.InUse() == 0 {
			h.noteChanged(seg.Data)
		}
		fragments = h.arena.Take(b, rounded, leastRest)
	}
	if found.longLived {
		h.arena.MarkLongLived(b, found.uncharged)
	}
	h.shard.Allocate(seg.SizePool(), b.Size(), requested, fragments)
	switch {
	case found.taken:
		d.allocRecord = policy.AllocRecord{}
		h.placer.RaisePeak(h.shard.AllocatedBytes())
	case seg.SizePool() == sizes.Large:
		d.allocRecord = h.placer.NextRecord(b.Size(), h.shard.AllocatedBytes())
	}
	h.placer.Allocated(b.Size())
	if d.heap.Load() != h { // The arena has not used this structure before.
		d.heap.Store(h)
	}
	d.requested = requested
	if meta != nil {
		d.meta = h.alloc.labels.Attach(meta, requested)
	}
	if h.log.On() {
		h.record(b, trace.Alloc, trace.Alloc)
	}
	return handleOf(b)
}

// beginLife hands out a block that is in use already.
func (h *heap) beginLife(b *block, requested device.Size, meta *label.Meta) Block {
	return h.allocateFrom(fit{block: b, taken: true}, requested, 0, 0, meta)
}

// Free gives a block of any pool back. It does not wait: work that is already
// enqueued on the block's stream, or on a stream recorded for it, may go on using it.
//
// In debug mode it does wait, up to the patience, and returns a
// [*CorruptionError] if the block was overrun. The block is freed all the same.
func (a *Allocator) Free(b Block) error {
	if b.block == nil {
		return a.checkOpen()
	}
	d := &b.block.Data
	h := d.heap.Load()
	h.lock()
	// A closed allocator's heap has no fast-path stream, and a slice has another generation, so neither needs a check of its own.
	usableHeap := d.heap.Load() == h && h.fastPathStream != nil && h.alloc == a
	if !usableHeap || d.generation != b.generation || d.uses != nil || d.borrowed {
		h.unlock()
		return a.freeSlowly(b)
	}
	h.requestFree(b.block)
	if h.log.On() {
		h.record(b.block, trace.FreeRequested, trace.FreeCompleted)
	}
	h.returnToCache(b.block)
	if !h.hasEffects() {
		h.unlock()
		return nil
	}
	var after effects
	h.takeEffects(&after)
	h.unlock()
	after.run()
	return nil
}

// requestFree takes a live block from the program. The block stays active until returnToCache.
func (h *heap) requestFree(b *block) {
	h.mu.AssertHeld()
	d := &b.Data
	d.generation += generationStep
	d.meta.Detach(d.requested)
	if d.extras != 0 {
		h.dropExtras(b)
	}
	h.placer.Freed(b.Size(), d.allocRecord)
}

// returnToCache completes the free of a block, which its stream can then get again.
func (h *heap) returnToCache(b *block) {
	h.mu.AssertHeld()
	seg, size, requested := segmentOf(b), b.Size(), b.Data.requested
	if b.Data.meta != nil {
		b.Data.meta = nil
	}
	b.Data.orphaned = false
	if seg == nil {
		h.shard.Free(sizes.Large, size, requested, arena.Fragments{})
		h.returnToRange(b)
		return
	}
	h.shard.Free(seg.sizePool, size, requested, h.arena.Coalesce(b))
	switch seg.blocks.InUse() {
	case 0:
		seg.idleSince = h.stream.timeline.Now()
		seg.idleSearches = h.pool.searches.Load()
		h.noteChanged(seg)
	case seg.taintedBlocks:
		h.withholdTainted(seg)
	}
}

// record adds what has happened to a block to the heap's log: one action, or two that follow each other.
func (h *heap) record(b *block, first, last trace.Action) {
	e := history.Entry{First: first, Last: last, Stream: h.stream.id, Addr: b.Addr(), Size: b.Data.requested}
	if meta := b.Data.meta; meta != nil {
		e.Label, e.Stack = meta.Label, meta.FreedAt
		if first == trace.Alloc {
			e.Stack = meta.AllocatedAt
		}
	}
	h.log.Record(&e)
}
