package flight

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/segalloc/segalloc/internal/textfmt"
)

// job lines the devices' histories up by group and by channel.
type job struct {
	dumps     int
	histories []*history
	groups    []*group // by ID
	notes     []string
}

type group struct {
	id, name string
	members  []int
	views    []*view // by rank; nil where there is no dump
	channels []*channel
	byRoute  map[route]*channel
}

// route names a channel within its group: by its two ranks, or as one of the values below.
type route struct{ from, to int }

var collectives = route{-1, -1}

// ownWork is the route of what a rank enqueued itself.
func ownWork(rank int) route { return route{rank, -1} }

func (r route) own() bool { return r.from >= 0 && r.to < 0 }

func (r route) pointToPoint() bool { return r.to >= 0 }

// channel is a series of operations that its parties must all issue: a group's
// collectives, or the sends from one rank to another with their receives.
type channel struct {
	group *group
	route
	parties []party // by rank; or the sender, then the receiver
}

type party struct {
	rank    int
	view    *view // nil if it has no dump
	issued  uint64
	entries []*entry // by position
}

// instance is one operation, over all its ranks.
type instance struct {
	*channel
	position uint64
}

func newJob(dumps []*Dump) *job {
	j := &job{}
	byRecorder := map[string][]*Dump{}
	for i, d := range dumps {
		if d == nil {
			j.note("dump %d is left out: it is nil", i)
		} else if err := d.check(); err != nil {
			j.note("dump %d is left out: %v", i, err)
		} else {
			j.dumps++
			byRecorder[d.Recorder] = append(byRecorder[d.Recorder], d)
		}
	}
	for _, recorder := range slices.Sorted(maps.Keys(byRecorder)) {
		j.histories = append(j.histories, merge(byRecorder[recorder]))
	}
	// Where two claim one rank, the newer gets it.
	slices.SortStableFunc(j.histories, func(a, b *history) int { return b.latest.Time.Compare(a.latest.Time) })
	groups := map[string]*group{}
	for _, h := range j.histories {
		for _, v := range h.views {
			j.addView(groups, v)
		}
	}
	for _, h := range j.histories {
		for i := range h.entries {
			h.entries[i].addToChannel()
		}
	}
	for _, id := range slices.Sorted(maps.Keys(groups)) {
		groups[id].sort()
		j.groups = append(j.groups, groups[id])
	}
	return j
}

func (j *job) note(format string, args ...any) {
	j.notes = append(j.notes, textfmt.Printable(fmt.Sprintf(format, args...)))
}

// addView gives a view its place in its group.
func (j *job) addView(groups map[string]*group, v *view) {
	g := groups[v.ID]
	if g == nil {
		g = &group{id: v.ID, members: v.Members, views: make([]*view, len(v.Members)), byRoute: map[route]*channel{}}
		groups[v.ID] = g
	}
	if v.shifted || len(v.Members) != len(g.members) || g.views[v.Rank] != nil {
		j.note("%v is left out of %v: another dump has its rank, or another size. Are they of one run?", v.history, g)
		return
	}
	g.name = cmp.Or(g.name, v.Name)
	g.views[v.Rank], v.group = v, g
}

// addToChannel puts an entry in its channel.
func (e *entry) addToChannel() {
	g, rank := e.view.group, e.view.Rank
	if g == nil || e.Kind != Own && e.position() == 0 {
		return
	}
	r, side := collectives, rank
	switch e.Kind {
	case Send:
		r, side = route{rank, *e.Peer}, 0
	case Recv:
		r, side = route{*e.Peer, rank}, 1
	case Own:
		r, side = ownWork(rank), 0
	}
	e.channel = g.channel(r)
	p := &e.channel.parties[side]
	e.at = e.position()
	if e.Kind == Own {
		e.at = p.issued + 1
	}
	p.entries, p.issued = append(p.entries, e), max(p.issued, e.at)
}

func (g *group) channel(r route) *channel {
	if c := g.byRoute[r]; c != nil {
		return c
	}
	c := &channel{group: g, route: r}
	add := func(rank int, issued func(*view) uint64) {
		p := party{rank: rank, view: g.views[rank]}
		if p.view != nil {
			p.issued = issued(p.view)
		}
		c.parties = append(c.parties, p)
	}
	switch {
	case r == collectives:
		for rank := range g.views {
			add(rank, func(v *view) uint64 { return v.Collectives })
		}
	case r.pointToPoint():
		add(r.from, func(v *view) uint64 { return v.Sent[r.to] })
		add(r.to, func(v *view) uint64 { return v.Received[r.from] })
	default:
		add(r.from, func(*view) uint64 { return 0 })
	}
	g.byRoute[r], g.channels = c, append(g.channels, c)
	return c
}

// undumped returns the ranks that left no record of the group.
func (g *group) undumped() (ranks []int) {
	for rank, v := range g.views {
		if v == nil {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

func (g *group) sort() {
	slices.SortFunc(g.channels, func(a, b *channel) int { return cmp.Or(cmp.Compare(a.from, b.from), cmp.Compare(a.to, b.to)) })
	for _, c := range g.channels {
		for _, p := range c.parties {
			slices.SortStableFunc(p.entries, func(a, b *entry) int { return cmp.Compare(a.at, b.at) })
		}
	}
}

// from returns the entries at a position and after it.
func (p party) from(position uint64) []*entry {
	i, _ := slices.BinarySearchFunc(p.entries, position, func(e *entry, at uint64) int { return cmp.Compare(e.at, at) })
	return p.entries[i:]
}

// entry returns nil if the party never issued the operation, or its ring has lost it.
func (p party) entry(position uint64) *entry {
	if rest := p.from(position); len(rest) > 0 && rest[0].at == position {
		return rest[0]
	}
	return nil
}

// absent reports whether the party's dump shows that it never issued the operation.
func (p party) absent(position uint64) bool { return p.view != nil && p.issued < position }

func (e *entry) instance() instance { return instance{e.channel, e.at} }

// first returns the entry that was issued first, or nil if no ring has the operation.
func (in instance) first() (first *entry) {
	for _, p := range in.parties {
		if e := p.entry(in.position); e != nil && (first == nil || e.Issued.Before(first.Issued)) {
			first = e
		}
	}
	return first
}

// issued is when the first rank issued it, if that is known.
func (in instance) issued() (at time.Time) {
	if e := in.first(); e != nil {
		at = e.Issued
	}
	return at
}

// ranks returns those of the parties that pass a test, by their numbers in the group.
// The test gets the party's entry, which may be nil.
func (in instance) ranks(test func(party, *entry) bool) (ranks []int) {
	for _, p := range in.parties {
		if test(p, p.entry(in.position)) {
			ranks = append(ranks, p.rank)
		}
	}
	return ranks
}

func waiting(_ party, e *entry) bool { return e != nil && e.open }

// ended is also true of an operation that an overlapping dump leaves out, as it may leave out all that have finished.
func (in instance) ended(p party, e *entry) bool {
	if e != nil {
		return !e.open
	}
	return p.view != nil && p.view.history.latest.Overlapping && !p.absent(in.position)
}

func undumped(p party, _ *entry) bool { return p.view == nil }

// head returns the operation at which the channel is stuck, if it is.
func (c *channel) head() (instance, bool) {
	open := map[uint64]bool{}
	overlapping := false
	for _, p := range c.parties {
		for _, e := range p.entries {
			if e.open {
				open[e.at] = true
				overlapping = overlapping || e.overlapping()
			}
		}
	}
	if len(open) == 0 {
		return instance{}, false
	}
	positions := slices.Sorted(maps.Keys(open))
	if overlapping {
		return instance{c, positions[0]}, true
	}
	// An abort also fails work that was about to end. So pass over what all ranks
	// issued and some saw end, if there is anything behind it.
	for _, position := range positions {
		in := instance{c, position}
		ended := in.ranks(func(_ party, e *entry) bool { return e != nil && e.State == Finished })
		absent := in.ranks(func(p party, _ *entry) bool { return p.absent(position) })
		if len(ended) == 0 || len(absent) > 0 {
			return in, true
		}
	}
	return instance{c, positions[0]}, true
}
