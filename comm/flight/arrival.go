package flight

import (
	"slices"
	"time"
)

// arrivals says why an operation that the ranks agree on has not ended.
func (in instance) arrivals() (findings []*finding) {
	var absent, closed, held []int
	var holder *entry
	free := false // some rank is in it, and not queued behind other work
	issued := in.issued()
	for _, p := range in.parties {
		e := p.entry(in.position)
		var h *entry
		switch {
		case p.absent(in.position):
			switch h = p.view.holder(in.channel, nil, issued); {
			case h != nil:
			case p.view.Closed:
				closed = append(closed, p.rank)
			default:
				absent = append(absent, p.rank)
			}
		case waiting(p, e):
			// A rank that came late may have been held on the host, before it issued its part.
			h = p.view.holder(in.channel, e, issued)
			free = free || h == nil
		}
		if h != nil && (holder == nil || h.channel == holder.channel) {
			holder, held = h, append(held, p.rank)
		}
	}
	if len(closed) > 0 {
		findings = append(findings, in.closedEarly(closed))
	}
	if len(absent) > 0 {
		findings = append(findings, in.neverArrived(absent))
	}
	if missing := in.ranks(undumped); len(missing) > 0 && free {
		findings = append(findings, in.noDump(missing, holder != nil))
	}
	if holder != nil {
		f := in.finding(Blocked, nil, "%v waits for %s, stuck in %v", in, in.group.ranks(held...), holder.instance())
		f.behind = holder.channel
		findings = append(findings, f)
	}
	if len(findings) > 0 {
		return findings
	}
	if f := in.late(); f != nil {
		return []*finding{f}
	}
	return []*finding{in.stalled()}
}

func (in instance) closedEarly(ranks []int) *finding {
	f := in.finding(ClosedEarly, ranks, "%s closed the group without joining %v", in.group.ranks(ranks...), in)
	in.account(f, ranks)
	return f
}

// abandoned finds the ranks that closed without an operation which waits nowhere:
// a small send, or a broadcast, can end on one rank alone.
func (c *channel) abandoned() *finding {
	in := instance{c, c.mostIssued()}
	closed := in.ranks(func(p party, _ *entry) bool { return p.absent(in.position) && p.view.Closed })
	if len(closed) == 0 {
		return nil
	}
	in.position = c.leastIssued(closed) + 1
	return in.closedEarly(closed)
}

func (c *channel) mostIssued() uint64 { return side{parties: c.parties}.furthest().issued }

// leastIssued returns the lowest count among some of the parties.
func (c *channel) leastIssued(ranks []int) uint64 {
	least := c.mostIssued()
	for _, p := range c.parties {
		if slices.Contains(ranks, p.rank) {
			least = min(least, p.issued)
		}
	}
	return least
}

func (in instance) neverArrived(ranks []int) *finding {
	g := in.group
	who := g.ranks(ranks...)
	var f *finding
	switch {
	case !in.pointToPoint():
		f = in.finding(Absent, ranks, "%s never arrived at %v", who, in)
	case in.parties[1].absent(in.position):
		f = in.finding(Unmatched, ranks, "%s never issued the receive for %v", who, in)
	default:
		f = in.finding(Unmatched, ranks, "%s never issued the send for %v", who, in)
	}
	in.account(f, ranks)
	v, issued := g.views[ranks[0]], in.issued()
	if f.overlapping() && v.history.nextChannel() == in.channel {
		f.remoteness = -1 // The rank is missed in several operations, and this is the one that it stopped before.
	}
	switch {
	case v.failedBefore(issued):
		f.detail("The group had already failed on %s: %s", g.ranks(v.Rank), v.Failure)
	case !v.history.latest.Time.IsZero() && v.history.latest.Time.Before(issued):
		f.doubt("The last dump of %s is older than the operation, so it may have arrived since.", g.ranks(v.Rank))
	}
	if entries := v.history.entries; len(entries) > 0 {
		if last := entries[len(entries)-1]; last.Site != "" && last.channel != nil {
			f.detail("The last call of %s was %v%s.", g.ranks(v.Rank), last.instance(), at(last.Site))
		}
	}
	return f
}

// account says how far behind the ranks are, and who waits for them.
func (in instance) account(f *finding, ranks []int) {
	least, most := in.leastIssued(ranks), in.mostIssued()
	if in.route == collectives {
		f.Skipped = most-least == 1
		if f.Skipped {
			f.Message += ": it skipped a call, or stopped just before this one"
		}
		f.detail("Collectives issued: %d, against %d on the furthest rank.", least, most)
		if last, before := in.first(), (instance{in.channel, in.position - 1}).first(); f.Skipped && last != nil && before != nil && last.call() == before.call() {
			f.detail("The call before is identical, so the one skipped may be an earlier one.")
		}
	}
	in.listWaiting(f)
}

func (in instance) listWaiting(f *finding) {
	if ranks := in.ranks(waiting); len(ranks) > 0 {
		f.detail("Waiting: %s.", in.group.ranks(ranks...))
	}
	in.listSites(f)
}

// listSites says where in the program the ranks issued the operation.
func (in instance) listSites(f *finding) {
	bySite := map[string][]int{}
	var sites []string
	for _, p := range in.parties {
		if e := p.entry(in.position); e != nil && e.Site != "" {
			if bySite[e.Site] == nil {
				sites = append(sites, e.Site)
			}
			bySite[e.Site] = append(bySite[e.Site], p.rank)
		}
	}
	for _, site := range sites[:min(len(sites), shown)] {
		f.detail("Called by %s at %s.", in.group.ranks(bySite[site]...), site)
	}
}

// noDump takes whether other ranks are known to be stuck elsewhere, as these may be too.
func (in instance) noDump(ranks []int, othersHeld bool) *finding {
	f := in.finding(NoDump, ranks, "%v waits, and there is no dump from %s", in, in.group.ranks(ranks...))
	f.detail("A rank leaves none if it is killed, or if none of its groups has failed, as when it never arrived.")
	f.doubt("A rank without a dump may also have arrived, or be waiting for another rank.")
	f.weak = othersHeld
	if queued := in.inState(Queued); len(queued) > 0 && len(in.inState(Enqueued)) > 0 && !othersHeld {
		f.detail("It started on other ranks, but never on %s: look there too.", in.group.ranks(queued...))
		f.Suspects = sortedSet(append(f.Suspects, in.group.inJob(queued)...))
	}
	in.listWaiting(f)
	return f
}

// late returns nil unless some rank issued the operation after another had failed in it.
func (in instance) late() *finding {
	var first *view
	for _, p := range in.parties {
		e := p.entry(in.position)
		if waiting(p, e) && p.view.Failure != "" && !p.view.failedBefore(e.Issued) && (first == nil || p.view.failedBy.Before(first.failedBy)) {
			first = p.view
		}
	}
	if first == nil {
		return nil
	}
	var by time.Duration
	ranks := in.ranks(func(_ party, e *entry) bool {
		if e == nil {
			return false
		}
		by = max(by, e.Issued.Sub(first.failedBy))
		return e.Issued.After(first.failedBy)
	})
	if len(ranks) == 0 {
		return nil
	}
	g := in.group
	f := in.finding(Late, ranks, "%s arrived at %v too late: %v after %s had given up", g.ranks(ranks...), in, by.Round(time.Millisecond), g.ranks(first.Rank))
	f.detail("That is by each machine's own clock. Find what slowed it, or raise the timeout.")
	in.listSites(f)
	return f
}

// inState returns the ranks on which the operation is open, and in a state.
func (in instance) inState(state State) []int {
	return in.ranks(func(_ party, e *entry) bool { return e != nil && e.open && e.State == state })
}

func (in instance) stalled() *finding {
	g := in.group
	launching := in.inState(Launching)
	queued := in.inState(Queued)
	ended := in.ranks(in.ended)
	var f *finding
	switch {
	case in.own():
		return in.finding(Stalled, []int{in.from}, "%v did not end", in)
	case len(in.parties) == 1:
		return in.finding(Stalled, []int{0}, "%v did not end on %s, its only rank", in, g.ranks(0))
	case len(launching) == 0 && len(ended) > 0:
		f = in.finding(Stalled, in.ranks(waiting), "all ranks arrived at %v and agree, but %s did not finish it: it ended only on %s",
			in, g.ranks(in.ranks(waiting)...), g.ranks(ended...))
	case len(launching) == 0 && len(queued) > 0:
		f = in.finding(Stalled, queued, "all ranks arrived at %v and agree, but it never started on %s", in, g.ranks(queued...))
	default:
		f = in.finding(Stalled, launching, "all ranks arrived at %v and agree, but it did not end", in)
	}
	if len(launching) > 0 {
		f.detail("Still launching: %s.", g.ranks(launching...))
	}
	in.listWaiting(f)
	f.detail("Look at the network and the GPUs, or for an earlier kernel on the caller's stream.")
	if e := in.first(); e != nil && e.Peer == nil && slices.Contains([]string{"broadcast", "reduce", "gather", "scatter"}, e.Kind) {
		f.doubt("The dumps do not record the root, so the ranks may disagree on it.")
	}
	g.quoteFailure(f)
	return f
}

// failed returns nil unless the group failed on some rank.
func (g *group) failed() *finding {
	var failed []int
	for rank, v := range g.views {
		if v != nil && v.Failure != "" {
			failed = append(failed, rank)
		}
	}
	if len(failed) == 0 {
		return nil
	}
	in, missing := instance{channel: &channel{group: g}}, g.undumped()
	f := in.finding(GroupFailed, missing, "%v failed on %s, with no recorded operation waiting", g, g.ranks(failed...))
	g.quoteFailure(f)
	if len(missing) > 0 {
		f.doubt("There is no dump from %s, and nothing else points to a rank.", g.ranks(missing...))
	}
	return f
}

// quoteFailure adds the first failure, if there is one.
func (g *group) quoteFailure(f *finding) {
	var first *view
	for _, v := range g.views {
		if v != nil && v.Failure != "" && (first == nil || v.failedBy.Before(first.failedBy)) {
			first = v
		}
	}
	if first != nil {
		f.detail("It failed first on %s: %s", g.ranks(first.Rank), first.Failure)
	}
}
