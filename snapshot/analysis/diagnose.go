package analysis

import (
	"cmp"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/whatif"
)

// Thresholds, as the parts of a whole.
const (
	// A device is really full if the live blocks and the request leave less than this part of
	// the limit. No allocator wastes less for long, so a better placement would only put the failure off.
	fullWithin = 50
	// Beside a failure, a lesser cause is listed if it accounts for this part of what was missing.
	partOfShortfall = 4
	// Without a failure, a cause is listed if it accounts for this part of what is reserved, and for leastWaste.
	partOfReserved = 5
	leastWaste     = 64 * device.MiB
)

// forContext returns the part of a device that is taken for what any process needs, and blamed on nobody.
func forContext(capacity device.Size) device.Size {
	return max(capacity/64, min(capacity/8, device.GiB))
}

func worthNaming(reserved device.Size) device.Size { return max(reserved/partOfReserved, leastWaste) }

// wasteful reports whether far more was taken than was ever live.
func (q *inquiry) wasteful() bool {
	most := max(slices.Max(q.t.Reserved), slices.Max(q.t.Active))
	return most-q.t.Allocated[q.t.Peak] >= worthNaming(most)
}

// mostLive leaves out, where it can tell, the blocks of paused pools, which have no memory.
func (q *inquiry) mostLive() (most device.Size) {
	if len(q.t.Spans) == 0 {
		return q.t.Allocated[q.t.Peak]
	}
	for m, live := range q.t.Allocated {
		most = max(most, min(live, q.t.Reserved[m]))
	}
	return most
}

// diagnose fills in the findings.
func (q *inquiry) diagnose() {
	s := q.survey()
	if q.state = s; !q.bounds.pool {
		q.Allocated = s.allocated
	}
	if q.wouldBeServed(s) {
		if q.LimitBelow > 0 { // it was inferred from the failure
			q.Limit, q.LimitBelow, q.LimitBasis = 0, 0, ""
		}
		return
	}
	wastes := []Finding{q.pinned(s), q.stranded(s), q.pendingFrees(s), q.privatePools(s)}
	if q.request != nil || q.showsUse() {
		wastes = append(wastes, q.idle(s))
	}
	if q.request == nil && q.t.HasTrace() && !q.wasteful() {
		wastes = nil
	}
	least := worthNaming(s.reserved)
	full := false
	if q.request != nil {
		wastes = append(wastes, q.outside())
		if full = q.isFull(s); !full || q.mayNotBeFull(s) {
			least = q.shortfall(s) / partOfShortfall
		}
	}
	slices.SortStableFunc(wastes, func(x, y Finding) int { return cmp.Compare(y.Bytes, x.Bytes) })
	for i, f := range wastes {
		main := i == 0 && q.request != nil && (!full || q.mayNotBeFull(s))
		if f.Bytes > 0 && (main || f.Bytes >= least || f.Cause == Outside && f.Bytes >= q.shortfall(s)) {
			q.Findings = append(q.Findings, f)
		}
	}
	q.placeFull(s, full)
	if growth := q.growth(); growth.Bytes > 0 && (q.request == nil || growth.Bytes >= q.shortfall(s)/partOfShortfall) {
		at := len(q.Findings)
		if q.request == nil || at == 0 || q.Findings[0].Cause == Full && growth.Bytes >= s.allocated+q.request.Size-q.bounds.low {
			at = 0
		}
		q.Findings = slices.Insert(q.Findings, at, growth)
	}
}

// wouldBeServed reports whether a request that is said to have failed cannot have, in the state that the file shows.
func (q *inquiry) wouldBeServed(s *survey) bool {
	if !q.supposed() || !q.knowsSegments() {
		return false
	}
	return s.largest >= q.request.Size && !s.late && !q.tuning.Has(whatif.KeyMaxSplit) || s.reserved-total(s.idle)+q.segment() <= q.bounds.low
}

// placeFull puts the finding that memory was really full where it belongs, if anywhere.
func (q *inquiry) placeFull(s *survey, full bool) {
	at := 0
	switch {
	case q.request == nil:
		if q.LimitBasis != basisGiven || q.mostLive() <= q.Limit {
			return
		}
	case !full:
		return
	case len(q.Findings) > 0 && q.Findings[0].Cause == Outside && q.Findings[0].Bytes >= max(q.shortfall(s), worthNaming(s.reserved)):
		at = 1
	case q.mayNotBeFull(s) && 2*(s.allocated+q.request.Size) < q.bounds.low+q.bounds.high:
		at = min(1, len(q.Findings)) // most of the limits that it may have had leave room
	}
	q.Findings = slices.Insert(q.Findings, at, q.full(s))
}

// shortfall returns the bytes that, had they been to hand, would have served the request.
// Those that could have held the block itself need not add up to a segment.
func (q *inquiry) shortfall(s *survey) device.Size {
	if q.bounds.high == 0 {
		return q.request.Size
	}
	return max(min(s.reserved+q.segment()-q.bounds.low, q.request.Size), 1)
}

func tooMuch(need, limit device.Size) bool { return need > limit-limit/fullWithin }

// isFull goes by the lowest limit that the run may have had.
func (q *inquiry) isFull(s *survey) bool {
	need := s.allocated + q.request.Size
	if q.bounds.high == 0 { // nothing is known, but for what has fitted before
		return need > slices.Max(q.t.Allocated[:q.at+1])
	}
	return tooMuch(need, q.bounds.low) || q.knowsSegments() && s.waste() < q.shortfall(s)
}

// mayNotBeFull reports whether the highest limit that the run may have had leaves room.
func (q *inquiry) mayNotBeFull(s *survey) bool {
	return q.bounds.low < q.bounds.high && !tooMuch(s.allocated+q.request.Size, q.bounds.high)
}
