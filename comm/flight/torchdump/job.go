package torchdump

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

// job lines up the processes of one recorder by their groups.
type job struct {
	*converter
	processes []*process // by rank
	groups    []*group
}

// group is a process group. Groups that were split from one parent may share a name.
type group struct {
	id, name, description string
	members               *membership
	parts                 []*part // of the members that have a file
	// transfers says that the group has had sends or receives.
	transfers bool
}

// part is one process's share in a group.
type part struct {
	*process
	group       *group
	place       int     // its rank in the group
	calls       []*call // of this group alone
	collectives []*call // those that are numbered, in order
	// issued counts its collectives. sent and received count its transfers, by the peer's rank in the group.
	issued         uint64
	sent, received map[int]uint64
	gaveUp         time.Time // when it timed out, if a late rank shows that it did
}

func newJob(c *converter, processes []*process) *job {
	j := &job{converter: c, processes: processes}
	timed := slices.ContainsFunc(processes, func(p *process) bool {
		return slices.ContainsFunc(p.entries, func(e entry) bool { return e.timed })
	})
	for _, p := range processes {
		p.makeCalls(timed)
	}
	j.addListedGroups()
	j.addUnlistedGroups()
	for _, p := range processes {
		for _, call := range p.calls {
			part := p.parts[call.group]
			part.calls = append(part.calls, call)
			part.group.describe(call.description)
			part.group.transfers = part.group.transfers || call.transfer() || call.transfers > 0
		}
	}
	statuses := j.findStatuses()
	for _, g := range j.groups {
		g.number(statuses)
	}
	return j
}

// addListedGroups adds the groups that have their members in some file's pg_config.
func (j *job) addListedGroups() {
	type identity struct {
		name    string
		members *membership
	}
	groups := map[identity]*group{}
	for _, p := range j.processes {
		named := j.memberships.named(p.File)
		for _, c := range p.configs {
			id := identity{c.name, named[c.name]}
			if id.members == nil {
				continue
			}
			if groups[id] == nil {
				groups[id] = j.addGroup(id.name, id.members)
			}
			groups[id].describe(c.description)
			groups[id].seat(p)
		}
	}
	// A rank lists a group only once it has used it.
	for _, g := range j.groups {
		j.seatAll(g)
	}
}

// addUnlistedGroups adds the groups that only entries mention, as with Gloo. The default group
// has all the ranks that are known of, and another has those that are seen to use it. If those all
// stopped at one collective, it is taken to have the ranks without a file too.
func (j *job) addUnlistedGroups() {
	const defaultGroup = "0"
	users := map[string][]int{}
	highest := 0
	for _, p := range j.processes {
		highest = max(highest, p.rank)
		for _, c := range p.configs {
			highest = max(highest, j.memberships.of(c.members).highest)
		}
		for _, call := range p.calls {
			if ranks := users[call.group]; p.parts[call.group] == nil && (len(ranks) == 0 || ranks[len(ranks)-1] != p.rank) {
				users[call.group] = append(ranks, p.rank)
			}
		}
	}
	if users[defaultGroup] != nil {
		users[defaultGroup] = make([]int, highest+1)
		for rank := range users[defaultGroup] {
			users[defaultGroup][rank] = rank
		}
	}
	var undumped []int
	for rank := 0; rank <= highest && len(undumped) <= len(j.processes); rank++ {
		if j.process(rank) == nil {
			undumped = append(undumped, rank)
		}
	}
	for name, ranks := range users {
		if name != defaultGroup && len(undumped) <= len(j.processes) && j.allStopIn(name, ranks) {
			users[name] = slices.Sorted(slices.Values(append(ranks, undumped...)))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(users)) {
		j.seatAll(j.addGroup(name, newMembership(users[name])))
	}
}

// allStopIn reports whether the last call of each of the ranks is the same collective of a group.
func (j *job) allStopIn(name string, ranks []int) bool {
	last := func(rank int) *call {
		calls := j.process(rank).calls
		return calls[len(calls)-1]
	}
	return !slices.ContainsFunc(ranks, func(rank int) bool {
		c := last(rank)
		return c.group != name || c.transfer() || c.collectives != last(ranks[0]).collectives
	})
}

// process returns nil if the rank has no file.
func (j *job) process(rank int) *process {
	i, found := slices.BinarySearchFunc(j.processes, rank, func(p *process, rank int) int { return p.rank - rank })
	if !found {
		return nil
	}
	return j.processes[i]
}

func (j *job) addGroup(name string, members *membership) *group {
	g := &group{name: name, members: members}
	j.groups = append(j.groups, g)
	return g
}

func (j *job) seatAll(g *group) {
	for _, rank := range g.members.ranks {
		if p := j.process(rank); p != nil {
			g.seat(p)
		}
	}
}

// seat gives a member its part, unless it has one in a group of this name.
func (g *group) seat(p *process) {
	if p.parts[g.name] == nil {
		p.parts[g.name] = &part{process: p, group: g, place: g.members.places[p.rank], sent: map[int]uint64{}, received: map[int]uint64{}}
		g.parts = append(g.parts, p.parts[g.name])
	}
}

func (g *group) describe(description string) {
	if g.description == "" && description != "undefined" {
		g.description = description
	}
}

// allDumped reports whether every member has a file.
func (g *group) allDumped() bool { return len(g.parts) == len(g.members.ranks) }

// collective returns nil if the part has no call with that number.
func (p *part) collective(sequence uint64) *call {
	i, found := slices.BinarySearchFunc(p.collectives, sequence, func(c *call, n uint64) int { return cmp.Compare(c.op.Sequence, n) })
	if !found {
		return nil
	}
	return p.collectives[i]
}

// finished counts the collectives before the first that is unfinished.
func (p *part) finished() uint64 {
	if i := slices.IndexFunc(p.collectives, (*call).open); i >= 0 {
		return p.collectives[i].op.Sequence - 1
	}
	return p.issued
}
