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

const usage = `usage: speed [flags] [TRACE...] > SAMPLES

Speed times the allocator and prints the samples in Go's benchmark format.
"bench/speed/tables.sh SAMPLES" makes tables of them, and "go doc ./bench/speed"
describes the cases and the method.

`

func main() { os.Exit(run(os.Args[1:], os.Stdout, os.Stderr)) }

// run returns the exit status.
func run(args []string, stdout, stderr io.Writer) int {
	s := &session{out: stdout, log: stderr, chosen: regexp.MustCompile("")}
	flags := flag.NewFlagSet("speed", flag.ContinueOnError)
	flags.SetOutput(stderr)
	flags.Usage = func() {
		_, _ = fmt.Fprint(stderr, usage)
		flags.PrintDefaults()
	}
	backend := flags.String("backend", string(segalloc.Auto), "auto, cuda, host or sim")
	program := flags.String("peer", "", "the `program` that bench/torch/build.sh builds; without it, only segalloc is timed")
	timeout := flags.Duration("timeout", 30*time.Second, "how long a peer may take to answer")
	profile := flags.String("cpuprofile", "", "write a CPU profile of this process to `file`")
	flags.IntVar(&s.count, "count", 9, "samples of each benchmark")
	flags.DurationVar(&s.benchtime, "benchtime", 30*time.Millisecond, "about how long one sample is")
	flags.IntVar(&s.live, "live", 1_000_000, "blocks that stay live around the churned ones")
	flags.IntVar(&s.segments, "segments", 10_000, "segments to seed a communicator with")
	flags.IntVar(&s.events, "history", 100_000, "events that a history keeps")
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
	if min(s.count, s.live, s.segments, s.events) < 1 || min(s.benchtime, *timeout) <= 0 {
		return fail(stderr, 2, errors.New("-count, -benchtime, -timeout, -live, -segments and -history must be positive"))
	}
	for _, path := range flags.Args() {
		if _, err := os.Stat(path); err != nil { // A missing trace would otherwise show only after all the other cases.
			return fail(stderr, 2, err)
		}
	}
	s.backend, s.traces = segalloc.Backend(*backend), flags.Args()
	if *program != "" {
		for _, name := range []string{pytorch, expandable, driverPool, driverRaw} {
			s.peers = append(s.peers, &peer{program: *program, name: name, timeout: *timeout, stderr: stderr})
		}
	}
	return fail(stderr, 1, profiled(*profile, s.run))
}

// fail prints err and returns status, or returns 0 if err is nil.
func fail(stderr io.Writer, status int, err error) int {
	if err == nil {
		return 0
	}
	_, _ = fmt.Fprintln(stderr, "speed:", err)
	return status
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
