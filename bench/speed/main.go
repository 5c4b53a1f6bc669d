// Speed times segalloc, and on a GPU its peers in the same run: PyTorch's allocator, with and
// without expandable segments, cuMemAllocAsync and cuMemAlloc. It prints Go's benchmark format,
// and its report command turns that into tables and a chart.
//
//	bench/torch/build.sh bin/speed-peer
//	go run ./bench/speed -peer bin/speed-peer bench/traces/*.pickle.gz > speed.txt
//	go run ./bench/speed report -chart speed.svg speed.txt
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
	"github.com/segalloc/segalloc/bench/speed/internal/report"
)

func main() { os.Exit(run(os.Args[1:], os.Stdout, os.Stderr)) }

// run returns the exit status.
func run(args []string, stdout, stderr io.Writer) int {
	if len(args) > 0 && args[0] == "report" {
		return runReport(args[1:], stdout, stderr)
	}
	s := &session{out: stdout, log: stderr, chosen: regexp.MustCompile("")}
	flags := newFlags(stderr)
	backend := flags.String("backend", string(segalloc.Auto), "auto, cuda, host or sim")
	program := flags.String("peer", "", "the `program` that bench/torch/build.sh builds; without it, only segalloc is timed")
	timeout := flags.Duration("timeout", 30*time.Second, "how long a peer may take to answer")
	profile := flags.String("cpuprofile", "", "write a CPU profile of this process to `file`")
	flags.IntVar(&s.count, "count", 9, "samples of each benchmark")
	flags.DurationVar(&s.benchtime, "benchtime", 30*time.Millisecond, "about how long one sample is")
	flags.IntVar(&s.live, "live", 1_000_000, "blocks that stay live round the churn")
	flags.IntVar(&s.segments, "segments", 10_000, "segments to seed a communicator with")
	flags.IntVar(&s.events, "history", 100_000, "events that a history keeps")
	flags.BoolVar(&s.verbose, "v", false, "list the statistics that differ from PyTorch's under the torch policy")
	flags.Func("run", "time only the benchmarks whose names match `regexp`, as in 'Pair.*=segalloc$'", func(pattern string) (err error) {
		s.chosen, err = regexp.Compile(pattern)
		return err
	})
	if err := flags.Parse(args); err != nil {
		return usageStatus(err)
	}
	if min(s.count, s.live, s.segments, s.events) < 1 || min(s.benchtime, *timeout) <= 0 {
		return fail(stderr, 2, errors.New("-count, -benchtime, -timeout, -live, -segments and -history must be positive"))
	}
	for _, path := range flags.Args() {
		if _, err := os.Stat(path); err != nil { // now, and not after all the other cases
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

func runReport(args []string, stdout, stderr io.Writer) int {
	flags := newFlags(stderr)
	chart := flags.String("chart", "", "also draw the results in an SVG `file`")
	if err := flags.Parse(args); err != nil {
		return usageStatus(err)
	}
	if flags.NArg() != 1 {
		flags.Usage()
		return 2
	}
	results, err := report.ReadFile(flags.Arg(0))
	if err == nil {
		_, err = io.WriteString(stdout, results.Markdown())
	}
	if err == nil && *chart != "" {
		var svg []byte
		if svg, err = results.Chart(); err == nil {
			err = os.WriteFile(*chart, svg, 0o666)
		}
	}
	return fail(stderr, 1, err)
}

func newFlags(stderr io.Writer) *flag.FlagSet {
	flags := flag.NewFlagSet("speed", flag.ContinueOnError)
	flags.SetOutput(stderr)
	flags.Usage = func() {
		_, _ = fmt.Fprintln(stderr, "usage: speed [flags] [TRACE...] > RESULTS\n       speed report [-chart FILE] RESULTS")
		flags.PrintDefaults()
	}
	return flags
}

func usageStatus(err error) int {
	if errors.Is(err, flag.ErrHelp) {
		return 0
	}
	return 2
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
