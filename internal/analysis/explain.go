package analysis

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis/growth"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/internal/whatif"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// ExplainOptions has the fields of its public namesake, which documents them.
type ExplainOptions struct {
	Device         *int
	Limit, Request device.Size
	Progress       func(done, total int)
}

// mostBytes is beyond any device, and keeps sums from overflowing.
const mostBytes = 1 << 56

// explainer holds an explanation while it is made, and what has been worked out for it.
type explainer struct {
	*Explanation
	snap *snapshot.Snapshot
	t    *timeline.Timeline

	recorder whatif.Recorder
	own      snapshot.Device // This is the recorded allocator's device, with its limit brought into range.

	at      timeline.Moment // what the findings describe
	request *whatif.Request // nil if none failed
	state   *survey         // of that moment
	bounds  bounds          // on the limit that it ran under
	grown   growth.Growth
	// mostReserved is the fullest of the moments at which the traced work had the most reserved, and reservedForTrace
	// is those bytes, without the cache that earlier work left. Both are set only for a trace in which nothing failed.
	mostReserved     timeline.Moment
	reservedForTrace device.Size
	// faithful says that the replay with the recorded settings does what the recording shows.
	faithful bool
}

// Explain finds out why a device ran out of memory, or what wastes it. It then replays the
// trace, with the request that failed, under other settings, to see what would have fitted.
func Explain(ctx context.Context, snap *snapshot.Snapshot, o ExplainOptions) (*Explanation, error) {
	return NewRecording(snap).Explain(ctx, o)
}

// Explain is the package's [Explain].
func (rec *Recording) Explain(ctx context.Context, o ExplainOptions) (*Explanation, error) {
	snap := rec.snap
	if err := checkDevice(snap, o.Device); err != nil {
		return nil, err
	}
	if min(o.Limit, o.Request) < 0 || max(o.Limit, o.Request) > mostBytes {
		return nil, fmt.Errorf("%w: a limit or request that no device has", device.ErrInvalid)
	}
	ordinal := rec.toExplain(o)
	q := &explainer{Explanation: &Explanation{Device: ordinal, Findings: []Finding{}, Trials: []Trial{}, Advice: []Advice{}}, snap: snap}
	q.t = rec.Timeline(ordinal)
	q.readSettings()
	q.findFailure(o.Request)
	q.PeakAllocated = q.t.Allocated[q.t.Peak]
	q.Moment, q.Reserved, q.Allocated = int(q.at), q.t.Reserved[q.at], q.t.Allocated[q.at]
	q.Pending = q.t.Active[q.at] - q.Allocated
	q.findLimit(o.Limit)
	q.diagnose()
	if err := q.runTrials(ctx, o.Progress); err != nil {
		return nil, err
	}
	_, replayed := q.recorded()
	q.mayNotFit = q.request == nil && q.LimitBasis == basisGiven && !replayed && slices.Max(q.t.Reserved) > q.Limit
	q.advise()
	q.summarise()
	q.noteGaps()
	if q.wouldBeServed(q.state) {
		q.Failure = nil
	}
	return q.Explanation, nil
}

// toExplain chooses the device. Under a limit it is the one that is nearest to running out, since the answer is taken for the whole program.
func (rec *Recording) toExplain(o ExplainOptions) int {
	usual := timeline.Choose(rec.snap, o.Device)
	if o.Device != nil || o.Limit == 0 || o.Request > 0 || len(rec.Timeline(usual).Failures) > 0 {
		return usual
	}
	peak := func(ordinal int) device.Size {
		t := rec.Timeline(ordinal)
		return t.Allocated[t.Peak]
	}
	return slices.MaxFunc(append([]int{usual}, timeline.Devices(rec.snap)...), func(x, y int) int { return cmp.Compare(peak(x), peak(y)) })
}

func (q *explainer) note(format string, args ...any) {
	q.Notes = append(q.Notes, fmt.Sprintf(format, args...))
}

// from reports whether the program ran on the given allocator.
func (q *explainer) from(allocator snapshot.Source) bool {
	return q.snap.Source.Allocator() == allocator
}

// either chooses between the words for a PyTorch program and those for any other.
func (q *explainer) either(pytorch, other string) string {
	if ofPyTorchProgram(q.snap, q.t) {
		return pytorch
	}
	return other
}

// knowsSegments is false for a trace alone, which does not say what was reserved.
func (q *explainer) knowsSegments() bool {
	return len(q.t.Spans) > 0 || len(q.t.Blocks) == 0 && q.snap.Source.HasSegments()
}

// supposed reports whether the failure is the caller's word, and not in the file.
func (q *explainer) supposed() bool { return q.Failure != nil && q.Failure.Event < 0 }

func (q *explainer) midRun() bool { return q.t.Active[0] > 0 || q.t.Reserved[0] > 0 }

// showsUse reports whether enough is traced to show that cache is of no use. A
// single moment cannot, and nor can the end of a step whose start is lost.
func (q *explainer) showsUse() bool {
	if !q.t.HasTrace() || !q.midRun() {
		return q.t.HasTrace()
	}
	return q.t.Turnover(q.t.Now()-1) >= q.t.Allocated[q.t.Peak]
}

func (q *explainer) readSettings() {
	q.recorder = whatif.RecorderOf(q.snap, q.t)
	if !q.recorder.Understood {
		q.note("of the recorded settings %q, only %q are understood", textfmt.Shorten(q.snap.Settings, 200), q.recorder.Tuning)
	}
	q.own = q.recorder.Device
	q.own.Limit = min(max(q.own.Limit, 0), mostBytes)
}

// findFailure chooses the moment to look at: the last failure, or else the peak; or,
// if far more was reserved than was ever live, the fullest moment with the most reserved.
func (q *explainer) findFailure(supposed device.Size) {
	t := q.t
	switch {
	case supposed > 0:
		q.at = t.Now()
		q.Failure = &Failure{Event: -1, Requested: supposed, Stream: q.workingStream()}
		q.request = &whatif.Request{Size: supposed, Stream: q.Failure.Stream}
	case len(t.Failures) > 0:
		i := t.Failures[len(t.Failures)-1]
		e := &t.Events[i]
		q.at = timeline.Moment(i)
		q.Failure = &Failure{Event: i, Requested: min(e.Size, mostBytes), Stream: e.Stream, DeviceFree: min(max(e.DeviceFree, 0), mostBytes), Site: siteAndCaller(e.Stack, e.Label)}
		q.request = &whatif.Request{Size: q.Failure.Requested, Stream: e.Stream, KeptCache: q.keptCache()}
		q.request.Pool = q.poolOfFailure(e)
		if len(t.Failures) > 1 {
			q.note("%d requests failed; this is the last, and the replays leave the others out", len(t.Failures))
		}
		if after := len(slices.Collect(t.AllocatedBetween(q.at+1, t.Now()-1))); after > 0 {
			q.note("the program made %s after the failure, so it may have handled it", textfmt.Count(after, "allocation"))
		}
	case !t.HasTrace():
		q.at = t.Now()
	default:
		q.findMostReserved()
		q.at = q.mostReserved
		if !q.showsUse() || !q.wasteful() {
			q.at = t.Peak
		}
	}
}

func (q *explainer) findMostReserved() {
	var at timeline.Moment
	reserved, live := q.t.ReservedForTrace(), q.t.Allocated
	for m := range q.t.Now() + 1 {
		if cmp.Or(cmp.Compare(reserved[m], reserved[at]), cmp.Compare(live[m], live[at])) > 0 {
			at = m
		}
	}
	q.mostReserved = at
	q.reservedForTrace = reserved[at]
}

// keptCache reports whether PyTorch failed with idle segments in its default pool.
// It releases those before it fails, unless the request is for a graph's pool or a MemPool.
func (q *explainer) keptCache() bool {
	return q.from(snapshot.PyTorch) && slices.ContainsFunc(q.t.At(q.at), func(s snapshot.Segment) bool {
		return !s.Private() && s.Bytes(snapshot.Inactive) == s.Size
	})
}

// poolOfFailure goes by the stream's last block if the event names no pool: a capture allocates in its graph's.
// The default stream is never captured, so a request on it is taken for a MemPool's only if the cache was kept.
func (q *explainer) poolOfFailure(e *trace.Event) timeline.Pool {
	pool := timeline.PoolOfEvent(e)
	if !pool.IsDefault() || e.Pool != "" || e.Stream == 0 && !q.request.KeptCache {
		return pool
	}
	for b := range q.t.AllocatedBetween(1, q.at) {
		if b.Stream == e.Stream {
			pool = b.Pool
		}
	}
	return pool
}

// workingStream returns the stream of the last allocation, or without a trace the one with the most in use.
func (q *explainer) workingStream() (stream device.StreamID) {
	traced := false
	for b := range q.t.AllocatedBetween(1, min(q.at, q.t.Now()-1)) {
		stream, traced = b.Stream, true
	}
	if traced {
		return stream
	}
	inUse := map[device.StreamID]device.Size{}
	for b := range q.t.Live(q.at) {
		inUse[b.Stream] += b.Size
		if inUse[b.Stream] > inUse[stream] {
			stream = b.Stream
		}
	}
	return stream
}

// noteGaps says what the file lacks, and how to record it.
func (q *explainer) noteGaps() {
	t := q.t
	q.Notes = append(q.Notes, t.Notes...)
	if !t.HasTrace() {
		q.note("the file has no trace of allocations, so nothing was replayed; %s", howToRecord(q.snap, lackTrace))
		if q.Failure == nil && len(t.Blocks) > 0 {
			q.note("if a request failed, give its size with --request")
		}
	} else if q.midRun() {
		where := "packed together"
		if q.resumes() {
			where = "where they were"
		}
		q.note("the trace begins mid-run, with %v in use; the replays start with those blocks %s", t.Active[0], where)
	}
	if q.request != nil && len(q.recorder.Retries) > 0 {
		q.note("the allocator had to flush its cache for %s that then succeeded", textfmt.Count(len(q.recorder.Retries), "other request"))
	}
	if len(t.Blocks) > 0 && !t.HasStacks() {
		q.note("the blocks have no stacks; %s", howToRecord(q.snap, lackStacks))
	}
	if others := timeline.Devices(q.snap); len(others) > 1 {
		q.note("this is device %d of %v; --device chooses another", q.Device, others)
	}
}
