package analysis

import (
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/internal/whatif"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

const (
	// granule is the unit in which a driver hands out memory.
	granule = 2 * device.MiB
	// driverSlack is how much a device may report free and still refuse to give.
	driverSlack = 32 * device.MiB

	basisGiven = "given"
)

// bounds is what is known of the limit that a run had.
type bounds struct {
	low, high device.Size // equal if it is known exactly, and 0 if nothing is known
	cap       bool        // it was set in the allocator; otherwise the device had no more
	pool      bool        // it was that of the request's pool, and counts no other
	basis     string
}

func exactly(limit device.Size, capped bool, basis string) bounds {
	return bounds{low: limit, high: limit, cap: capped, basis: basis}
}

// findLimit fills in the bounds, which the diagnosis goes by, and the limit for the replays.
// A limit that is given counts for the diagnosis only if the request can have failed under it,
// or if the failure is given too.
func (q *explainer) findLimit(given device.Size) {
	q.bounds = q.inferLimit()
	b := &q.bounds
	if given > 0 {
		unknown := b.high == 0 && q.request != nil
		if unknown || b.low < b.high && b.low-granule <= given && (given <= b.high || q.supposed()) {
			*b = exactly(given, true, basisGiven)
		}
		q.Limit, q.LimitBasis = given, basisGiven
		return
	}
	q.Limit, q.LimitBasis = b.low, b.basis
	if b.high > b.low {
		q.LimitBelow = b.high
	}
}

// segment returns what the failed request asked of the device.
func (q *explainer) segment() device.Size {
	if q.recorder.Policy == torchPolicy {
		return whatif.SegmentFor(q.request.Size)
	}
	return q.request.Size.RoundUp(granule)
}

func (q *explainer) inferLimit() bounds {
	recorded := exactly(q.own.Limit, true, "the allocator's limit")
	if q.own.Limit == 0 {
		recorded = bounds{}
	}
	if q.request == nil && recorded.low == 0 && len(q.recorder.Retries) > 0 {
		return q.limitOfRetries()
	}
	if q.request == nil {
		return recorded
	}
	if !q.knowsSegments() {
		return bounds{}
	}
	free, need := q.Failure.DeviceFree, q.segment()
	known := !q.supposed()
	if limit, reserved := q.poolLimit(); limit > 0 && reserved+need > limit {
		b := exactly(limit, true, fmt.Sprint("the limit of ", q.request.Pool))
		b.pool = true
		return b
	}
	// A limit that is known only from the settings leaves out a memory fraction, which may have been lower.
	lower := q.own.Capacity == 0 && q.Reserved+need <= recorded.low
	switch {
	case recorded.low > 0 && (!known || recorded.low <= q.Reserved+free && !lower):
		return recorded
	case known && (free < need+driverSlack || q.from(snapshot.Segalloc) && q.Reserved+free <= q.own.Capacity && free < 2*need):
		return exactly(max(q.Reserved+max(min(free, need-granule), 0), 1), false, "what was reserved, and what the device had left")
	}
	b := bounds{low: max(q.Reserved, 1), high: q.Reserved + need, cap: true}
	b.basis = "inferred: at least what was reserved, and too little for the request"
	if known {
		b.basis = fmt.Sprintf("inferred: the device had %v free, so there was a cap, which the file does not record", free)
	}
	// The device is at least as large as what was reserved and what was free.
	byFraction := device.Size(q.recorder.Tuning.Fraction() * float64(q.Reserved+free))
	for _, granted := range []device.Size{slices.Max(q.t.Reserved[:q.at+1]), q.mostGranted(), byFraction} {
		if granted < b.high { // otherwise the cap has been lowered since
			b.low = max(b.low, granted)
		}
	}
	return b
}

// mostGranted returns the most that a cap let through for PyTorch's expandable segments, which are checked as if they were not.
func (q *explainer) mostGranted() (most device.Size) {
	if q.from(snapshot.Segalloc) {
		return 0
	}
	events := q.t.Events[:min(int(q.at), len(q.t.Events))]
	for i, first := 1, 0; i < len(events); i++ {
		if events[i-1].Action != trace.SegmentMap {
			first = i
		} else if events[i].Action == trace.Alloc {
			most = max(most, q.t.Reserved[first]+whatif.SegmentFor(events[i].Size))
		}
	}
	return most
}

// requestedOf reports whether the failed request was made of the allocator's ith pool.
func (q *explainer) requestedOf(i int) bool {
	return q.own.Pools[i].Name == q.request.Pool.Name || i == 0 && q.request.Pool.IsDefault()
}

// poolLimit returns the own limit of the request's pool, if it has one, and what that pool had reserved.
func (q *explainer) poolLimit() (limit, reserved device.Size) {
	for i, p := range q.own.Pools {
		if q.requestedOf(i) {
			limit = p.Limit
		}
	}
	for i := range q.t.Spans {
		if s := &q.t.Spans[i]; s.From <= q.at && q.at < s.Until && timeline.PoolOf(&s.Segment) == q.request.Pool {
			reserved += s.Size
		}
	}
	return limit, reserved
}
