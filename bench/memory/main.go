// Memory replays workloads on the simulated device, and prints a Markdown table of what each policy
// reserves and how often it maps. It takes seconds, so it is the harness for trying out a policy.
//
//	go run ./bench/memory bench/traces/*.gz
package main

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/segalloc/segalloc/bench/replay"
)

var (
	passes = flag.Int("passes", 10, "how often each workload is replayed on one allocator")
	limits = flag.Bool("limits", false, fmt.Sprintf("also find the smallest limits; %d%% means more than %d%%", highestLimit+1, highestLimit))
)

func run(files []string) error {
	t := table{out: os.Stdout}
	for _, file := range files {
		w, err := replay.ReadFile(file, replay.BusiestDevice)
		if err != nil {
			return err
		}
		if w.PeakRequested == 0 {
			return fmt.Errorf("%s allocates nothing", file)
		}
		row, err := measure(w)
		if err != nil {
			return fmt.Errorf("%s: %w", file, err)
		}
		name, _, _ := strings.Cut(filepath.Base(file), ".")
		t.add(name, row)
	}
	t.summarize()
	return nil
}

func main() {
	flag.Parse()
	if flag.NArg() == 0 || *passes < 1 {
		fmt.Fprintln(os.Stderr, "usage: memory [-passes N] [-limits] FILE...")
		os.Exit(2)
	}
	if err := run(flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "memory:", err)
		os.Exit(1)
	}
}
