package alloc

import (
	"errors"
	"fmt"
	"math"

	"github.com/segalloc/segalloc/alloc/internal/arena"
	"github.com/segalloc/segalloc/alloc/internal/label"
	"github.com/segalloc/segalloc/alloc/internal/memcheck"
	"github.com/segalloc/segalloc/alloc/internal/policy"
	"github.com/segalloc/segalloc/alloc/internal/reentry"
	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/settings"
)

// request is an allocation on the slow path. Its steps report whether they have served it, and leave the result in block.
type request struct {
	alloc   *Allocator
	pool    *Pool
	stream  *Stream
	heap    *heap
	capture *Graph          // It is nil unless the stream is being captured.
	tuning  *settings.Torch // It is all zero unless the policy is tunable.

	size      device.Size // This is the size that was asked for.
	alignment device.Size // It is at least sizes.Alignment.
	at        device.Ptr  // Unless it is zero, the block must start at this address.
	rounded   policy.Request
	meta      *label.Meta

	leastWhole   device.Size // This is the smallest whole segment that holds the block.
	leastSegment device.Size // This is the least that must be mapped. In pages, it may be less than leastWhole.
	releaser     *releaser   // It is made with leastSegment, once the cache has missed.
	inPages      bool        // The block is to go in its heap's range.
	lastResort   bool        // Memory has run out, so the block takes no more than it must.
	racedWithMap bool        // The last attempt failed because another goroutine's unfinished map had the room under the limit.

	resizing *resizing // Unless it is nil, the request is for what a block grows by, and no cache can serve it.

	block   Block
	placed  effects       // These are the effects of handing out a block in new pages, which inRange runs.
	checked *checkedBlock // In debug mode, it is the block whose guard must be written.
}

// allocateSlowly serves any request, or says why it cannot.
func (p *Pool) allocateSlowly(size, alignment device.Size, s *Stream, l *label.Label) (Block, error) {
	r := request{alloc: p.alloc, pool: p, stream: s, size: size, alignment: alignment}
	return r.run(l)
}

// run checks and completes a request that has only what its caller has asked for, and serves it.
func (r *request) run(l *label.Label) (Block, error) {
	a, p, s, size, alignment := r.alloc, r.pool, r.stream, r.size, r.alignment
	if _, err := a.Resolve(s); err != nil {
		return Block{}, err
	}
	switch {
	case size == 0:
		return Block{}, p.checkEmptyRequest(s)
	case size < 0:
		return Block{}, fmt.Errorf("alloc: %w: size %d is negative", ErrInvalid, size)
	case size >= sizes.MaxRequest:
		failure, _ := p.explain(size, size, nil)
		return Block{}, failure
	case a.callbacks.Inside(reentry.Subscriber):
		return Block{}, errInSubscriber
	}
	r.capture, r.tuning = s.capture.Load(), &untuned
	if r.capture != nil && p == a.defaultPool {
		r.pool = r.capture.pool
	}
	if !r.pool.canAlign(alignment) {
		return Block{}, r.pool.errAlignment(alignment)
	}
	var err error
	if r.heap, err = r.pool.heapFor(s); err != nil {
		return Block{}, err
	}
	if r.pool.traits.Tunable {
		r.tuning = &a.tuning.Load().Torch
	}
	if a.debug != nil {
		size += memcheck.LeastGuard
	}
	r.round(size)
	r.meta = l.Meta(a.captureStack())

	a.freeOnPanic(&r.block, func() {
		if err = r.serve(); err == nil {
			err = a.debug.writeGuard(r.checked)
		}
	})
	if err != nil && r.block.block != nil {
		return Block{}, errors.Join(err, a.Free(r.block))
	}
	return r.block, err
}

var untuned settings.Torch

// checkEmptyRequest returns the error of a request for zero bytes. The default pool takes one whenever the stream is open.
func (p *Pool) checkEmptyRequest(s *Stream) error {
	if p == p.alloc.defaultPool {
		return nil
	}
	p.alloc.lock()
	defer p.alloc.unlock()
	return p.checkServes(s)
}

// serve takes the steps that the package comment lists, until one of them works.
func (r *request) serve() error {
	if r.at != 0 {
		return r.serveAt()
	}
	if served, err := r.searchCache(); served || err != nil {
		return err
	}
	r.releaser = r.alloc.newReleaser()
	defer func() {
		if r.releaser.retired > 0 {
			r.pool.count(func(c *Counters) { c.Reclaims++ })
		}
	}()
	r.alloc.releaseClosedPools()
	want := r.chooseSegmentSize()
	if r.couldFit(0, 0) {
		if served, err := r.growOrBorrow(want); served || err != nil {
			return err
		}
		if r.rejectsAtLimit() {
			return r.rejectAtLimit()
		}
		r.pool.count(func(c *Counters) { c.AllocRetries++ })
	}
	return r.releaseAllAndRetry()
}

// searchCache is step 1. It completes the pending frees that have finished, and looks in the heap and in the pool's orphans.
func (r *request) searchCache() (served bool, err error) {
	if !r.pool.options.lockstep {
		r.heap.reapFinished()
		r.heap.awaitOwnBacklog()
	}
	if r.tuning.PinnedMaxCached != 0 && r.alloc.isHost() {
		r.heap.releaseUncached()
	}
	if r.tuning.GCThreshold != 0 && r.rounded.SizePool == sizes.Large {
		r.pool.searches.Add(1)
	}
	if served, err = r.search(r.byPolicy); served || err != nil {
		return served, err
	}
	return r.searchOrphans(r.heap, heapsPerMiss, r.byPolicy)
}

// growOrBorrow is steps 2 and 3.
func (r *request) growOrBorrow(want device.Size) (served bool, err error) {
	switch {
	case r.pool.options.lockstep:
		served, err = r.catchUp(want)
	case r.inPages:
		served, err = r.prepareForPages()
	default:
		served, err = r.reclaim(want)
	}
	if !served && err == nil {
		served, err = r.grow(want)
	}
	if served || err != nil || r.rejectsAtLimit() {
		return served, err
	}
	if r.borrow() {
		return true, nil
	}
	if r.releaseAfterRefusal() {
		return r.grow(want)
	}
	return false, nil
}

// finder picks a free block of a heap for a request. It runs under the lock of that heap.
type finder func(in *heap) fit

// byPolicy picks the block that the policy would. It needs the lock of the request's heap too.
// A graph's pool releases nothing, so there it is no use refusing a segment.
func (r *request) byPolicy(in *heap) fit {
	if r.rounded.SizePool == sizes.Small || !in.arena.UseFirstFit || r.pool.graphs > 0 {
		return r.anywhere(in)
	}
	switch {
	case in.usesPages:
		return r.pagedFit(in)
	case r.isAligned():
		return r.alignedFirstFit(in)
	}
	return r.heap.firstFit(in, r.rounded.Size)
}

func (r *request) pagedFit(in *heap) fit {
	if r.isAligned() {
		return r.alignedPagedFit(in)
	}
	return in.pagedFit(r.rounded.Size)
}

// anywhere picks the smallest free block that is large enough, whatever it pins.
func (r *request) anywhere(in *heap) fit {
	if r.rounded.SizePool == sizes.Large && in.usesPages {
		if found := r.pagedFit(in); found.block != nil {
			return found
		}
	}
	var b *block
	if r.isAligned() {
		b = in.arena.AlignedFit(r.rounded.SizePool, r.rounded.Size, r.alignment, sizes.Unlimited, sizes.Unlimited)
	} else {
		b = in.arena.Smallest(r.rounded.SizePool, r.rounded.Size)
	}
	if b == nil || b.Size() > r.rounded.LargestFit {
		return fit{}
	}
	return r.fitOf(in, b)
}

// fitOf is for a block that was not found by first fit.
func (r *request) fitOf(in *heap, b *block) fit {
	if r.rounded.SizePool == sizes.Small || !in.arena.UseFirstFit {
		return fit{block: b}
	}
	return newFit(b, in.bounds(r.rounded.Size))
}

// search serves the request from its own heap.
func (r *request) search(find finder) (served bool, err error) { return r.searchIn(r.heap, find) }

func (r *request) searchIn(h *heap, find finder) (served bool, err error) {
	h.update(func() {
		if err = h.pool.checkServes(r.stream); err == nil && r.resizing == nil {
			served = r.take(h, find(h))
		}
	})
	return served, err
}

// take allocates the request's block from a free one, if there is one. The caller holds the lock of its heap.
func (r *request) take(h *heap, found fit) bool {
	if found.block == nil {
		return false
	}
	var padding arena.Fragments
	found.block, padding = h.arena.SplitPadding(found.block, r.paddingIn(found.block))
	// A block that is borrowed is split only if both pools would split it.
	leastRest := max(r.rounded.LeastRest, h.pool.traits.LeastRest[r.rounded.SizePool])
	r.block = h.allocateFrom(found, r.size, r.rounded.Size, leastRest, r.meta)
	h.shard.AddPadding(r.rounded.SizePool, padding)
	r.noteTaken(h, found.block)
	return true
}

// noteTaken does for the request's new block what a hit has no need to.
func (r *request) noteTaken(h *heap, b *block) {
	b.Data.borrowed = h != r.heap
	h.noteAlignment(b, r.alignment)
	if r.capture != nil {
		r.capture.hold(h, b)
	}
	r.checked = r.alloc.debug.describeNew(h, b)
}

// searchOrphans looks in up to so many of the newest orphans of h's pool. The segment that it finds a block in moves to h.
func (r *request) searchOrphans(h *heap, most int, find finder) (served bool, err error) {
	a, p := r.alloc, h.pool
	a.lock()
	orphans := p.orphans.Last(most)
	a.unlock()
	for _, orphan := range orphans {
		if !p.options.lockstep {
			orphan.reapFinished()
		}
		h.updateSegments(func() {
			if err = p.checkServes(r.stream); err != nil || p.orphans.Get(orphan.serial) == nil || r.resizing != nil {
				return
			}
			orphan.lock()
			defer orphan.unlock()
			if found := find(orphan); found.block != nil {
				h.takeOver(segmentOf(found.block))
				served = r.take(h, found)
			}
		})
		if served || err != nil {
			break
		}
	}
	return served, err
}

// grow serves the request from pages, or from a new whole segment of the given size. It reports false, with no error, if there is no room.
func (r *request) grow(size device.Size) (served bool, err error) {
	err = errNoPages
	switch {
	case r.resizing != nil:
		err = r.growInPages()
	case r.inPages:
		err = r.placeInPages()
	}
	if errors.Is(err, errNoPages) && r.resizing == nil {
		err = r.placeInNewSegment(size)
	}
	r.racedWithMap = errors.Is(err, errPromised)
	if r.racedWithMap || errors.Is(err, ErrOutOfMemory) {
		return false, nil
	}
	if err != nil { // The pool may have closed during a map, and its Close has then not seen the segment.
		r.alloc.releaseClosedPools()
	}
	return err == nil, err
}

func (r *request) placeInNewSegment(size device.Size) error {
	a, h := r.alloc, r.heap
	seg, n, err := h.mapSegment(r.stream, r.rounded.SizePool, size, r.meta.Stack())
	if err != nil {
		return err
	}
	published := false
	defer func() {
		if !published { // A subscriber has panicked. The heap still gets the segment, which is then idle.
			h.updateSegments(func() { h.receive(seg) })
		}
	}()
	a.publish(n)
	published = true
	h.updateSegments(func() {
		h.receive(seg)
		a.recordGrowth()
		if err = r.pool.checkServes(r.stream); err == nil {
			r.take(h, r.fitOf(h, seg.blocks.First()))
		}
	})
	return err
}

// recordGrowth tells the budget how much memory is in use after a miss has mapped some.
func (a *Allocator) recordGrowth() {
	a.mu.AssertHeld()
	a.budget.Grew(a.reserved() - a.segments.releasingBytes - a.idle.surplus.Bytes() - a.idle.closed.Bytes())
}

// borrow is step 3. It serves a request of the default pool's from the cache of
// a lent pool. A lender that is closed or paused is no error of the request's.
func (r *request) borrow() (served bool) {
	for _, p := range r.alloc.Pools() {
		if served || !r.mayBorrowFrom(p) {
			continue
		}
		h, err := p.heapFor(r.stream)
		if err != nil {
			continue
		}
		h.reapFinished()
		served, _ = r.searchIn(h, r.anywhere)
		if !served {
			served, _ = r.searchOrphans(h, math.MaxInt, r.anywhere)
		}
	}
	return served
}

func (r *request) mayBorrowFrom(p *Pool) bool {
	return p.options.lent && r.pool == r.alloc.defaultPool && p.canAlign(r.alignment)
}

// rejectsAtLimit reports whether PyTorch's throw_on_cudamalloc_oom fails the request, which it does if a limit is in the way.
func (r *request) rejectsAtLimit() bool {
	if !r.tuning.ThrowOnOOM {
		return false
	}
	r.alloc.lock()
	defer r.alloc.unlock()
	own, shared := r.pool.room()
	return r.leastSegment > min(own, shared)
}

// couldFit reports whether there could be room for the request if only so many other bytes were
// reserved, in its pool and in all pools. If not, to release the rest or to wait for it would be in vain.
func (r *request) couldFit(inPool, inAll device.Size) bool {
	a := r.alloc
	a.lock()
	defer a.unlock()
	return max(r.leastSegment, inPool+r.rounded.Size) <= r.pool.ceiling() &&
		max(r.leastSegment, inAll+r.rounded.Size) <= min(a.ceiling(), a.info.Capacity)
}
