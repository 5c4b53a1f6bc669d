package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/segalloc/segalloc/device"
)

// jobCommands are the reports that take a job. The budget is one that any snapshot passes.
var jobCommands = [][]string{{"stats"}, {"top", "--peak"}, {"explain"}, {"check", "--partial", "--max", "1024TiB"}}

// cost is what one run of the command took.
type cost struct {
	wall, cpu time.Duration
	peak      device.Size
}

// timeJobs prints what each report takes for a snapshot alone, and for folders in which each rank's file is that snapshot.
func timeJobs(name, path string, sizes []string, runs int) error {
	dir, err := os.MkdirTemp("", "ranks")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }() // What is left in the folder for temporary files does no harm.
	tool := filepath.Join(dir, "segalloc")
	if out, err := exec.Command("go", "build", "-o", tool, "./cmd/segalloc").CombinedOutput(); err != nil {
		return fmt.Errorf("building the command: %w\n%s", err, out)
	}
	inputs := []string{path}
	counts := []int{1}
	for _, size := range sizes {
		n, err := strconv.Atoi(size)
		if err != nil || n < 2 {
			return fmt.Errorf("-ranks takes numbers from 2, not %q", size)
		}
		folder := filepath.Join(dir, size)
		if err := fillFolder(folder, path, n); err != nil {
			return err
		}
		inputs = append(inputs, folder)
		counts = append(counts, n)
	}
	for _, command := range jobCommands {
		costs, err := medianCosts(tool, command, inputs, runs)
		if err != nil {
			return err
		}
		for i, c := range costs {
			fmt.Printf("| %s | %s | %d | %.3f s (%.1f times) | %.3f s (%.1f times) | %v |\n", name, command[0], counts[i],
				c.wall.Seconds(), float64(c.wall)/float64(costs[0].wall), c.cpu.Seconds(), float64(c.cpu)/float64(costs[0].cpu), c.peak)
		}
	}
	return nil
}

// fillFolder copies the file, since links to one file would count as one rank.
func fillFolder(folder, path string, ranks int) error {
	if err := os.Mkdir(folder, 0o700); err != nil {
		return err
	}
	for rank := range ranks {
		if out, err := exec.Command("cp", path, filepath.Join(folder, fmt.Sprintf("rank%d.pickle", rank))).CombinedOutput(); err != nil {
			return fmt.Errorf("copying the snapshot: %w\n%s", err, out)
		}
	}
	return nil
}

// medianCosts runs the inputs in turns, so that other work on the machine slows them alike. It takes medians
// because a short run is far likelier than a long one to be lucky from start to end. The peak is the highest.
func medianCosts(tool string, command, inputs []string, runs int) ([]cost, error) {
	walls := make([][]time.Duration, len(inputs))
	cpus := make([][]time.Duration, len(inputs))
	costs := make([]cost, len(inputs))
	for range runs {
		for i, input := range inputs {
			cmd := exec.Command(tool, append(slices.Clone(command), input)...)
			cmd.Stderr = os.Stderr
			start := time.Now()
			if err := cmd.Run(); err != nil {
				return nil, fmt.Errorf("%s: %w", strings.Join(cmd.Args, " "), err)
			}
			walls[i] = append(walls[i], time.Since(start))
			cpus[i] = append(cpus[i], cmd.ProcessState.UserTime()+cmd.ProcessState.SystemTime())
			costs[i].peak = max(costs[i].peak, peakMemory(cmd.ProcessState))
		}
	}
	for i := range costs {
		slices.Sort(walls[i])
		slices.Sort(cpus[i])
		costs[i].wall = walls[i][runs/2]
		costs[i].cpu = cpus[i][runs/2]
	}
	return costs, nil
}
