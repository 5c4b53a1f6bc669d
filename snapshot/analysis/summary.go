package analysis

import (
	"fmt"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/snapshot"
)

// title returns a cause in words.
func (c Cause) title() string {
	switch c {
	case Full:
		return "really full"
	case Pinned:
		return "pinned segments"
	case Stranded:
		return "cache stranded on streams"
	case PendingFrees:
		return "pending frees"
	case PrivatePools:
		return "private pools"
	case Growth:
		return "growth from step to step"
	case Idle:
		return "idle segments"
	case Outside:
		return "memory taken outside the allocator"
	}
	return string(c)
}

// clause returns a finding as the end of a sentence.
func (f Finding) clause() string {
	switch f.Cause {
	case Full:
		return fmt.Sprintf("memory was really full, with %v live", f.Bytes)
	case Growth:
		return fmt.Sprintf("live memory grows from step to step, by %v over the trace", f.Bytes)
	case Idle:
		return fmt.Sprintf("%v sat in idle segments", f.Bytes)
	case Outside:
		return fmt.Sprintf("%v was taken outside the allocator", f.Bytes)
	case Pinned, Stranded, PendingFrees, PrivatePools:
	}
	return fmt.Sprintf("%v was lost to %s", f.Bytes, f.Cause.title())
}

func (q *inquiry) summarise() {
	sentences := []string{q.whatHappened()}
	recorded, known := q.recorded()
	switch fixed := slices.ContainsFunc(q.Trials, func(t Trial) bool { return t.Fits && !t.AsRecorded && q.usable(t) }); {
	case !known || q.Limit == 0:
	case recorded.Fits:
		if q.request == nil && q.LimitBasis == "given" {
			sentences = append(sentences, fmt.Sprintf("It would fit under a limit of %v.", q.Limit))
		}
	case fixed:
		sentences = append(sentences, "Other settings would have fitted.")
	case !slices.ContainsFunc(q.Advice, func(a Advice) bool { return a.Setting != "" }):
		sentences = append(sentences, "No setting that was tried would have fitted.")
	}
	q.Summary = strings.Join(sentences, " ")
}

func (q *inquiry) whatHappened() string {
	if q.request != nil {
		return q.whyItFailed()
	}
	recorded, known := q.recorded()
	switch {
	case len(q.t.Blocks) == 0 && len(q.t.Spans) == 0:
		return "Nothing is wrong: the file shows no memory in use."
	case known && !recorded.Fits && len(q.Findings) > 0 && q.Findings[0].Cause == Full:
		return fmt.Sprintf("No request failed, but it would not fit under a limit of %v: live blocks alone reach %v.", q.Limit, q.Findings[0].Bytes)
	case known && !recorded.Fits && q.Limit > 0:
		return fmt.Sprintf("No request failed, but with the recorded settings one would under a limit of %v.", q.Limit)
	case len(q.Findings) > 0:
		return fmt.Sprintf("No request failed, but %s.", q.Findings[0].clause())
	case !q.knowsSegments():
		return fmt.Sprintf("Nothing is wrong: no request failed, and at most %v was live.", q.t.Allocated[q.t.Peak])
	case q.t.HasTrace():
		return fmt.Sprintf("Nothing is wrong: no request failed, and of up to %v reserved, up to %v was live.", slices.Max(q.t.Reserved), q.t.Allocated[q.t.Peak])
	case tooMuch(q.Allocated, q.Reserved):
		return fmt.Sprintf("Nothing is wrong with the cache: %v of %v reserved is live. If this program ran out of memory, it was really full.", q.Allocated, q.Reserved)
	}
	return fmt.Sprintf("Nothing is wrong in this one moment: %v of %v reserved is live, and %v could be given back.",
		q.Allocated, q.Reserved, total(q.state.idle))
}

func (q *inquiry) whyItFailed() string {
	failed := fmt.Sprintf("A request for %v failed", q.request.Size)
	if len(q.Findings) == 0 {
		if !q.knowsSegments() {
			return failed + ", though more had been live before. The file has no segments, so it cannot show whether the cache was fragmented or others took the memory."
		}
		return failed + ", and the file does not show why."
	}
	full := slices.IndexFunc(q.Findings, func(f Finding) bool { return f.Cause == Full })
	waste := slices.IndexFunc(q.Findings, func(f Finding) bool { return f.Cause != Full && f.Cause != Growth })
	if full >= 0 && waste >= 0 && q.mayNotBeFull(q.state) {
		return fmt.Sprintf("%s under a limit that the file does not record. If it was under %v, memory was really full; if not, %s.",
			failed, q.Findings[full].Bytes+q.request.Size, q.Findings[waste].clause())
	}
	if q.bounds.high == 0 && q.from(snapshot.RMM) && q.Findings[0].Cause == Full {
		return fmt.Sprintf("%s with %v live. The log does not give the limit, so give it with --limit.", failed, q.Allocated)
	}
	return fmt.Sprintf("%s: %s.", failed, q.Findings[0].clause())
}
