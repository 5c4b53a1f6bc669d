package stress

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/segalloc/segalloc/alloc"
)

var (
	policies       = []alloc.Policy{alloc.Lean, alloc.Tight, alloc.Torch}
	pagingPolicies = []alloc.Policy{alloc.Lean, alloc.Tight}
)

// round is the life of one allocator on each device.
type round struct {
	*run
	number int
	ranks  []*rank
	actors uint64 // started so far

	// calm is read-held by a capture, and held while a group on a GPU is made, hangs or ends. NCCL
	// may then wait for the whole GPU, which breaks a capture; and making a graph waits for a hung kernel.
	calm sync.RWMutex
}

// play has the actors stop in two stages, since those that meddle need the workers to go on beside them.
func (r *run) play(a *actor, number int, length time.Duration) {
	a.begin("opening the allocators")
	g := &round{run: r, number: number}
	defer g.close(a)
	for index := range r.Devices {
		k, err := g.open(a, index)
		if k != nil {
			g.ranks = append(g.ranks, k)
		}
		if err != nil {
			a.unexpected(err)
			return
		}
	}
	r.witness.Faults.On.Store(r.Faults)

	meddling, stop := context.WithTimeout(r.halted, length)
	defer stop()
	working, rest := context.WithCancel(context.Background())
	defer rest()
	// A target keeps its pools whole. So every other round has none in its first half, and all its pools can turn to pages.
	lull, endLull := context.WithTimeout(meddling, length/2*time.Duration(number%2))
	defer endLull()
	afterLull := func(f func(context.Context, *actor)) func(*actor) {
		return func(a *actor) {
			a.await(lull.Done())
			a.begin("starting")
			f(meddling, a)
		}
	}
	meddlers := []*actor{g.start("the leader", afterLull(g.lead))}
	for _, k := range g.ranks {
		meddlers = append(meddlers,
			g.start(k.name+"'s janitor", func(a *actor) { k.tidy(meddling, a) }),
			g.start(k.name+"'s registrar", afterLull(k.register)))
	}
	var workers []*actor
	for i := range r.Goroutines {
		k := g.ranks[i%len(g.ranks)]
		workers = append(workers, g.start(fmt.Sprintf("%s's worker %d", k.name, i), func(a *actor) { k.work(working, a, i == k.index) }))
	}
	for _, m := range meddlers {
		a.await(m.ended)
	}
	rest()
	for _, w := range workers {
		a.await(w.ended)
	}
}

func (g *round) start(name string, f func(*actor)) *actor {
	g.actors++
	return g.run.start(name, uint64(g.number)<<32|g.actors, f)
}

func (g *round) close(a *actor) {
	g.witness.Faults.On.Store(false)
	for _, k := range g.ranks {
		k.close(a)
	}
	g.played.Add(1)
}
