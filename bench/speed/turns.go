package main

import (
	"fmt"
	"runtime"
	"slices"
	"time"
)

type closer interface{ close() error }

// entrant is something to time that is not open yet.
type entrant[T closer] struct {
	label string // how the names of its benchmarks end
	open  func() (T, error)
}

// runner is an entrant that is open, for one case.
type runner[T closer] struct {
	it      T
	label   string
	failed  bool
	repeats int // how many make a sample; 0 before the first run
	history history
}

// field is the runners that take turns in a case.
type field[T closer] struct {
	*session
	runners []*runner[T]
}

// with opens the entrants for which the benchmark, or one of the others, is chosen.
// It calls use with those that did open, and closes them.
func with[T closer](s *session, name string, entrants []entrant[T], use func(field[T]), others ...string) {
	f := field[T]{session: s}
	for _, e := range entrants {
		if !s.wants(e.label, name) && !s.wants(e.label, others...) {
			continue
		}
		if it, err := e.open(); s.note(name+"/"+e.label, err) {
			f.runners = append(f.runners, &runner[T]{it: it, label: e.label})
		}
	}
	if len(f.runners) == 0 {
		return
	}
	runtime.GC() // of what earlier cases have left
	use(f)
	for _, r := range f.runners {
		s.note(name+"/"+r.label, r.it.close())
	}
}

// race is a case of one benchmark. run does the work n times.
func race[T closer](s *session, name string, entrants []entrant[T], run func(it T, n int) (reading, error)) {
	with(s, name, entrants, func(f field[T]) { f.time(name, run) })
}

// only returns the runners for which one of the named benchmarks is chosen.
func (f field[T]) only(names ...string) field[T] {
	f.runners = slices.DeleteFunc(slices.Clone(f.runners), func(r *runner[T]) bool { return !f.wants(r.label, names...) })
	return f
}

// each calls do for each runner that has not failed. One that fails is out of the rest of the case.
func (f field[T]) each(name string, do func(*runner[T]) error) {
	for _, r := range f.runners {
		r.failed = r.failed || !f.note(name+"/"+r.label, do(r))
	}
}

// turns takes count samples of each runner, one from each in turn, so that a drift in the
// machine's speed falls on all alike. Another runner goes first in each round.
func (f field[T]) turns(name string, count int, take func(*runner[T]) (sample, error)) {
	for round := 0; round < count && len(f.runners) > 0; round++ {
		f.each(name, func(r *runner[T]) error {
			got, err := take(r)
			if err == nil && f.wants(r.label, name) {
				f.print(name+"/"+r.label, got)
			}
			return err
		})
		f.runners = slices.Concat(f.runners[1:], f.runners[:1])
	}
}

// time is turns whose samples are a time alone.
func (f field[T]) time(name string, run func(it T, n int) (reading, error)) {
	f.turns(name, f.count, func(r *runner[T]) (sample, error) {
		got, err := r.paced(f.benchtime, run)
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
