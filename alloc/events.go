package alloc

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/trace"
)

// actionSet has one bit for each action.
type actionSet = uint32

const allActions = ^actionSet(0)

func bit(a trace.Action) actionSet { return 1 << a }

// recorder handles an event in two steps. record runs under the lock that guards
// the change, so sequence numbers and the history agree with the allocator's
// state; publish runs after it is released, so subscribers can take their time.
type recorder struct {
	device   int
	wanted   atomic.Uint32 // the actions that anyone listens to
	audience atomic.Pointer[audience]
	mu       sync.Mutex // serialises changes of audience
	seq      atomic.Uint64
}

// audience is replaced, never changed.
type audience struct {
	history     *trace.Ring
	subscribers []*subscription
}

type subscription struct {
	actions actionSet
	deliver trace.Subscriber
}

// record stamps e and adds it to the history. If anyone wants it, it is appended to outbox.
func (r *recorder) record(outbox []trace.Event, e trace.Event) []trace.Event {
	if r.wanted.Load()&bit(e.Action) == 0 {
		return outbox
	}
	e.Seq, e.Device, e.UnixMicro = r.seq.Add(1), r.device, time.Now().UnixMicro()
	to := r.audience.Load()
	if to.history != nil {
		to.history.Add(e)
	}
	if len(to.subscribers) == 0 {
		return outbox
	}
	return append(outbox, e)
}

func (r *recorder) publish(events ...trace.Event) {
	for _, e := range events {
		for _, s := range r.audience.Load().subscribers {
			if s.actions&bit(e.Action) != 0 {
				s.deliver(e)
			}
		}
	}
}

func (r *recorder) history() *trace.Ring {
	if to := r.audience.Load(); to != nil {
		return to.history
	}
	return nil
}

func (r *recorder) change(edit func(*audience)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var next audience
	if old := r.audience.Load(); old != nil {
		next = audience{old.history, slices.Clone(old.subscribers)}
	}
	edit(&next)
	var wanted actionSet
	if next.history != nil {
		wanted = allActions
	}
	for _, s := range next.subscribers {
		wanted |= s.actions
	}
	r.audience.Store(&next)
	r.wanted.Store(wanted)
}

// Subscribe has f called with each event of the given actions, or of all if none
// is given, until cancel is called.
//
// f runs on the goroutine that caused the event, with no lock held, so it may
// read the allocator and free blocks. Calls from different goroutines can overlap
// and arrive out of order; Event.Seq has the true order.
//
// SegmentAlloc is delivered before any block of the segment is handed out, and
// SegmentFree before it is unmapped. The segment waits for f, so during those
// two events f must not allocate or empty the cache.
func (a *Allocator) Subscribe(f trace.Subscriber, actions ...trace.Action) (cancel func()) {
	if f == nil || a.unmade() {
		return func() {}
	}
	s := &subscription{deliver: f}
	if len(actions) == 0 {
		s.actions = allActions
	}
	for _, action := range actions {
		s.actions |= bit(action)
	}
	a.events.change(func(to *audience) { to.subscribers = append(to.subscribers, s) })
	return func() {
		a.events.change(func(to *audience) {
			to.subscribers = slices.DeleteFunc(to.subscribers, func(other *subscription) bool { return other == s })
		})
	}
}

// RecordHistory keeps the latest n events for snapshots, and discards those kept
// so far. If n is not positive, none are kept.
func (a *Allocator) RecordHistory(n int) {
	if a.unmade() {
		return
	}
	a.events.change(func(to *audience) {
		if to.history = nil; n > 0 {
			to.history = trace.NewRing(n)
		}
	})
}
