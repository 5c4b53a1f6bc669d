package analysis

import (
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/internal/whatif"
)

// limitOfRetries returns the range that the retries reveal. The limit was at least the most that was reserved,
// and too low for each request that was retried. If others took memory meanwhile, the last retry shows what was left.
func (q *explainer) limitOfRetries() bounds {
	last := q.recorder.Retries[len(q.recorder.Retries)-1]
	b := bounds{low: slices.Max(q.t.Reserved), basis: "inferred: the allocator had to flush its cache to stay under it"}
	if last.Wanted <= b.low {
		b.low = slices.Max(q.t.Reserved[last.First:])
	}
	for _, r := range q.recorder.Retries {
		if r.Wanted > b.low && (b.high == 0 || r.Wanted < b.high) {
			b.high = r.Wanted
		}
	}
	b.high = max(b.high, b.low)
	return b
}

// retried returns a finding of no bytes if there were no retries.
func (q *explainer) retried() Finding {
	f := Finding{Cause: Retries}
	for _, r := range q.recorder.Retries {
		f.Bytes = max(f.Bytes, r.Released)
	}
	f.Message = fmt.Sprintf("%s found no room until the allocator had flushed its cache, of up to %v. "+
		"A flush waits for the GPU and calls the driver for each segment, and it means that the program is close to running out.",
		textfmt.Count(len(q.recorder.Retries), "request"), f.Bytes)
	if q.recorder.Tuning.Has(whatif.KeyMaxSplit) {
		f.Message += " With max_split_size_mb, a flush may take only the oversize segments, and num_alloc_retries does not count those."
	}
	sites := tally(q.recorder.Retries, func(r timeline.Retry) (string, device.Size) {
		e := &q.t.Events[r.Request]
		return siteAndCaller(e.Stack, e.Label), r.Released
	})
	f.Details = detail(sites, func(g group[string]) string {
		return fmt.Sprintf("%v flushed for %s%s", g.bytes, textfmt.Count(g.count, "request"), comingFrom(g.key))
	})
	return f
}

// adviseAgainstRetries offers the best of the program's own settings under which nothing need be flushed, and then segalloc.
func (q *explainer) adviseAgainstRetries() {
	need := func(t Trial) device.Size {
		if t.NoRetriesFrom > max(q.Limit, q.LimitBelow-1) {
			return 0
		}
		return t.NoRetriesFrom
	}
	for _, trials := range [][]Trial{q.usableTrials(), q.plugInTrials()} {
		best, ok := q.choose(trials, need)
		switch {
		case !ok:
		case best.NoRetriesFrom > q.Limit:
			q.offer(best, q.faithful, "makes no retry if the limit was at least %v. Give --limit to be sure.", best.NoRetriesFrom)
		default:
			q.offer(best, q.faithful, "makes no retry, and reserves %v.", best.PeakReserved)
		}
	}
}
