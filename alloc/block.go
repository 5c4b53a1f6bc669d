package alloc

import (
	"fmt"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
)

// Block is allocated memory. It is a small value: copy and compare it freely.
// Once it is freed, every copy is refused, even if the address is in use again.
//
// The zero Block is empty. It is what a request for zero bytes returns, and
// every call accepts it.
type Block struct {
	node *node
	gen  uint64
	ptr  device.Ptr
	size device.Size
}

// Ptr returns the block's address. What Alloc returns is aligned to 512 bytes.
func (b Block) Ptr() device.Ptr { return b.ptr }

// Size returns the size that was asked for.
func (b Block) Size() device.Size { return b.size }

// Slice returns n bytes of b, from offset on. It stands for b in every call but
// Free, and lives as long as b.
func (b Block) Slice(offset, n device.Size) (Block, error) {
	if offset < 0 || n < 0 || n > b.size-offset {
		return Block{}, fmt.Errorf("alloc: %w: %d bytes at offset %d are outside %v", ErrInvalid, n, offset, b)
	}
	if n == 0 {
		return Block{}, nil
	}
	return Block{b.node, b.gen, b.ptr.Add(offset), n}, nil
}

// String formats b as in "block 0x7f0000000000 (2 MiB)".
func (b Block) String() string { return fmt.Sprintf("block %v (%v)", b.ptr, b.size) }

// node is a part of a segment, free or not. Nodes are recycled within their
// heap, whose lock guards every field but heap.
type node struct {
	// What is read of a neighbour, or in a search, comes first and together.
	size        device.Size
	left, right *node // in a freeSet
	class       class // likewise
	planted     bool  // in a treap there
	state       snapshot.State
	kind        kind
	borrowed    bool   // by the default pool
	site        uint16 // of a large block, under Lean
	prev, next  *node  // neighbours in the segment
	seg         *segment
	ptr         device.Ptr

	heap      *heap
	gen       uint64 // rises at each free, which disowns the Blocks given out before
	requested device.Size
	uses      *uses // nil unless work off the node's own stream touches it
	note      *note // nil unless it has a label or a stack
	birth     birth // of a large block, under Lean
}

func (n *node) block() Block { return Block{n, n.gen, n.ptr, n.requested} }

// whole reports whether n is all of its segment.
func (n *node) whole() bool { return n.prev == n.next } // both nil

// owns reports whether h is one of a's heaps, or of its pinned host memory. a may be nil.
func (a *Allocator) owns(h *heap) bool { return h.alloc == a || a != nil && h.alloc.parent == a }

func errForeignBlock(b Block) error { return fmt.Errorf("alloc: %v %w", b, ErrForeign) }

// lockBlock locks the heap of a block that is live and not empty, and returns it.
func (a *Allocator) lockBlock(b Block) (*heap, error) {
	h := b.node.heap
	if !a.owns(h) {
		return nil, errForeignBlock(b)
	}
	h.mu.Lock()
	return h, h.checkOrUnlock(b)
}

// checkOrUnlock needs mu, and releases it unless b is live.
func (h *heap) checkOrUnlock(b Block) error {
	if h.alloc.closed.Load() {
		h.mu.Unlock()
		return errAllocatorClosed
	}
	if b.node.gen != b.gen {
		h.mu.Unlock()
		return fmt.Errorf("alloc: %v is %w", b, ErrFreed)
	}
	return nil
}

// withBlock calls f under the lock of a live block. It skips an empty one.
func (a *Allocator) withBlock(b Block, f func(*node) error) error {
	if b.node == nil {
		return a.checkOpen()
	}
	h, err := a.lockBlock(b)
	if err != nil {
		return err
	}
	defer h.mu.Unlock()
	return f(b.node)
}

// withUsableBlock is withBlock for work on the block's memory, which a paused pool lacks.
func (a *Allocator) withUsableBlock(b Block, f func(*node) error) error {
	return a.withBlock(b, func(n *node) error {
		if p := n.heap.pool; p.paused {
			return p.errPaused()
		}
		return f(n)
	})
}

// SegmentOf returns the segment that a live block is in. For an empty block it is zero.
func (a *Allocator) SegmentOf(b Block) (seg Segment, err error) {
	err = a.withBlock(b, func(n *node) error {
		seg = n.seg.Segment
		return nil
	})
	return seg, err
}

// Lookup finds the segment that holds p, and the live block that does, which
// is empty if there is none. It reports false if p is in no segment.
func (a *Allocator) Lookup(p device.Ptr) (Segment, Block, bool) {
	if a.unmade() {
		return Segment{}, Block{}, false
	}
	a.mu.Lock()
	e, ok := a.segments.Covering(p, 1)
	if !ok {
		a.mu.Unlock()
		if a.host != nil {
			return a.host.Lookup(p)
		}
		return Segment{}, Block{}, false
	}
	seg, h := e.Value, e.Value.heap
	h.mu.Lock()
	defer h.mu.Unlock()
	a.mu.Unlock()
	for n := seg.first; n != nil && n.ptr <= p; n = n.next {
		if n.state == snapshot.Allocated && p < n.ptr.Add(n.requested) {
			return seg.Segment, n.block(), true
		}
	}
	return seg.Segment, Block{}, true
}
