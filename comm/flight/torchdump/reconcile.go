package torchdump

import (
	"cmp"
	"slices"
	"time"

	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/internal/textfmt"
)

// lead is a collective that one rank has finished, though by its file another has not issued it.
// So the two files were not written at one time.
type lead struct {
	call          *call
	ahead, behind *part
}

func (j *job) leads() (leads []lead) {
	for _, g := range j.groups {
		var furthest lead
		for _, p := range g.parts {
			for _, c := range p.collectives {
				proof := !c.open() && !c.doubtful && c.needsAllRanks()
				if proof && (furthest.call == nil || c.op.Sequence > furthest.call.op.Sequence) {
					furthest = lead{call: c, ahead: p}
				}
			}
		}
		for _, p := range g.parts {
			if furthest.call != nil && p.issued < furthest.call.op.Sequence && p.counted() {
				leads = append(leads, lead{furthest.call, furthest.ahead, p})
			}
		}
	}
	return leads
}

// stale returns the processes whose files are left over. A rank that is killed does not replace its last.
func (j *job) stale() map[*process]bool {
	const defaultTimeout = 10 * time.Minute
	stale := map[*process]bool{}
	for _, l := range j.leads() {
		older, newer := l.ahead.process, l.behind.process
		if newer.last.Before(older.last) {
			older, newer = newer, older
		}
		if !older.last.IsZero() && newer.last.Sub(older.last) > cmp.Or(l.call.timeout, defaultTimeout) {
			stale[older] = true
		}
	}
	return stale
}

// reconcile corrects the states that one file cannot be trusted on, by what the other files say.
func (j *job) reconcile() {
	leads := j.leads()
	for _, g := range j.groups {
		g.failUnjoined()
		g.failLast()
		g.failLate()
	}
	switch {
	case len(leads) > 0:
		l := leads[0]
		j.note("the job was running: rank %d finished %s #%d, which the dump of rank %d is too early to have. Unfinished calls are not taken for stuck",
			l.ahead.rank, l.call.kind, l.call.op.Sequence, l.behind.rank)
		j.finishAll()
	case j.onlyInFlight():
		var ranks []int
		for _, p := range j.processes {
			if slices.ContainsFunc(p.calls, (*call).open) {
				ranks = append(ranks, p.rank)
			}
		}
		if len(ranks) > 0 {
			j.note("the last calls of %s were not seen to end, but they ended on other ranks, and no rank waits in a later one", textfmt.Ranks(ranks))
		}
		j.finishAll()
	}
	j.noteOverruns()
	j.skipUnreported()
	for _, p := range j.processes {
		p.findFirst()
	}
}

// noteOverruns names the ranks that issued more calls behind a stuck one than their rings hold.
// Their files look like those written with onlyActive, so it needs another file that is not.
func (j *job) noteOverruns() {
	var overrun []int
	full := false
	for _, p := range j.processes {
		n := len(p.entries)
		full = full || !p.unfinishedOnly
		if p.unfinishedOnly && n > 0 && p.entries[0].id > 0 {
			overrun = append(overrun, p.rank)
		}
	}
	if full && len(overrun) > 0 {
		j.note("no finished call is left in the ring of %s, so the first stuck ones may be lost; raise TORCH_FR_BUFFER_SIZE", textfmt.Ranks(overrun))
	}
}

// skipUnreported finishes the calls that come before a collective which other ranks have finished and this one
// has not. The rank has run that collective, so it waits in none of them: its GPU has failed, and reports nothing.
func (j *job) skipUnreported() {
	finished := map[*group]uint64{}
	for _, g := range j.groups {
		finished[g] = g.mostFinished()
	}
	for _, p := range j.processes {
		unreported := slices.IndexFunc(p.calls, func(c *call) bool {
			return c.open() && !c.omitted && c.needsAllRanks() && c.op.Sequence <= finished[p.parts[c.group].group]
		})
		for _, c := range p.calls[:max(unreported, 0)] {
			c.op.State = flight.Finished
		}
	}
}

func (g *group) mostFinished() (most uint64) {
	for _, p := range g.parts {
		most = max(most, p.finished())
	}
	return most
}

func (j *job) finishAll() {
	for _, p := range j.processes {
		for _, c := range p.calls {
			c.op.State = flight.Finished
		}
	}
}

// onlyInFlight reports whether every unfinished call is a collective that all ranks issued and some have finished.
// A healthy job that dumps without waiting for its GPU looks so. In a hang, the ranks that finished would wait in a later call.
func (j *job) onlyInFlight() bool {
	for _, p := range j.processes {
		if slices.ContainsFunc(p.calls, func(c *call) bool { return c.open() && (c.transfer() || c.op.State == flight.Failed) }) {
			return false
		}
	}
	for _, g := range j.groups {
		joined := min(g.mostFinished(), g.leastIssued())
		for _, p := range g.parts {
			if p.finished() == p.issued {
				continue
			}
			stuck := p.collective(p.finished() + 1)
			if p.issued > joined || !g.allDumped() || !stuck.needsAllRanks() {
				return false
			}
		}
	}
	return true
}

func (g *group) leastIssued() uint64 {
	if len(g.parts) == 0 {
		return 0
	}
	return slices.MinFunc(g.parts, func(a, b *part) int { return cmp.Compare(a.issued, b.issued) }).issued
}

// failUnjoined fails the doubtful collectives that some rank never issued.
func (g *group) failUnjoined() {
	joined := g.leastIssued()
	for _, p := range g.parts {
		for _, c := range p.collectives {
			if c.doubtful && c.op.Sequence > joined {
				c.op.State = flight.Failed
			}
		}
	}
}

// onlyRetired reports whether a call has ended, and nothing says whether it succeeded.
func (c *call) onlyRetired() bool { return c.retired && c.progress != completed }

// failLast fails a collective that was only retired, and after which its ranks
// issued nothing, if they disagree on it or if one of them left no file.
func (g *group) failLast() {
	var last []*call
	for _, p := range g.parts {
		if c := p.collective(g.parts[0].issued); c != nil && c.onlyRetired() && c == p.process.calls[len(p.process.calls)-1] {
			last = append(last, c)
		}
	}
	disagree := slices.ContainsFunc(last, func(c *call) bool {
		return c.kind != last[0].kind || c.kind != allToAll && (c.op.Bytes != last[0].op.Bytes || c.op.Type != last[0].op.Type)
	})
	if disagree || !g.allDumped() {
		for _, c := range last {
			c.op.State = flight.Failed
		}
	}
}

// failLate fails a collective that was only retired, if some rank issued it after another's timeout had passed.
// The ranks must have been in time for the collective before, which shows that their clocks agree.
func (g *group) failLate() {
	if len(g.parts) == 0 {
		return
	}
	inTime := false
	for _, own := range g.parts[0].collectives {
		var calls []*call
		for _, p := range g.parts {
			if c := p.collective(own.op.Sequence); c != nil {
				calls = append(calls, c)
			}
		}
		if len(calls) < len(g.parts) {
			inTime = false
			continue
		}
		byTime := func(a, b *call) int { return a.created.Compare(b.created) }
		first := slices.MinFunc(calls, byTime)
		deadline := first.created.Add(first.timeout)
		late := first.timeout > 0 && slices.MaxFunc(calls, byTime).created.After(deadline)
		if late && inTime && first.onlyRetired() {
			for i, c := range calls {
				c.op.State = flight.Failed
				if c == first {
					g.parts[i].gaveUp = deadline
				}
			}
			return
		}
		inTime = !late
	}
}
