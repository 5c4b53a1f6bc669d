package flight

import (
	"maps"
	"slices"
)

// findConsequences marks the findings that others explain.
func (a *analysis) findConsequences() {
	explained := map[*finding]*finding{}
	for _, f := range a.findings {
		if m := a.earlierMismatch(f); m != nil {
			f.Consequence, m.weak, explained[f] = true, false, m
		}
	}
	for c, f := range a.causes {
		if m := explained[f]; m != nil {
			a.causes[c] = m
		}
	}
	a.tieSteps()
	for _, f := range a.findings {
		a.passOn(f)
	}
}

// earlierMismatch returns the first mismatch of one of f's channels, if it accounts for f.
func (a *analysis) earlierMismatch(f *finding) *finding {
	for _, in := range f.involved {
		m := a.mismatches[in.channel]
		if m == nil || m == f || m.Sequence > in.position {
			continue
		}
		sameSuspects := slices.Equal(f.Suspects, m.Suspects)
		var explains bool
		switch f.Kind {
		case Stalled:
			explains = true
		case Order: // a skip puts the numbers out of step, which looks like another order
			explains = m.Skipped || m.Sequence == in.position
		case Mismatch:
			explains = m.Skipped || sameSuspects
		case Absent, ClosedEarly:
			explains = m.Skipped && sameSuspects
		}
		if explains {
			return m
		}
	}
	return nil
}

// tieSteps puts a stalled operation behind one of the same step that has a better
// reason: a batch ends as a whole, and a plan's kernels may take turns.
func (a *analysis) tieSteps() {
	type step struct {
		*queue
		number uint64
	}
	stuck := map[step]*channel{}
	for _, in := range a.heads {
		for _, p := range in.parties {
			if e := p.entry(in.position); waiting(p, e) && a.causes[in.channel].Kind != Stalled {
				stuck[step{p.view.queue, e.Step}] = in.channel
			}
		}
	}
	for _, in := range a.heads {
		f := a.causes[in.channel]
		for _, p := range in.parties {
			if e := p.entry(in.position); f.Kind == Stalled && f.behind == nil && waiting(p, e) {
				f.behind = stuck[step{p.view.queue, e.Step}]
			}
		}
	}
}

// passOn gives a finding, and those that it waits behind, the suspects of their cause.
func (a *analysis) passOn(f *finding) {
	var chain []*finding
	for f != nil && f.behind != nil {
		next := a.causes[f.behind]
		f.behind, chain = nil, append(chain, f) // so that none is followed twice
		f = next
	}
	if f == nil || slices.Contains(chain, f) {
		return
	}
	for _, waiter := range chain {
		waiter.Consequence, waiter.Suspects = true, slices.Clone(f.Suspects)
	}
}

// doubtCycles puts a rank that waits for nothing before any cycle of overlapping
// operations. A ring that has lost the first stuck operations can show a cycle that is not there.
func (a *analysis) doubtCycles() {
	idle := slices.ContainsFunc(a.findings, func(f *finding) bool { return !f.Consequence && (f.Kind == Absent || f.Kind == Unmatched) })
	for _, f := range a.findings {
		if idle && (f.Kind == Order || f.Kind == Crossed) && f.overlapping() {
			f.weak = true
		}
	}
}

func (f *finding) overlapping() bool {
	e := f.involved[0].first()
	return e != nil && e.overlapping()
}

// demoteRepeats takes the findings in order, and marks those that add nothing to the ones before.
// A host whose operations overlap runs far ahead of its device, so one rank that stops is missed in all its groups.
func (a *analysis) demoteRepeats() {
	named := map[int]bool{}
	for _, f := range a.findings {
		if !f.overlapping() || f.Consequence || f.Kind == Mismatch {
			continue
		}
		// A transfer also stalls where the rest of its batch waits, so it is weak evidence against its rank.
		doubtful := f.Kind == Stalled && f.involved[0].pointToPoint() || f.weak && f.Kind != NoDump
		switch {
		case doubtful && len(named) > 0:
			f.Consequence = true
			f.Suspects = slices.Sorted(maps.Keys(named))
		case len(f.Suspects) > 0 && f.Kind != Order && f.Kind != Crossed:
			f.Consequence = !slices.ContainsFunc(f.Suspects, func(rank int) bool { return !named[rank] })
		}
		for _, rank := range f.Suspects {
			named[rank] = true
		}
	}
}
