package alloc

import (
	"context"
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/alloc/internal/arena"
	"github.com/segalloc/segalloc/alloc/internal/label"
	"github.com/segalloc/segalloc/alloc/internal/policy"
	"github.com/segalloc/segalloc/alloc/internal/reentry"
	"github.com/segalloc/segalloc/alloc/internal/scope"
	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/trace"
)

// Resize returns a block of the given size that starts with b's contents, and has its pool, stream, label, alignment and scopes.
// It counts as a free of b and an allocation, so b is refused from then on, and the address may change. After an error b is as it was.
// The limits of those scopes are checked before the block grows, so a concurrent allocation in one of them may take it past its limit.
//
// Where the pool may use pages, a large block grows without a copy and needs only the memory that it adds, so it can grow to
// nearly the whole limit. It gets pages after its end, or its pages are mapped at new addresses, and only those that it shares with
// its neighbours are copied. Elsewhere, and in debug mode, it is copied to a new block. A block shrinks in place unless it would pin much more than it needs.
//
// Resize is ordered like work on b's own stream, or on the default stream if that one has been closed; a copy is then the default stream's. Before
// it moves pages it waits for the other streams that were recorded for b, and for collectives on b.
// It refuses slices, pinned host memory, and a stream that is being captured. While another process or device has
// the block mapped, as under [NewExportHold], the error matches [ErrBusy], since that mapping would not follow the contents.
func (a *Allocator) Resize(b Block, size device.Size) (Block, error) {
	if b.block == nil {
		return a.Alloc(size, nil)
	}
	z, err := a.newResizing(b, size)
	switch {
	case err != nil:
		return Block{}, err
	case size == 0:
		return Block{}, a.Free(b)
	}
	growth := size - b.size
	for _, owner := range z.scopes {
		if err := z.pool.underScopeLimit(growth, func() (*scope.Refusal, error) { return owner.CheckRoom(growth), nil }); err != nil {
			return Block{}, err
		}
	}
	resized, err := z.run()
	if err != nil {
		return Block{}, err
	}
	_ = a.withBlock(resized, func(h *heap, b *block) error { // That fails only once the allocator has closed, which frees every block.
		for _, owner := range z.scopes {
			owner.Inherit(resized, size, &h.extrasOf(b).owners)
		}
		return nil
	})
	return resized, nil
}

// run resizes the block in place, in pages or by a copy, whichever works first.
func (z *resizing) run() (Block, error) {
	if z.alloc.debug != nil && !z.heap.pool.hasSource() || z.size < 0 || z.size >= sizes.MaxRequest {
		return z.copyToNewBlock()
	}
	if resized := z.withinBlock(false); resized.block != nil {
		return resized, nil
	}
	resized, err := z.inPages()
	if errors.Is(err, errNoPages) || errors.Is(err, errChangedHeaps) {
		resized, err = z.copyToNewBlock()
	}
	if errors.Is(err, ErrOutOfMemory) || err != nil && z.heap.pool.hasSource() { // The device may refuse to copy a source's memory.
		if resized := z.withinBlock(true); resized.block != nil {
			return resized, nil
		}
	}
	return resized, err
}

// resizing is a call to Resize, with what was true of the block when it began.
type resizing struct {
	alloc     *Allocator
	old       Block
	size      device.Size // This is the size that was asked for.
	heap      *heap
	pool      *Pool // This is the default pool if that has borrowed the block.
	stream    *Stream
	label     *label.Label
	scopes    []*scope.Scope[Block]
	alignment device.Size
	rounded   device.Size
	growth    device.Size // This is how far the new size, rounded, exceeds all that the block has.
	mustCopy  bool        // There was no memory for pages, and the request has taken a free block of the new size instead.
}

func (a *Allocator) newResizing(b Block, size device.Size) (*resizing, error) {
	z := &resizing{alloc: a, old: b, size: size, rounded: sizes.Align(size)}
	var exported error
	err := a.withUsableBlock(b, func(h *heap, b *block) {
		exported = checkNotExported(b)
		z.heap, z.pool, z.stream, z.growth = h, h.pool, h.stream, z.rounded-b.Size()
		z.alignment = h.alignmentOf(b)
		if b.Data.extras != 0 {
			z.scopes = h.extrasOf(b).owners.Scopes()
		}
		if b.Data.orphaned {
			z.stream = a.defaultStream
		}
		if b.Data.borrowed {
			z.pool = a.defaultPool
		}
		if b.Data.meta != nil {
			z.label = b.Data.meta.Label
		}
	})
	switch {
	case err != nil:
		return nil, err
	case exported != nil:
		return nil, fmt.Errorf("alloc: resizing %v: %w", b, exported)
	case b.generation&sliceMark != 0:
		return nil, fmt.Errorf("alloc: %w: %v is a slice; resize the whole block", ErrInvalid, b)
	case b.onHost():
		return nil, errOnHost(b)
	case a.callbacks.Inside(reentry.Subscriber):
		return nil, errInSubscriber
	case z.stream.closing.Load() || z.stream.timeline.Transient() && z.stream.Capturing() == nil:
		return z, z.moveToDefaultStream()
	}
	return z, z.stream.checkNotCapturing()
}

// moveToDefaultStream is for a block whose stream has been closed, is being closed, or may have been destroyed.
func (z *resizing) moveToDefaultStream() error {
	closed := z.stream
	z.stream = z.alloc.defaultStream
	return z.alloc.await(context.Background(), workOn(closed).poll)
}

// errChangedHeaps means that another stream has taken the block's segment over since the call began, so that the block must be copied.
var errChangedHeaps = errors.New("the block has moved to another heap")

// checkUnchanged returns an error if another goroutine has freed or exported the block, or has moved it to another heap. The caller holds the lock of z.heap.
func (z *resizing) checkUnchanged() error {
	if z.old.block.Data.heap.Load() != z.heap {
		return errChangedHeaps
	}
	if err := z.alloc.checkLive(z.heap, z.old); err != nil {
		return err
	}
	return checkNotExported(z.old.block)
}

// copyToNewBlock works in any pool, and needs memory for both blocks.
func (z *resizing) copyToNewBlock() (Block, error) {
	resized, err := z.pool.allocateAligned(z.size, z.alignment, z.stream, z.label)
	if err != nil {
		return Block{}, err
	}
	return z.copyTo(resized)
}

// copyTo copies the contents to a new block, and frees the old one. After an error it frees the new one instead.
func (z *resizing) copyTo(resized Block) (Block, error) {
	a := z.alloc
	kept, err := z.old.Slice(0, min(z.size, z.old.size))
	if err == nil {
		err = z.stream.Copy(resized, kept)
	}
	if err == nil {
		a.freeOnPanic(&resized, func() { err = a.Free(z.old) })
	}
	if err != nil && !errors.Is(err, ErrCorrupt) { // The block has been freed despite an overrun, which Check and Close report.
		return Block{}, errors.Join(err, a.Free(resized))
	}
	return resized, nil
}

// withinBlock resizes a block that needs no more than it has. It returns the empty block if the contents are better moved, unless they cannot be.
func (z *resizing) withinBlock(cannotMove bool) (resized Block) {
	h, b := z.heap, z.old.block
	var tail Block
	z.alloc.freeOnPanic(&resized, func() {
		defer func() { _ = z.alloc.Free(tail) }() // That fails only once the allocator has closed, which frees every block.
		h.update(func() {
			if z.growth > 0 || z.checkUnchanged() != nil || h.pool.paused || !cannotMove && z.isBetterMoved(b) {
				return
			}
			kept := z.rounded
			if b.Segment().SizePool() != sizes.PoolOf(kept) { // A block among large ones must stay large.
				kept = max(kept, sizes.Align(sizes.LargestSmall+1))
			}
			meta := h.endLife(b)
			rest := h.cutOff(b, kept)
			resized = z.beginLife(b, meta)
			if rest != nil {
				tail = h.beginLife(rest, rest.Size(), nil)
			}
		})
	})
	return resized
}

// isBetterMoved reports whether the block would pin much more than it needs if it shrank in place. The caller holds the lock of z.heap.
func (z *resizing) isBetterMoved(b *block) bool {
	if b.Segment().SizePool() != sizes.PoolOf(z.rounded) {
		return true
	}
	if !liesInRange(b) {
		return z.rounded < b.Size()/2
	}
	// A page that was a whole segment can be of any size, so it pins as a whole segment does.
	last := z.heap.paged.table.At(b.Addr().Add(z.rounded - 1))
	return last.FromOutside() && z.rounded < min(b.Size(), last.Size())/2
}

// endLife takes a live block from the program and from the statistics, and leaves it in use. It returns what beginLife needs to keep its label.
func (h *heap) endLife(b *block) *label.Meta {
	meta := b.Data.meta
	h.requestFree(b)
	h.record(b, trace.FreeRequested, trace.FreeCompleted)
	h.shard.Free(b.Segment().SizePool(), b.Size(), b.Data.requested, arena.Fragments{})
	b.Data.meta, b.Data.allocRecord = nil, policy.AllocRecord{}
	return meta
}

// beginLife hands out a block that is in use already as the result. The caller holds the lock of z.heap.
func (z *resizing) beginLife(b *block, meta *label.Meta) Block {
	z.heap.noteAlignment(b, z.alignment)
	return z.heap.beginLife(b, z.size, meta)
}

// cutOff splits a block that is in use after size bytes, and returns the rest, which has the same uses. It returns nil if the rest is too small to serve a request.
func (h *heap) cutOff(b *block, size device.Size) *block {
	sizePool := b.Segment().SizePool()
	if spare := b.Size() - size; spare < h.pool.traits.LeastRest[sizePool] || sizes.PoolOf(spare) != sizePool {
		return nil
	}
	rest := h.arena.Split(b, size)
	if b.Data.uses != nil {
		rest.Data.uses = b.Data.uses.Clone()
	}
	if liesInRange(b) {
		h.paged.table.Split(rest.Addr())
		h.notePageChanges()
	}
	return rest
}

// inPages grows a block in its heap's range. It is a miss that searches the cache only as a last resort. The error is errNoPages if the block must be copied instead.
func (z *resizing) inPages() (Block, error) {
	h := z.heap
	if z.growth <= 0 || sizes.PoolOf(z.rounded) == sizes.Small || z.pool != h.pool || z.stream.heapIn(z.pool) != h || !h.pool.traits.Paging.Enabled() {
		return Block{}, errNoPages
	}
	r := request{alloc: z.alloc, pool: z.pool, stream: z.stream, heap: h, tuning: &untuned, size: z.size, alignment: z.alignment, resizing: z}
	r.rounded = policy.Request{Size: z.growth, SizePool: sizes.Large}
	r.meta = z.label.Meta(z.alloc.captureStack())
	var err error
	z.alloc.freeOnPanic(&r.block, func() { err = r.serve() })
	if err == nil && z.mustCopy {
		return z.copyTo(r.block)
	}
	return r.block, err
}

// searchForCopy is the last resort of a request that resizes. A free block of the whole new size needs no more memory.
func (r *request) searchForCopy() (served bool, err error) {
	z, whole := r.resizing, *r
	whole.resizing = nil
	whole.round(r.size)
	defer func() { r.block = whole.block }() // The block must be freed if a subscriber panics.
	z.mustCopy, err = whole.searchEverywhere()
	return z.mustCopy, err
}

// growInPages is what a request that resizes does in place of mapping memory for a new block.
func (r *request) growInPages() error {
	return r.inRange(func() error {
		err := r.place(r.resizing.growth, r.resizing.afterBlock, r.appendToBlock)
		if errors.Is(err, errNoPages) || errors.Is(err, errBlocked) {
			err = r.relocate()
		}
		if errors.Is(err, errNoPages) {
			r.clearRange()
			err = r.relocate()
		}
		if errors.Is(err, errBlocked) {
			return errNoPages
		}
		return err
	})
}

// afterBlock is the locator of the addresses that follow the block.
func (z *resizing) afterBlock(_ *pageRange, size device.Size) (*block, device.Ptr) {
	b := z.old.block
	if z.checkUnchanged() != nil || !liesInRange(b) {
		return nil, 0
	}
	if next := b.Next(); next != nil && next.Free() && next.Size() >= size {
		return next, next.Addr()
	}
	return nil, 0
}

// appendToBlock joins the block with the addresses after it, which have their pages.
func (r *request) appendToBlock(tail *block) error {
	h, b := r.heap, r.resizing.old.block
	if err := r.resizing.checkUnchanged(); err != nil {
		return err
	}
	meta := h.endLife(b)
	h.paged.table.Join(tail.Addr())
	h.paged.blocks.Join(b)
	r.block = r.resizing.beginLife(b, meta)
	return nil
}
