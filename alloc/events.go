package alloc

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/internal/clock"
	"github.com/segalloc/segalloc/internal/latch"
	"github.com/segalloc/segalloc/trace"
)

// actionSet has one bit for each action.
type actionSet = uint32

const allActions = ^actionSet(0)

func bit(a trace.Action) actionSet { return 1 << a }

// recorder handles an event in two steps. It is recorded under the lock that guards
// the change, so sequence numbers and the history agree with the allocator's
// state. It is published after that is released, so subscribers can take their time.
//
// Segment events are the exception. Subscribers are told while a segment is mapped and
// unused, whereas the history must add up to the reserved bytes: it has a segment from
// when it gets its memory to when it loses it, which a slow communicator can put off.
type recorder struct {
	device   int
	audience atomic.Pointer[audience] // nil if nobody listens

	clock *clock.Wall

	// All streams write these, so they are kept off the cache lines that every hit reads.
	_   [cacheLine]byte
	seq atomic.Uint64
	_   [cacheLine]byte
	mu  latch.Latch // serialises changes of audience, and guards the history
}

const cacheLine = 128 // on some processors, and a pair of them on others

// audience is replaced, never changed.
type audience struct {
	history     *history // changed under every lock
	capacity    int      // the history's
	subscribers []*subscription
	wanted      actionSet // by any subscriber
}

type subscription struct {
	actions actionSet
	deliver trace.Subscriber
}

func (r *recorder) on() bool { return r.audience.Load() != nil }

// post records what has happened to a block: one action, or two that follow each other. It needs the heap's lock.
func (h *heap) post(n *node, first, last trace.Action) {
	r := &h.alloc.events
	to := r.listeners()
	wanted := to.wanted & (bit(first) | bit(last))
	var e *entry
	switch {
	case to.history != nil:
		if h.page == nil || len(h.page.entries) == entriesPerPage {
			h.turnPage(to.history)
		}
		p := h.page
		p.entries = p.entries[:len(p.entries)+1]
		e = &p.entries[len(p.entries)-1]
	case wanted == 0:
		return
	default:
		if wanted == bit(first) { // an event that nobody gets takes no number
			last = first
		} else if wanted == bit(last) {
			first = last
		}
		h.outbox = append(h.outbox, entry{})
		e = &h.outbox[len(h.outbox)-1]
	}
	e.addr, e.size, e.first, e.last = n.ptr, n.requested, first, last
	if e.label, e.stack = nil, nil; n.note != nil {
		e.label, e.stack = n.note.label, n.note.stackOf(first)
	}
	more := uint64(last - first)
	e.unixNano = h.time.UnixNano(r.clock)
	e.seq = r.seq.Add(1+more) - more
	if to.history != nil && wanted != 0 {
		h.outbox = append(h.outbox, *e)
	}
}

// emit is post for one event.
func (h *heap) emit(action trace.Action, n *node) {
	if h.alloc.events.on() {
		h.post(n, action, action)
	}
}

// deliver publishes what was in h's outbox. It must be called with no lock held.
func (h *heap) deliver(e *entry) {
	var event trace.Event
	h.origin.expand(&event, e, e.first)
	if h.alloc.events.tell(&event); e.last != e.first {
		event.Seq, event.Action = event.Seq+1, e.last
		h.alloc.events.tell(&event)
	}
}

// The methods that follow are for the events that are not of blocks.

// record stamps e and adds it to the history. If a subscriber wants it, it is appended to outbox.
func (r *recorder) record(outbox []trace.Event, e *trace.Event) []trace.Event {
	r.keep(e)
	return r.announce(outbox, e)
}

// keep is record for the history alone.
func (r *recorder) keep(e *trace.Event) {
	if !r.on() {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if y := r.listeners().history; y != nil {
		r.stamp(e)
		*y.others.Add() = *e
	}
}

// announce is record for the subscribers alone.
func (r *recorder) announce(outbox []trace.Event, e *trace.Event) []trace.Event {
	if r.listeners().wanted&bit(e.Action) == 0 {
		return outbox
	}
	r.number(e)
	return append(outbox, *e)
}

// number stamps an event that the history has not.
func (r *recorder) number(e *trace.Event) {
	if e.Seq != 0 {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stamp(e)
	if y := r.listeners().history; y != nil {
		y.gaps = append(y.gaps, e.Seq)
		y.forget(e.Seq)
	}
}

// stamp needs mu.
func (r *recorder) stamp(e *trace.Event) {
	e.Seq, e.Device, e.UnixMicro = r.seq.Add(1), r.device, r.clock.UnixNano()/int64(time.Microsecond)
}

func (r *recorder) publish(events ...trace.Event) {
	for i := range events {
		r.tell(&events[i])
	}
}

func (r *recorder) tell(e *trace.Event) {
	for _, s := range r.listeners().subscribers {
		if s.actions&bit(e.Action) != 0 {
			s.deliver(*e)
		}
	}
}

var nobody audience

func (r *recorder) listeners() *audience {
	if to := r.audience.Load(); to != nil {
		return to
	}
	return &nobody
}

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
