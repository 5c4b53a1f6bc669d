package analysis

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/whatif"
	"github.com/segalloc/segalloc/snapshot"
)

const torchPolicy = alloc.Torch

// setups returns what to try: the recorded allocator first if it is known, then from the most to the least advisable.
func (q *explainer) setups() (all []whatif.Setup) {
	add := func(s whatif.Setup) {
		same := func(o whatif.Setup) bool { return o.PyTorch == s.PyTorch && confOf(o) == confOf(s) }
		if !slices.ContainsFunc(all, same) {
			all = append(all, s)
		}
	}
	pytorch, base := !q.from(snapshot.Segalloc), q.recorder.Tuning.Untuned()
	if !q.from(snapshot.RMM) {
		add(q.recorder.Setup)
	}
	ours := func() {
		for _, p := range []alloc.Policy{alloc.Lean, alloc.Tight} {
			if pytorch {
				add(whatif.Setup{Policy: p})
			} else if p != q.recorder.Policy || q.recorder.Tuning.Whole() {
				add(whatif.Setup{Policy: p, Tuning: base})
			}
		}
		if !pytorch && q.recorder.Tuning.Whole() && q.recorder.Policy != alloc.Tight { // the program may have its reasons to avoid pages
			add(whatif.Setup{Policy: alloc.Tight, Tuning: base.With(whatif.KeyPages, "False")})
		}
	}
	torch := func(t whatif.Tuning) { add(whatif.Setup{Policy: torchPolicy, Tuning: t, PyTorch: pytorch}) }
	if pytorch {
		torch(base.With(whatif.KeyExpandable, "True"))
	} else {
		ours()
	}
	torch(base)
	if q.Limit > 0 && !q.from(snapshot.RMM) { // these trade memory for fewer failures
		for _, mb := range []string{"512", "256", "128", "64", "32"} {
			torch(base.With(whatif.KeyMaxSplit, mb))
		}
		torch(base.With(whatif.KeyDivisions, "4"))
		// Garbage collection is not tried: which segments it takes turns on ties that PyTorch breaks by address.
	}
	ours()
	return all
}

// confOf returns the settings string that gives a setup.
func confOf(s whatif.Setup) string {
	if s.PyTorch {
		return s.Tuning.String()
	}
	return s.Tuning.With(whatif.KeyPolicy, s.Policy.String()).String()
}

func trialOf(s whatif.Setup) Trial {
	t := Trial{Allocator: snapshot.Segalloc.String(), Conf: confOf(s), AsRecorded: s.Recorded}
	parts := []string{"segalloc", s.Policy.String()}
	if s.PyTorch {
		t.Allocator, parts = snapshot.PyTorch.String(), []string{"PyTorch"}
	}
	if tuned := s.Tuning.Tuned().String(); tuned != "" && s.Policy == torchPolicy {
		parts = append(parts, tuned)
	} else if s.PyTorch {
		parts = append(parts, "default")
	} else if s.Tuning.Whole() {
		parts = append(parts, whatif.KeyPages+":False")
	}
	t.Name = strings.Join(parts, ", ")
	return t
}

// resumes reports whether the replays can begin with the cache as it was, which takes knowing how the policy fills a segment.
func (q *explainer) resumes() bool { return q.recorder.Policy == torchPolicy && len(q.t.Spans) > 0 }

func (q *explainer) plan() whatif.Plan {
	p := q.recorder.Plan(q.t)
	p.Request = q.request
	p.Resume = q.resumes()
	if q.request != nil {
		p.End = q.at
	}
	p.Limit = q.bounds.low
	if q.bounds.pool {
		p.Limit = q.own.Limit
	}
	for i := range p.Pools {
		if q.bounds.pool && q.requestedOf(i) {
			p.Pools[i].Limit = q.Limit
		}
	}
	return p
}

// runTrials replays the trace on each setup, side by side.
func (q *explainer) runTrials(ctx context.Context, progress func(done, total int)) error {
	if !q.t.HasTrace() {
		return ctx.Err()
	}
	plan := q.plan()
	script, err := whatif.NewScript(q.t, plan)
	if err != nil {
		q.note("nothing was replayed: %v", err)
		return ctx.Err()
	}
	if n := len(script.Fixed); n == 1 {
		q.note("the replays give %v what it held in the recording, whatever the settings", script.Fixed[0])
	} else if n > 1 {
		q.note("the replays give %d private pools what they held in the recording, whatever the settings", n)
	}
	if plan.Whole {
		q.note("the replays use no pages, since a communicator is attached, which keeps segments whole")
	}
	if !q.recorder.Tuning.Modelled() {
		q.note("the replay of the recorded settings leaves out max_split_size_mb and roundup_power2_divisions, which are not modelled with expandable segments")
	}
	limit := whatif.Limit{Bytes: q.Limit, Cap: q.bounds.cap || q.bounds.high == 0}
	if q.bounds.pool {
		limit.Bytes = plan.Limit
	}
	if err := q.tryAll(ctx, script, q.setups(), limit, progress); err != nil {
		return err
	}
	q.checkReplay()
	return nil
}

// checkReplay compares the replay of the recorded settings with a recording in which nothing failed.
// Under a limit that was given, the replay answers another question, and so it need not agree.
func (q *explainer) checkReplay() {
	recorded, known := q.recorded()
	if !known || q.request != nil {
		return
	}
	want := slices.Max(q.t.Reserved)
	q.faithful = recorded.Fits && whatif.Agree(recorded.PeakReserved, want)
	switch {
	case !recorded.Fits && 0 < want && want <= q.Limit:
		q.Trials = []Trial{}
		q.note("the replays are left out, since the one with the recorded settings runs out under a limit that the recording kept to")
	case q.faithful || q.LimitBasis == basisGiven || want == 0:
	case recorded.Fits && recorded.PeakReserved < want && q.t.Reserved[0] > q.t.Active[0]:
		q.note("the recording has up to %v reserved, with cache from before the trace; the replays start without that cache, so they cannot show what other settings would save", want)
	case recorded.Fits:
		q.note("the replay with the recorded settings reserves %v where the recording has %v, so it cannot show what other settings would save", recorded.PeakReserved, want)
	}
}

// replayTimeout is how long the replays of a trace may take, and as long again for each million events. Real ones
// take a small part of it; but a miss costs more the more segments there are, so an odd file could take hours.
var replayTimeout = time.Minute

// tryAll starts the trials in order, as cores come free, and keeps those that finish in time.
func (q *explainer) tryAll(parent context.Context, script *whatif.Script, setups []whatif.Setup, limit whatif.Limit, progress func(done, total int)) error {
	ctx, cancel := context.WithTimeout(parent, replayTimeout+replayTimeout/1e6*time.Duration(len(q.t.Events)))
	defer cancel()
	trials := make([]Trial, len(setups))
	var mu sync.Mutex
	done := 0
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, setup := range setups {
		group.Go(func() error {
			t, err := q.try(ctx, script, setup, limit)
			if err != nil {
				return fmt.Errorf("replaying on %s: %w", t.Name, err)
			}
			mu.Lock()
			defer mu.Unlock()
			trials[i] = t
			done++
			if progress != nil {
				progress(done, len(setups))
			}
			return nil
		})
	}
	err := group.Wait()
	if errors.Is(err, context.DeadlineExceeded) && parent.Err() == nil {
		err = nil
		if trials[0].Name == "" { // The other trials mean nothing without the first, which they are compared with.
			clear(trials)
		}
		trials = slices.DeleteFunc(trials, func(t Trial) bool { return t.Name == "" })
		q.note("%d of the %d replays took too long, and are left out", len(setups)-len(trials), len(setups))
	}
	q.Trials = trials
	return err
}

func (q *explainer) try(ctx context.Context, script *whatif.Script, setup whatif.Setup, limit whatif.Limit) (Trial, error) {
	t := trialOf(setup)
	out, err := script.Run(ctx, setup, limit)
	t.Fits, t.PeakReserved = out.Fits, out.PeakReserved
	if err == nil && q.find(Retries) >= 0 {
		var unlimited whatif.Outcome
		unlimited, err = script.Run(ctx, setup, whatif.Limit{})
		t.NoRetriesFrom = unlimited.PeakReserved
	}
	if err != nil || limit.Bytes == 0 || q.bounds.pool || q.request == nil && q.LimitBasis != basisGiven {
		return t, err
	}
	if highest := q.LimitBelow - granule; !out.Fits && highest > max(limit.Bytes, script.Peak) {
		limit.Bytes = highest
		out, err = script.Run(ctx, setup, limit)
	}
	if out.Fits && err == nil {
		t.Needs, err = script.Least(ctx, setup, limit)
	}
	return t, err
}
