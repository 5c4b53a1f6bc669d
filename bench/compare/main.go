// Compare replays workloads on a GPU with segalloc and with PyTorch's allocator,
// in one run, and prints a Markdown table of their speed and memory.
//
//	bench/torch/build.sh bin/torch-replay
//	go run ./bench/compare -torch bin/torch-replay bench/traces/*.pickle.gz
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/replay"
)

// outcome is one allocator's passes over one workload, and its statistics after the first.
type outcome struct {
	Passes []replay.Pass    `json:"passes"`
	Stats  map[string]int64 `json:"stats"`
}

// mostPasses bounds the wait for an allocator to settle.
const mostPasses = 60

func median(passes []replay.Pass) float64 {
	var times []float64
	for _, p := range passes {
		times = append(times, p.NsPerOp)
	}
	slices.Sort(times)
	return (times[len(times)/2] + times[(len(times)-1)/2]) / 2
}

// warm returns the median time of passes 2 to n.
func (o outcome) warm(n int) float64 { return median(o.Passes[1:n]) }

// unsettled returns how many passes there are up to the last that mapped a segment.
func (o outcome) unsettled() int {
	n := len(o.Passes)
	for n > 0 && o.Passes[n-1].SegmentsCreated == 0 {
		n--
	}
	return n
}

// settled returns the median time of the last n-1 passes.
func (o outcome) settled(n int) float64 { return median(o.Passes[len(o.Passes)-n+1:]) }

// efficiency is that of one pass, in percent.
func (o outcome) efficiency(w *replay.Workload, pass int) float64 {
	return 100 * float64(w.PeakRequested) / float64(o.Passes[pass].PeakReserved)
}

func runTorch(harness string, w *replay.Workload, passes int) (o outcome, err error) {
	input := fmt.Appendln(nil, passes, w.Streams, w.Slots, len(w.Ops))
	for _, op := range w.Ops {
		input = fmt.Appendln(input, op.Kind, op.Stream, op.Slot, int64(op.Size))
	}
	cmd := exec.CommandContext(context.Background(), harness)
	cmd.Stdin, cmd.Stderr = bytes.NewReader(input), os.Stderr
	output, err := cmd.Output()
	if err != nil {
		return o, fmt.Errorf("%s: %w", harness, err)
	}
	if err := json.Unmarshal(output, &o); err != nil {
		return o, fmt.Errorf("%s: %w", harness, err)
	}
	if len(o.Passes) != passes {
		return o, fmt.Errorf("%s reported %d passes of %d", harness, len(o.Passes), passes)
	}
	return o, nil
}

func runOurs(policy alloc.Policy, w *replay.Workload, passes int) (o outcome, err error) {
	m, err := segalloc.Open(segalloc.CUDA, 0, alloc.WithPolicy(policy))
	if err != nil {
		return o, err
	}
	defer func() { err = errors.Join(err, m.Close()) }()
	player, err := replay.NewPlayer(w, m.Allocator)
	if err != nil {
		return o, err
	}
	runtime.GC() // of what reading the file left
	for i := 0; i < passes || i < min(o.unsettled()+passes-1, mostPasses); i++ {
		pass, err := player.Pass()
		if err != nil {
			return o, err
		}
		o.Passes = append(o.Passes, pass)
		if i == 0 {
			stats := m.Stats()
			o.Stats = maps.Collect(stats.All())
		}
	}
	return o, nil
}

// equalStats counts the statistics of PyTorch's that ours equal, and prints the others to differences.
func equalStats(name string, pytorch, ours outcome, differences io.Writer) (equal int) {
	for _, key := range slices.Sorted(maps.Keys(pytorch.Stats)) {
		if value, ok := ours.Stats[key]; ok && value == pytorch.Stats[key] {
			equal++
		} else {
			_, _ = fmt.Fprintf(differences, "%s: %s is %d in PyTorch and %d here\n", name, key, pytorch.Stats[key], value)
		}
	}
	return equal
}

func compare(harness string, passes int, files []string, differences io.Writer) error {
	m, err := segalloc.Open(segalloc.CUDA, 0)
	if err != nil {
		return err
	}
	fmt.Printf("%s, %d CPUs. Times are ns an operation; warm is the median of passes 2 to %d,\nand settled of as many after the last pass that mapped a segment.\n\n", m.Device().Info().Name, runtime.NumCPU(), passes)
	fmt.Println("| trace | PyTorch, warm | lean, warm | lean, settled | after pass | speed-up, settled | torch policy, warm | PyTorch, first pass | lean, first pass | PyTorch efficiency | lean efficiency | settled | statistics equal |")
	fmt.Println("|---" + strings.Repeat("|--:", 12) + "|")
	var speedUps float64
	for _, file := range files {
		w, err := replay.ReadFile(file, replay.BusiestDevice)
		if err != nil {
			return err
		}
		pytorch, torchErr := runTorch(harness, w, passes)
		lean, leanErr := runOurs(alloc.Lean, w, passes)
		same, sameErr := runOurs(alloc.Torch, w, passes)
		if err := errors.Join(torchErr, leanErr, sameErr); err != nil {
			return fmt.Errorf("%s: %w", file, err)
		}
		name, _, _ := strings.Cut(filepath.Base(file), ".")
		speedUp := pytorch.warm(passes) / lean.settled(passes)
		speedUps += speedUp
		fmt.Printf("| %s | %.0f | %.0f | %.0f | %d | %.1f | %.0f | %.0f | %.0f | %.1f%% | %.1f%% | %.1f%% | %d of %d |\n",
			name, pytorch.warm(passes), lean.warm(passes), lean.settled(passes), lean.unsettled(), speedUp, same.warm(passes),
			pytorch.Passes[0].NsPerOp, lean.Passes[0].NsPerOp,
			pytorch.efficiency(w, 0), lean.efficiency(w, 0), lean.efficiency(w, len(lean.Passes)-1),
			equalStats(name, pytorch, same, differences), len(pytorch.Stats))
	}
	fmt.Printf("\nMean speed-up: %.1f\n", speedUps/float64(len(files)))
	return m.Close()
}

func main() {
	harness := flag.String("torch", "bin/torch-replay", "the program that bench/torch/build.sh builds")
	passes := flag.Int("passes", 10, "passes over each workload, at least 2")
	verbose := flag.Bool("v", false, "list the statistics that differ under the torch policy")
	flag.Parse()
	differences := io.Discard
	if *verbose {
		differences = os.Stderr
	}
	if flag.NArg() == 0 || *passes < 2 {
		fmt.Fprintln(os.Stderr, "usage: compare [-torch PROGRAM] [-passes N] [-v] FILE...")
		os.Exit(2)
	}
	if err := compare(*harness, *passes, flag.Args(), differences); err != nil {
		fmt.Fprintln(os.Stderr, "compare:", err)
		os.Exit(1)
	}
}
