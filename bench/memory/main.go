// Memory replays workloads on the simulated device, and prints a Markdown table of
// what each policy reserves. It takes seconds, so it is the harness for trying out a policy.
//
//	go run ./bench/memory bench/traces/*.gz
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/replay"
	"github.com/segalloc/segalloc/device"
)

// highestLimit is where the search for the smallest limit starts, in percent of the peak requested.
const highestLimit = 120

var (
	passes = flag.Int("passes", 20, "how often each workload is replayed on one allocator")
	limits = flag.Bool("limits", false, fmt.Sprintf("also find the smallest limits; %d%% means more than %d%%", highestLimit+1, highestLimit))
)

func play(w *replay.Workload, options ...alloc.Option) (results []replay.Pass, err error) {
	m, err := segalloc.Open(segalloc.Sim, 0, options...)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, m.Close()) }()
	player, err := replay.NewPlayer(w, m.Allocator)
	for err == nil && len(results) < *passes {
		var pass replay.Pass
		pass, err = player.Pass()
		results = append(results, pass)
	}
	return results, err
}

// smallestLimit returns the lowest percentage from which every limit up to the highest lets all passes finish.
func smallestLimit(w *replay.Workload, policy alloc.Policy) (float64, error) {
	for percent := device.Size(highestLimit); ; percent-- {
		_, err := play(w, alloc.WithPolicy(policy), alloc.WithLimit(w.PeakRequested*percent/100))
		if errors.Is(err, alloc.ErrOutOfMemory) {
			return float64(percent + 1), nil
		}
		if err != nil || percent == 100 {
			return float64(percent), err
		}
	}
}

type column struct {
	title, format string
	value         float64
}

func measure(w *replay.Workload) ([]column, error) {
	var row []column
	for _, policy := range []alloc.Policy{alloc.Torch, alloc.Lean, alloc.Tight} {
		results, err := play(w, alloc.WithPolicy(policy))
		if err != nil {
			return nil, err
		}
		var peak device.Size
		for _, pass := range results {
			peak = max(peak, pass.PeakReserved)
		}
		row = append(row, column{"`" + policy.String() + "`", "%.1f%%", 100 * float64(w.PeakRequested) / float64(peak)})
		if policy != alloc.Torch {
			first, last := results[0], results[len(results)-1]
			row = append(row, column{"maps, first pass", "%.0f", float64(first.SegmentsCreated)}, column{"last", "%.0f", float64(last.SegmentsCreated)})
		}
		if *limits && policy != alloc.Torch {
			limit, err := smallestLimit(w, policy)
			if err != nil {
				return nil, err
			}
			row = append(row, column{"smallest limit", "%.0f%%", limit})
		}
	}
	return row, nil
}

func printRow(name string, row []column) {
	for _, c := range row {
		name += fmt.Sprintf(" | "+c.format, c.value)
	}
	fmt.Printf("| %s |\n", name)
}

func table(files []string) error {
	var mean []column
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
		if mean == nil {
			fmt.Print("| workload |")
			for _, c := range row {
				mean = append(mean, column{format: c.format})
				fmt.Printf(" %s |", c.title)
			}
			fmt.Println("\n|---" + strings.Repeat("|--:", len(row)) + "|")
		}
		for i, c := range row {
			mean[i].value += c.value / float64(len(files))
		}
		name, _, _ := strings.Cut(filepath.Base(file), ".")
		printRow(name, row)
	}
	printRow("mean", mean)
	return nil
}

func main() {
	flag.Parse()
	if flag.NArg() == 0 || *passes < 1 {
		fmt.Fprintln(os.Stderr, "usage: memory [-passes N] [-limits] FILE...")
		os.Exit(2)
	}
	if err := table(flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "memory:", err)
		os.Exit(1)
	}
}
