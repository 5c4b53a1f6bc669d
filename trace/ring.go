package trace

import (
	"sync"

	"github.com/segalloc/segalloc/internal/ring"
)

// Ring keeps the latest events and counts those it drops.
// It is safe for concurrent use, and its Add is a [Subscriber]. A nil Ring keeps nothing.
type Ring struct {
	mu     sync.Mutex
	events ring.Ring[Event]
}

// NewRing returns a ring for up to capacity events. It takes memory as it fills.
func NewRing(capacity int) *Ring { return &Ring{events: *ring.New[Event](capacity)} }

// Add records e, in place of the oldest event if the ring is full.
func (r *Ring) Add(e Event) {
	if r == nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	*r.events.Add() = e
}

// Events returns a copy of the events kept, oldest first, and how many came before them.
func (r *Ring) Events() (events []Event, dropped uint64) {
	if r == nil {
		return nil, 0
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.events.Values()
}
