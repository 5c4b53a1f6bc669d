package analysis

import (
	"fmt"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/internal/shortage"
	"github.com/segalloc/segalloc/internal/textfmt"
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
	case Retries:
		return "cache flushed for retries"
	case Outside:
		return "memory taken outside the allocator"
	}
	return string(c)
}

// clause returns a finding as the end of a sentence.
func (q *explainer) clause(f Finding) string {
	switch f.Cause {
	case Full:
		return fmt.Sprintf("memory was really full, with %v live", f.Bytes)
	case Growth:
		return q.growthClause()
	case Retries:
		return fmt.Sprintf("the program is at its limit: %s had to flush the cache and retry", textfmt.Count(len(q.recorder.Retries), "request"))
	case Idle:
		return fmt.Sprintf("%v sat in idle segments", f.Bytes)
	case Outside:
		return fmt.Sprintf("%v was taken outside the allocator", f.Bytes)
	case PrivatePools:
		if q.state.blamesLive {
			return fmt.Sprintf("%v was held by other pools", f.Bytes)
		}
	case Pinned, Stranded, PendingFrees:
	}
	return fmt.Sprintf("%v was lost to %s", f.Bytes, f.Cause.title())
}

func (q *explainer) summarise() {
	sentences := []string{q.whatHappened(), q.hintAtLimit().summary, q.whatFits()}
	q.Summary = strings.Join(slices.DeleteFunc(sentences, func(s string) bool { return s == "" }), " ")
}

// whatFits returns what the replays showed, if anything.
func (q *explainer) whatFits() string {
	recorded, known := q.recorded()
	given := q.LimitBasis == basisGiven
	offered := slices.ContainsFunc(q.Advice, func(a Advice) bool { return a.Replayed && a.isSetting() })
	switch {
	case q.wouldBeServed(q.state) && q.wouldFail():
		return fmt.Sprintf("The trace that leads to that state would not fit under a limit of %v.", q.Limit)
	case q.wouldBeServed(q.state):
		return ""
	case q.request == nil && !given && offered && len(q.recorder.Retries) > 0:
		return "Other settings may avoid the retries."
	case q.request == nil && !given && offered:
		return "Other settings would reserve less."
	case !known || q.Limit == 0 || q.request == nil && !given:
		return ""
	case recorded.Fits && q.request == nil:
		return fmt.Sprintf("It would fit under a limit of %v.", q.Limit)
	case recorded.Fits && q.Limit > q.bounds.high:
		return fmt.Sprintf("It would have fitted under a limit of %v.", q.Limit)
	case recorded.Fits:
		return ""
	}
	under := ""
	if given && q.request != nil {
		under = fmt.Sprintf(" under a limit of %v", q.Limit)
	}
	ours := ""
	if slices.ContainsFunc(q.Advice, Advice.isPlugIn) {
		ours = " It would have fitted on segalloc."
	}
	switch {
	case slices.ContainsFunc(q.Trials, func(t Trial) bool { return t.Fits && q.usable(t) }):
		return "Other settings would have fitted" + under + "."
	case offered:
		return "Other settings may have fitted." + ours
	case q.LimitBelow > 0:
		under = fmt.Sprintf(" under %v, the least that the limit can have been", q.Limit)
	}
	if q.from(snapshot.PyTorch) {
		return "No setting of PyTorch's that was tried would have fitted" + under + "." + ours
	}
	return "No setting that was tried would have fitted" + under + "."
}

func (q *explainer) whatHappened() string {
	if q.request != nil {
		return q.whyItFailed()
	}
	switch full := q.find(Full); {
	case len(q.t.Blocks) == 0 && len(q.t.Spans) == 0:
		return "Nothing is wrong: the file shows no memory in use."
	case full >= 0:
		return fmt.Sprintf("No request failed, but it would not fit under a limit of %v: live blocks alone reach %v.", q.Limit, q.Findings[full].Bytes)
	case q.wouldFail():
		return fmt.Sprintf("No request failed, but with the recorded settings one would under a limit of %v.", q.Limit)
	case q.mayNotFit && len(q.Findings) == 0:
		return fmt.Sprintf("No request failed, but it may not fit under a limit of %v: it reserved %v, and was not replayed with less.", q.Limit, slices.Max(q.t.Reserved))
	case q.find(Retries) > 0:
		return fmt.Sprintf("No request failed, but %s, and %s.", q.clause(q.Findings[0]), q.clause(q.Findings[q.find(Retries)]))
	case len(q.Findings) > 0:
		return fmt.Sprintf("No request failed, but %s.", q.clause(q.Findings[0]))
	case !q.knowsSegments() && slices.Max(q.t.Reserved) == 0:
		return fmt.Sprintf("Nothing is wrong: no request failed, and at most %v was live.", q.t.Allocated[q.t.Peak])
	case q.t.HasTrace():
		return fmt.Sprintf("Nothing is wrong: no request failed, and of up to %v reserved, up to %v was live.", q.t.Reserved[q.mostReserved], q.mostLive())
	case shortage.TooMuch(q.Allocated, q.Reserved):
		return fmt.Sprintf("Nothing is wrong with the cache: %v of %v reserved is live. If this program ran out of memory, it was really full.", q.Allocated, q.Reserved)
	}
	return fmt.Sprintf("Nothing is wrong in this one moment: %v of %v reserved is live, and %v could be given back.",
		q.Allocated, q.Reserved, total(q.state.idle))
}

// find returns the place of a cause among the findings, or -1.
func (q *explainer) find(c Cause) int {
	return slices.IndexFunc(q.Findings, func(f Finding) bool { return f.Cause == c })
}

func (q *explainer) whyItFailed() string {
	failed := fmt.Sprintf("A request for %v failed", q.request.Size)
	full := q.find(Full)
	waste := slices.IndexFunc(q.Findings, func(f Finding) bool { return f.Cause != Full && f.Cause != Growth })
	const unseen = " The file has no segments, so it cannot show whether the cache was fragmented or others took the memory."
	switch {
	case q.wouldBeServed(q.state) && q.t.HasTrace():
		return fmt.Sprintf("A request for %v would not fail in the state that the file shows, which is the one after its trace.", q.request.Size)
	case q.wouldBeServed(q.state):
		return fmt.Sprintf("A request for %v would not fail in the state that the file shows. If the snapshot was taken after the error had freed memory, take the next with a trace.", q.request.Size)
	case len(q.Findings) == 0 && q.knowsSegments():
		return failed + ", and the file does not show why."
	case len(q.Findings) == 0 && q.bounds.high == 0:
		return failed + ", though as much had been live before." + unseen
	case len(q.Findings) == 0:
		return failed + ", though the limit had room for it." + unseen
	case full >= 0 && waste >= 0 && q.mayNotBeFull(q.state) && q.Findings[0].Cause != Growth:
		return fmt.Sprintf("%s under a limit that the file does not record. If it was under %v, memory was really full; if not, %s.",
			failed, q.Findings[full].Bytes+q.request.Size, q.clause(q.Findings[waste]))
	case full == 0 && q.bounds.high == 0:
		return fmt.Sprintf("%s with %v live. The file does not give the limit, so give it with --limit.", failed, q.Allocated)
	case full == 0 && q.request.Size > q.bounds.high:
		return fmt.Sprintf("%s: it is larger than the whole limit of %v.", failed, q.bounds.high)
	}
	return fmt.Sprintf("%s: %s.", failed, q.clause(q.Findings[0]))
}
