package main

import (
	"fmt"
	"runtime"
	"slices"
	"time"
)

type closer interface{ close() error }

// candidate is something to time that is not open yet.
type candidate[T closer] struct {
	label string // The names of its benchmarks end with this.
	open  func() (T, error)
}

// runner is a candidate that is open, for one case.
type runner[T closer] struct {
	it      T
	label   string
	failed  bool
	repeats int // So many repeats make a sample. It is 0 before the first run.
	history history
}

// group is the runners that take turns in a case.
type group[T closer] struct {
	*session
	runners []*runner[T]
}

// with opens the candidates for which the benchmark, or one of the others, is chosen.
// It calls use with those that did open, and closes them.
func with[T closer](s *session, name string, candidates []candidate[T], use func(group[T]), others ...string) {
	g := group[T]{session: s}
	for _, e := range candidates {
		if !s.wants(e.label, name) && !s.wants(e.label, others...) {
			continue
		}
		if it, err := e.open(); s.note(name+"/"+e.label, err) {
			g.runners = append(g.runners, &runner[T]{it: it, label: e.label})
		}
	}
	if len(g.runners) == 0 {
		return
	}
	runtime.GC() // The garbage of earlier cases must not cost this one time.
	use(g)
	for _, r := range g.runners {
		s.note(name+"/"+r.label, r.it.close())
	}
}

// compare times a case that has one benchmark. The function run does the work n times.
func compare[T closer](s *session, name string, candidates []candidate[T], run func(it T, n int) (reading, error)) {
	with(s, name, candidates, func(g group[T]) { g.time(name, run) })
}

// only returns the runners for which one of the named benchmarks is chosen.
func (g group[T]) only(names ...string) group[T] {
	g.runners = slices.DeleteFunc(slices.Clone(g.runners), func(r *runner[T]) bool { return !g.wants(r.label, names...) })
	return g
}

// each calls do for each runner that has not failed. One that fails is out of the rest of the case.
func (g group[T]) each(name string, do func(*runner[T]) error) {
	for _, r := range g.runners {
		r.failed = r.failed || !g.note(name+"/"+r.label, do(r))
	}
}

// turns takes count samples of each runner, one from each in turn, so that a drift in the
// machine's speed falls on all alike. Another runner goes first in each round.
func (g group[T]) turns(name string, count int, take func(*runner[T]) (sample, error)) {
	for range count {
		g.each(name, func(r *runner[T]) error {
			got, err := take(r)
			if err == nil && g.wants(r.label, name) {
				g.print(name+"/"+r.label, got)
			}
			return err
		})
		g.rotate()
	}
}

// rotate lets the next runner go first.
func (g *group[T]) rotate() {
	first := min(1, len(g.runners))
	g.runners = slices.Concat(g.runners[first:], g.runners[:first])
}

// time takes turns at samples that have a time and no other metric.
func (g group[T]) time(name string, run func(it T, n int) (reading, error)) {
	g.turns(name, g.count, func(r *runner[T]) (sample, error) {
		got, err := r.paced(g.benchtime, run)
		return timing(got), err
	})
}

// mostRepeats is more than any real work could make in a sample.
const mostRepeats = 1 << 40

// paced returns a reading that took about the given time. The first run, which fills the
// cache, does not count, nor does one so short that starting and stopping would show.
func (r *runner[T]) paced(benchtime time.Duration, run func(it T, n int) (reading, error)) (reading, error) {
	for r.repeats < mostRepeats {
		n, cold := max(r.repeats, 1), r.repeats == 0
		got, err := run(r.it, n)
		if err != nil {
			return got, err
		}
		r.repeats = max(1, int(float64(n)*min(100, float64(benchtime)/float64(max(got.Elapsed, 1)))))
		if !cold && got.Elapsed >= benchtime/4 {
			return got, nil
		}
	}
	return reading{}, fmt.Errorf("no number of repeats takes %v", benchtime)
}
