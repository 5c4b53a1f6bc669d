package alloc

import (
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// This file splits and merges blocks, which is the work of every hit. All of it needs the heap's lock.

// carve hands out the front of the free node n.
func (h *heap) carve(n *node, r request, smallestSplit device.Size, note *note) {
	var f fragments
	if n.kind == large {
		f = h.cutLarge(n, r.rounded, smallestSplit, h.passes(r.rounded))
	} else {
		h.free[smallShelf].remove(n)
		f = h.cut(n, r.rounded, smallestSplit, &h.free[smallShelf])
	}
	h.handOut(n, r.size, f, note)
}

// cutLarge takes n off its shelf, and cuts it.
func (h *heap) cutLarge(n *node, size, smallestSplit device.Size, passes bool) fragments {
	h.setOf(n).remove(n)
	if !h.careful {
		return h.cut(n, size, smallestSplit, &h.free[lasting])
	}
	f := h.cut(n, size, smallestSplit, h.shelve(n, passes))
	h.allocated(n)
	return f
}

// cut trims n, which is in no set, to size, and puts the rest in set.
func (h *heap) cut(n *node, size, smallestSplit device.Size, set *freeSet) (f fragments) {
	if n.whole() {
		h.idle.stir(n.seg)
	} else {
		f = fragments{-1, -n.size}
	}
	surplus := n.size - size
	if surplus < smallestSplit {
		return f
	}
	rest, next := h.newNode(), n.next
	rest.ptr, rest.size, rest.kind, n.size = n.ptr.Add(size), surplus, n.kind, size
	rest.seg, rest.prev, rest.next, n.next = n.seg, n, next, rest
	if next != nil {
		next.prev = rest
	}
	set.insert(rest)
	return fragments{f.blocks + 1, f.bytes + surplus}
}

// handOut makes a block of a node that has been cut.
func (h *heap) handOut(n *node, requested device.Size, f fragments, note *note) {
	n.state, n.requested, n.borrowed = snapshot.Allocated, requested, false
	h.tick(1)
	if h.ledger.allocate(n.kind, n.size, requested, f); h.joined {
		h.allocateJointly(n.kind, n.size, requested, f)
	}
	if note != nil {
		n.setNote(note)
	}
	if h.alloc.events.on() {
		h.post(n, trace.Alloc, trace.Alloc)
	}
}

// A free is withdraw and then merge. One that may have to wait between them is revoke and then complete.

// withdraw takes a block from its owner.
func (h *heap) withdraw(n *node) {
	n.gen++
	if h.tick(0); n.kind == large || n.note != nil {
		h.withdrawUnusual(n)
	}
}

func (h *heap) withdrawUnusual(n *node) {
	if n.note != nil {
		n.note.label.remove(n.requested)
	}
	if n.kind == large && h.careful {
		h.freed(n)
	}
}

// revoke takes a block from its owner. It stays active until complete.
func (h *heap) revoke(n *node) {
	h.withdraw(n)
	h.pend(n.kind, 1, n.size)
	h.emit(trace.FreeRequested, n)
}

// complete returns a revoked block to the cache.
func (h *heap) complete(n *node) {
	h.emit(trace.FreeCompleted, n)
	h.pend(n.kind, -1, -n.size)
	k, size, requested := n.kind, n.size, n.requested
	f := h.merge(n, h.stream.timeline.now())
	if h.ledger.free(k, size, requested, f); h.joined {
		h.freeJointly(k, size, requested, f)
	}
}

func (h *heap) pend(k kind, blocks int64, size device.Size) {
	if h.ledger.pend(k, blocks, size); h.joined {
		h.pendJointly(k, blocks, size)
	}
}

// merge returns a block that was freed in the given epoch to the cache, joined with its free neighbours.
func (h *heap) merge(n *node, freed epoch) fragments {
	set := &h.free[smallShelf]
	if n.kind == large {
		set = &h.free[n.seg.shelf%shelves]
	}
	if n.state = snapshot.Inactive; n.note != nil {
		n.note = nil
	}

	f := fragments{1, n.size}
	if prev := n.prev; prev != nil && prev.state == snapshot.Inactive {
		set.remove(prev)
		h.absorbNext(prev)
		n = prev
		f.blocks--
	}
	if next := n.next; next != nil && next.state == snapshot.Inactive {
		set.remove(next)
		h.absorbNext(n)
		f.blocks--
	}
	if n.whole() {
		f.blocks, f.bytes = f.blocks-1, f.bytes-n.size
		n.seg.idleSince, n.seg.idleAt = freed, h.pool.searches.Load()
		h.idle.stir(n.seg)
		set = h.setOf(n)
	}
	set.insert(n)
	return f
}

func (h *heap) absorbNext(n *node) {
	gone := n.next
	next := gone.next
	n.size += gone.size
	n.next, gone.next, h.spare = next, h.spare, gone
	if next != nil {
		next.prev = n
	}
}
