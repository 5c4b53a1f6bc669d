// Package history numbers an allocator's events, keeps the latest of them, and delivers them to subscribers.
//
// An event is handled in two steps. It is recorded under the lock that guards the change, so
// that the numbers and the history agree with the allocator's state. It is published after that
// lock has been released, so that a subscriber can take its time and can call the allocator.
//
// Most events are of blocks. Each heap records them in a [Log] of its own, so that streams share
// nothing but the counter that numbers the events. The other events go straight to the [Recorder].
//
// A segment's events are recorded twice. Subscribers must be told while the segment is mapped and
// unused. The history must add up to the reserved bytes, so it has the segment until its memory is
// gone, which a slow communicator can put off.
//
// Registrations are kept beside the events, and are placed among them by the number of the next event. They
// take no number and no room from the events, so a communicator changes nothing that subscribers or replays see.
package history

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/internal/lease"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// actionSet has one bit for each action.
type actionSet uint32

func setOf(a trace.Action) actionSet { return 1 << a }

// historyOnly has the actions that show each page once in the history. Subscribers are told of each of its mappings instead.
const historyOnly actionSet = 1<<trace.SegmentMap | 1<<trace.SegmentUnmap

// cacheLine is the size of a cache line on some processors, and of a pair that is fetched together on others.
const cacheLine = 128

// Recorder handles the events of one allocator. It is safe for concurrent use, and its lock is taken last.
type Recorder struct {
	device    int
	listeners atomic.Pointer[listeners] // It is nil while there is no history and no subscriber.
	clock     *clock

	// Every stream writes the counter, so it is kept off the cache lines that every hit reads.
	_   [cacheLine]byte
	seq atomic.Uint64
	_   [cacheLine]byte

	mu      sync.Mutex // It guards the store and inForce, and lets one goroutine at a time replace the listeners.
	inForce map[*lease.Lease]snapshot.Registration
}

// listeners is replaced and never changed, so that it can be read without a lock.
type listeners struct {
	store       *store // It is nil if no history is kept.
	subscribers []*subscription
	wanted      actionSet // These are the actions that some subscriber wants.
}

type subscription struct {
	actions actionSet
	deliver trace.Subscriber
}

// NewRecorder returns a recorder for the device with the given ordinal. It keeps no history yet.
func NewRecorder(device int) *Recorder {
	return &Recorder{device: device, clock: newClock(), inForce: map[*lease.Lease]snapshot.Registration{}}
}

// On reports whether there is a history or a subscriber. If not, the caller need not record anything.
func (r *Recorder) On() bool { return r.listeners.Load() != nil }

var nobody listeners

func (r *Recorder) current() *listeners {
	if l := r.listeners.Load(); l != nil {
		return l
	}
	return &nobody
}

func (r *Recorder) replaceListeners(edit func(*listeners)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	old := r.current()
	next := &listeners{store: old.store, subscribers: slices.Clone(old.subscribers)}
	edit(next)
	for _, s := range next.subscribers {
		next.wanted |= s.actions
	}
	if next.store == nil && next.wanted == 0 {
		next = nil
	}
	r.listeners.Store(next)
}

// Subscribe has f called with each event of the given actions, or of all if none is given, until cancel is called.
func (r *Recorder) Subscribe(f trace.Subscriber, actions ...trace.Action) (cancel func()) {
	s := &subscription{deliver: f}
	if len(actions) == 0 {
		s.actions = ^actionSet(0)
	}
	for _, action := range actions {
		s.actions |= setOf(action)
	}
	s.actions &^= historyOnly
	r.replaceListeners(func(l *listeners) { l.subscribers = append(l.subscribers, s) })
	return func() {
		r.replaceListeners(func(l *listeners) {
			l.subscribers = slices.DeleteFunc(l.subscribers, func(other *subscription) bool { return other == s })
		})
	}
}

// Keep adds an event that is not of a block to the history, and stamps it, if there is a history.
func (r *Recorder) Keep(e *trace.Event) {
	if !r.On() {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if s := r.current().store; s != nil {
		r.stamp(e)
		*s.others.Add() = *e
	}
}

// Announce reports whether a subscriber wants an event that is not of a block. If
// so, it stamps the event, and the caller publishes it once it holds no lock.
func (r *Recorder) Announce(e *trace.Event) bool {
	wanted := r.current().wanted&setOf(e.Action) != 0
	if wanted {
		r.Stamp(e)
	}
	return wanted
}

// Stamp gives an event its number and its time, unless Keep has.
func (r *Recorder) Stamp(e *trace.Event) {
	if e.Seq != 0 {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stamp(e)
	if s := r.current().store; s != nil {
		s.gaps = append(s.gaps, e.Seq)
		s.trim(e.Seq)
	}
}

// stamp is called under r.mu.
func (r *Recorder) stamp(e *trace.Event) {
	e.Seq = r.seq.Add(1)
	e.Device = r.device
	e.UnixMicro = r.clock.unixMicro()
}

// Publish calls the subscribers that want each of the events. The caller holds no lock.
func (r *Recorder) Publish(events ...*trace.Event) {
	callEach(0, len(events), func(i int) { deliver(r.current().subscribers, events[i]) })
}

// callEach calls f with each number from next up to end. If a call panics, the others are still made.
func callEach(next, end int, f func(int)) {
	defer func() {
		if next < end {
			callEach(next, end, f)
		}
	}()
	for next < end {
		next++
		f(next - 1)
	}
}

// deliver defers the later subscribers, so that they are told even if an earlier one panics.
func deliver(subscribers []*subscription, e *trace.Event) {
	if len(subscribers) == 0 {
		return
	}
	if len(subscribers) > 1 {
		defer deliver(subscribers[1:], e)
	}
	if s := subscribers[0]; s.actions&setOf(e.Action) != 0 {
		s.deliver(*e)
	}
}
