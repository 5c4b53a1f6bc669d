// Speed times segalloc, and on a GPU its peers in the same run: PyTorch's allocator, with and
// without expandable segments, cuMemAllocAsync and cuMemAlloc. It prints Go's benchmark format.
//
//	bench/torch/build.sh bin/speed-peer
//	go run ./bench/speed -peer bin/speed-peer bench/traces/*.pickle.gz > speed.txt
//
// docs/speed.md describes the cases and the method.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"regexp"
	"runtime/pprof"
	"time"

	"github.com/segalloc/segalloc"
)

func main() { os.Exit(run(os.Args[1:], os.Stdout, os.Stderr)) }

// run returns the exit status.
func run(args []string, stdout, stderr io.Writer) int {
	s := &session{out: stdout, log: stderr, chosen: regexp.MustCompile("")}
	flags := flag.NewFlagSet("speed", flag.ContinueOnError)
	flags.SetOutput(stderr)
	flags.Usage = func() {
		_, _ = fmt.Fprintln(stderr, "usage: speed [flags] [TRACE...]")
		flags.PrintDefaults()
	}
	backend := flags.String("backend", string(segalloc.Auto), "auto, cuda, host or sim")
	program := flags.String("peer", "", "the `program` that bench/torch/build.sh builds; without it, only segalloc is timed")
	timeout := flags.Duration("timeout", 30*time.Second, "how long a peer may take to answer")
	profile := flags.String("cpuprofile", "", "write a CPU profile of this process to `file`")
	flags.IntVar(&s.count, "count", 9, "samples of each benchmark")
	flags.DurationVar(&s.benchtime, "benchtime", 30*time.Millisecond, "about how long one sample is")
	flags.BoolVar(&s.verbose, "v", false, "list the statistics that differ from PyTorch's under the torch policy")
	flags.Func("run", "time only the benchmarks whose names match `regexp`, as in 'Pair.*=segalloc$'", func(pattern string) (err error) {
		s.chosen, err = regexp.Compile(pattern)
		return err
	})
	if err := flags.Parse(args); errors.Is(err, flag.ErrHelp) {
		return 0
	} else if err != nil {
		return 2
	}
	if s.count < 1 || s.benchtime <= 0 || *timeout <= 0 {
		_, _ = fmt.Fprintln(stderr, "speed: -count, -benchtime and -timeout must be positive")
		return 2
	}
	s.backend, s.traces = segalloc.Backend(*backend), flags.Args()
	if *program != "" {
		for _, name := range []string{pytorch, expandable, driverPool, driverRaw} {
			s.peers = append(s.peers, &peer{program: *program, name: name, timeout: *timeout, stderr: stderr})
		}
	}
	if err := profiled(*profile, s.run); err != nil {
		_, _ = fmt.Fprintln(stderr, "speed:", err)
		return 1
	}
	return 0
}

func profiled(path string, work func() error) error {
	if path == "" {
		return work()
	}
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	if err = pprof.StartCPUProfile(f); err == nil {
		err = work()
		pprof.StopCPUProfile()
	}
	return errors.Join(err, f.Close())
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
	for _, group := range []struct {
		name string
		run  func()
	}{
		{"pairs", s.pairCases}, {"replays", s.replayCases},
	} {
		start, before := time.Now(), s.samples
		if group.run(); s.samples > before {
			_, _ = fmt.Fprintf(s.log, "speed: %s took %.1f s\n", group.name, time.Since(start).Seconds())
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
