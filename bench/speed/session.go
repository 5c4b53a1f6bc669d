package main

import (
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"time"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

// session is one run: its settings, its peers, and what has become of it.
type session struct {
	backend   segalloc.Backend
	count     int           // Each benchmark has so many samples.
	benchtime time.Duration // One sample takes about this long.
	chosen    *regexp.Regexp
	traces    []string
	live      int // So many blocks stay live around the churned ones.
	segments  int // A communicator is seeded with so many segments.
	events    int // A history keeps so many events.
	verbose   bool
	out, log  io.Writer

	dev      device.Device // It stays open throughout, so that a GPU's context is made once.
	peers    []*peer
	samples  int
	failures int
}

func label(allocator string) string { return "allocator=" + allocator }

// candidates returns those of the named allocators that the run has.
func (s *session) candidates(names ...string) (all []candidate[contender]) {
	for _, name := range names {
		policy, isOurs := map[string]alloc.Policy{lean: alloc.Lean, torchLike: alloc.Torch}[name]
		if isOurs {
			all = append(all, candidate[contender]{label(name), func() (contender, error) { return openOurs(s.backend, alloc.WithPolicy(policy)) }})
		} else if i := slices.IndexFunc(s.peers, func(p *peer) bool { return p.name == name }); i >= 0 {
			all = append(all, candidate[contender]{label(name), s.peers[i].open})
		}
	}
	return all
}

// wants reports whether one of the named benchmarks is chosen for a label.
func (s *session) wants(label string, names ...string) bool {
	return slices.ContainsFunc(names, func(name string) bool { return s.chosen.MatchString(name + "/" + label) })
}

// note reports err, if there is one, and returns whether there is none.
func (s *session) note(what string, err error) bool {
	if err != nil && !errors.Is(err, errLeftOut) {
		s.failures++
		_, _ = fmt.Fprintf(s.log, "speed: %s: %v\n", what, err)
	}
	return err == nil
}

// run times every case that is chosen, whatever becomes of the others.
func (s *session) run() error {
	m, err := openOurs(s.backend)
	if err != nil {
		return err
	}
	if m.Fallback != nil {
		_, _ = fmt.Fprintln(s.log, "speed: using host memory:", m.Fallback)
	}
	s.dev = m.Device()
	s.backend = segalloc.Backend(s.dev.Info().Backend)
	s.printConfig(s.startPeers())
	for _, cases := range []struct {
		name string
		run  func()
	}{
		{"pairs", s.pairCases}, {"recording", s.recordingCases}, {"communicators", s.attachedCases},
		{"churn", s.churnCases}, {"seeding", s.seedingCases}, {"replays", s.replayCases},
	} {
		start, before := time.Now(), s.samples
		if cases.run(); s.samples > before {
			_, _ = fmt.Fprintf(s.log, "speed: %s took %.1f s\n", cases.name, time.Since(start).Seconds())
		}
	}
	for _, p := range s.peers {
		p.stop()
	}
	switch s.note("closing", m.close()); {
	case s.failures > 0:
		return fmt.Errorf("failures: %d; the other results stand", s.failures)
	case s.samples == 0:
		return fmt.Errorf("no benchmark matches %q", s.chosen)
	}
	return nil
}

// startPeers returns the versions that they report.
func (s *session) startPeers() (versions map[string]string) {
	for _, p := range s.peers {
		if _, err := p.open(); s.note(p.name, err) {
			if a, err := p.ask("versions"); s.note(p.name, err) {
				versions = a.Versions
			}
		}
	}
	return versions
}
