package alloc

import (
	"context"
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/device"
)

// miss is an allocation that takes the slow path. Its methods take their own locks unless they say otherwise.
type miss struct {
	*Allocator
	heap *heap
	request
	note    *note
	label   string
	capture *Graph
	torch   *TorchSettings // all zero under another policy

	wanted, least device.Size // segment sizes
	reclaimed     bool
	roomy         bool // wanted has been widened
	stalled       bool // a wait has found the device busy
	crowded       bool // the last attempt lost to a segment that another goroutine was mapping

	// The result.
	block   Block
	suspect *suspect    // in debug mode
	room    device.Size // after the block, for its guard
}

var untuned TorchSettings

// allocSlow serves any request that is not empty.
func (h *heap) allocSlow(size device.Size, l *label) (Block, error) {
	a, s := h.alloc, h.stream
	m := miss{Allocator: a, heap: h, note: l.plainNote(), capture: s.capture.Load(), torch: &untuned}
	if m.capture != nil && h == &s.heap {
		var err error
		if m.heap, err = s.heapIn(m.capture.pool); err != nil {
			return Block{}, err
		}
	}
	if m.label = m.note.labelName(); a.stacks != nil {
		m.note = &note{label: l, stack: a.stacks.Capture()}
	}
	m.measure(size)
	if err := m.serve(); err != nil || m.suspect == nil {
		return m.block, err
	}
	if err := a.debug.arm(m.suspect, m.room); err != nil {
		return Block{}, errors.Join(err, a.Free(m.block))
	}
	return m.block, nil
}

// measure works out the size to look for.
func (m *miss) measure(size device.Size) {
	padded := size
	if m.debug != nil {
		padded += leastGuard
	}
	if m.heap.policy == Torch {
		if m.torch = &m.tuning.Load().torch; m.parent == nil {
			padded = m.torch.round(padded)
		} else {
			padded = m.torch.roundPinned(padded)
		}
	}
	m.request = newRequest(size, padded)
}

func (m *miss) serve() error {
	h, p := m.heap, m.heap.pool
	if !p.lockstep {
		h.reapFinished()
	}
	if m.torch.PinnedMaxCached != 0 && m.parent != nil {
		h.releaseUncached()
	}
	if m.torch.GCThreshold != 0 && m.kind == large {
		p.searches.Add(1)
	}
	h.mu.Lock()
	cramped := h.cramped(m.request)
	h.mu.Unlock()
	if cramped {
		m.awaitBacklog(h)
	}
	if found, err := m.search(); found || err != nil {
		return err
	}
	if m.wanted, m.least = m.segmentSizes(); m.parent != nil && h.empty() {
		m.wanted = max(m.wanted, m.torch.PinnedReserve.RoundUp(m.info.Granularity))
	}

	err := m.acquire()
	m.correctPeak()
	if m.reclaimed {
		p.count(func(c *Counters) { c.Reclaims++ })
	}
	return err
}

// searchIn looks in a heap's cache.
func (m *miss) searchIn(h *heap, find func(*heap, request) *node) (found bool, err error) {
	h.mu.Lock()
	defer h.unlock()
	if err := h.checkOpen(); err != nil {
		return false, err
	}
	n := find(h, m.request)
	if n == nil || !m.torch.accepts(n, m.request) {
		return false, nil
	}
	m.take(n)
	return true, nil
}

// search looks where the policy would. A graph's pool releases nothing, so there it is no use being choosy.
func (m *miss) search() (found bool, err error) {
	if m.capture != nil && m.capture.pool == m.heap.pool {
		return m.searchAnywhere()
	}
	return m.searchIn(m.heap, (*heap).place)
}

// searchAnywhere looks for any free block of the heap's that is large enough.
func (m *miss) searchAnywhere() (found bool, err error) { return m.searchIn(m.heap, (*heap).bestFit) }

// take carves the block out of n. It needs the lock of n's heap.
func (m *miss) take(n *node) {
	h := n.heap
	split := h.smallestSplit[n.kind]
	if m.torch.oversize(m.rounded) {
		split = unlimited
	}
	h.carve(n, m.request, split, m.note)
	m.block, n.borrowed = n.block(), h != m.heap
	if m.capture != nil {
		m.capture.hold(n)
	}
	if m.debug.checks(h.pool) {
		m.suspect, m.room = n.suspect(), n.size-n.requested
	}
}

// catchUp is how a lockstep pool completes pending frees: it waits for the older
// half, or at the pool's limit for all, one at a time until the request fits.
func (m *miss) catchUp() (found bool, err error) {
	h := m.heap
	if m.capture != nil {
		return false, nil
	}
	m.mu.Lock()
	own, _ := h.pool.room()
	h.mu.Lock()
	due := h.awaitable()
	h.mu.Unlock()
	m.mu.Unlock()
	if m.wanted <= own {
		due = due[:len(due)/2]
	}
	ctx, cancel := m.bounded(context.Background())
	defer cancel()
	for _, u := range due {
		if err := await(ctx, func(now *obstacles) {
			m.debug.flush()
			h.reap(u.ticket, now)
			u.note(now)
			now.waiting = now.waiting || now.failure == nil && !u.ended()
		}); err != nil {
			return false, fmt.Errorf("alloc: keeping pool %q in lockstep: %w", h.pool.name, err)
		}
		h.reap(u.ticket, new(obstacles))
		if found, err = m.searchAnywhere(); found || err != nil {
			break
		}
	}
	return found, err
}
