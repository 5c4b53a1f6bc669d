package alloc

import (
	"slices"
	"time"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/ring"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// entry is an event of a block, or two that follow each other, less what its heap knows.
type entry struct {
	seq         uint64 // of the first
	unixNano    int64
	addr        device.Ptr
	size        device.Size
	label       *label
	stack       *trace.Stack
	first, last trace.Action
}

func (e *entry) lastSeq() uint64 { return e.seq + uint64(e.last-e.first) }

// origin is what all events of a heap have in common.
type origin struct {
	device   int
	stream   device.StreamID
	pool     string
	recorded *trace.Recorded
}

// expand writes one of e's events, field by field: a literal would be built elsewhere and copied.
func (o *origin) expand(to *trace.Event, e *entry, action trace.Action) {
	to.Seq, to.Action, to.UnixMicro = e.seq+uint64(action-e.first), action, e.unixNano/int64(time.Microsecond)
	to.Device, to.Stream, to.Pool, to.Recorded = o.device, o.stream, o.pool, o.recorded
	to.Addr, to.Size, to.Label, to.Stack = e.addr, e.size, e.label.String(), e.stack
}

// page is a run of one heap's entries.
type page struct {
	origin
	entries []entry
	next    *page
}

const entriesPerPage = 128

// history keeps the latest events. Each heap fills a page of its own, so streams share
// nothing but the counter that numbers the events. The numbers put them in order again.
// recorder.mu guards it, but for a page that is being filled, which is its heap's.
type history struct {
	capacity int
	oldest   uint64   // the lowest number that is still to be kept
	dropped  uint64   // events before it
	gaps     []uint64 // numbers from it on whose events are not for the history, ascending

	front, back *page                   // of the queue of those that heaps have handed in
	spare       *page                   // to be filled again, linked by next
	others      *ring.Ring[trace.Event] // the events that are not of blocks
}

func newHistory(capacity int, next uint64) *history {
	return &history{capacity: capacity, oldest: next, others: ring.New[trace.Event](capacity)}
}

// handIn takes a page that is not empty.
func (y *history) handIn(p *page) {
	if y.front == nil {
		y.front = p
	} else {
		y.back.next = p
	}
	y.back = p
}

// forget drops what the events up to newest have pushed out.
func (y *history) forget(newest uint64) {
	if kept := newest + 1 - y.oldest - uint64(len(y.gaps)); kept > uint64(y.capacity) {
		excess := kept - uint64(y.capacity)
		y.oldest, y.dropped = y.oldest+excess, y.dropped+excess
		for len(y.gaps) > 0 && y.gaps[0] < y.oldest {
			y.oldest, y.gaps = y.oldest+1, y.gaps[1:]
		}
	}
	for p := y.front; p != nil && p.entries[len(p.entries)-1].lastSeq() < y.oldest; p = y.front {
		if y.front = p.next; cap(p.entries) == entriesPerPage {
			p.next, y.spare = y.spare, p
		}
	}
}

// turnPage gives h an empty page. It needs h.mu.
func (h *heap) turnPage(y *history) {
	r := &h.alloc.events
	r.mu.Lock()
	if h.page != nil {
		y.handIn(h.page)
	}
	y.forget(r.seq.Load())
	p := y.spare
	if p != nil {
		y.spare, p.next = p.next, nil
	}
	r.mu.Unlock()
	if p == nil {
		p = &page{entries: make([]entry, entriesPerPage)}
	}
	p.origin, p.entries = h.origin, p.entries[:0]
	h.page = p
}

// leavePage hands in the page of a heap that is empty for good. It needs Allocator.mu.
func (h *heap) leavePage() {
	if h.page == nil {
		return
	}
	r := &h.alloc.events
	r.mu.Lock()
	defer r.mu.Unlock()
	y := r.listeners().history
	y.handIn(&page{origin: h.page.origin, entries: slices.Clone(h.page.entries)}) // without the unused part
	y.forget(r.seq.Load())
	h.page = nil
}

// history returns the events kept, and whether any are. It needs every lock.
func (a *Allocator) history() (_ snapshot.Trace, on bool) {
	r := &a.events
	r.mu.Lock()
	defer r.mu.Unlock()
	y, newest := r.listeners().history, r.seq.Load()
	if y == nil {
		return snapshot.Trace{}, false
	}
	y.forget(newest)
	var events []trace.Event // by number, with zeros for the gaps
	if newest >= y.oldest {
		events = make([]trace.Event, newest+1-y.oldest)
	}
	read := func(p *page) {
		for i := range p.entries {
			e := &p.entries[i]
			for action, seq := e.first, e.seq; action <= e.last; action, seq = action+1, seq+1 {
				if seq >= y.oldest {
					p.expand(&events[seq-y.oldest], e, action)
				}
			}
		}
	}
	for p := y.front; p != nil; p = p.next {
		read(p)
	}
	for _, h := range a.heaps {
		if h.page != nil {
			read(h.page)
		}
	}
	others, _ := y.others.Values()
	for _, e := range others {
		if e.Seq >= y.oldest {
			events[e.Seq-y.oldest] = e
		}
	}
	if len(y.gaps) > 0 {
		events = slices.DeleteFunc(events, func(e trace.Event) bool { return e.Seq == 0 })
	}
	alignTimes(events)
	return snapshot.Trace{Device: a.info.Ordinal, Events: events, Dropped: y.dropped}, true
}

// alignTimes puts no event before the one that it follows, unless the clock was set back.
// Each heap tells the time by itself, and does not take the number in the same instant.
func alignTimes(events []trace.Event) {
	for i := 1; i < len(events); i++ {
		if fall := events[i-1].UnixMicro - events[i].UnixMicro; fall > 0 && fall < int64(time.Second/time.Microsecond) {
			events[i].UnixMicro += fall
		}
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
	a.lockAll()
	defer a.unlockAll()
	for _, h := range a.heaps {
		h.page = nil
	}
	a.events.change(func(to *audience) {
		if to.history, to.capacity = nil, max(n, 0); n > 0 {
			to.history = newHistory(n, a.events.seq.Load()+1)
		}
	})
}
