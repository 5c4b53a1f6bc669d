package alloc

import (
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// This file splits and merges blocks, which is the work of every hit. All of it needs the heap's lock.

// carve hands out the front of the free node n.
func (h *heap) carve(n *node, r request, smallestSplit device.Size, note *note) {
	whole := n.whole()
	set := &h.free[smallShelf]
	if n.kind == small {
		set.remove(n)
	} else if h.setOf(n).remove(n); h.careful {
		set = h.shelve(n, r.rounded)
	} else {
		set = &h.free[lasting]
	}
	var f fragments
	if whole {
		h.idle.stir(n.seg)
	} else {
		f = fragments{-1, -n.size}
	}
	if surplus := n.size - r.rounded; surplus >= smallestSplit {
		rest := h.newNode()
		rest.ptr, rest.size, rest.kind, n.size = n.ptr.Add(r.rounded), surplus, n.kind, r.rounded
		next := n.next
		rest.seg, rest.prev, rest.next, n.next = n.seg, n, next, rest
		if next != nil {
			next.prev = rest
		}
		f.blocks, f.bytes = f.blocks+1, f.bytes+surplus
		set.insert(rest)
	}
	n.state, n.requested, n.borrowed = snapshot.Allocated, r.size, false
	h.ledger.allocate(n.kind, n.size, n.requested, f)
	if h.joined {
		h.allocateJointly(n.kind, n.size, n.requested, f)
	}
	if note != nil {
		n.setNote(note)
	}
	if n.kind == large && h.careful {
		h.allocated(n)
	}
	h.tick(1)
	if h.alloc.events.on() {
		h.post(n, trace.Alloc, trace.Alloc)
	}
}

// A free is withdraw and then putBack. One that may have to wait between them is revoke and then complete.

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
	h.putBack(n)
}

func (h *heap) pend(k kind, blocks int64, size device.Size) {
	if h.ledger.pend(k, blocks, size); h.joined {
		h.pendJointly(k, blocks, size)
	}
}

// putBack returns a block to the cache, merged with its free neighbours.
func (h *heap) putBack(n *node) {
	set := &h.free[smallShelf]
	if n.kind == large {
		set = &h.free[n.seg.shelf%shelves]
	}
	size, requested := n.size, n.requested
	if n.state = snapshot.Inactive; n.note != nil {
		n.note = nil
	}

	f := fragments{1, size}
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
		n.seg.idleSince, n.seg.idleAt = h.stream.timeline.now(), h.pool.searches.Load()
		h.idle.stir(n.seg)
		set = h.setOf(n)
	}
	set.insert(n)
	h.ledger.free(n.kind, size, requested, f)
	if h.joined {
		h.freeJointly(n.kind, size, requested, f)
	}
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
