package alloc

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/segalloc/segalloc/device"
)

const (
	// Lean grows rather than drain the device's queue for idle segments that add up to
	// no more than this part of the peak, or wait for pending frees that do.
	slightIdle    = 64
	slightPending = 32
	leastPending  = 32 * device.MiB

	// A stream that is not through this long after an event was recorded has real work.
	stall = 2 * time.Millisecond
)

// economise is what makes [Lean] and [Tight] lean. If a new segment would take
// reserved memory past its old high and past the program's peak, it first tries,
// in this order, to do without one, and to release idle segments.
func (m *miss) economise() (found bool, err error) {
	excess, peak, pressed := m.overshoot()
	if excess <= 0 {
		return false, nil
	}
	if found, err = m.awaitPending(peak); found || err != nil {
		return found, err
	}
	idle := m.releasable()
	if found, err = m.search(); found || err != nil {
		return found, err
	}
	if found, err = m.takeOver(idle); found || err != nil {
		return found, err
	}
	var total device.Size
	for _, c := range idle {
		total += c.Size
	}
	if total == 0 || m.heap.policy == Lean && total <= peak/slightIdle && !pressed {
		return false, nil
	}
	if m.reclaim(idle, excess) {
		return false, nil
	}
	return m.searchAnywhere() // to pin a segment that cannot go is better than to grow
}

// overshoot returns by how much a new segment would exceed what may be reserved
// without a reclaim, the program's peak, and whether a limit is in the way.
func (m *miss) overshoot() (excess, peak device.Size, pressed bool) {
	_, live := m.liveBytes()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.mostLive = max(m.mostLive, live+m.rounded)
	after, most := m.reserved.All.Current+m.promised+m.wanted, min(m.ceiling(), m.info.Capacity)
	allowed := m.mostLive
	if m.heap.policy == Lean {
		allowed += m.extra
	}
	return after - min(max(m.highWater, allowed), most), m.mostLive, after > most
}

// wait is a wait that only saves memory. It reports whether all that look waits for has ended.
func (m *miss) wait(look func(*obstacles)) (ended bool) {
	m.patiently(func(ctx context.Context, left *obstacles) {
		var first time.Time
		waitOut(ctx, left, func(now *obstacles) {
			asked := time.Now()
			if look(now); first.IsZero() {
				first = time.Now()
			}
			m.stalled = m.stalled || now.waiting && asked.Sub(first) > stall
		})
		ended = !left.waiting
	})
	return ended
}

// awaitPending keeps a host that runs ahead of the device from piling up pending
// frees. It waits for them, oldest first, while they are a real part of the peak.
// It never waits for a heap's newest, so that double buffering still overlaps.
func (m *miss) awaitPending(peak device.Size) (found bool, err error) {
	if m.parent != nil { // staging memory is there so that the host need not wait
		return false, nil
	}
	for _, h := range m.allHeaps((*Pool).thrifty) {
		due := h.overdue(max(peak/slightPending, leastPending))
		if len(due) == 0 {
			continue
		}
		m.wait(func(now *obstacles) {
			for len(due) > 0 && !found && err == nil {
				if due[0].note(now); now.waiting {
					return
				}
				h.reap(due[0].ticket, new(obstacles))
				due = slices.DeleteFunc(due[1:], (*uses).workEnded)
				found, err = m.search()
			}
		})
		if found || err != nil {
			break
		}
	}
	return found, err
}

// overdue returns the oldest pending frees, without which no more than so many bytes are pending. It takes mu.
func (h *heap) overdue(bearable device.Size) (due []*uses) {
	h.mu.Lock()
	defer h.mu.Unlock()
	var newer device.Size
	for _, n := range slices.Backward(h.pending) {
		if u := n.uses; !u.inGraph() && u.inquiry == nil {
			if newer > 0 && newer+n.size > bearable {
				due = append(due, u)
			}
			newer += n.size
		}
	}
	slices.Reverse(due)
	return due
}

// releasable returns the idle segments that may go to keep the peak low: largest first, then newest.
func (a *Allocator) releasable() []candidate {
	a.reapAll((*Pool).thrifty, new(obstacles))
	idle := a.idleSegments((*Pool).thrifty)
	a.mu.Lock()
	idle = slices.DeleteFunc(idle, func(c candidate) bool {
		return slices.ContainsFunc(c.leases, func(l *Lease) bool { return l.state.Load() == leaseAbandoned })
	})
	a.mu.Unlock()
	slices.SortFunc(idle, func(x, y candidate) int { return cmp.Or(cmp.Compare(y.Size, x.Size), cmp.Compare(y.ID, x.ID)) })
	return idle
}

// takeOver serves the request from the smallest idle segment that suits it on another
// of the pool's streams, once that stream is done with it. It stays mapped and registered.
func (m *miss) takeOver(idle []candidate) (found bool, err error) {
	h := m.heap
	var best []candidate
	h.mu.Lock()
	for _, c := range idle {
		if c.pool == h.pool && c.heap != h && h.suits(m.request, c.segment) && (best == nil || c.Size < best[0].Size) {
			best = []candidate{c}
		}
	}
	h.mu.Unlock()
	if best == nil || !m.outwait(best) {
		return false, nil
	}
	if h.policy == Lean {
		m.noteRepeat()
		m.grant(m.stalled)
	}

	seg, from := best[0].segment, best[0].heap
	m.mu.Lock()
	if seg.heap != from || h.checkOpen() != nil {
		m.mu.Unlock()
		return m.search()
	}
	from.mu.Lock()
	h.mu.Lock()
	defer h.unlock()
	if found = seg.idle() && !seg.spoiled && !h.pool.anchored() && from.stream.timeline.passed(seg.idleSince); found {
		from.disown(seg)
		seg.heap = h
		m.take(h.adopt(seg))
		for _, c := range h.pool.accounts() {
			c.counters.Handovers++
		}
	}
	from.mu.Unlock()
	m.mu.Unlock()
	return found, nil
}

// outwait waits for the streams to be done with the candidates, and reports whether they are.
func (m *miss) outwait(candidates []candidate) bool {
	return m.wait(func(now *obstacles) { _, candidates = pastTheirStreams(candidates, now) })
}

// reclaim releases idle segments, and reports whether nothing stood in the way.
//
// Once the device's queue is drained, more segments cost little, so all go but the
// smallest, and what is needed is mapped in the sizes that are needed now.
// A loop keeps all it can instead, so that its segments converge.
func (m *miss) reclaim(idle []candidate, excess device.Size) bool {
	if m.heap.policy == Lean {
		m.noteRepeat()
	}
	m.outwait(idle)
	ready, _ := pastTheirStreams(idle, new(obstacles))
	if m.heap.policy == Lean {
		m.grant(m.stalled || m.parent != nil || slices.ContainsFunc(ready, func(c candidate) bool { return c.shared }))
	}
	m.mu.Lock()
	looping := m.looping && m.heap.policy == Lean
	m.mu.Unlock()
	for i, c := range ready {
		if excess <= 0 && (looping || c.Size <= segmentUnit) {
			ready = ready[:i]
			break
		}
		excess -= c.Size
	}
	m.reclaimed = m.releasePatiently(ready) || m.reclaimed
	return m.reclaimed && (excess <= 0 || len(ready) == len(idle))
}

// makeRoom releases the idle segments if so many more bytes would set a new high.
func (a *Allocator) makeRoom(size device.Size) {
	a.mu.Lock()
	excess := a.reserved.All.Current + a.promised + size - a.highWater
	a.mu.Unlock()
	if excess > 0 {
		a.releasePatiently(a.releasable())
	}
}
