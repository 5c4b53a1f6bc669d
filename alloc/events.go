package alloc

import (
	"cmp"
	"slices"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/internal/latch"
	"github.com/segalloc/segalloc/internal/ring"
	"github.com/segalloc/segalloc/snapshot"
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

	mu      latch.Latch // serialises changes of audience, and guards the history and what follows
	seq     uint64
	clock   clock
	scratch trace.Event // where an event is made if there is no history
}

// audience is replaced, never changed.
type audience struct {
	history     *ring.Ring[trace.Event]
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

// stamp numbers e. It needs mu.
func (r *recorder) stamp(e *trace.Event, unixMicro int64) {
	r.seq++
	e.Seq, e.Device, e.UnixMicro = r.seq, r.device, unixMicro
}

// post records what has happened to a block, in the order of the actions from first to last.
// It needs the heap's lock. A free's two events share the recorder's lock and the time.
func (h *heap) post(n *node, first, last trace.Action) {
	r := &h.alloc.events
	to := r.listeners()
	if to.history == nil && to.wanted&(bit(first)|bit(last)) == 0 {
		return
	}
	r.mu.Lock()
	now := r.clock.unixMicro()
	for action := first; action <= last; action++ {
		wanted := to.wanted&bit(action) != 0
		var e *trace.Event
		switch {
		case to.history != nil:
			e = to.history.Add()
		case wanted:
			e = &r.scratch
		default:
			continue
		}
		// Field by field, since a literal would be built elsewhere and copied.
		e.Action, e.Stream, e.Addr, e.Size, e.DeviceFree = action, h.stream.id, n.ptr, n.requested, 0
		e.Pool, e.Recorded, e.Label, e.Stack = h.pool.name, h.pool.recorded, n.note.labelName(), n.note.stackOf(action)
		if r.stamp(e, now); wanted {
			h.outbox = append(h.outbox, *e)
		}
	}
	r.mu.Unlock()
}

// emit is post for one event.
func (h *heap) emit(action trace.Action, n *node) {
	if h.alloc.events.on() {
		h.post(n, action, action)
	}
}

// record stamps e and adds it to the history. If a subscriber wants it, it is appended to outbox.
func (r *recorder) record(outbox []trace.Event, e *trace.Event) []trace.Event {
	r.keep(e)
	return r.announce(outbox, e)
}

// keep is record for the history alone.
func (r *recorder) keep(e *trace.Event) {
	if history := r.listeners().history; history != nil {
		r.mu.Lock()
		r.stamp(e, r.clock.unixMicro())
		*history.Add() = *e
		r.mu.Unlock()
	}
}

// kept returns the history, and whether there is one.
func (r *recorder) kept() (t snapshot.Trace, ok bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if history := r.listeners().history; history != nil {
		t.Events, t.Dropped = history.Values()
		t.Device, ok = r.device, true
	}
	return t, ok
}

// announce is record for the subscribers alone.
func (r *recorder) announce(outbox []trace.Event, e *trace.Event) []trace.Event {
	if to := r.audience.Load(); to == nil || to.wanted&bit(e.Action) == 0 {
		return outbox
	}
	r.number(e)
	return append(outbox, *e)
}

// number stamps an event that the history has not.
func (r *recorder) number(e *trace.Event) {
	if e.Seq == 0 {
		r.mu.Lock()
		r.stamp(e, r.clock.unixMicro())
		r.mu.Unlock()
	}
}

func (r *recorder) publish(events ...trace.Event) {
	for i := range events {
		for _, s := range r.listeners().subscribers {
			if s.actions&bit(events[i].Action) != 0 {
				s.deliver(events[i])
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
			to.history = ring.New[trace.Event](n)
		}
	})
}
