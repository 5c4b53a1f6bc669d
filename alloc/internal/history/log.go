package history

import (
	"slices"

	"github.com/segalloc/segalloc/alloc/internal/label"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/trace"
)

// Entry is an event of a block, or two whose actions follow each other, as a free's do.
// It leaves out what all the events of a heap have in common.
type Entry struct {
	First, Last trace.Action
	Stream      device.StreamID
	Addr        device.Ptr
	Size        device.Size
	Label       *label.Label
	Stack       *trace.Stack

	seq       uint64 // This is the number of the first event.
	unixMicro int64
}

func (e *Entry) lastSeq() uint64 { return e.seq + uint64(e.Last-e.First) }

// origin is what all the events of a heap have in common.
type origin struct {
	device   int
	pool     string
	recorded *trace.Recorded
}

// expand writes one of an entry's events. It sets field after field, because a literal would be built elsewhere and copied.
func (o *origin) expand(to *trace.Event, e *Entry, action trace.Action) {
	to.Seq = e.seq + uint64(action-e.First)
	to.Action, to.UnixMicro = action, e.unixMicro
	to.Device, to.Pool, to.Recorded = o.device, o.pool, o.recorded
	to.Stream, to.Addr, to.Size = e.Stream, e.Addr, e.Size
	to.Label, to.Stack = e.Label.Name(), e.Stack
}

// Log records the events of one heap's blocks. The heap's lock guards it.
type Log struct {
	recorder *Recorder
	origin   origin
	page     *page   // This is the part of the history that the heap is filling.
	outbox   []Entry // These have been recorded, and wait to be published.
}

// NewLog returns the log of a heap in the named pool. The pool's events carry recorded.
func (r *Recorder) NewLog(pool string, recorded *trace.Recorded) Log {
	return Log{recorder: r, origin: origin{r.device, pool, recorded}}
}

// On is [Recorder.On].
func (l *Log) On() bool { return l.recorder.On() }

// Record numbers an entry, and keeps it for the history and for the subscribers that want it.
func (l *Log) Record(e *Entry) {
	r := l.recorder
	to := r.current()
	wanted := to.wanted & (setOf(e.First) | setOf(e.Last))
	if to.store == nil { // An event that nobody gets takes no number.
		switch wanted {
		case 0:
			return
		case setOf(e.First):
			e.Last = e.First
		case setOf(e.Last):
			e.First = e.Last
		}
	}
	if to.store != nil && (l.page == nil || len(l.page.entries) == entriesPerPage) {
		l.turnPage(to.store)
	}
	more := uint64(e.Last - e.First)
	e.unixMicro = r.clock.unixMicro()
	e.seq = r.seq.Add(1+more) - more
	if to.store != nil {
		l.page.entries = append(l.page.entries, *e)
	}
	if wanted != 0 {
		l.outbox = append(l.outbox, *e)
	}
}

// turnPage hands a full page to the store, and starts an empty one.
func (l *Log) turnPage(s *store) {
	r := l.recorder
	r.mu.Lock()
	if l.page != nil {
		s.add(l.page)
	}
	s.trim(r.seq.Load())
	p := s.takeSpare()
	r.mu.Unlock()
	if p == nil {
		p = &page{entries: make([]Entry, 0, entriesPerPage)}
	}
	p.origin = l.origin
	l.page = p
}

// Close hands what the log still has to the store, for a heap that is gone.
func (l *Log) Close() {
	if l.page == nil {
		return
	}
	r := l.recorder
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.current().store
	s.add(&page{origin: l.origin, entries: slices.Clone(l.page.entries)}) // The copy leaves out the unused part.
	s.trim(r.seq.Load())
	l.page = nil
}

// HasOutbox reports whether any entry waits to be published.
func (l *Log) HasOutbox() bool { return len(l.outbox) > 0 }

// Outbox is entries that have been taken out of a log, to be published once the heap is unlocked.
type Outbox struct {
	log   *Log // It is nil if there are no entries.
	first Entry
	rest  []Entry // A cache hit makes one entry, and so needs no slice.
}

// TakeOutbox moves the entries that wait to be published into an empty Outbox.
func (l *Log) TakeOutbox(into *Outbox) {
	if len(l.outbox) == 0 {
		return
	}
	into.log, into.first = l, l.outbox[0]
	if len(l.outbox) > 1 {
		into.rest = l.outbox[1:]
		l.outbox = nil
	}
	l.outbox = l.outbox[:0]
}

// Empty reports whether there is nothing to publish.
func (o *Outbox) Empty() bool { return o.log == nil }

// Publish calls the subscribers for each entry of an Outbox that is not empty. The caller holds no lock.
func (o *Outbox) Publish() {
	if len(o.rest) > 0 {
		defer callEach(0, len(o.rest), func(i int) { o.publish(&o.rest[i]) })
	}
	o.publish(&o.first)
}

func (o *Outbox) publish(e *Entry) {
	if e.Last != e.First {
		defer o.publishOne(e, e.Last) // The second event is delivered even if a subscriber panics at the first.
	}
	o.publishOne(e, e.First)
}

func (o *Outbox) publishOne(e *Entry, action trace.Action) {
	var event trace.Event
	o.log.origin.expand(&event, e, action)
	deliver(o.log.recorder.current().subscribers, &event)
}
