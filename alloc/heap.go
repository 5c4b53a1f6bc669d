package alloc

import (
	"fmt"
	"slices"
	"sync"
	"unsafe"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/clock"
)

// nodesPerSlab is how many nodes a heap asks Go for at a time: with Go's header, they fill 16 KiB.
const nodesPerSlab = (16<<10 - 8) / unsafe.Sizeof(node{})

// heap holds the segments and blocks of one stream in one pool. Its methods need
// mu unless they say otherwise.
type heap struct {
	alloc  *Allocator
	stream *Stream
	pool   *Pool
	policy Policy
	origin origin

	careful       bool               // the pool's
	unit          device.Size        // of segment sizes
	smallestSplit [kinds]device.Size // the least surplus that is cut off a block rather than left in it

	incoming int // segments being mapped for it; guarded by Allocator.mu

	mu     heapLock
	direct bool        // requests need none of the slow path's checks and extras
	leads  bool        // see lead
	joined bool        // a term of joint booking is on
	outbox []entry     // for unlock to deliver
	page   *page       // of the history, if h has added to it
	time   clock.Quick // for its events
	spare  *node       // unused nodes, linked by next
	ledger ledger
	forecast
	loop *loop // nil before its first reclaim

	segments []*segment
	idle     idleIndex
	pending  []*node     // freed, and waiting for their uses to end; oldest first
	awaited  device.Size // in those of them that are large and end by themselves
	deferred uint64      // frees that have ever been pending
	reaping  sync.Mutex
	holdups  holdups

	free [shelves]freeSet
}

// enrol sets up a heap that nobody else knows yet. It needs a.mu.
func (h *heap) enrol(s *Stream, p *Pool) {
	h.alloc, h.stream, h.pool, h.policy = p.alloc, s, p, p.policy
	h.origin = origin{p.alloc.info.Ordinal, s.id, p.name, p.recorded}
	h.careful, h.unit = p.careful(), segmentUnit.RoundUp(p.alloc.info.Granularity)
	for k := range kinds {
		h.smallestSplit[k] = p.smallestSplit(k)
	}
	h.joined = p.alloc.joint.on
	h.refresh()
	for _, c := range p.accounts() {
		c.heaps = append(c.heaps, h)
	}
}

// refresh needs every lock.
func (h *heap) refresh() {
	a := h.alloc
	h.direct = h.checkOpen() == nil && h.stream.capture.Load() == nil && !a.config.stacks &&
		(h.policy != Torch || a.parent == nil && a.tuning.Load().torch == TorchSettings{})
}

// checkOpen returns why h takes no requests now. It needs mu or Allocator.mu.
func (h *heap) checkOpen() error {
	p := h.pool
	g := h.stream.capture.Load()
	captured := g != nil && g.pool == p
	switch {
	case h.alloc.closed.Load():
		return errAllocatorClosed
	case h.stream.retired.Load():
		return fmt.Errorf("alloc: stream %#x is %w", h.stream.id, ErrClosed)
	case p.closed && !captured:
		return fmt.Errorf("alloc: pool %q is %w", p.name, ErrClosed)
	case p.paused:
		return p.errPaused()
	case p.graphs > 0 && !captured:
		return fmt.Errorf("alloc: %w: pool %q serves only captures while it has graphs, whose launches write to its free memory", ErrInvalid, p.name)
	}
	return nil
}

// empty takes mu.
func (h *heap) empty() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.segments) == 0
}

// nodes yields every node of every segment.
func (h *heap) nodes(yield func(*node) bool) {
	for _, seg := range h.segments {
		for n := seg.first; n != nil; n = n.next {
			if !yield(n) {
				return
			}
		}
	}
}

// unlock releases mu, then does what had to wait for that. It must follow any change
// to the ledger, and must not be used under Allocator.mu.
func (h *heap) unlock() {
	if h.behind() {
		h.unlockAndCatchUp()
	} else {
		h.mu.Unlock()
	}
}

func (h *heap) behind() bool { return h.ledger.overdrawn || len(h.outbox) > 0 }

func (h *heap) unlockAndCatchUp() {
	switch {
	case !h.ledger.overdrawn:
	case h.leads:
		h.ledger.cover(&h.ledger.share)
	case h.joined:
		h.coverJointly()
	}
	switch len(h.outbox) {
	case 0:
		h.unlockAndSettle()
	case 1: // as after a hit
		e := h.outbox[0]
		h.outbox = h.outbox[:0]
		h.unlockAndSettle()
		h.deliver(&e)
	default:
		h.unlockAndDeliverAll()
	}
}

func (h *heap) unlockAndDeliverAll() {
	var buffer [2]entry
	entries := append(buffer[:0], h.outbox...)
	h.outbox = h.outbox[:0]
	h.unlockAndSettle()
	for i := range entries {
		h.deliver(&entries[i])
	}
}

func (h *heap) unlockAndSettle() {
	overdrawn := h.ledger.overdrawn
	h.mu.Unlock()
	if overdrawn {
		h.alloc.settle()
	}
}

func (h *heap) newNode() *node {
	if h.spare == nil {
		h.addSlab()
	}
	n := h.spare
	h.spare = n.next
	return n
}

func (h *heap) addSlab() {
	slab := make([]node, nodesPerSlab)
	for i := range slices.Backward(slab) {
		slab[i].heap = h
		h.recycle(&slab[i])
	}
}

func (h *heap) recycle(n *node) { n.next, h.spare = h.spare, n }

// adopt takes in a new segment, and returns its one free node.
func (h *heap) adopt(seg *segment) *node {
	n := h.newNode()
	n.ptr, n.size, n.seg, n.kind, n.prev, n.next = seg.Addr, seg.Size, seg, seg.kind, nil, nil
	seg.first, seg.index, seg.idleSince = n, len(h.segments), 0
	h.segments = append(h.segments, seg)
	h.idle.track(seg, len(h.segments))
	if seg.shelf = lasting; seg.kind == large && h.lessons == nil && h.pool.learns() {
		h.lessons = new(lessons)
	}
	h.setOf(n).insert(n)
	return n
}

// disown gives up an idle segment.
func (h *heap) disown(seg *segment) {
	if !seg.spoiled {
		h.setOf(seg.first).remove(seg.first)
	}
	h.recycle(seg.first)
	seg.first = nil
	h.idle.untrack(seg)
	last := len(h.segments) - 1
	moved := h.segments[last]
	h.segments[seg.index], moved.index = moved, seg.index
	h.segments = slices.Delete(h.segments, last, last+1)
}
