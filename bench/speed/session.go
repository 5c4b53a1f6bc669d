package main

import (
	"errors"
	"fmt"
	"io"
	"regexp"
	"runtime"
	"slices"
	"time"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

// session is one run: its settings, its peers, and the way in which contenders take turns.
type session struct {
	backend   segalloc.Backend
	count     int           // samples of each benchmark
	benchtime time.Duration // about how long one sample is
	chosen    *regexp.Regexp
	traces    []string
	verbose   bool
	out, log  io.Writer

	dev      device.Device // open throughout, so that a GPU's context is made once
	peers    []*peer
	samples  int
	failures int
}

// runner is a contender in one case.
type runner struct {
	contender
	label  string
	failed bool
	n      int // how many repeats make a sample; 0 before the first
}

func label(allocator string) string { return "allocator=" + allocator }

// entrants returns those of the named allocators that the run has.
func (s *session) entrants(names ...string) (all []entrant) {
	for _, name := range names {
		policy, isOurs := map[string]alloc.Policy{lean: alloc.Lean, torchLike: alloc.Torch}[name]
		if isOurs {
			all = append(all, entrant{label(name), func() (contender, error) { return openOurs(s.backend, alloc.WithPolicy(policy)) }})
		} else if i := slices.IndexFunc(s.peers, func(p *peer) bool { return p.name == name }); i >= 0 {
			all = append(all, entrant{label(name), s.peers[i].open})
		}
	}
	return all
}

// wants reports whether one of the named benchmarks is chosen for a label.
func (s *session) wants(label string, names ...string) bool {
	return slices.ContainsFunc(names, func(name string) bool { return s.chosen.MatchString(name + "/" + label) })
}

// wanted returns the entrants for which one of the named benchmarks is chosen.
func (s *session) wanted(entrants []entrant, names ...string) []entrant {
	return slices.DeleteFunc(slices.Clone(entrants), func(e entrant) bool { return !s.wants(e.label, names...) })
}

// among returns the runners for which one of the named benchmarks is chosen.
func (s *session) among(field []*runner, names ...string) []*runner {
	return slices.DeleteFunc(slices.Clone(field), func(r *runner) bool { return !s.wants(r.label, names...) })
}

// note reports err, if there is one, and returns whether there is none.
func (s *session) note(what string, err error) bool {
	if err != nil && !errors.Is(err, errLeftOut) {
		s.failures++
		_, _ = fmt.Fprintf(s.log, "speed: %s: %v\n", what, err)
	}
	return err == nil
}

// with opens the entrants, calls use with those that did open, and closes them.
func (s *session) with(name string, entrants []entrant, use func(field []*runner)) {
	var field []*runner
	for _, e := range entrants {
		if c, err := e.open(); s.note(name+"/"+e.label, err) {
			field = append(field, &runner{contender: c, label: e.label})
		}
	}
	if len(field) == 0 {
		return
	}
	runtime.GC() // of what earlier cases have left
	use(field)
	for _, r := range field {
		s.note(name+"/"+r.label, r.close())
	}
}

// each calls do for each runner that has not failed. One that fails is out of the rest of the case.
func (s *session) each(name string, field []*runner, do func(*runner) error) {
	for _, r := range field {
		r.failed = r.failed || !s.note(name+"/"+r.label, do(r))
	}
}

// turns takes count samples of each runner, one from each in turn, so that a drift in the
// machine's speed falls on all alike. Another runner goes first in each round.
func (s *session) turns(name string, field []*runner, count int, take func(*runner) (sample, error)) {
	for round := range count {
		first := round % max(len(field), 1)
		s.each(name, slices.Concat(field[first:], field[:first]), func(r *runner) error {
			got, err := take(r)
			if err == nil && s.wants(r.label, name) {
				s.print(name+"/"+r.label, got)
			}
			return err
		})
	}
}

// race times one benchmark. run does the work n times.
func (s *session) race(name string, entrants []entrant, run func(c contender, n int) (reading, error)) {
	s.with(name, s.wanted(entrants, name), func(field []*runner) {
		s.turns(name, field, s.count, func(r *runner) (sample, error) {
			got, err := s.paced(r, run)
			return timing(got), err
		})
	})
}

// paced returns a reading of about the benchtime. The first run, which fills the cache,
// does not count, nor does one so short that starting and stopping would show.
func (s *session) paced(r *runner, run func(c contender, n int) (reading, error)) (reading, error) {
	for {
		n, cold := max(r.n, 1), r.n == 0
		got, err := run(r.contender, n)
		if err != nil {
			return got, err
		}
		r.n = max(1, int(float64(n)*min(100, float64(s.benchtime)/float64(max(got.Elapsed, 1)))))
		if !cold && got.Elapsed >= s.benchtime/4 {
			return got, nil
		}
	}
}
