package alloc

import (
	"github.com/segalloc/segalloc/alloc/internal/arena"
	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/alloc/internal/history"
	"github.com/segalloc/segalloc/alloc/internal/lockrank"
	"github.com/segalloc/segalloc/alloc/internal/ordered"
	"github.com/segalloc/segalloc/alloc/internal/policy"
	"github.com/segalloc/segalloc/alloc/internal/reentry"
	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/alloc/internal/slots"
	"github.com/segalloc/segalloc/alloc/internal/stats"
	"github.com/segalloc/segalloc/internal/settings"
	"github.com/segalloc/segalloc/snapshot"
)

// heap holds the segments of one stream in one pool. When the stream closes, the
// heap is an orphan until a new stream adopts it or its last segment has gone.
type heap struct {
	alloc  *Allocator
	pool   *Pool
	serial uint64

	// These fields are written under the allocator's lock and the heap's, so either one is enough to read them.
	stream   *Stream
	orphan   bool
	dropped  bool // The allocator has forgotten the heap, so its lock is no longer part of every lock.
	segments ordered.Set[*segment]
	paged    *pageRange // It is nil while the heap has only whole segments.
	incoming int        // This many misses are mapping segments for the heap. The allocator's lock alone guards it.
	// rangeBackoff is how many whole segments the heap maps before it asks for a range again, after the device has refused one.
	rangeBackoff int

	// The lock guards all the fields after it.
	mu lockrank.Mutex
	// fastPathStream is the heap's stream, or nil while all its requests must take the slow path.
	fastPathStream *Stream
	usesPages      bool // New large blocks go in the heap's range.
	arena          arena.Arena[blockData, *segment]
	placer         policy.Placer
	shard          stats.Shard
	log            history.Log
	pending        fence.Queue[*block]
	awaited        awaitedBacklog
	tainted        []*block // These are pending too, because failed work has used them.
	spareUses      fence.SpareUses
	changes        heapChanges
	small          policy.SmallSegments
	// uncheckedUntil is the last free that debug mode has let go straight to the cache.
	uncheckedUntil fence.Point
	extras         slots.Table[extras]
}

func (h *heap) lock()   { h.mu.Lock(lockrank.Heap) }
func (h *heap) unlock() { h.mu.Unlock() }

// effects is the work that a change to a heap leaves for after the heap has been unlocked.
// Whoever changes a heap's statistics calls takeEffects before unlocking it, and run afterwards.
type effects struct {
	heap      *heap
	rebalance bool
	outbox    history.Outbox
}

// hasEffects lets a hit skip takeEffects and run, as it nearly always can.
func (h *heap) hasEffects() bool { return h.shard.MustReport() || h.log.HasOutbox() }

func (h *heap) takeEffects(into *effects) {
	h.mu.AssertHeld()
	into.heap = h
	if h.shard.MustReport() && !h.dropped {
		into.rebalance = h.alloc.peaks.Report(&h.shard, h.pool.totals, h)
	}
	h.log.TakeOutbox(&into.outbox)
}

// run brings the peaks up to date, and then calls the subscribers, which may panic.
func (e *effects) run() {
	a := e.heap.alloc
	if e.rebalance {
		a.lock()
		a.rebalancePeaks(e.heap.pool, func() {})
		a.unlock()
	}
	if !e.outbox.Empty() {
		lockrank.AssertNoneHeld()
		a.callbacks.Run(reentry.Subscriber, e.outbox.Publish)
	}
}

// update runs change under the heap's lock, and then runs its effects. It skips a heap that has been dropped.
func (h *heap) update(change func()) {
	var after effects
	h.lock()
	if !h.dropped {
		change()
	}
	h.takeEffects(&after)
	h.unlock()
	after.run()
}

// updateSegments works like update, and takes the allocator's lock too, which a change to the heap's set of segments needs.
func (h *heap) updateSegments(change func()) {
	var after effects
	h.alloc.lock()
	h.lock()
	change()
	h.takeEffects(&after)
	h.unlock()
	h.alloc.unlock()
	after.run()
}

// rebalancePeaks locks the heaps that may have slack, brings the peaks of the device and of the pool up to
// date, and calls read while the totals are exact. Heaps that have not been used lately are not among those.
func (a *Allocator) rebalancePeaks(p *Pool, read func()) {
	a.mu.AssertHeld()
	var buffer [16]*heap
	heaps := a.peaks.BeginRebalance(buffer[:0])
	for _, h := range heaps {
		h.lock()
	}
	a.peaks.Rebalance(p.totals)
	read()
	a.peaks.EndRebalance()
	for _, h := range heaps {
		h.unlock()
	}
}

// refresh takes in a change to the allocator, the pool or the stream. The caller holds the allocator's lock and the heap's.
func (h *heap) refresh() {
	a, p, s := h.alloc, h.pool, h.stream
	a.mu.AssertHeld()
	h.mu.AssertHeld()
	h.updateBudget(p.usage())
	h.usesPages = h.paged != nil && h.mayPage() && p.checkServes(s) == nil
	tuned := p.traits.Tunable && (a.isHost() || a.tuning.Load().Torch != settings.Torch{})
	h.fastPathStream = nil
	if p.checkServes(s) == nil && s.capture.Load() == nil && !a.recordsStacks() && !tuned {
		h.fastPathStream = s
	}
}

// updateBudget tells the placer what it may spend. The caller holds the allocator's lock and the heap's.
func (h *heap) updateBudget(u policy.Usage) {
	budget := h.alloc.budget.ForPlacers(u)
	budget.MayPage = h.mayPage()
	budget.Growing = budget.MayPage && len(h.pool.pagedHeaps) == 0
	h.placer.SetBudget(budget)
}

// heapFor returns the stream's heap in the pool. The first request there adopts an orphan if it can, with
// its cache and all that its placer has learnt, so a program with a stream for each request stays warm.
func (p *Pool) heapFor(s *Stream) (*heap, error) {
	if h := s.heapIn(p); h != nil {
		return h, nil
	}
	a := p.alloc
	a.lock()
	defer a.unlock()
	if h := s.heapIn(p); h != nil {
		return h, nil
	}
	if err := p.checkServes(s); err != nil {
		return nil, err
	}
	h := p.takeOrphan()
	if h == nil {
		h = p.addHeap()
	}
	h.lock()
	defer h.unlock()
	h.stream, h.orphan = s, false
	h.refresh()
	s.addHeap(h)
	return h, nil
}

// takeOrphan returns an orphan for a new stream, or nil. It passes over those with large blocks in use. The memory
// of such a block would have to wait for the new stream, or for a graph that is captured on it, and neither has used it.
func (p *Pool) takeOrphan() *heap {
	for _, h := range p.orphans.Last(heapsPerMiss) {
		h.lock()
		inUse := h.shard.ActiveBlocks(sizes.Large)
		h.unlock()
		if inUse == 0 {
			p.orphans.Delete(h.serial)
			return h
		}
	}
	return nil
}

func (p *Pool) addHeap() *heap {
	a := p.alloc
	a.serials.heap++
	h := &heap{alloc: a, pool: p, serial: a.serials.heap, placer: p.traits.Placer, log: a.events.NewLog(p.name, p.recorded)}
	h.arena.UseFirstFit = p.traits.FirstFit
	for _, c := range p.accounts() {
		c.heaps.Put(h.serial, h)
	}
	return h
}

// makeOrphan is for a heap whose stream has finished all its work, so that any other stream may use its free blocks.
func (h *heap) makeOrphan() {
	h.alloc.mu.AssertHeld()
	h.lock()
	defer h.unlock()
	h.orphan = true
	h.pool.orphans.Put(h.serial, h)
	if seg := h.segments.Get(h.small.Kept()); seg != nil {
		h.noteChanged(seg)
	}
	h.small.Forget()
	for b := range h.blocks {
		b.Data.orphaned = isLive(b)
	}
	h.dropIfDone()
}

// dropIfDone forgets a range that has no pages, and an orphan or a closed pool's heap
// that has no segment. The caller holds the allocator's lock and the heap's.
func (h *heap) dropIfDone() {
	a, p := h.alloc, h.pool
	h.dropRangeIfEmpty()
	if h.segments.Len()+h.incoming > 0 || h.paged != nil || !h.orphan && !p.finished() || h.dropped {
		return
	}
	h.log.Close()
	a.peaks.Remove(&h.shard, p.totals)
	for _, c := range p.accounts() {
		c.heaps.Delete(h.serial)
	}
	p.orphans.Delete(h.serial)
	a.idle.withPending.Delete(h.serial)
	h.stream.removeHeap(h)
	// A stale handle, or a block that has moved to another heap, can keep this structure alive.
	h.arena.Clear()
	h.placer = policy.Placer{}
	h.extras = slots.Table[extras]{}
	h.dropped = true
	p.dropIfDone()
}

// attach makes a segment the heap's, apart from its blocks. The caller holds the allocator's lock and the heap's.
func (h *heap) attach(seg *segment) {
	seg.heap = h
	h.segments.Put(uint64(seg.ID), seg)
	if seg.sizePool == sizes.Small {
		h.small.Add(uint64(seg.ID))
	}
	h.noteChanged(seg)
}

// detach undoes attach.
func (h *heap) detach(seg *segment) {
	a := h.alloc
	a.listChanges(h) // The heap's list of changes must not lead to a segment that is no longer its own.
	a.idle.unlist(seg)
	h.segments.Delete(uint64(seg.ID))
	if seg.sizePool == sizes.Small {
		h.small.Remove(uint64(seg.ID))
	}
}

// takeOver moves a segment, with its live blocks and its pending frees, from another of the pool's heaps. That heap's
// stream must have finished with the segment. The caller holds the allocator's lock and the locks of both heaps.
func (h *heap) takeOver(seg *segment) {
	from := seg.heap
	from.mu.AssertHeld()
	h.mu.AssertHeld()
	var counts stats.Counts
	anyPending := false
	for b := range seg.blocks.Blocks() {
		b.Data.heap.Store(h)
		from.moveExtras(h, b)
		b.Data.allocRecord = policy.AllocRecord{} // It would mean nothing to this heap's placer.
		anyPending = anyPending || stateOf(b) == snapshot.PendingFree
		counts.Add(stateOf(b), b.Size(), b.Data.requested)
	}
	if seg.blocks.InUse() > 0 { // The one block of an idle segment is no fragment.
		from.shard.MoveTo(&h.shard, seg.sizePool, counts)
	}
	if anyPending {
		from.pending.MoveTo(&h.pending, func(b *block) bool { return segmentOf(b) == seg })
		from.moveTainted(h, seg)
	}
	from.detach(seg)
	from.arena.MoveTo(&h.arena, &seg.blocks)
	h.attach(seg)
	from.dropIfDone()
	for _, c := range h.pool.accounts() {
		c.counters.Handovers++
	}
}
