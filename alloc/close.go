package alloc

import (
	"context"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/snapshot"
)

// Close waits for all streams and pins, frees every block, and gives every
// segment back. From then on all calls but Stats and Snapshot return [ErrClosed].
//
// Memory that is still in use when the timeout ends stays mapped, and the error
// says why. Close can then be called again.
func (a *Allocator) Close() error {
	a.closing.Lock()
	defer a.closing.Unlock()
	a.lockAll()
	a.closed.Store(true)
	for _, s := range a.streams {
		s.heap.state = heapClosed
	}
	a.unlockAll()

	ctx, cancel := context.WithTimeout(context.Background(), a.config.timeout)
	defer cancel()
	var left obstacles
	waitOut(ctx, &left, a.noteGrowth)
	for _, s := range a.allStreams() {
		s.heap.revokeAll()
	}
	waitOut(ctx, &left, a.reapAll)
	if len(left.Holders) == 0 { // whoever holds a pin may be about to enqueue work
		for _, s := range a.allStreams() {
			left.fail(s.finish(ctx))
		}
	}
	a.dropAbandoned()
	a.release(ctx, a.idleSegments(), answered{}, &left)
	a.awaitUnmapped(ctx, &left)
	if err := left.err(); err != nil {
		return fmt.Errorf("alloc: closing: %w", err)
	}
	return nil
}

// noteGrowth notes whether any segment is being mapped. It takes a.mu.
func (a *Allocator) noteGrowth(left *obstacles) {
	a.mu.Lock()
	defer a.mu.Unlock()
	left.waiting = left.waiting || slices.ContainsFunc(a.streams, func(s *Stream) bool { return s.heap.incoming > 0 })
}

// revokeAll frees every live block. It takes its own locks.
func (h *heap) revokeAll() {
	h.mu.Lock()
	defer h.unlock()
	var live []*node
	for _, seg := range h.segments {
		for n := seg.first; n != nil; n = n.next {
			if n.state == snapshot.Allocated {
				live = append(live, n)
			}
		}
	}
	for _, n := range live {
		h.revoke(n)
		if n.uses == nil {
			h.complete(n)
		} else {
			h.deferFree(n)
		}
	}
}

// dropAbandoned ends the leases that nobody will release. It takes a.mu.
func (a *Allocator) dropAbandoned() {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, seg := range slices.Concat(a.segmentsByAge(), a.releasing) {
		seg.leases = slices.DeleteFunc(seg.leases, func(l *Lease) bool { return l.state.CompareAndSwap(leaseAbandoned, leaseEnded) })
	}
}
