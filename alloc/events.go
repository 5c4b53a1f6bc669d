package alloc

import (
	"cmp"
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
//
// Segment events are the exception. Subscribers are told while a segment is mapped and
// unused, whereas the history must add up to the reserved bytes: it has a segment from
// when it gets its memory to when it loses it, which a slow communicator can put off.
type recorder struct {
	device   int
	audience atomic.Pointer[audience] // nil if nobody listens
	seq      atomic.Uint64

	mu    sync.Mutex // serialises changes of audience, and keeps the history in the order of seq
	clock clock
}

// audience is replaced, never changed.
type audience struct {
	history     *trace.Ring
	capacity    int // the history's
	subscribers []*subscription
	wanted      actionSet // by any subscriber
}

type subscription struct {
	actions actionSet
	deliver trace.Subscriber
}

// clock tells the time of day from the monotonic clock alone, which halves the cost. It is set again each second.
type clock struct {
	set      time.Time
	unixNano int64
}

func (c *clock) unixMicro() int64 {
	since := time.Since(c.set)
	if since < 0 || since > time.Second {
		c.set = time.Now()
		c.unixNano, since = c.set.UnixNano(), 0
	}
	return (c.unixNano + int64(since)) / int64(time.Microsecond)
}

func (r *recorder) on() bool { return r.audience.Load() != nil }

// record stamps e and adds it to the history. If a subscriber wants it, it is appended to outbox.
func (r *recorder) record(outbox []trace.Event, e *trace.Event) []trace.Event {
	r.keep(e)
	return r.announce(outbox, e)
}

// keep is record for the history alone.
func (r *recorder) keep(e *trace.Event) {
	to := r.audience.Load()
	if to == nil || to.history == nil {
		return
	}
	r.mu.Lock()
	e.Seq, e.Device, e.UnixMicro = r.seq.Add(1), r.device, r.clock.unixMicro()
	to.history.Add(*e)
	r.mu.Unlock()
}

// announce is record for the subscribers alone.
func (r *recorder) announce(outbox []trace.Event, e *trace.Event) []trace.Event {
	if to := r.audience.Load(); to == nil || to.wanted&bit(e.Action) == 0 {
		return outbox
	}
	r.stamp(e)
	return append(outbox, *e)
}

// stamp numbers an event that the history has not.
func (r *recorder) stamp(e *trace.Event) {
	if e.Seq == 0 {
		e.Seq, e.Device, e.UnixMicro = r.seq.Add(1), r.device, time.Now().UnixMicro()
	}
}

func (r *recorder) publish(events ...trace.Event) {
	for _, e := range events {
		for _, s := range r.listeners().subscribers {
			if s.actions&bit(e.Action) != 0 {
				s.deliver(e)
			}
		}
	}
}

var nobody audience

func (r *recorder) listeners() *audience { return cmp.Or(r.audience.Load(), &nobody) }

func (r *recorder) change(edit func(*audience)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	next := *r.listeners()
	next.subscribers, next.wanted = slices.Clone(next.subscribers), 0
	edit(&next)
	for _, s := range next.subscribers {
		next.wanted |= s.actions
	}
	if next.history == nil && next.wanted == 0 {
		r.audience.Store(nil)
	} else {
		r.audience.Store(&next)
	}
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

// RecordHistory keeps the latest n events for snapshots, and as many of pinned host
// memory, and discards those kept so far. If n is not positive, none are kept.
// [WithHistory] does the same from the start.
//
// The history has a SegmentFree when the memory is gone, which is later than subscribers are told.
func (a *Allocator) RecordHistory(n int) {
	if a.unmade() {
		return
	}
	a.host.RecordHistory(n)
	a.events.change(func(to *audience) {
		if to.history, to.capacity = nil, max(n, 0); n > 0 {
			to.history = trace.NewRing(n)
		}
	})
}
