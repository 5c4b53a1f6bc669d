package flight

import (
	"cmp"
	"slices"
	"time"
)

// history is all that the dumps of one device say.
type history struct {
	latest *Dump
	views  []*view
	// entries is in the order of issue. It has gaps where the ring lost what no dump had caught.
	entries []entry
}

// view is one rank's part in one group.
type view struct {
	*Group  // as last seen
	history *history
	group   *group // nil if the view is left out
	queue   *queue
	// failedBy is the time of the first dump in which the group had failed, if one is.
	failedBy time.Time
	shifted  bool // its dumps differ on its rank or size
}

// queue is what runs in order on a device: an unordered group, or all the others together.
type queue struct {
	// fronts holds the first open entry of each of its groups, in the order of issue.
	fronts []*entry
	ended  uint64 // the last step seen to finish
}

// entry is one rank's record of one operation.
type entry struct {
	*Op     // as last seen
	view    *view
	channel *channel // nil where it has no position, or its view is left out
	at      uint64   // its position there
	// open says that it never finished. hung says that it was unfinished when some group
	// failed, though the abort may have let it finish since.
	open, hung bool
}

func (e *entry) overlapping() bool { return e.view.history.latest.Overlapping }

// issued counts the operations that the device had issued when it wrote the dump.
func (d *Dump) issued() uint64 { return d.Dropped + uint64(len(d.Ops)) }

func (op *Op) unfinished() bool { return op.State != Finished && op.State != Captured }

// merge takes the dumps of one recorder, and sorts them.
func merge(dumps []*Dump) *history {
	slices.SortStableFunc(dumps, func(a, b *Dump) int {
		return cmp.Or(cmp.Compare(a.issued(), b.issued()), a.Time.Compare(b.Time))
	})
	h := &history{latest: dumps[len(dumps)-1]}
	h.entries = make([]entry, 0, len(h.latest.Ops))
	views, ordered := map[string]*view{}, &queue{}
	var held uint64 // the operations issued up to the last entry
	for _, d := range dumps {
		failure := false
		for i := range d.Groups {
			g := &d.Groups[i]
			v := views[g.ID]
			if v == nil {
				v = &view{Group: g, history: h, queue: ordered}
				if g.Unordered {
					v.queue = &queue{}
				}
				views[g.ID], h.views = v, append(h.views, v)
			} else if g.Rank != v.Rank || len(g.Members) != len(v.Members) {
				v.shifted = true
			}
			if g.Failure != "" && (v.Failure == "" || v.Group == g) {
				v.failedBy, failure = d.Time, true
			}
			v.Group = g
		}
		known := uint64(len(h.entries)) // those that this dump repeats are the last
		for i := range d.Ops {
			op, v := &d.Ops[i], views[d.Ops[i].Group]
			// What was merely in flight in an earlier dump has had time to end.
			open := op.unfinished() && (d == h.latest || v.Failure != "")
			e := entry{Op: op, view: v, open: open, hung: open || failure && op.unfinished()}
			if at := d.Dropped + uint64(i); at >= held {
				h.entries = append(h.entries, e)
			} else if back := held - at; back <= known {
				old := &h.entries[known-back]
				e.hung = e.hung || old.hung
				*old = e
			}
		}
		if len(d.Ops) > 0 {
			held = d.issued()
		}
	}
	h.findFronts()
	return h
}

// findFronts closes the entries that were only not seen to end, and finds the queues' fronts.
func (h *history) findFronts() {
	for i := range h.entries {
		if e := &h.entries[i]; e.State == Finished && e.Kind != Own { // that is outside the order of issue
			e.view.queue.ended = e.Step
		}
	}
	fronted := map[*view]bool{}
	for i := range h.entries {
		e := &h.entries[i]
		l := e.view.queue
		if e.open && !h.latest.Overlapping && e.State == Enqueued && e.Kind != Own && e.view.Failure == "" && e.Step < l.ended {
			e.open = false
		}
		if e.open && !fronted[e.view] {
			fronted[e.view], l.fronts = true, append(l.fronts, e)
		}
	}
}

// nextChannel returns the channel that the device would use next, if the program goes
// on as it did the last time that it made its latest call. It returns nil if there was no such time.
func (h *history) nextChannel() *channel {
	for i := len(h.entries) - 2; i >= 0; i-- {
		earlier, last := &h.entries[i], &h.entries[len(h.entries)-1]
		if earlier.channel == last.channel && earlier.Site == last.Site && earlier.call() == last.call() {
			return h.entries[i+1].channel
		}
	}
	return nil
}

// failedBefore reports whether the group had failed by a time. Its work was then out of the way.
func (v *view) failedBefore(at time.Time) bool { return v.Failure != "" && v.failedBy.Before(at) }

// holder returns the first open entry of another channel that the rank had to get past
// for its part in an operation issued at a time. own is that part, or nil if it never issued it.
func (v *view) holder(c *channel, own *entry, at time.Time) *entry {
	for _, e := range v.queue.fronts {
		if e.channel == nil || e.channel == c || e.view.failedBefore(at) {
			continue
		}
		// What a rank issued after this group had failed did not keep it away.
		if own != nil && e.Step < own.Step || own == nil && !v.failedBefore(e.Issued) {
			return e
		}
	}
	return nil
}
