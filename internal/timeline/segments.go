package timeline

import (
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/extent"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// smallSegment is the size of the segments, and of PyTorch's pages, that hold small blocks.
const smallSegment = 2 * device.MiB

// Maps reports whether e adds to the reserved memory.
func Maps(e *trace.Event) bool { return e.Action == trace.SegmentAlloc || e.Action == trace.SegmentMap }

// Unmaps reports whether e takes from the reserved memory.
func Unmaps(e *trace.Event) bool {
	return e.Action == trace.SegmentFree || e.Action == trace.SegmentUnmap
}

// segmentOf returns what an event says of its segment.
func (t *Timeline) segmentOf(e *trace.Event) *snapshot.Segment {
	s := &snapshot.Segment{
		Device: t.Device, Addr: e.Addr, Size: e.Size, Stream: e.Stream, Pool: e.Pool,
		Expandable: e.Action == trace.SegmentMap || e.Action == trace.SegmentUnmap,
	}
	// segalloc's pages hold only large blocks, whatever their own size.
	ourPage := s.Expandable && t.Source == snapshot.Segalloc
	s.Small = e.Size == smallSegment && !ourPage
	if Maps(e) {
		s.Stack = e.Stack
	}
	if e.Recorded != nil {
		s.PoolID = e.Recorded.PoolID
	}
	return s
}

// firstSegments undoes the trace, from the snapshot backwards.
func (t *Timeline) firstSegments() extent.Map[*snapshot.Segment] {
	mapped := extent.New[*snapshot.Segment]()
	put := func(s *snapshot.Segment) {
		mapped.Cut(s.Addr, s.Size)
		if s.Size > 0 {
			mapped.Put(s.Addr, s.Size, s)
		}
	}
	for i := range t.final {
		if !t.final[i].Paused {
			put(&t.final[i])
		}
	}
	for _, i := range slices.Backward(t.remaps) {
		if e := &t.Events[i]; Maps(e) {
			mapped.Cut(e.Addr, e.Size)
		} else {
			put(t.segmentOf(e))
		}
	}
	return mapped
}

// spanFollower keeps the spans that are mapped, by address.
type spanFollower struct {
	*Timeline
	open extent.Map[int]
}

func (t *Timeline) followSegments() {
	f := spanFollower{t, extent.New[int]()}
	for e := range t.firstSegments().All() {
		f.begin(Span{Segment: *e.Value}, e.Start, e.Size, 0)
	}
	for _, i := range t.remaps {
		e, m := &t.Events[i], Moment(i+1)
		f.end(e.Addr, e.Size, m)
		if Maps(e) {
			f.begin(Span{Segment: *t.segmentOf(e), Mapped: m}, e.Addr, e.Size, m)
		}
	}
	if len(t.final) > 0 {
		f.reconcile()
	}
	t.Spans = slices.DeleteFunc(t.Spans, func(s Span) bool { return s.From == s.Until })
}

func (f spanFollower) begin(like Span, p device.Ptr, n device.Size, m Moment) {
	if n <= 0 {
		return
	}
	like.Addr, like.Size, like.Blocks = p, n, nil
	like.From = m
	like.Until = f.never()
	f.open.Put(p, n, len(f.Spans))
	f.Spans = append(f.Spans, like)
}

// end unmaps a range. Pages need not go in the runs in which they came, so what is left of a span goes on as a new one.
func (f spanFollower) end(p device.Ptr, n device.Size, m Moment) {
	touched, rest := f.open.Cut(p, n)
	for _, e := range touched {
		f.Spans[e.Value].Until = m
	}
	for _, e := range rest {
		f.begin(f.Spans[e.Value], e.Start, e.Size, m)
	}
}

// reconcile joins the end of the trace to the snapshot.
func (f spanFollower) reconcile() {
	kept := map[int]bool{}
	for _, have := range f.final {
		if have.Paused {
			continue
		}
		parts := f.open.Overlapping(have.Addr, have.Size)
		next := have.Addr
		for _, e := range parts {
			if e.Start == next {
				next = next.Add(e.Size)
			}
		}
		if next != have.Addr.Add(have.Size) {
			f.end(have.Addr, have.Size, f.Now())
			f.begin(Span{Segment: have, Mapped: f.Now()}, have.Addr, have.Size, f.Now())
			parts = f.open.Overlapping(have.Addr, have.Size)
		}
		for _, e := range parts {
			s := &f.Spans[e.Value]
			stack := s.Stack
			s.Segment, kept[e.Value] = have, true
			s.Addr, s.Size, s.Blocks = e.Start, e.Size, nil
			if stack != nil {
				s.Stack = stack
			}
		}
	}
	for e := range f.open.All() {
		if !kept[e.Value] {
			f.Spans[e.Value].Until = f.Now()
		}
	}
}
