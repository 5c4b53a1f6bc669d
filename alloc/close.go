package alloc

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/snapshot"
)

// Close waits for all streams and pins, closes every graph, frees every block, and gives
// every segment back. From then on all calls but Stats and Snapshot return [ErrClosed].
//
// Memory that is still in use when the timeout ends stays mapped, and the error
// says why. Close can then be called again.
//
// In debug mode, the Close that has given everything back returns a [*LeakError]
// if blocks were still live, and what [Allocator.Check] would have.
func (a *Allocator) Close() error {
	if a.unmade() {
		return nil
	}
	a.closing.Lock()
	defer a.closing.Unlock()
	for _, b := range []*Allocator{a, a.host} {
		_ = b.change(func() error {
			b.closed.Store(true)
			return nil
		})
	}
	ctx, cancel := a.bounded(context.Background())
	defer cancel()
	var left obstacles
	a.dismantle(ctx, &left)
	// Until the streams have finished, work that was not recorded may touch host memory.
	if !slices.ContainsFunc(a.allStreams(), func(s *Stream) bool { return !s.timeline.over() }) {
		a.host.dismantle(ctx, &left)
	}
	if err := left.err(); err != nil {
		return fmt.Errorf("alloc: closing: %w", err)
	}
	return errors.Join(a.debug.takeReports(), a.host.debug.takeReports())
}

func (a *Allocator) dismantle(ctx context.Context, left *obstacles) {
	if err := a.awaitEnqueues(ctx, everyPool); err != nil {
		left.fail(err) // there is no telling what such a call will touch
		return
	}
	waitOut(ctx, left, func(now *obstacles) {
		for _, g := range a.allGraphs() {
			if err := g.close(ctx); errors.Is(err, ErrCapturing) || errors.Is(err, ErrBusy) {
				now.holder(g.name)
			} else {
				now.fail(err)
			}
		}
	})
	if a.debug != nil {
		a.debug.noteLeaks()
	}
	for _, h := range a.allHeaps(everyPool) {
		h.revokeAll()
	}
	waitOut(ctx, left, func(now *obstacles) {
		a.debug.flush()
		a.noteShares(now)
		a.reapAll(everyPool, now)
	})
	if len(left.Holders) == 0 { // whoever holds a pin may be about to enqueue work
		for _, s := range a.allStreams() {
			left.fail(s.finish(ctx))
		}
	}
	a.dropAbandoned()
	for _, p := range a.Pools() {
		left.fail(p.named("closing", p.inTurn(ctx, func() error { return p.forgetPause(ctx) })))
	}
	a.release(ctx, a.idleSegments(everyPool), answered{}, left)
	a.awaitUnmapped(ctx, everyPool, left)
	waitOut(ctx, left, a.noteVacated)
	left.fail(a.debug.close())
}

// allGraphs returns a copy of a.graphs. It takes a.mu.
func (a *Allocator) allGraphs() []*Graph {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Clone(a.graphs)
}

// noteGrowth notes whether any segment is being mapped for the chosen pools. It takes a.mu.
func (a *Allocator) noteGrowth(chosen poolFilter, left *obstacles) {
	a.mu.Lock()
	defer a.mu.Unlock()
	left.waiting = left.waiting || slices.ContainsFunc(a.heaps, func(h *heap) bool { return h.incoming > 0 && chosen(h.pool) })
}

// revokeAll frees every live block. It takes its own locks.
func (h *heap) revokeAll() {
	h.mu.Lock()
	var suspects []*suspect
	for _, n := range slices.DeleteFunc(slices.Collect(h.nodes), func(n *node) bool { return n.state != snapshot.Allocated }) {
		h.revoke(n)
		if s := h.detain(n); s != nil {
			suspects = append(suspects, s)
		}
		if n.uses == nil {
			h.complete(n)
		} else {
			h.deferFree(n)
		}
	}
	h.unlock()
	if d := h.alloc.debug; d != nil {
		d.exclusively(func() { d.settling = append(d.settling, suspects...) })
	}
}

// dropAbandoned ends the leases that nobody will release. It takes a.mu.
func (a *Allocator) dropAbandoned() {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, seg := range append(a.segmentsByAge(), a.releasing...) {
		seg.leases = slices.DeleteFunc(seg.leases, func(l *Lease) bool { return l.state.CompareAndSwap(leaseAbandoned, leaseEnded) })
	}
}
