package alloc

import (
	"math"
	"slices"
	"sort"
)

// fewPending is how many pending frees are cheaper to look at than to sum up.
const fewPending = 32

// reapFinished is reap for a caller that waits for nothing. While a long list of pending
// frees stands still, it costs a look at each stream and pin, and none at the frees.
// It takes its own locks.
func (h *heap) reapFinished() {
	h.mu.Lock()
	count := len(h.pending)
	h.mu.Unlock()
	if count > 0 && (count <= fewPending || h.progressed()) {
		h.reap(math.MaxUint64, new(obstacles))
	}
}

// holdups sums up what a heap's pending frees wait for. As long as none of it has ended,
// none of them has. It may also have what earlier ones waited for. heap.reaping guards it.
type holdups struct {
	upTo    uint64 // the ticket of the last free that it has
	streams []span
	pins    []*Pin // to poll
	holds   []*Pin // those of graphs and of debug mode, which need no polling
}

// span is the first and the last epoch of a stream that a free waits for.
type span struct {
	timeline    *timeline
	first, last epoch
}

// progressed polls what the pending frees wait for, and reports whether any of that has ended.
func (h *heap) progressed() (ended bool) {
	h.reaping.Lock()
	defer h.reaping.Unlock()
	s := &h.holdups
	h.mu.Lock()
	for _, n := range h.pendingAfter(s.upTo) {
		if ended = !s.add(n.uses); ended {
			break
		}
	}
	h.mu.Unlock()
	if ended = ended || s.poll(); ended {
		*s = holdups{}
	}
	return ended
}

// add reports whether u waits for anything. It needs the heap's lock.
func (s *holdups) add(u *uses) (waits bool) {
	s.upTo = u.ticket
	if i := slices.IndexFunc(u.graphs, (*Pin).held); i >= 0 {
		s.holds = appendRun(s.holds, u.graphs[i])
		return true // reap looks no further
	}
	for _, use := range u.streams {
		t := &use.stream.timeline
		if t.passed(use.until) {
			continue
		}
		waits = true
		if i := slices.IndexFunc(s.streams, func(s span) bool { return s.timeline == t }); i >= 0 {
			s.streams[i].last = use.until
		} else {
			s.streams = append(s.streams, span{t, use.until, use.until})
		}
	}
	for _, p := range u.pins {
		if p.held() {
			s.pins, waits = appendRun(s.pins, p), true
		}
	}
	if u.inquiry != nil && u.inquiry.held() {
		s.holds, waits = append(s.holds, u.inquiry), true
	}
	return waits
}

// appendRun appends p unless it is the last already.
func appendRun(pins []*Pin, p *Pin) []*Pin {
	if len(pins) > 0 && pins[len(pins)-1] == p {
		return pins
	}
	return append(pins, p)
}

// poll reports whether anything has ended. It leaves errors for reap to meet again.
func (s *holdups) poll() bool {
	for _, span := range s.streams {
		if _ = span.timeline.advance(span.last); span.timeline.passed(span.first) {
			return true
		}
	}
	return slices.ContainsFunc(s.pins, func(p *Pin) bool { return !p.poll() }) ||
		slices.ContainsFunc(s.holds, func(p *Pin) bool { return !p.held() })
}

// pendingAfter returns the pending frees with a higher ticket. It needs mu.
func (h *heap) pendingAfter(ticket uint64) []*node {
	return h.pending[sort.Search(len(h.pending), func(i int) bool { return h.pending[i].uses.ticket > ticket }):]
}
