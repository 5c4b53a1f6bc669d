package analysis

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/fanout"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/internal/whatif"
	"github.com/segalloc/segalloc/snapshot"
)

const (
	torchPolicy = alloc.Torch
	keyPolicy   = "policy"
)

// setups returns what to try: the recorded allocator first if it is known, then from the most to the least advisable.
func (q *inquiry) setups() (all []whatif.Setup) {
	add := func(s whatif.Setup) {
		same := func(o whatif.Setup) bool { return o.PyTorch == s.PyTorch && confOf(o) == confOf(s) }
		if !slices.ContainsFunc(all, same) {
			all = append(all, s)
		}
	}
	pytorch, base := !q.from(snapshot.Segalloc), q.tuning.Untuned()
	if q.snap.Source.HasSegments() {
		add(whatif.Setup{Policy: q.policy, Tuning: q.tuning, PyTorch: pytorch, Recorded: true})
	}
	ours := func() {
		for _, p := range []alloc.Policy{alloc.Lean, alloc.Tight} {
			if pytorch {
				add(whatif.Setup{Policy: p})
			} else if p != q.policy || q.tuning.Whole() {
				add(whatif.Setup{Policy: p, Tuning: base})
			}
		}
		if !pytorch && q.tuning.Whole() && q.policy != alloc.Tight { // the program may have its reasons to avoid pages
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
	return s.Tuning.With(keyPolicy, s.Policy.String()).String()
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
func (q *inquiry) resumes() bool { return q.policy == torchPolicy && len(q.t.Spans) > 0 }

// keptWhole reports whether a communicator has kept the program from using pages.
func (q *inquiry) keptWhole() bool {
	return !q.t.HasPages() && slices.ContainsFunc(q.t.Spans, func(s timeline.Span) bool { return len(s.Registered) > 0 })
}

func (q *inquiry) plan() whatif.Plan {
	p := whatif.Plan{End: q.t.Now(), Request: q.request, Whole: q.keptWhole(), Resume: q.resumes(), Thrifty: q.policy != torchPolicy || q.tuning.Has(whatif.KeyGC)}
	p.Capacity = q.own.Capacity
	if q.request != nil {
		p.End = q.at
	}
	if p.Limit = q.bounds.low; q.bounds.pool {
		p.Limit = q.own.Limit
	}
	for i, pool := range q.own.Pools {
		if pool.Policy == q.policy.String() { // it most likely follows the allocator's
			pool.Policy = ""
		}
		if q.bounds.pool && q.requestedOf(i) {
			pool.Limit = q.Limit
		}
		p.Pools = append(p.Pools, pool)
	}
	return p
}

// runTrials replays the trace on each setup, side by side.
func (q *inquiry) runTrials(ctx context.Context, progress func(done, total int)) error {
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
	if !q.tuning.Modelled() {
		q.note("the replay of the recorded settings leaves out max_split_size_mb and roundup_power2_divisions, which are not modelled with expandable segments")
	}
	limit := whatif.Limit{Bytes: q.Limit, Cap: q.bounds.cap || q.bounds.high == 0}
	if q.bounds.pool {
		limit.Bytes = plan.Limit
	}
	return q.tryAll(ctx, script, q.setups(), limit, progress)
}

// patience is how long the replays of a trace may take, and as long again for each million events. Real ones
// take a small part of it; but a miss costs more the more segments there are, so an odd file could take hours.
var patience = time.Minute

// tryAll starts the trials in order, as cores come free, and keeps those that finish in time.
func (q *inquiry) tryAll(parent context.Context, script *whatif.Script, setups []whatif.Setup, limit whatif.Limit, progress func(done, total int)) error {
	ctx, cancel := context.WithTimeout(parent, patience+patience/1e6*time.Duration(len(q.t.Events)))
	defer cancel()
	trials := make([]Trial, len(setups))
	var mu sync.Mutex
	var next atomic.Int32
	done, cores := 0, make(chan struct{}, runtime.GOMAXPROCS(0))
	err := fanout.First(ctx, len(setups), func(ctx context.Context, _ int) error {
		cores <- struct{}{}
		defer func() { <-cores }()
		i := next.Add(1) - 1
		t, err := q.try(ctx, script, setups[i], limit)
		if err != nil {
			return fmt.Errorf("replaying on %s: %w", t.Name, err)
		}
		mu.Lock()
		defer mu.Unlock()
		if trials[i], done = t, done+1; progress != nil {
			progress(done, len(setups))
		}
		return nil
	})
	if errors.Is(err, context.DeadlineExceeded) && parent.Err() == nil {
		if err = nil; trials[0].Name == "" { // the others say nothing without the first
			clear(trials)
		}
		trials = slices.DeleteFunc(trials, func(t Trial) bool { return t.Name == "" })
		q.note("%d of the %d replays took too long, and are left out", len(setups)-len(trials), len(setups))
	}
	q.Trials = trials
	return err
}

func (q *inquiry) try(ctx context.Context, script *whatif.Script, setup whatif.Setup, limit whatif.Limit) (Trial, error) {
	t := trialOf(setup)
	out, err := script.Run(ctx, setup, limit)
	t.Fits, t.PeakReserved = out.Fits, out.PeakReserved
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
