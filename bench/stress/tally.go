package stress

import (
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/bench/stress/internal/monitor"
)

// maxFindings bounds the findings that a report describes. One fault often causes many.
const maxFindings = 20

var kinds = [...]Kind{
	monitor.Violation: Violation, monitor.Corruption: Corruption,
	monitor.LeakedSegment: LeakedSegment, monitor.LeakedRegistration: LeakedRegistration,
}

// tally is what a run has done and found. It is safe for concurrent use.
type tally struct {
	halt   func()
	can    capabilities
	counts [activities]struct {
		required     bool
		done, failed atomic.Int64
		last         atomic.Pointer[error] // the latest failure
	}
	roundsRun atomic.Int64

	mu       sync.Mutex
	totals   [len(kinds)]int64
	findings []Finding
	stacks   string
}

// count notes one attempt.
func (t *tally) count(a activity, err error) {
	c := &t.counts[a]
	if err == nil {
		c.done.Add(1)
		return
	}
	c.failed.Add(1)
	c.last.Store(&err)
}

func (t *tally) done(a activity) int64 { return t.counts[a].done.Load() }

// isUntested reports whether a can be done, and has yet to be.
func (t *tally) isUntested(a activity) bool { return t.counts[a].required && t.done(a) == 0 }

func (t *tally) missing() (list []activity) {
	for a := range activities {
		if t.isUntested(a) {
			list = append(list, a)
		}
	}
	return list
}

func (t *tally) explain(missing []activity) string {
	var parts []string
	for _, a := range missing {
		parts = append(parts, a.String()+because(t.counts[a].last.Load()))
	}
	return strings.Join(parts, ", ")
}

func because(err *error) string {
	if err == nil {
		return ""
	}
	return fmt.Sprintf(" (%v)", *err)
}

func (t *tally) found(kind monitor.Kind, text string) {
	t.halt()
	t.mu.Lock()
	defer t.mu.Unlock()
	// The first of each kind is always described.
	if t.totals[kind]++; len(t.findings) < maxFindings || t.totals[kind] == 1 {
		t.findings = append(t.findings, Finding{kinds[kind], text})
	}
}

func (t *tally) hasFindings() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.findings) > 0
}

func (t *tally) violation(format string, args ...any) {
	t.found(monitor.Violation, fmt.Sprintf(format, args...))
}

func (r *run) report() *Report {
	r.mu.Lock()
	defer r.mu.Unlock()
	report := &Report{
		Seed: r.Seed, Elapsed: time.Since(r.began), Rounds: r.roundsRun.Load(), Limit: r.limit,
		Corruptions: r.totals[monitor.Corruption], Violations: r.totals[monitor.Violation],
		LeakedSegments: r.totals[monitor.LeakedSegment], LeakedRegistrations: r.totals[monitor.LeakedRegistration],
		Findings: append([]Finding{}, r.findings...), Stacks: r.stacks,
	}
	for a := range activities {
		if c := &r.counts[a]; c.required {
			report.Activities = append(report.Activities, Activity{a.String(), c.done.Load(), c.failed.Load()})
			if a < driverFailure {
				report.Ops += report.Activities[len(report.Activities)-1].Done
			}
		}
	}
	return report
}
