package analysis

import (
	"context"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/internal/whatif"
	"github.com/segalloc/segalloc/internal/words"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// ExplainOptions are the choices for [Explain].
type ExplainOptions struct {
	// Device is an ordinal, or nil for the one that failed, or else the busiest.
	Device *int
	// Limit is the most that may be reserved. If it is 0, it is inferred from the snapshot.
	Limit device.Size
	// Request, if not 0, is the size of a request that failed just after the snapshot's
	// last state. It is for files that do not record the failure themselves.
	Request device.Size
	// Progress, if not nil, is told how many of the replays are done. Its calls do not overlap.
	Progress func(done, total int)
}

// mostBytes is beyond any device, and keeps sums from overflowing.
const mostBytes = 1 << 56

// inquiry is an explanation being made.
type inquiry struct {
	*Explanation
	snap *snapshot.Snapshot
	t    *timeline.Timeline
	own  snapshot.Device // zero unless the snapshot is segalloc's

	policy alloc.Policy  // as recorded
	tuning whatif.Tuning // as recorded

	at      timeline.Moment // what the findings describe
	request *whatif.Request // nil if none failed
	state   *survey         // of that moment
	bounds  bounds          // on the limit that it failed under
}

// Explain finds out why a device ran out of memory, or what wastes it. It then replays the
// trace, with the request that failed, under other settings, to see what would have fitted.
func Explain(ctx context.Context, snap *snapshot.Snapshot, o ExplainOptions) (*Explanation, error) {
	if err := checkDevice(snap, o.Device); err != nil {
		return nil, err
	}
	if min(o.Limit, o.Request) < 0 || max(o.Limit, o.Request) > mostBytes {
		return nil, fmt.Errorf("%w: a limit or request that no device has", device.ErrInvalid)
	}
	ordinal := timeline.Choose(snap, o.Device)
	q := &inquiry{Explanation: &Explanation{Device: ordinal, Findings: []Finding{}, Trials: []Trial{}, Advice: []Advice{}}, snap: snap}
	q.t = timeline.New(snap, ordinal)
	q.readSettings()
	q.findFailure(o.Request)
	q.Moment, q.Reserved, q.Allocated = int(q.at), q.t.Reserved[q.at], q.t.Allocated[q.at]
	q.Pending = q.t.Active[q.at] - q.Allocated
	q.findLimit(o.Limit)
	q.diagnose()
	if err := q.runTrials(ctx, o.Progress); err != nil {
		return nil, err
	}
	q.advise()
	q.summarise()
	q.noteGaps()
	return q.Explanation, nil
}

func (q *inquiry) note(format string, args ...any) {
	q.Notes = append(q.Notes, fmt.Sprintf(format, args...))
}

func (q *inquiry) from(source snapshot.Source) bool { return q.snap.Source == source }

// knowsSegments is false for a trace alone, which does not say what was reserved.
func (q *inquiry) knowsSegments() bool {
	return len(q.t.Spans) > 0 || len(q.t.Blocks) == 0 && q.snap.Source.HasSegments()
}

// supposed reports whether the failure is the caller's word, and not in the file.
func (q *inquiry) supposed() bool { return q.Failure != nil && q.Failure.Event < 0 }

func (q *inquiry) midRun() bool { return q.t.Active[0] > 0 || q.t.Reserved[0] > 0 }

// showsUse reports whether enough is traced to show that cache is of no use. A
// single moment cannot, and nor can the end of a step whose start is lost.
func (q *inquiry) showsUse() bool {
	if !q.t.HasTrace() || !q.midRun() {
		return q.t.HasTrace()
	}
	return q.turnover(q.t.Now()-1) >= q.t.Allocated[q.t.Peak]
}

// turnover returns the bytes that were allocated up to a moment, whether or not they were freed.
func (q *inquiry) turnover(end timeline.Moment) (sum device.Size) {
	for b := range q.t.Born(1, end) {
		sum += b.Size
	}
	return sum
}

func (q *inquiry) readSettings() {
	var whole bool
	if q.tuning, whole = whatif.ParseTuning(q.snap.Settings); !whole {
		q.note("of the recorded settings %q, only %q are understood", words.Shorten(q.snap.Settings, 200), q.tuning)
	}
	q.policy = alloc.Torch
	// The string is only the last that was given, and an earlier one may have turned these on.
	if !q.tuning.Expandable() && q.t.HasPages() {
		q.tuning = q.tuning.With(whatif.KeyExpandable, "True")
	}
	if !q.from(snapshot.Segalloc) {
		return
	}
	if i := slices.IndexFunc(q.snap.Devices, func(d snapshot.Device) bool { return d.Ordinal == q.Device }); i >= 0 {
		q.own = q.snap.Devices[i]
		q.own.Limit = min(max(q.own.Limit, 0), mostBytes)
	}
	if q.policy = alloc.Lean; len(q.own.Pools) > 0 {
		if p, err := alloc.ParsePolicy(q.own.Pools[0].Policy); err == nil {
			q.policy = p
		}
	}
	q.tuning = q.tuning.Without(whatif.KeyExpandable, keyPolicy)
}

// findFailure chooses the moment to look at: the last failure, or else the peak; or,
// if far more was reserved than was ever live, the fullest moment with the most reserved.
func (q *inquiry) findFailure(supposed device.Size) {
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
		q.request = &whatif.Request{Size: q.Failure.Requested, Stream: e.Stream, Pool: q.poolOfFailure(e)}
		if len(t.Failures) > 1 {
			q.note("%d requests failed; this is the last, and the replays leave the others out", len(t.Failures))
		}
		if after := len(slices.Collect(t.Born(q.at+1, t.Now()-1))); after > 0 {
			q.note("the program made %s after the failure, so it may have handled it", words.Count(after, "allocation"))
		}
	case !q.showsUse():
		q.at = t.Now()
	case !q.wasteful():
		q.at = t.Peak
	default:
		for m := range t.Now() + 1 {
			if t.Reserved[m] > t.Reserved[q.at] || t.Reserved[m] == t.Reserved[q.at] && t.Allocated[m] > t.Allocated[q.at] {
				q.at = m
			}
		}
	}
}

// poolOfFailure goes by the stream's last block if the event names no pool: a capture allocates in its graph's.
func (q *inquiry) poolOfFailure(e *trace.Event) timeline.Pool {
	pool := timeline.PoolOfEvent(e)
	if !pool.IsDefault() || e.Pool != "" || e.Stream == 0 {
		return pool
	}
	for b := range q.t.Born(1, q.at) {
		if b.Stream == e.Stream {
			pool = b.Pool
		}
	}
	return pool
}

// workingStream returns the stream of the last allocation, or without a trace the one with the most in use.
func (q *inquiry) workingStream() (stream device.StreamID) {
	traced := false
	for b := range q.t.Born(1, min(q.at, q.t.Now()-1)) {
		stream, traced = b.Stream, true
	}
	if traced {
		return stream
	}
	inUse := map[device.StreamID]device.Size{}
	for b := range q.t.Live(q.at) {
		if inUse[b.Stream] += b.Size; inUse[b.Stream] > inUse[stream] {
			stream = b.Stream
		}
	}
	return stream
}

// noteGaps says what the file lacks, and how to record it.
func (q *inquiry) noteGaps() {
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
	if len(t.Blocks) > 0 && !t.HasStacks() {
		q.note("the blocks have no stacks; %s", howToRecord(q.snap, lackStacks))
	}
	if others := timeline.Devices(q.snap); len(others) > 1 {
		q.note("this is device %d of %v; --device chooses another", q.Device, others)
	}
}
