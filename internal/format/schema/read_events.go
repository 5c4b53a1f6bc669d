package schema

import (
	"runtime"
	"sync"
	"unsafe"

	"github.com/segalloc/segalloc/internal/format/tree"
	"github.com/segalloc/segalloc/trace"
)

// stretch is a part of a trace, and the events that it is to become. One that is not yet read has a Seq of 0.
type stretch struct {
	values []tree.Value
	events []trace.Event
	before uint64 // how many events come before it
	done   bool
}

// A trace of at least longTrace events is shared among up to maxHelpers goroutines.
const (
	longTrace  = 16 << 10
	maxHelpers = 8
)

func (w *walker) events(list tree.Value, ordinal int) []trace.Event {
	n := w.doc.Len(list)
	if n == 0 || list.Kind() != tree.List || !w.spend(n*int(unsafe.Sizeof(trace.Event{}))+w.doc.Parts(list)*int(unsafe.Sizeof(stretch{}))) {
		return nil
	}
	events, stretches := tree.Make[trace.Event](n), make([]stretch, w.doc.Parts(list))
	for i, at := 0, 0; i < len(stretches); i++ {
		_, values := w.doc.Part(list, i)
		stretches[i] = stretch{values: values, events: events[at:][:len(values)], before: uint64(at)}
		at += len(values)
	}
	r := &record{walker: w, what: "an event"}
	var seq uint64
	for i := 0; i < len(stretches) && w.err == nil; i++ {
		if n >= longTrace && i == len(stretches)/8 {
			w.readAhead(stretches[i:], ordinal)
		}
		seq = r.stretch(&stretches[i], ordinal, seq)
	}
	if w.err != nil {
		return nil
	}
	return events
}

// stretch reads what is left to read of s, which follows the event seq, and returns its last Seq.
func (r *record) stretch(s *stretch, ordinal int, seq uint64) uint64 {
	if s.done && seq == s.before {
		return seq + uint64(len(s.events))
	}
	for i := 0; i < len(s.values) && r.err == nil; i++ {
		e, p, done := &s.events[i], (*pattern)(nil), s.events[i].Seq != 0
		if !done {
			p, done = r.quickEvent(e, s.values[i])
		}
		if e.Device, e.Seq = ordinal, seq+1; !done {
			r.load(s.values[i])
			if r.event(e); p != nil {
				p.event = *e
			}
		}
		seq = e.Seq
	}
	return seq
}

// readAhead reads, side by side, those events that fit the patterns and stacks met so far.
func (w *walker) readAhead(stretches []stretch, ordinal int) {
	helpers := min(runtime.GOMAXPROCS(0), maxHelpers)
	var wg sync.WaitGroup
	for h := 0; h < helpers && helpers > 1; h++ {
		helper := *w
		helper.frozen = true
		wg.Go(func() {
			for i := h * len(stretches) / helpers; i < (h+1)*len(stretches)/helpers; i++ {
				s := &stretches[i]
				s.done = true
				for j, v := range s.values {
					if _, ok := helper.quickEvent(&s.events[j], v); ok {
						s.events[j].Device, s.events[j].Seq = ordinal, s.before+uint64(j)+1
					} else {
						s.done = false
					}
				}
			}
		})
	}
	wg.Wait()
}
