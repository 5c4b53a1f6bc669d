package flight

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/internal/textfmt"
)

// waits is the wait-for graph of the operations that hung on some rank. An operation
// leads to the step before it on each of its ranks, and a step to its operations.
// Steps are nodes so that two batches need the sum of their sizes in edges, not the product.
type waits struct {
	graph
	nodes  map[instance]int
	ops    []instance // by node; the steps' nodes come after
	queues []*queue   // by node, less len(ops)
}

func newWaits(histories []*history) *waits {
	w := &waits{nodes: map[instance]int{}}
	for _, h := range histories {
		for i := range h.entries {
			if e := &h.entries[i]; e.hung && e.channel != nil {
				if _, ok := w.nodes[e.instance()]; !ok {
					w.nodes[e.instance()], w.ops = w.add(), append(w.ops, e.instance())
				}
			}
		}
	}
	type step struct {
		number       uint64
		node, before int // before is -1 in the first
	}
	last := map[*queue]step{}
	for _, h := range histories {
		for i := range h.entries {
			e := &h.entries[i]
			n, ok := w.nodes[e.instance()]
			// A small send ends without its receive, and then holds nothing up.
			if !ok || e.State == Captured || !e.hung && (e.pointToPoint() || e.overlapping()) {
				continue
			}
			s, begun := last[e.view.queue]
			if begun && s.number != e.Step && e.overlapping() {
				w.graph[n] = append(w.graph[n], s.node) // it is known to wait only for the first step
				continue
			}
			if !begun || s.number != e.Step {
				if !begun {
					s.node = -1
				}
				s = step{number: e.Step, node: w.add(), before: s.node}
				last[e.view.queue], w.queues = s, append(w.queues, e.view.queue)
			}
			w.graph[s.node] = append(w.graph[s.node], n)
			if s.before >= 0 {
				w.graph[n] = append(w.graph[n], s.before)
			}
		}
	}
	// A rank that has not issued an operation would issue it behind all that it has.
	for n, in := range w.ops {
		issued := in.issued()
		for _, p := range in.parties {
			if p.absent(in.position) && p.view.holder(in.channel, nil, issued) != nil {
				if s, ok := last[p.view.queue]; ok {
					w.graph[n] = append(w.graph[n], s.node)
				}
			}
		}
	}
	return w
}

// cycles returns a finding for each strongly connected component that a channel's head is in, under all the heads in it.
func cycles(histories []*history, heads []instance) map[*channel]*finding {
	w := newWaits(histories)
	component := w.components()
	heads = slices.Clone(heads)
	slices.SortStableFunc(heads, func(a, b instance) int { return a.issued().Compare(b.issued()) })
	byComponent, byChannel := map[int]*finding{}, map[*channel]*finding{}
	for _, in := range heads {
		n := w.nodes[in]
		f, tried := byComponent[component[n]]
		if !tried {
			f = deadlock(w.links(w.cycle(n, component)))
			byComponent[component[n]] = f
		}
		if f != nil {
			byChannel[in.channel] = f
		}
	}
	return byChannel
}

// link says that on some ranks one operation waits for another.
type link struct {
	later, earlier instance
	ranks          []int  // in later's group
	first          string // the kind of their part in earlier
	site           string // where one of them issued that part
	absent         bool   // none of them has issued later
}

// links turns a cycle's nodes, an operation and a step by turns, into one link for each run along a queue.
func (w *waits) links(cycle []int) (links []link) {
	queueAfter := func(i int) *queue { return w.queues[cycle[(i+1+len(cycle))%len(cycle)]-len(w.ops)] }
	var turns []instance
	for i := 0; i < len(cycle); i += 2 {
		// A rank's send to itself has both its ends on one queue.
		if in := w.ops[cycle[i]]; queueAfter(i) != queueAfter(i-2) || in.pointToPoint() && in.from == in.to {
			turns = append(turns, in)
		}
	}
	for i, later := range turns {
		links = append(links, newLink(later, turns[(i+1)%len(turns)]))
	}
	return links
}

func newLink(later, earlier instance) link {
	before := map[*queue]*entry{}
	for _, p := range earlier.parties {
		if e := p.entry(earlier.position); e != nil && (before[p.view.queue] == nil || e.Step < before[p.view.queue].Step) {
			before[p.view.queue] = e
		}
	}
	l := link{later: later, earlier: earlier, absent: true}
	for _, p := range later.parties {
		if p.view == nil || before[p.view.queue] == nil {
			continue
		}
		first, e := before[p.view.queue], p.entry(later.position)
		if queued := e != nil && first.Step < e.Step; queued || p.absent(later.position) {
			l.ranks, l.first, l.absent = append(l.ranks, p.rank), first.Kind, l.absent && !queued
			l.site = first.Site
		}
	}
	return l
}

// suspicion is lower for the link that is likelier to be the mistake: one of fewer
// ranks, or else one whose ranks went on without the operation.
func (l link) suspicion() int {
	if l.absent {
		return 2 * len(l.ranks)
	}
	return 2*len(l.ranks) + 1
}

// deadlock describes a cycle. It returns nil if there are no links.
func deadlock(links []link) *finding {
	if len(links) == 0 {
		return nil
	}
	least := slices.MinFunc(links, func(a, b link) int { return cmp.Compare(a.suspicion(), b.suspicion()) })
	groups, firsts := map[string]bool{}, map[string]bool{}
	var suspects, unseen []int
	for _, l := range links {
		unseen = append(unseen, l.later.group.inJob(l.later.unseen())...)
	}
	unseen = sortedSet(unseen)
	for _, l := range links {
		groups[l.later.group.String()], firsts[l.first] = true, true
		// The ranks that are not seen could all be on the smallest link, and make it no smaller than this one.
		if l.suspicion() == least.suspicion() || len(unseen) > 0 && len(l.ranks) <= len(least.ranks)+len(unseen) {
			suspects = append(suspects, l.later.group.inJob(l.ranks)...)
		}
	}
	where := strings.Join(abridged(slices.Sorted(maps.Keys(groups))), " and ")
	var f *finding
	switch in := least.later; {
	case len(firsts) == 1 && firsts[Send]:
		f = in.finding(Crossed, nil, "in %s, each rank sends first and waits for a receive; reorder them, or batch them", where)
	case len(firsts) == 1 && firsts[Recv]:
		f = in.finding(Crossed, nil, "in %s, each rank receives first and waits for a send; reorder them, or batch them", where)
	default:
		f = in.finding(Order, nil, "ranks issued the operations of %s in different orders, and wait for each other", where)
	}
	f.Suspects = sortedSet(suspects)
	if len(unseen) > 0 {
		f.doubt("The dumps do not show the order in which %s issued them.", textfmt.Ranks(unseen))
	}
	for _, l := range links {
		f.involved = append(f.involved, l.later)
		if who := l.later.group.ranks(l.ranks...); l.absent {
			f.detail("%s issued %v%s, and not yet %v", who, l.earlier, at(l.site), l.later)
		} else {
			f.detail("%s issued %v%s before %v", who, l.earlier, at(l.site), l.later)
		}
	}
	f.Details = abridged(f.Details)
	if f.Kind == Order && least.absent {
		f.detail("A skipped call looks the same.")
	}
	return f
}
