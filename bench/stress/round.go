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

	// captureMu is read-held by a capture, and held while a group on a GPU is made, hangs or ends. NCCL
	// may then wait for the whole GPU, which breaks a capture; and making a graph waits for a hung kernel.
	captureMu sync.RWMutex
}

// runRound has the actors stop in two stages, since maintenance and the drivers need the workers to go on beside them.
func (r *run) runRound(a *actor, number int, length time.Duration) {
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
	r.monitor.Faults.On.Store(r.Faults)

	disturbing, stop := context.WithTimeout(r.halted, length)
	defer stop()
	working, stopWorkers := context.WithCancel(context.Background())
	defer stopWorkers()
	// A target keeps its pools whole. So every other round has none in its first half, and all its pools can turn to pages.
	noTargets, cancelNoTargets := context.WithTimeout(disturbing, length/2*time.Duration(number%2))
	defer cancelNoTargets()
	withTargets := func(f func(context.Context, *actor)) func(*actor) {
		return func(a *actor) {
			a.await(noTargets.Done())
			a.begin("starting")
			f(disturbing, a)
		}
	}
	disturbers := []*actor{g.start("the group driver", withTargets(g.driveGroups))}
	for _, k := range g.ranks {
		disturbers = append(disturbers,
			g.start(k.name+"'s maintenance", func(a *actor) { k.maintain(disturbing, a) }),
			g.start(k.name+"'s target driver", withTargets(k.register)))
	}
	var workers []*actor
	for i := range r.Goroutines {
		k := g.ranks[i%len(g.ranks)]
		workers = append(workers, g.start(fmt.Sprintf("%s's worker %d", k.name, i), func(a *actor) { k.work(working, a, i == k.index) }))
	}
	for _, m := range disturbers {
		a.await(m.ended)
	}
	stopWorkers()
	for _, w := range workers {
		a.await(w.ended)
	}
}

func (g *round) start(name string, f func(*actor)) *actor {
	g.actors++
	return g.run.start(name, uint64(g.number)<<32|g.actors, f)
}

func (g *round) close(a *actor) {
	g.monitor.Faults.On.Store(false)
	for _, k := range g.ranks {
		k.close(a)
	}
	g.roundsRun.Add(1)
}
