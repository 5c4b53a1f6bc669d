package alloc

import (
	"fmt"
	"iter"

	"github.com/segalloc/segalloc/alloc/internal/history"
	"github.com/segalloc/segalloc/alloc/internal/lockrank"
	"github.com/segalloc/segalloc/alloc/internal/reentry"
	"github.com/segalloc/segalloc/internal/lease"
	"github.com/segalloc/segalloc/trace"
)

// Subscribe has f called with each event of the given actions, or of all if none
// is given, until cancel is called.
//
// f runs on the goroutine that caused the event, with no lock held, so it may
// read the allocator and free blocks. If it allocates, it gets [ErrInvalid]. Calls from different
// goroutines can overlap and arrive out of order; Event.Seq has the true order. f is not told of pinned host memory.
// Each mapping of a page is a segment, so the sizes of the segments can add up to more than is reserved.
//
// SegmentAlloc is delivered before any block of the segment is handed out, and SegmentFree before
// it is unmapped. The segment waits for f, so during those two events a call that would
// wait for the segment gets ErrInvalid too: EmptyCache, Pause, Resume and the Close of a pool or of the allocator.
//
// If f panics, the other subscribers still get the event, and the panic goes on to the caller that
// caused it. The allocator stays usable. A block that was being allocated is freed again.
func (a *Allocator) Subscribe(f trace.Subscriber, actions ...trace.Action) (cancel func()) {
	if f == nil {
		return func() {}
	}
	return a.events.Subscribe(f, actions...)
}

var errInSubscriber = fmt.Errorf("alloc: %w: a subscriber cannot allocate, since it would be told of that too", ErrInvalid)

// checkNotInSegmentEvent refuses a call that waits for segments, if one of them is waiting for the caller.
func (a *Allocator) checkNotInSegmentEvent() error {
	if a.callbacks.Inside(reentry.SegmentEvent) {
		return fmt.Errorf("alloc: %w: a subscriber cannot make this call during a segment's event, since the segment waits for it", ErrInvalid)
	}
	return nil
}

// publishEvents calls the subscribers for events that are not of blocks.
func (a *Allocator) publishEvents(events ...*trace.Event) {
	lockrank.AssertNoneHeld()
	a.callbacks.Run(reentry.Subscriber, func() { a.events.Publish(events...) })
}

// RecordHistory keeps the latest n events for snapshots, and as many of pinned host
// memory, and discards those kept so far. If n is not positive, none are kept.
// [WithHistory] does the same from the start.
//
// The history has a SegmentFree when the memory is gone, which is later than subscribers are told.
// It also has the registrations of segments with communicators. Those do not count towards n, and subscribers are not told of them.
func (a *Allocator) RecordHistory(n int) {
	for _, each := range a.both() {
		each.lockAll()
		each.events.Restart(n, each.logs())
		each.unlockAll()
	}
}

// RecordRegistration tells the history that a watcher has registered the segment of a lease that it has claimed.
func (api hooksAPI) RecordRegistration(l *lease.Lease) { api.alloc.events.Registered(l) }

// RecordDeregistration tells the history that the registration has ended. The watcher calls it
// before it releases the lease, so that the history never shows a holder of memory that is gone.
func (api hooksAPI) RecordDeregistration(l *lease.Lease) { api.alloc.events.Deregistered(l) }

// logs yields the log of each heap. The caller holds every lock.
func (a *Allocator) logs() iter.Seq[*history.Log] {
	return func(yield func(*history.Log) bool) {
		for h := range a.heaps.All() {
			h.mu.AssertHeld()
			if !yield(&h.log) {
				return
			}
		}
	}
}
