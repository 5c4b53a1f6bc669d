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
	// no more than this part of the peak.
	slightIdle = 64

	// A stream that is not through this long after an event was recorded has real work.
	stall = 2 * time.Millisecond
)

// economise is what makes [Lean] and [Tight] lean. If a new segment would take
// reserved memory past its old high and past the program's peak, it first tries,
// in this order, to do without one, and to release idle segments.
func (m *miss) economise() (found bool, err error) {
	var buffer [4]*heap
	m.lockAll()
	excess, peak, pressed := m.overshoot()
	heaps, pending := m.unsettled(buffer[:0])
	m.unlockAll()
	if excess <= 0 {
		return false, nil
	}
	var idle []candidate
	if pending {
		for _, h := range heaps {
			m.awaitBacklog(h)
		}
		idle = m.releasable(excess)
	} else {
		idle = m.releasableIn(heaps, excess)
	}
	if found, err = m.search(); found || err != nil {
		return found, err
	}
	if found, err = m.takeOver(idle); found || err != nil {
		return found, err
	}
	if found, err = m.searchFamiliar(); found || err != nil {
		return found, err
	}
	var total device.Size
	for _, c := range idle {
		total += c.Size * device.Size(1+c.others)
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
// without a reclaim, the program's peak, and whether a limit is in the way. It needs every lock.
func (m *miss) overshoot() (excess, peak device.Size, pressed bool) {
	inPool, live := m.liveBytesLocked()
	if p := m.heap.pool; inPool+m.rounded <= p.ceiling() {
		p.mostLive = max(p.mostLive, inPool+m.rounded)
	}
	m.mostLive = max(m.mostLive, live+m.rounded)
	after, most := m.reserved.All.Current+m.promised+m.wanted, m.attainable()
	allowed := m.mostLive
	if m.heap.policy == Lean {
		allowed += m.extra
	}
	return after - min(max(m.highWater, allowed), most), m.mostLive, after > most
}

// unsettled appends the thrifty heaps that have pending frees or may have idle
// segments, and reports whether any has the former. It needs every lock.
func (a *Allocator) unsettled(heaps []*heap) (_ []*heap, pending bool) {
	for _, h := range a.heaps {
		if h.pool.thrifty() && (len(h.pending) > 0 || h.mayHaveIdle()) {
			heaps, pending = append(heaps, h), pending || len(h.pending) > 0
		}
	}
	return heaps, pending
}

// correctPeak takes back what overshoot counted, if the request then failed or the
// OOM handler made room for it. A peak that never was would put an end to reclaims.
func (m *miss) correctPeak() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.mostLive = min(m.mostLive, m.highWater)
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

// releasable returns the idle segments that may go to keep the peak low, in no particular
// order. It may leave out small ones whose turn would come only after so many bytes have gone.
func (a *Allocator) releasable(bytes device.Size) []candidate {
	heaps := a.allHeaps((*Pool).thrifty)
	for _, h := range heaps {
		h.reapFinished()
	}
	return a.releasableIn(heaps, bytes)
}

// releasableIn is releasable in the given heaps, as they are.
func (a *Allocator) releasableIn(heaps []*heap, bytes device.Size) (idle []candidate) {
	n, abandoned := int(bytes/segmentUnit)+2, a.abandoned.Load()
	if bytes == unlimited || abandoned {
		n = allSpares
	}
	for _, h := range heaps {
		idle = h.sampleIdle(idle, n)
	}
	if abandoned {
		idle = a.unheld(idle, nil)
	}
	return idle
}

// inOrderOfRelease sorts candidates: largest first, then newest.
func inOrderOfRelease(list []candidate) []candidate {
	slices.SortFunc(list, func(x, y candidate) int { return cmp.Or(cmp.Compare(y.Size, x.Size), cmp.Compare(y.ID, x.ID)) })
	return list
}

// outwait waits for the streams to be done with the candidates, and reports whether they are.
func (m *miss) outwait(candidates []candidate) bool {
	return m.wait(func(now *obstacles) { _, candidates = pastTheirStreams(candidates, now) })
}

// reclaim releases idle segments, and reports whether nothing stood in the way.
//
// Once the device's queue is drained, more segments cost little. So all go, and what is
// needed is mapped in the sizes that are needed now. Only those that are worth keeping
// stay if they can. A loop keeps all it can, so that its segments converge.
func (m *miss) reclaim(idle []candidate, excess device.Size) bool {
	m.mu.Lock()
	before := m.thrift
	m.mu.Unlock()
	if early := before.withoutDraining(idle, excess); early != nil {
		idle = early
		m.outwait(idle)
	} else if m.outwait(idle); m.stalled {
		idle = m.releasable(excess) // pending frees have ended meanwhile
		m.outwait(idle)
	}
	ready, _ := pastTheirStreams(idle, new(obstacles))
	if len(ready) < len(idle) && leftOut(idle) > 0 { // those may be ready
		idle = m.releasable(unlimited)
		ready, _ = pastTheirStreams(idle, new(obstacles))
	}
	var t thrift // Tight gets no leeway
	if m.heap.policy == Lean {
		m.noteRepeat()
		t = m.grant(m.stalled || m.parent != nil || slices.ContainsFunc(ready, func(c candidate) bool { return c.shared }))
	}
	var victims, spared []candidate
	for _, c := range inOrderOfRelease(ready) {
		if t.looping || t.worthKeeping(c) {
			spared = append(spared, c)
		} else {
			victims, excess = append(victims, c), excess-c.Size
		}
	}
	for ; excess > 0 && len(spared) > 0; spared = spared[1:] {
		if m.config.leeway > 0 && t.trifling(spared) {
			excess = 0
			break
		}
		victims, excess = append(victims, spared[0]), excess-spared[0].Size
	}
	m.reclaimed = m.releasePatiently(victims) || m.reclaimed
	return m.reclaimed && (excess <= 0 || len(ready) == len(idle))
}

// withoutDraining returns, under strain, the segments that an event already covers, if
// they make up the excess. The device still has the later work to do while they go.
func (t thrift) withoutDraining(idle []candidate, excess device.Size) (early []candidate) {
	for _, c := range idle {
		if t.strain > 0 && !t.worthKeeping(c) && c.timeline().covers(c.since) {
			early, excess = append(early, c), excess-c.Size
		}
	}
	if excess > 0 {
		return nil
	}
	return early
}

// worthKeeping reports whether c costs much to map again for what it would save.
func (t thrift) worthKeeping(c candidate) bool {
	return c.Size <= segmentUnit || t.strain > 0 && (c.roomy || c.shared && c.Size < t.mostLive/giantShare)
}

// trifling reports whether candidates, largest first, are all of the least size, and add up to too little for a driver call each.
func (t thrift) trifling(candidates []candidate) bool {
	return candidates[0].Size <= segmentUnit && device.Size(len(candidates)+leftOut(candidates))*segmentUnit <= t.mostLive/slightIdle
}

// makeRoom releases the idle segments if so many more bytes would set a new high.
func (a *Allocator) makeRoom(size device.Size) {
	a.mu.Lock()
	excess := a.reserved.All.Current + a.promised + size - a.highWater
	a.mu.Unlock()
	if excess > 0 {
		a.releasePatiently(inOrderOfRelease(a.releasable(unlimited)))
	}
}
