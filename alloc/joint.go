package alloc

import (
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/latch"
)

// joint is the other way to keep peaks. Streams that take turns at a peak pass one share
// round, and each turn locks every heap. Then it is cheaper to book each operation a second
// time, under one lock, in ledgers that have the whole of each peak: the accounts' own.
//
// That lasts for a term, and then shares get a trial, which they fail if heaps settle too often.
// The first term is short, so goroutines that are truly parallel are soon rid of the common
// lock. Each trial that fails doubles it.
type joint struct {
	// Written under every lock.
	on      bool
	term    int    // the last one, or 0 if shares have held since
	settles int    // in this trial
	since   uint64 // the heaps' clocks at its start

	mu   latch.Latch // taken under a heap's lock; while on, it guards left, and each account's whole and peaks
	left int         // operations in this term
}

const (
	trialSettles = 64
	leastTerm    = 1 << 9
	mostTerm     = 1 << 17
	// bookingsPerHeap is how many second bookings cost as much as one heap adds to a settling.
	bookingsPerHeap = 3
)

// operations needs every lock.
func (a *Allocator) operations() (sum uint64) {
	for _, h := range a.heaps {
		sum += h.clock
	}
	return sum
}

// noteSettled starts a term if the trial has failed, and reports whether it did. It needs every lock.
func (a *Allocator) noteSettled() bool {
	j := &a.joint
	if j.settles++; j.settles < trialSettles {
		return false
	}
	now := a.operations()
	if now-j.since < uint64(trialSettles*bookingsPerHeap*len(a.heaps)) {
		a.join(min(max(2*j.term, leastTerm), mostTerm))
	} else {
		j.term = 0
	}
	j.settles, j.since = 0, now
	return j.on
}

// join needs every lock, and heaps that are settled.
func (a *Allocator) join(term int) {
	a.eachAccount(func(c *account) {
		for k, g := range eachGauge {
			c.whole.setRoom(k, g, c.headroom(k, g))
		}
	})
	a.joint.on, a.joint.term, a.joint.left = true, term, term
	for _, h := range a.heaps {
		h.joined = true
	}
}

// separate ends the term, if there is one, starts a trial of shares, and leaves each heap with no room. It needs every lock.
func (a *Allocator) separate() {
	a.joint.on, a.joint.settles, a.joint.since = false, 0, a.operations()
	for _, h := range a.heaps {
		h.joined, h.ledger.overdrawn = false, false
		h.ledger.giveUpRoom()
	}
}

// The second bookings. They need the heap's lock.

func (h *heap) allocateJointly(k kind, size, requested device.Size, f fragments) {
	h.alloc.joint.mu.Lock()
	h.alloc.whole.allocate(k, size, requested, f)
	h.pool.whole.allocate(k, size, requested, f)
	h.endBooking()
}

func (h *heap) freeJointly(k kind, size, requested device.Size, f fragments) {
	h.alloc.joint.mu.Lock()
	h.alloc.whole.free(k, size, requested, f)
	h.pool.whole.free(k, size, requested, f)
	h.endBooking()
}

func (h *heap) pendJointly(k kind, size device.Size) {
	h.alloc.joint.mu.Lock()
	h.alloc.whole.pend(k, 1, size)
	h.pool.whole.pend(k, 1, size)
	h.endBooking()
}

func (h *heap) completeJointly(k kind, size, requested device.Size, f fragments) {
	h.alloc.joint.mu.Lock()
	h.alloc.whole.complete(k, size, requested, f)
	h.pool.whole.complete(k, size, requested, f)
	h.endBooking()
}

// endBooking releases joint.mu. A heap's own rooms mean nothing during a term, so
// it counts as overdrawn only to have a peak raised or the term ended.
func (h *heap) endBooking() {
	a := h.alloc
	a.joint.left--
	h.ledger.overdrawn = a.whole.overdrawn || h.pool.whole.overdrawn || a.joint.left <= 0
	a.joint.mu.Unlock()
}

// coverJointly raises the peaks that have been passed. As in the other two ways, that happens
// when the heap is unlocked, so a value between two bookings of one call does not count.
func (h *heap) coverJointly() {
	j := &h.alloc.joint
	j.mu.Lock()
	for _, c := range h.pool.accounts() {
		if c.whole.overdrawn {
			c.whole.cover(&c.peaks)
		}
	}
	h.ledger.overdrawn = j.left <= 0
	j.mu.Unlock()
}
