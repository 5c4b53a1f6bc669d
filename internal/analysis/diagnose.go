package analysis

import (
	"cmp"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis/growth"
	"github.com/segalloc/segalloc/internal/shortage"
	"github.com/segalloc/segalloc/internal/whatif"
)

// Thresholds, as the parts of a whole.
const (
	// Beside a failure, a lesser cause is listed if it accounts for this part of what was missing.
	partOfShortfall = 4
	// Without a failure, a cause is listed if it accounts for this part of what is reserved, and for leastWaste.
	partOfReserved = 5
	leastWaste     = 64 * device.MiB
)

func worthNaming(reserved device.Size) device.Size { return max(reserved/partOfReserved, leastWaste) }

// wasteful reports whether far more was taken than was ever live.
func (q *explainer) wasteful() bool {
	most := max(q.t.Reserved[q.mostReserved], slices.Max(q.t.Active))
	return most-q.t.Allocated[q.t.Peak] >= worthNaming(most)
}

// mostLive leaves out, where it can tell, the blocks of paused pools, which have no memory.
func (q *explainer) mostLive() (most device.Size) {
	if len(q.t.Spans) == 0 {
		return q.t.Allocated[q.t.Peak]
	}
	for m, live := range q.t.Allocated {
		most = max(most, min(live, q.t.Reserved[m]))
	}
	return most
}

// diagnose fills in the findings.
func (q *explainer) diagnose() {
	s := q.survey()
	q.state = s
	if !q.bounds.pool {
		q.Allocated = s.allocated
	}
	if q.wouldBeServed(s) {
		if q.LimitBelow > 0 { // it was inferred from the failure
			q.Limit, q.LimitBelow, q.LimitBasis = 0, 0, ""
		}
		return
	}
	if q.request == nil {
		q.diagnoseRun(s)
	} else {
		q.diagnoseFailure(s)
	}
}

// wastes returns the findings on the memory that is reserved and not live, and any others, the largest first.
func (q *explainer) wastes(s *survey, others ...Finding) []Finding {
	all := append([]Finding{q.pinned(s), q.stranded(s), q.pendingFrees(s), q.privatePools(s)}, others...)
	slices.SortStableFunc(all, func(x, y Finding) int { return cmp.Compare(y.Bytes, x.Bytes) })
	return all
}

// diagnoseRun looks at a run in which no request failed.
func (q *explainer) diagnoseRun(s *survey) {
	q.report(q.growth(), 1)
	if q.LimitBasis == basisGiven && q.mostLive() > q.Limit {
		q.report(q.full(s), 1)
	}
	q.report(q.retried(), 1)
	if q.t.HasTrace() && !q.wasteful() {
		return
	}
	var idle Finding
	if q.showsUse() {
		idle = q.idle(s)
	}
	for _, f := range q.wastes(s, idle) {
		q.report(f, worthNaming(s.reserved))
	}
}

// report adds a finding if it accounts for enough bytes.
func (q *explainer) report(f Finding, least device.Size) {
	if f.Bytes >= max(least, 1) {
		q.Findings = append(q.Findings, f)
	}
}

// causesOf has the causes into which the analysis divides each of the allocator's reasons.
var causesOf = map[shortage.Reason][]Cause{
	shortage.Fragmented:     {Pinned, Stranded, Idle},
	shortage.PendingFrees:   {PendingFrees, Idle},
	shortage.OtherPools:     {PrivatePools},
	shortage.OtherProcesses: {Outside},
}

// diagnoseFailure puts first the cause that the allocator's own rule gives, and then the lesser ones.
func (q *explainer) diagnoseFailure(s *survey) {
	outside := q.outside()
	s.blame.AddOutside(shortage.WithinLimit(outside.Bytes, q.Reserved+q.Failure.DeviceFree, q.own.Limit))
	full := q.isFull(s)
	reason := s.blame.Reason(q.shortage(s))
	if q.bounds.high == 0 {
		reason = shortage.Full
	}
	s.blamesLive = full && reason == shortage.OtherPools

	wastes := q.wastes(s, q.idle(s), outside)
	main := slices.IndexFunc(wastes, func(f Finding) bool { return slices.Contains(causesOf[reason], f.Cause) })
	least := worthNaming(s.reserved)
	if !full || q.mayNotBeFull(s) {
		main = max(main, 0)
		least = q.shortfall(s) / partOfShortfall
	}
	if main >= 0 {
		q.report(wastes[main], 1)
		wastes = slices.Delete(wastes, main, main+1)
	}
	for _, f := range wastes {
		if f.Cause == Outside {
			q.report(f, min(least, q.shortfall(s)))
		} else {
			q.report(f, least)
		}
	}
	if full {
		q.placeFull(s, reason)
	}
	q.placeGrowth(s)
}

// placeGrowth lists growth that matters beside a failure. It goes first if the
// request would have fitted without it, and no other cause accounts for more than it left behind.
func (q *explainer) placeGrowth(s *survey) {
	f := q.growth()
	if f.Bytes < max(q.shortfall(s)/partOfShortfall, 1) {
		return
	}
	at := 0
	if len(q.Findings) > 0 {
		main := q.Findings[0]
		enough := f.Bytes >= s.allocated+q.request.Size-q.bounds.low
		outweighs := main.Cause == Full || q.grown.Pattern != growth.Rising && f.Bytes > main.Bytes
		if !enough || !outweighs {
			at = len(q.Findings)
		}
	}
	q.Findings = slices.Insert(q.Findings, at, f)
}

// wouldBeServed reports whether a request that is said to have failed cannot have, in the state that the file shows.
func (q *explainer) wouldBeServed(s *survey) bool {
	if !q.supposed() || !q.knowsSegments() {
		return false
	}
	return s.largest >= q.request.Size && !s.late && !q.recorder.Tuning.Has(whatif.KeyMaxSplit) || s.reserved-total(s.idle)+q.segment() <= q.bounds.low
}

// placeFull lists the finding that memory was really full. It comes second if others hold the
// memory, or if most of the limits that the run may have had leave room.
func (q *explainer) placeFull(s *survey, reason shortage.Reason) {
	at := 0
	if reason != shortage.Full || q.mayNotBeFull(s) && 2*(s.allocated+q.request.Size) < q.bounds.low+q.bounds.high {
		at = min(1, len(q.Findings))
	}
	q.Findings = slices.Insert(q.Findings, at, q.full(s))
}

// shortfall returns the bytes that, had they been to hand, would have served the request.
// Those that could have held the block itself need not add up to a segment.
func (q *explainer) shortfall(s *survey) device.Size {
	if q.bounds.high == 0 {
		return q.request.Size
	}
	return max(min(s.reserved+q.segment()-q.bounds.low, q.request.Size), 1)
}

// shortage describes the failed request, under the lowest limit that the run may have had.
func (q *explainer) shortage(s *survey) shortage.Request {
	r := shortage.Request{Size: q.request.Size, Limit: q.bounds.low}
	if q.knowsSegments() {
		r.Short = q.shortfall(s)
	}
	return r
}

// isFull goes by the lowest limit that the run may have had.
func (q *explainer) isFull(s *survey) bool {
	need := s.allocated + q.request.Size
	if q.bounds.high == 0 { // nothing is known, but for what has fitted before
		return need > slices.Max(q.t.Allocated[:q.at+1])
	}
	return s.blame.IsFull(q.shortage(s))
}

// mayNotBeFull reports whether the highest limit that the run may have had leaves room.
func (q *explainer) mayNotBeFull(s *survey) bool {
	return q.bounds.low < q.bounds.high && !shortage.TooMuch(s.allocated+q.request.Size, q.bounds.high)
}
