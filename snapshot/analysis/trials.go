package analysis

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/fanout"
	"github.com/segalloc/segalloc/internal/whatif"
	"github.com/segalloc/segalloc/snapshot"
)

const (
	torchPolicy = alloc.Torch
	keyPolicy   = "policy"
)

// setups returns what to try: the recorded allocator first if it is known, then from the most to the least advisable.
func (q *inquiry) setups(limit whatif.Limit) (all []whatif.Setup) {
	add := func(s whatif.Setup) {
		same := func(o whatif.Setup) bool { return o.PyTorch == s.PyTorch && confOf(o) == confOf(s) }
		if !slices.ContainsFunc(all, same) {
			all = append(all, s)
		}
	}
	pytorch, base := !q.from(snapshot.Segalloc), q.tuning.Untuned()
	if !q.from(snapshot.RMM) {
		add(whatif.Setup{Policy: q.policy, Tuning: q.tuning, PyTorch: pytorch})
	}
	ours := func() {
		for _, p := range []alloc.Policy{alloc.Lean, alloc.Tight} {
			if pytorch {
				add(whatif.Setup{Policy: p})
			} else if p != q.policy {
				add(whatif.Setup{Policy: p, Tuning: base})
			}
		}
	}
	torch := func(t whatif.Tuning) { add(whatif.Setup{Policy: torchPolicy, Tuning: t, PyTorch: pytorch}) }
	if pytorch {
		torch(base.With(whatif.KeyExpandable, "True"))
	} else {
		ours()
	}
	torch(base)
	if limit.Bytes > 0 && !q.from(snapshot.RMM) { // these trade memory for fewer failures
		for _, mb := range []string{"512", "256", "128", "64", "32"} {
			torch(base.With(whatif.KeyMaxSplit, mb))
		}
		torch(base.With(whatif.KeyDivisions, "4"))
		if limit.Cap {
			torch(base.With(whatif.KeyGC, "0.6"))
		}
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
	t := Trial{Allocator: snapshot.Segalloc.String(), Conf: confOf(s)}
	parts := []string{"segalloc", s.Policy.String()}
	if s.PyTorch {
		t.Allocator, parts = snapshot.PyTorch.String(), []string{"PyTorch"}
	}
	if tuned := s.Tuning.Tuned().String(); tuned != "" && s.Policy == torchPolicy {
		parts = append(parts, tuned)
	} else if s.PyTorch {
		parts = append(parts, "default")
	}
	t.Name = strings.Join(parts, ", ")
	return t
}

func (q *inquiry) plan() whatif.Plan {
	p := whatif.Plan{End: q.t.Now(), Request: q.request, Thrifty: q.policy != torchPolicy || q.tuning.Has(whatif.KeyGC)}
	if q.request != nil {
		p.End = q.at
	}
	if p.Limit = q.bounds.low; q.bounds.pool {
		p.Limit = max(q.own.Limit, 0)
	}
	for _, pool := range q.own.Pools {
		if pool.Policy == q.policy.String() { // it most likely follows the allocator's
			pool.Policy = ""
		}
		if q.bounds.pool && (pool.Name == q.request.Pool.Name || len(p.Pools) == 0 && q.request.Pool.IsDefault()) {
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
	if errors.Is(err, whatif.ErrTooManyStreams) {
		q.note("nothing was replayed: %v", err)
		return ctx.Err()
	} else if err != nil {
		return err
	}
	for _, pool := range script.Fixed {
		q.note("the replays give %v what it held in the recording, whatever the settings", pool)
	}
	if !q.tuning.Modelled() {
		q.note("the replay of the recorded settings leaves out max_split_size_mb and roundup_power2_divisions, which are not modelled with expandable segments")
	}
	limit := whatif.Limit{Bytes: q.Limit, Cap: q.bounds.cap || q.bounds.high == 0}
	if q.bounds.pool {
		limit.Bytes = plan.Limit
	}
	setups := q.setups(whatif.Limit{Bytes: q.Limit, Cap: limit.Cap})
	q.Trials = make([]Trial, len(setups))
	var mu sync.Mutex
	done, cores := 0, make(chan struct{}, runtime.GOMAXPROCS(0))
	return fanout.First(ctx, len(setups), func(ctx context.Context, i int) (err error) {
		cores <- struct{}{}
		defer func() { <-cores }()
		if q.Trials[i], err = q.try(ctx, script, setups[i], limit); err != nil {
			return fmt.Errorf("replaying on %s: %w", q.Trials[i].Name, err)
		}
		q.Trials[i].AsRecorded = i == 0 && !q.from(snapshot.RMM)
		mu.Lock()
		defer mu.Unlock()
		if done++; progress != nil {
			progress(done, len(setups))
		}
		return nil
	})
}

func (q *inquiry) try(ctx context.Context, script *whatif.Script, setup whatif.Setup, limit whatif.Limit) (Trial, error) {
	t := trialOf(setup)
	out, err := script.Run(ctx, setup, limit)
	t.Fits, t.PeakReserved = out.Fits, out.PeakReserved
	if err != nil || limit.Bytes == 0 || q.bounds.pool || q.request == nil && q.LimitBasis != "given" {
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
