package history

import (
	"iter"
	"slices"
	"time"

	"github.com/segalloc/segalloc/internal/ring"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// entriesPerPage makes the recorder's lock rare beside the events, and keeps a heap's unused page at 8 KiB.
const entriesPerPage = 128

// page is a run of one heap's entries.
type page struct {
	origin
	entries []Entry
	next    *page
}

// store keeps the latest events. The pages of different heaps interleave, and the
// events' numbers put them in order again. The recorder's lock guards it.
type store struct {
	capacity int
	oldest   uint64   // This is the lowest number that is still kept.
	dropped  uint64   // This counts the events before it.
	gaps     []uint64 // These are the numbers from oldest on that only subscribers have seen, ascending.

	front, back *page // These are the ends of the queue of pages that heaps have filled.
	spare       *page // These can be filled again, and are linked by next.
	others      *ring.Ring[trace.Event]

	ended     []snapshot.Registration // These are in the order in which they ended.
	lostUntil uint64                  // This is the Until of the last registration that was dropped.
}

// add takes a page that is not empty.
func (s *store) add(p *page) {
	if s.front == nil {
		s.front = p
	} else {
		s.back.next = p
	}
	s.back = p
}

// takeSpare returns an empty page, or nil.
func (s *store) takeSpare() *page {
	p := s.spare
	if p != nil {
		s.spare = p.next
		p.entries, p.next = p.entries[:0], nil
	}
	return p
}

// trim drops what the events up to newest have pushed out.
func (s *store) trim(newest uint64) {
	if kept := newest + 1 - s.oldest - uint64(len(s.gaps)); kept > uint64(s.capacity) {
		excess := kept - uint64(s.capacity)
		s.oldest += excess
		s.dropped += excess
		for len(s.gaps) > 0 && s.gaps[0] < s.oldest {
			s.oldest++
			s.gaps = s.gaps[1:]
		}
	}
	for s.front != nil && s.front.entries[len(s.front.entries)-1].lastSeq() < s.oldest {
		p := s.front
		s.front = p.next
		if cap(p.entries) == entriesPerPage {
			p.next = s.spare
			s.spare = p
		}
	}
}

// Capacity returns how many events the history keeps.
func (r *Recorder) Capacity() int {
	if s := r.current().store; s != nil {
		return s.capacity
	}
	return 0
}

// Restart discards the history, and keeps the latest n events from now on, or none if n
// is not positive. The caller lists the logs of all heaps, and holds their locks.
func (r *Recorder) Restart(n int, logs iter.Seq[*Log]) {
	for l := range logs {
		l.page = nil
	}
	r.replaceListeners(func(l *listeners) {
		l.store = nil
		if n > 0 {
			l.store = &store{capacity: n, oldest: r.seq.Load() + 1, others: ring.New[trace.Event](n)}
		}
	})
}

// Trace returns the history, or false if none is kept. The caller lists the logs of all heaps, and holds their locks.
func (r *Recorder) Trace(logs iter.Seq[*Log]) (snapshot.Trace, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s, newest := r.current().store, r.seq.Load()
	if s == nil {
		return snapshot.Trace{}, false
	}
	s.trim(newest)
	var events []trace.Event // The index is the event's number less s.oldest.
	if newest >= s.oldest {
		events = make([]trace.Event, newest+1-s.oldest)
	}
	for p := s.front; p != nil; p = p.next {
		p.expandInto(events, s.oldest)
	}
	for l := range logs {
		if l.page != nil {
			l.page.expandInto(events, s.oldest)
		}
	}
	others, _ := s.others.Values()
	for _, e := range others {
		if e.Seq >= s.oldest {
			events[e.Seq-s.oldest] = e
		}
	}
	if len(s.gaps) > 0 {
		events = slices.DeleteFunc(events, func(e trace.Event) bool { return e.Seq == 0 })
	}
	alignTimes(events)
	t := snapshot.Trace{Device: r.device, Events: events, Dropped: s.dropped}
	r.addRegistrations(&t, s)
	return t, true
}

// expandInto writes the page's events from the number oldest on, each at its place in events.
func (p *page) expandInto(events []trace.Event, oldest uint64) {
	for i := range p.entries {
		e := &p.entries[i]
		for action := e.First; action <= e.Last; action++ {
			if seq := e.seq + uint64(action-e.First); seq >= oldest {
				p.expand(&events[seq-oldest], e, action)
			}
		}
	}
}

// alignTimes keeps an event's time from being before that of the event that it follows. A heap does not read
// the clock and take the number in the same instant. A fall of a second or more means that the clock was set back, and stays.
func alignTimes(events []trace.Event) {
	for i := 1; i < len(events); i++ {
		fall := events[i-1].UnixMicro - events[i].UnixMicro
		if fall > 0 && fall < time.Second.Microseconds() {
			events[i].UnixMicro += fall
		}
	}
}
