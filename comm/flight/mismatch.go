package flight

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/device"
)

// call is what the ranks of an operation must agree on.
type call struct {
	kind, dataType, reduction, pairs string
	bytes, received                  device.Size
	root                             int // -1 if it has none
	unregistered                     bool
}

func (op *Op) call() call {
	if op.pointToPoint() {
		return call{bytes: op.Bytes, root: -1}
	}
	c := call{op.Kind, op.Type, op.Reduction, op.Pairs, op.Bytes, op.Received, -1, op.Unregistered}
	if op.Peer != nil {
		c.root = *op.Peer
	}
	return c
}

// firstMismatch returns the first operation of which two rings have different records.
func (c *channel) firstMismatch() (instance, bool) {
	seen := map[uint64]call{}
	var first uint64
	for _, p := range c.parties {
		for _, e := range p.entries {
			if first != 0 && e.at >= first {
				break
			}
			if other, ok := seen[e.at]; !ok {
				seen[e.at] = e.call()
			} else if other != e.call() {
				first = e.at
			}
		}
	}
	return instance{c, first}, first != 0
}

// side is the parties that made the same call.
type side struct {
	call    call
	parties []party
}

func (s side) ranks() (ranks []int) {
	for _, p := range s.parties {
		ranks = append(ranks, p.rank)
	}
	return ranks
}

// furthest returns the party that issued the most.
func (s side) furthest() party {
	return slices.MaxFunc(s.parties, func(a, b party) int { return cmp.Compare(a.issued, b.issued) })
}

// sides returns the largest first.
func (in instance) sides() (sides []side) {
	index := map[call]int{}
	for _, p := range in.parties {
		if e := p.entry(in.position); e != nil {
			i, ok := index[e.call()]
			if !ok {
				i, index[e.call()] = len(sides), len(sides)
				sides = append(sides, side{call: e.call()})
			}
			sides[i].parties = append(sides[i].parties, p)
		}
	}
	slices.SortStableFunc(sides, func(a, b side) int { return len(b.parties) - len(a.parties) })
	return sides
}

// follows reports whether, from a position on, each of p's calls is the one that other made shift places later.
func (p party) follows(other party, position, shift uint64) bool {
	return !slices.ContainsFunc(p.from(position), func(e *entry) bool {
		theirs := other.entry(e.at + shift)
		return theirs != nil && theirs.call() != e.call()
	})
}

// skips reports whether s seems to have left out the call that other made at a position.
func (s side) skips(other side, position uint64) bool {
	p, q := s.furthest(), other.furthest()
	if q.entry(position+1) == nil || !p.follows(q, position, 1) {
		return false
	}
	// Where identical calls come next, one wrong call fits as well, unless s is short.
	return p.issued < q.issued || !p.follows(q, position+1, 0)
}

// mismatch returns nil if the ranks agree on the operation.
func (in instance) mismatch() *finding {
	sides := in.sides()
	if len(sides) < 2 {
		return nil
	}
	g := in.group
	if in.pointToPoint() {
		f := in.finding(Mismatch, []int{in.from, in.to}, "the ends of %v disagree: %s sends %s, and %s expects %s",
			in, g.ranks(in.from), exactly(sides[0].call.bytes), g.ranks(in.to), exactly(sides[1].call.bytes))
		in.listSites(f)
		// If a ring has lost the first stuck transfer, the two that were compared may not be a pair.
		f.weak = slices.ContainsFunc(in.parties, func(p party) bool { return p.view.history.latest.Incomplete && p.view.history.mayHaveLostAWait() })
		return f
	}
	f := in.blame(sides)
	for _, s := range sides {
		f.detail("%s: %s", g.ranks(s.ranks()...), g.describe(s.call))
	}
	f.Details = abridged(f.Details)
	in.listSites(f)
	if len(in.ranks(waiting)) == 0 {
		f.detail("It is not waiting on any rank, but its results cannot be trusted.")
		f.weak = !f.Skipped
	}
	if before := (instance{in.channel, in.position - 1}); before.position > 0 {
		if lost := before.ranks(func(p party, e *entry) bool { return e == nil && p.entry(in.position) != nil }); len(lost) > 0 {
			f.doubt("The ring of %s has lost the collectives before it, so the disagreement may be older.", g.ranks(lost...))
		}
	}
	return f
}

// blame picks the suspects among two or more sides of a collective.
func (in instance) blame(sides []side) *finding {
	g, most, rest := in.group, sides[0], sides[1]
	tie := len(most.parties) == len(rest.parties)
	where := fmt.Sprintf("ranks disagree on collective #%d of %v", in.position, g)
	if unseen := in.unseen(); len(unseen) > 0 && len(unseen) >= len(most.parties)-len(rest.parties) {
		// A call that one side skipped looks the same as one that the other side added, so only a majority can tell.
		f := in.finding(Mismatch, in.ranks(func(_ party, e *entry) bool { return e != nil }), "%s", where)
		f.Skipped = len(sides) == 2 && (rest.skips(most, in.position) || most.skips(rest, in.position))
		if f.Skipped {
			f.Message += ": one side skipped a call, or the other issued an extra one"
		}
		f.doubt("The dumps lack the call of %s, so either side may be the minority.", g.ranks(unseen...))
		return f
	}
	if len(sides) == 2 {
		if tie && most.furthest().issued < rest.furthest().issued {
			most, rest = rest, most
		}
		skipped, added := rest.skips(most, in.position), most.skips(rest, in.position)
		if tie && added && !skipped {
			most, rest, skipped, added = rest, most, true, false
		}
		// Calls that alternate fit either way round, and then only the counts can tell.
		undecided := skipped && added && tie && most.furthest().issued == rest.furthest().issued
		switch {
		case skipped && !undecided:
			f := in.finding(Mismatch, rest.ranks(), "%s: %s skipped the %s, and issued the next call in its place", where, g.ranks(rest.ranks()...), most.call.kind)
			f.Skipped = true
			return f
		case added && !tie:
			return in.finding(Mismatch, rest.ranks(), "%s: %s issued an extra %s", where, g.ranks(rest.ranks()...), rest.call.kind)
		}
	}
	var suspects []int
	for _, s := range sides[1:] {
		suspects = append(suspects, s.ranks()...)
	}
	hint := ""
	if most.call.kind != rest.call.kind {
		hint = "; a call may have been skipped"
	}
	if tie {
		return in.finding(Mismatch, append(suspects, sides[0].ranks()...), "%s, and no side is the larger%s", where, hint)
	}
	return in.finding(Mismatch, suspects, "%s: the minority is %s%s", where, g.ranks(suspects...), hint)
}
