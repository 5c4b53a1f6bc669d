package fence

import (
	"slices"

	"github.com/segalloc/segalloc/alloc/internal/wait"
	"github.com/segalloc/segalloc/internal/failure"
)

// Uses lists what touches a block besides the block's own stream. The lock of the block's heap guards it.
type Uses struct {
	points []Point // Their epochs mean nothing until Freed.
	holds  []*Hold
	taints []*outcome // These are the outcomes of tainted holds that are no longer listed.
}

// AddStream records that work on another stream uses the block.
func (u *Uses) AddStream(t *Timeline) {
	// A stream that has ended touches nothing more, and a long-lived block may see thousands of those.
	u.points = slices.DeleteFunc(u.points, func(p Point) bool { return p.timeline == t || p.timeline.Ended() })
	u.points = append(u.points, Point{timeline: t})
}

// AddHold puts the block under a hold.
func (u *Uses) AddHold(h *Hold) {
	if h.Kind.lasting() && slices.Contains(u.holds, h) {
		return
	}
	if len(u.holds) == cap(u.holds) { // A long-lived block sees a hold in every step, so those that have ended must go.
		u.holds = slices.DeleteFunc(u.holds, func(old *Hold) bool {
			if old.Held() {
				return false
			}
			u.keepTaint(old.taint())
			return true
		})
		u.holds = slices.Grow(u.holds, len(u.holds))
	}
	u.holds = append(u.holds, h)
}

// keepTaint remembers an outcome, unless it is nil. It keeps one for each failure whose peers have not stopped.
func (u *Uses) keepTaint(o *outcome) {
	if o != nil {
		u.taints = slices.DeleteFunc(u.taints, func(old *outcome) bool { return *old == *o || old.peers() == failure.Stopped })
		u.taints = append(u.taints, o)
	}
}

// Freed fixes the point on each stream, and returns the points. Work that is enqueued later does not count as a use.
func (u *Uses) Freed() []Point {
	for i, p := range u.points {
		u.points[i] = p.timeline.Now()
	}
	return u.points
}

// HeldBy returns a hold of the given kind that has not ended, or nil.
func (u *Uses) HeldBy(kind HoldKind) *Hold {
	for _, h := range u.holds {
		if h.Kind == kind && h.Held() {
			return h
		}
	}
	return nil
}

// LastingHold returns a hold of the kind Graph or Export that has not ended, or nil.
func (u *Uses) LastingHold() *Hold {
	for _, h := range u.holds {
		if h.Kind.lasting() && h.Held() {
			return h
		}
	}
	return nil
}

// firstCondition returns a condition of a freed block that has not ended, or the zero condition. A lasting
// hold comes first, because nothing else is worth waiting for under one, and debug mode's comes last.
func (u *Uses) firstCondition() (condition, epoch) {
	if h := u.LastingHold(); h != nil {
		return condition{hold: h}, 0
	}
	for _, p := range u.points {
		if !p.Passed() {
			return condition{timeline: p.timeline}, p.epoch
		}
	}
	if h := u.HeldBy(Work); h != nil {
		return condition{hold: h}, 0
	}
	return condition{hold: u.HeldBy(Check)}, 0
}

// Ended reports whether all uses of a freed block are known to have ended. It makes no driver call.
func (u *Uses) Ended() bool {
	c, _ := u.firstCondition()
	return c == condition{}
}

// Tainted reports whether failed work has used the block.
func (u *Uses) Tainted() bool {
	return len(u.taints) > 0 || slices.ContainsFunc(u.holds, func(h *Hold) bool { return h.taint() != nil })
}

// Peers says whether the peers of that work can still write to the block.
func (u *Uses) Peers() (worst failure.Peers) {
	for _, o := range u.taints {
		worst = max(worst, o.peers())
	}
	for _, h := range u.holds {
		if o := h.taint(); o != nil {
			worst = max(worst, o.peers())
		}
	}
	return worst
}

// EndsBefore reports whether a stream has waited for all the uses that are not known to have ended.
func (u *Uses) EndsBefore(t *Timeline) bool {
	return !slices.ContainsFunc(u.points, func(p Point) bool { return !p.Passed() }) &&
		!slices.ContainsFunc(u.holds, func(h *Hold) bool { return h.Held() && h.precedes.Load() != t })
}

// OnlyStream reports whether the one use is that of the given stream.
func (u *Uses) OnlyStream(t *Timeline) bool {
	return len(u.holds) == 0 && len(u.points) == 1 && u.points[0].timeline == t
}

// Clone returns a copy, which can be polled without the heap's lock.
func (u *Uses) Clone() *Uses {
	return &Uses{slices.Clone(u.points), slices.Clone(u.holds), slices.Clone(u.taints)}
}

// Poll asks the streams and then the holds, and records in found those that have not finished.
// It makes driver calls, so it is for a clone of the uses of a freed block.
func (u *Uses) Poll(found *wait.Blockers) {
	for _, p := range u.points {
		p.Poll(found)
	}
	u.PollHolds(found)
}

// PollHolds is Poll for the holds that end by themselves, and suits the clone of a live block's uses too.
func (u *Uses) PollHolds(found *wait.Blockers) {
	for _, h := range u.holds {
		if h.Kind == Work && h.poll() {
			found.AddHolder(h.Holder)
		}
	}
}

// Reset empties the list and keeps its storage, so that it can serve another block.
func (u *Uses) Reset() {
	u.points = slices.Delete(u.points, 0, len(u.points))
	u.holds = slices.Delete(u.holds, 0, len(u.holds))
	u.taints = nil
}
