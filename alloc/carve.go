package alloc

import (
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// This file splits and merges blocks, which is the work of every hit. All of it needs the heap's lock.

// carve hands out the front of the free node n.
func (h *heap) carve(n *node, r request, smallestSplit device.Size, note *note) {
	h.handOut(n, r.size, h.cut(n, r.rounded, smallestSplit, n.kind == large && h.passes(r.rounded)), note)
}

// cut takes n out of its set and trims it to size. If it is large, passes is its forecast.
func (h *heap) cut(n *node, size, smallestSplit device.Size, passes bool) (f fragments) {
	set := h.setOf(n)
	if !set.removeAlone(n) {
		set.remove(n)
	}
	if n.whole() {
		h.idle.stir(n.seg)
	} else {
		f = fragments{-1, -n.size}
	}
	forecast := n.kind == large && h.careful
	if forecast {
		set = h.shelve(n, passes)
	}
	if surplus := n.size - size; surplus >= smallestSplit {
		f = fragments{f.blocks + 1, f.bytes + surplus}
		rest, next := h.newNode(), n.next
		rest.ptr, rest.size, rest.class, rest.kind, n.size = n.ptr.Add(size), surplus, classOf(surplus), n.kind, size
		rest.seg, rest.prev, rest.next, n.next = n.seg, n, next, rest
		if next != nil {
			next.prev = rest
		}
		if !set.insertAlone(rest) {
			set.insert(rest)
		}
	}
	if forecast {
		h.allocated(n)
	}
	return f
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
	h.tick(0)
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
	if h.ledger.pend(n.kind, 1, n.size); h.joined {
		h.pendJointly(n.kind, n.size)
	}
	h.emit(trace.FreeRequested, n)
}

// complete returns a revoked block to the cache.
func (h *heap) complete(n *node) {
	h.emit(trace.FreeCompleted, n)
	k, size, requested := n.kind, n.size, n.requested
	f := h.merge(n, h.stream.timeline.now())
	if h.ledger.complete(k, size, requested, f); h.joined {
		h.completeJointly(k, size, requested, f)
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
		if !set.removeAlone(prev) {
			set.remove(prev)
		}
		h.absorbNext(prev)
		n = prev
		f.blocks--
	}
	if next := n.next; next != nil && next.state == snapshot.Inactive {
		if !set.removeAlone(next) {
			set.remove(next)
		}
		h.absorbNext(n)
		f.blocks--
	}
	if n.whole() {
		f.blocks, f.bytes = f.blocks-1, f.bytes-n.size
		n.seg.idleSince, n.seg.idleAt = freed, h.pool.searches.Load()
		h.idle.stir(n.seg)
		set = h.setOf(n)
	}
	if n.class = classOf(n.size); !set.insertAlone(n) {
		set.insert(n)
	}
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
