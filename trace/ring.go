package trace

import (
	"slices"
	"sync"
)

// Ring keeps the latest events and counts those it drops.
// It is safe for concurrent use, and its Add is a [Subscriber]. A nil Ring keeps nothing.
type Ring struct {
	mu       sync.Mutex
	capacity int
	events   []Event // grows up to capacity
	oldest   int
	dropped  uint64
}

// NewRing returns a ring for up to capacity events. It takes memory as it fills.
func NewRing(capacity int) *Ring { return &Ring{capacity: capacity} }

// Add records e, in place of the oldest event if the ring is full.
func (r *Ring) Add(e Event) {
	if r == nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.events) < r.capacity {
		r.events = append(r.events, e)
		return
	}
	r.dropped++
	if len(r.events) > 0 {
		r.events[r.oldest] = e
		if r.oldest++; r.oldest == len(r.events) {
			r.oldest = 0
		}
	}
}

// Events returns a copy of the events kept, oldest first, and how many came before them.
func (r *Ring) Events() (events []Event, dropped uint64) {
	if r == nil {
		return nil, 0
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Concat(r.events[r.oldest:], r.events[:r.oldest]), r.dropped
}
