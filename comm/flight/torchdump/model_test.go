package torchdump_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// op is a call of a simulated rank.
type op struct {
	group *simGroup
	name  string // a collective's; or "send" or "recv"
	peer  int    // in the job
	size  int
}

type simGroup struct {
	number  int
	kind    string
	members []int
}

// launch is one call, or a batch of transfers.
type launch struct {
	ops     []op
	batched bool
}

// model is a job of 16 ranks with tensor, data and pipeline parallelism, and a random program.
type model struct {
	groups   []*simGroup
	programs [16][]launch
	eager    bool // a send ends without its receive
}

func (m *model) addGroups(kind string, key func(rank int) int) (byRank [16]*simGroup) {
	byKey := map[int]*simGroup{}
	for rank := range byRank {
		g := byKey[key(rank)]
		if g == nil {
			g = &simGroup{number: len(m.groups), kind: kind}
			byKey[key(rank)] = g
			m.groups = append(m.groups, g)
		}
		g.members = append(g.members, rank)
		byRank[rank] = g
	}
	return byRank
}

func newModel(r *rand.Rand) *model {
	m := &model{eager: r.IntN(3) == 0}
	width := 2 << r.IntN(2) // of a tensor group
	stage := 4 << r.IntN(2) // the ranks of a pipeline stage
	world := m.addGroups("default_pg", func(int) int { return 0 })
	tensor := m.addGroups("tensor", func(rank int) int { return rank / width })
	data := m.addGroups("data", func(rank int) int { return rank/stage*stage + rank%width })
	pipeline := m.addGroups("pipeline", func(rank int) int { return rank % stage })
	batched := r.IntN(2) == 0
	collective := func(groups [16]*simGroup, name string) {
		size := 4 << r.IntN(3)
		for rank, g := range groups {
			m.programs[rank] = append(m.programs[rank], launch{ops: []op{{group: g, name: name, size: size}}})
		}
	}
	pass := func(step int) { // each stage receives, works, and sends
		size := 4 << r.IntN(3)
		transfer := func(name string, offset int) {
			for rank, g := range pipeline {
				if peer := rank + offset; peer >= 0 && peer < 16 {
					m.programs[rank] = append(m.programs[rank], launch{[]op{{g, name, peer, size}}, batched})
				}
			}
		}
		transfer("recv", -step)
		collective(tensor, "_all_gather_base")
		transfer("send", step)
	}
	exchange := func() { // with both neighbours, in one batch
		for rank, g := range pipeline {
			batch := launch{batched: true}
			for _, peer := range []int{rank - stage, rank + stage} {
				if peer >= 0 && peer < 16 {
					batch.ops = append(batch.ops, op{g, "send", peer, 8}, op{g, "recv", peer, 8})
				}
			}
			m.programs[rank] = append(m.programs[rank], batch)
		}
	}
	for _, groups := range [][16]*simGroup{world, tensor, data, pipeline} {
		collective(groups, "all_reduce")
	}
	for range 40 {
		switch choice := r.IntN(8); {
		case choice < 2:
			pass(stage)
		case choice < 4:
			pass(-stage)
		case choice == 4 && batched:
			exchange()
		case choice == 5:
			collective(data, "all_reduce")
		default:
			collective(tensor, "_reduce_scatter_base")
		}
	}
	collective(world, "all_reduce")
	return m
}

// run returns how many launches each rank finishes, if none runs more than its limit.
func (m *model) run(limits [16]int) (done [16]int) {
	type channel struct {
		group      *simGroup
		name       string
		rank, peer int
	}
	// before counts a rank's calls on a channel among its first n launches.
	before := func(c channel, n int) (count int) {
		for _, l := range m.programs[c.rank][:n] {
			for _, o := range l.ops {
				if o.group == c.group && (c.name == "" && !o.transfer() || o.name == c.name && o.peer == c.peer) {
					count++
				}
			}
		}
		return count
	}
	reached := func(c channel) int { return before(c, min(done[c.rank]+1, limits[c.rank])) }
	waits := func(rank int, o op) bool {
		if !o.transfer() {
			own := reached(channel{o.group, "", rank, 0})
			return slices.ContainsFunc(o.group.members, func(peer int) bool { return reached(channel{o.group, "", peer, 0}) < own })
		}
		other := map[string]string{"send": "recv", "recv": "send"}[o.name]
		return (o.name == "recv" || !m.eager) && reached(channel{o.group, other, o.peer, rank}) < reached(channel{o.group, o.name, rank, o.peer})
	}
	for moved := true; moved; {
		moved = false
		for rank, program := range m.programs {
			for done[rank] < limits[rank] && !slices.ContainsFunc(program[done[rank]].ops, func(o op) bool { return waits(rank, o) }) {
				done[rank]++
				moved = true
			}
		}
	}
	return done
}

func (o op) transfer() bool { return o.name == "send" || o.name == "recv" }

// dump records a rank as ProcessGroupNCCL does.
func (m *model) dump(rank, issued, finished int) *dump {
	d := &dump{}
	for _, g := range m.groups {
		if slices.Contains(g.members, rank) {
			d.addGroup(fmt.Sprint(g.number), g.kind, g.members...)
		}
	}
	for i, l := range m.programs[rank][:issued] {
		state := scheduled
		if i < finished {
			state = completed
		}
		var titles []string
		g := l.ops[0].group
		for _, o := range l.ops {
			title := o.name
			if o.transfer() {
				arrow := map[string]string{"send": "->", "recv": "<-"}[o.name]
				title += fmt.Sprint(" ", slices.Index(g.members, rank), arrow, slices.Index(g.members, o.peer))
			}
			titles = append(titles, title)
		}
		if l.batched {
			d.batch(fmt.Sprint(g.number), state, l.ops[0].size, titles...)
		} else {
			d.call(fmt.Sprint(g.number), state, l.ops[0].size, titles[0])
		}
	}
	return d
}

// One rank of a random job stops, is killed, or loses its GPU. The others' hosts run on for a while.
func TestAPlantedFaultIsNamedInEveryForm(t *testing.T) {
	forms := map[string]func(*dump){
		"whole":      func(*dump) {},
		"wrapped":    func(d *dump) { d.keepLast(40) },
		"onlyActive": (*dump).keepActive,
		"overrun":    func(d *dump) { d.keepLast(3) },
	}
	seeds := []uint64{77, 107} // With these, overrun rings show waits and a mismatch that are not there.
	for seed := range uint64(30) {
		seeds = append(seeds, seed)
	}
	for _, seed := range seeds {
		r := rand.New(rand.NewPCG(seed, 0))
		m := newModel(r)
		culprit := r.IntN(16)
		fault := []string{"none", "stopped", "stopped", "killed", "lost its GPU"}[seed%5]
		var limits [16]int
		for rank, program := range m.programs {
			limits[rank] = len(program)
		}
		want := []int{}
		if fault != "none" {
			limits[culprit] = 12 + r.IntN(limits[culprit]-20)
			want = []int{culprit}
		}
		done := m.run(limits)
		ahead := r.IntN(6)
		for form, cut := range forms {
			var dumps []*dump
			for rank := range 16 {
				issued, finished := min(done[rank]+1+ahead, limits[rank]), done[rank]
				if rank == culprit && fault == "lost its GPU" {
					// After an error, the recorder cannot ask about what had finished since the watchdog last looked.
					finished -= 1 + int(seed%7)
					for !slices.ContainsFunc(m.programs[rank][finished:done[rank]], func(l launch) bool { return !l.ops[0].transfer() }) {
						finished--
					}
				}
				d := m.dump(rank, issued, finished)
				cut(d)
				if rank == culprit && fault == "killed" {
					d = nil
				}
				dumps = append(dumps, d)
			}
			report := analyze(t, dumps...)
			if form == "overrun" { // The first stuck calls are lost, so the answer may be wrong, but then it must say that it is unsure.
				for _, f := range report.Findings {
					sure := !slices.ContainsFunc(f.Doubts, func(doubt string) bool { return !strings.Contains(doubt, "not recorded") })
					if sure && !f.Consequence {
						require.Equal(t, want, f.Suspects, "seed %d: rank %d %s\n%v", seed, culprit, fault, report)
					}
				}
				continue
			}
			require.Equal(t, want, suspects(report), "seed %d, %s: rank %d %s\n%v", seed, form, culprit, fault, report)
		}
	}
}
