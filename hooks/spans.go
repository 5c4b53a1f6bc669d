package hooks

import (
	"errors"
	"iter"
	"slices"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/poll"
)

// A span cannot shrink, and a target's library may use it for any block inside it. So a span that always has unfinished work would keep an
// idle page for ever. Once the allocator has been asking for the page for so long that it is overdue, new work on the span first waits for the older work to end.
const (
	overdue = 200 * time.Millisecond
	// askingGap is the longest time between two questions of an allocator that is still waiting.
	askingGap = 100 * time.Millisecond
	// drainTimeout bounds that wait, since the older work may depend on what the caller does next. After it has run out, there is none for drainPause.
	drainTimeout, drainPause = time.Second, 10 * time.Second
)

// span is one registration of adjacent segments.
type span struct {
	segments   []alloc.Segment
	start, end device.Ptr
	handle     Handle
	work       []work // This work may use the span, and was unfinished when it was last asked.

	firstWanted, lastWanted time.Time // The allocator has been asking for one of the span's pages from the one time to the other.
	drainFailed             time.Time
}

func (s *span) overlaps(p device.Ptr, size device.Size) bool {
	return s.start < p.Add(size) && p < s.end
}

// idle drops the work that has ended, and reports whether that was all.
func (s *span) idle() bool {
	s.work = slices.DeleteFunc(s.work, hasEnded)
	return len(s.work) == 0
}

// hasEnded takes work that panics to be unfinished, which leaves its spans to the teardown.
func hasEnded(w work) (ended bool) {
	_ = catchPanic(func() error {
		ended = w.Ended()
		return nil
	})
	return ended
}

func (s *span) event(target string) Event {
	first := s.segments[0]
	addresses := alloc.Segment{Device: first.Device, Addr: s.start, Size: device.Size(s.end - s.start), Pool: first.Pool}
	return Event{Target: target, Segment: addresses, Span: len(s.segments)}
}

// spanTable has a target's spans. There are about as many as pages at most, since a span replaces those inside it.
type spanTable struct{ all []*span }

// under yields the spans that overlap a block.
func (t *spanTable) under(b alloc.Block) iter.Seq[*span] {
	return func(yield func(*span) bool) {
		for _, s := range t.all {
			if s.overlaps(b.Ptr(), b.Size()) && !yield(s) {
				return
			}
		}
	}
}

func (t *spanTable) where(chosen func(*span) bool) (list []*span) {
	for _, s := range t.all {
		if chosen(s) {
			list = append(list, s)
		}
	}
	return list
}

// over returns the spans that include a segment.
func (t *spanTable) over(seg alloc.Segment) []*span {
	return t.where(func(s *span) bool { return s.overlaps(seg.Addr, seg.Size) })
}

// overdueUnder returns the spans that overlap a block, and that are to be drained before they get more work.
func (t *spanTable) overdueUnder(b alloc.Block) []*span {
	return t.where(func(s *span) bool {
		return s.overlaps(b.Ptr(), b.Size()) && s.lastWanted.Sub(s.firstWanted) >= overdue &&
			time.Since(s.lastWanted) <= askingGap && time.Since(s.drainFailed) >= drainPause
	})
}

// holding returns a span that holds all of a block, or nil.
func (t *spanTable) holding(b alloc.Block) *span {
	for s := range t.under(b) {
		if s.start <= b.Ptr() && b.Ptr().Add(b.Size()) <= s.end {
			return s
		}
	}
	return nil
}

func (t *spanTable) addWork(b alloc.Block, w work) {
	for s := range t.under(b) {
		if len(s.work) == cap(s.work) { // A span sees work in every step, so what has ended must go.
			s.idle()
			s.work = slices.Grow(s.work, len(s.work))
		}
		s.work = append(s.work, w)
	}
}

// want says that the allocator is asking for a segment. It reports whether the spans that include it can all be deregistered now.
func (t *spanTable) want(seg alloc.Segment) bool {
	ready := true
	for _, s := range t.over(seg) {
		if s.idle() {
			continue
		}
		now := time.Now()
		if now.Sub(s.lastWanted) > askingGap {
			s.firstWanted = now
		}
		s.lastWanted, ready = now, false
	}
	return ready
}

func allIdle(spans []*span) bool {
	return !slices.ContainsFunc(spans, func(s *span) bool { return !s.idle() })
}

// The remaining methods need the target's lock.

func (at *Attachment) registerSpan(segments []alloc.Segment) (Handle, error) {
	last := segments[len(segments)-1]
	s := &span{segments: segments, start: segments[0].Addr, end: last.Addr.Add(last.Size)}
	replaced := at.spans.where(func(old *span) bool { return s.start <= old.start && old.end <= s.end && old.idle() })
	if err := at.dropSpans(replaced); err != nil {
		return 0, err
	}
	e := s.event(at.name)
	e.Err = catchPanic(func() (err error) {
		s.handle, err = at.target.(SpanTarget).RegisterSpan(slices.Clone(segments))
		return err
	})
	if e.Err == nil {
		at.spans.all = append(at.spans.all, s)
	}
	at.fail(at.report(e), false)
	return s.handle, at.Err()
}

// drain waits a bounded time for the work on spans, and deregisters them if it ends.
func (at *Attachment) drain(spans []*span, timeout time.Duration) error {
	if len(spans) == 0 {
		return nil
	}
	if err := poll.For(timeout, func() (bool, error) { return allIdle(spans), at.Err() }); err != nil {
		for _, s := range spans {
			s.drainFailed = time.Now()
		}
		return err
	}
	return at.dropSpans(spans)
}

// dropSpans deregisters idle spans while the target is in use.
func (at *Attachment) dropSpans(spans []*span) error {
	if err := at.Err(); err != nil { // To deregister before a revoke could fault a peer.
		return err
	}
	at.fail(at.deregisterSpans(spans), false)
	return at.Err()
}

// deregisterSpans goes on past errors. A span that fails stays in the table.
func (at *Attachment) deregisterSpans(spans []*span) error {
	var errs []error
	for _, s := range spans {
		e := s.event(at.name)
		e.Deregister = true
		e.Err = catchPanic(func() error { return at.target.Deregister(s.handle) })
		if e.Err == nil {
			at.spans.all = slices.DeleteFunc(at.spans.all, func(other *span) bool { return other == s })
		}
		errs = append(errs, at.report(e))
	}
	return errors.Join(errs...)
}
