package flight

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/segalloc/segalloc/internal/textfmt"
)

// Analyze says what the dumps of one job show to be wrong. They may come in any
// order, and several from one device. It does not change them.
//
// It takes whatever had not finished for stuck, so dumps of a job that is still
// running well may show ranks that are merely behind.
//
// A finding that rests on a missing dump, or on calls that a ring has lost, says so in its Doubts.
// Analyze cannot tell which of several identical calls was skipped, or a skipped call from a wrong order.
// It does not see the replays of a graph, or waits between an unordered group and any other.
func Analyze(dumps ...*Dump) Report {
	j := newJob(dumps)
	a := &analysis{mismatches: map[*channel]*finding{}, causes: map[*channel]*finding{}}
	a.scan(j.groups)
	a.examineHeads(cycles(j.histories, a.heads))
	a.findConsequences()
	a.addFailures(j.groups)
	a.doubtCycles()
	a.sort()
	a.demoteRepeats()
	a.sort()

	r := Report{Dumps: j.dumps, Devices: len(j.histories), Groups: len(j.groups), Findings: []Finding{}}
	for _, f := range a.findings {
		if !f.Consequence {
			f.addDoubts()
		}
		r.Findings = append(r.Findings, f.Finding)
	}
	for _, g := range j.groups {
		if missing := g.undumped(); len(r.Findings) == 0 && len(missing) > 0 {
			j.note("%v has no dump from %s", g, g.ranks(missing...))
		}
	}
	r.Notes = j.notes
	return r
}

// finding is a Finding, with what puts it in order.
type finding struct {
	Finding
	at       time.Time  // when its operation was first issued
	involved []instance // its operation, and the others of a cycle
	behind   *channel   // what it waits for, if that may be all that is wrong
	weak     bool       // a mismatch that hung nothing, or missing dumps or a doubtful cycle beside a known cause
	// remoteness puts findings of one tier in order before their times do.
	remoteness int
}

// finding takes its suspects by their numbers in the group.
func (in instance) finding(kind Kind, suspects []int, format string, args ...any) *finding {
	g := in.group
	f := &finding{at: in.issued(), involved: []instance{in}, Finding: Finding{
		Kind: kind, Group: textfmt.Printable(g.id), GroupName: textfmt.Printable(g.name),
		Suspects: sortedSet(g.inJob(suspects)), Message: textfmt.Printable(fmt.Sprintf(format, args...)),
	}}
	f.remoteness = in.remoteness()
	if !in.own() {
		f.Sequence = in.position
	}
	if len(suspects) == 1 && g.views[suspects[0]] != nil {
		h := g.views[suspects[0]].history
		what := "process"
		if h.latest.Source != "" {
			what = "dump"
		}
		f.detail("The %s of %s: %v", what, g.ranks(suspects...), h)
	}
	return f
}

// remoteness is 0 unless operations overlap. Then the time of issue says little, and the best account of a hang
// is an operation that a rank's device has reached: a collective before a transfer, whose number may be a guess.
func (in instance) remoteness() int {
	if e := in.first(); e == nil || !e.overlapping() {
		return 0
	}
	reached := in.ranks(func(p party, e *entry) bool { return waiting(p, e) && e.Step == p.view.queue.fronts[0].Step })
	switch {
	case len(reached) == 0:
		return 2
	case in.pointToPoint():
		return 1
	}
	return 0
}

func (f *finding) detail(format string, args ...any) {
	f.Details = append(f.Details, textfmt.Printable(fmt.Sprintf(format, args...)))
}

// tiers is lower for the kinds that are surer to be the cause.
var tiers = map[Kind]int{
	Mismatch: 0, Order: 1, Crossed: 1, Absent: 2, Unmatched: 2, ClosedEarly: 2,
	Late: 3, NoDump: 4, Stalled: 6, GroupFailed: 7, Blocked: 8,
}

const weakTier, consequenceTier = 5, 9

func (f *finding) tier() int {
	switch {
	case f.Consequence:
		return consequenceTier
	case f.weak:
		return weakTier
	}
	return tiers[f.Kind]
}

func surer(f, g *finding) int { return f.tier() - g.tier() }

// analysis looks at each channel in two places: at its first mismatch, and at its head.
type analysis struct {
	findings   []*finding
	heads      []instance
	mismatches map[*channel]*finding // the first
	causes     map[*channel]*finding // the best account of its head
}

func (a *analysis) sort() {
	slices.SortStableFunc(a.findings, func(f, g *finding) int { return cmp.Or(surer(f, g), f.remoteness-g.remoteness, f.at.Compare(g.at)) })
}

func (a *analysis) scan(groups []*group) {
	for _, g := range groups {
		for _, c := range g.channels {
			head, stuck := c.head()
			if in, ok := c.firstMismatch(); ok {
				if f := in.mismatch(); f != nil {
					f.weak = f.weak || stuck && head.position < in.position
					a.mismatches[c], a.findings = f, append(a.findings, f)
				}
			}
			if stuck {
				a.heads = append(a.heads, head)
			} else if f := c.abandoned(); f != nil {
				a.findings = append(a.findings, f)
			}
		}
	}
}

func (a *analysis) examineHeads(cycles map[*channel]*finding) {
	listed := map[*finding]bool{}
	for _, in := range a.heads {
		var found []*finding
		if first := a.mismatches[in.channel]; first != nil && first.Sequence == in.position {
			found, listed[first] = append(found, first), true
		} else if f := in.mismatch(); f != nil {
			found = append(found, f)
		}
		if f := cycles[in.channel]; f != nil {
			found = append(found, f)
		}
		if len(found) == 0 {
			found = in.arrivals()
		}
		a.causes[in.channel] = slices.MinFunc(found, surer)
		for _, f := range found {
			if !listed[f] {
				listed[f], a.findings = true, append(a.findings, f)
			}
		}
	}
}

// addFailures reports the failed groups that have no other finding. An abort
// spreads, so they are put down to those that have.
func (a *analysis) addFailures(groups []*group) {
	covered := map[*group]bool{}
	for _, f := range a.findings {
		for _, in := range f.involved {
			covered[in.group] = true
		}
	}
	for _, in := range a.heads {
		covered[in.group] = true
	}
	for _, g := range groups {
		if f := g.failed(); f != nil && !covered[g] {
			f.Consequence, a.findings = len(covered) > 0, append(a.findings, f)
		}
	}
}
