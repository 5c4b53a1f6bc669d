// Command snapshots times snapfile against Python's pickle.load on large snapshots.
//
// Run it from the repository's root, with python3 on the path:
//
//	go run ./bench/snapshots [-events 100000,1000000] [-stacks none,python,cpp] [-runs 3] [FILE...]
//
// Without files, it has Python make them by repeating a recorded trace. Each reader runs in a process
// of its own, in turn, and its best time counts. The time is that of the one call; the memory is the process's peak.
//
// With -ranks 8,64 it times the command's reports on jobs of those sizes instead, beside the same report on one file.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

// generate shares objects as PyTorch does: frames everywhere, and a list of them between a block's two free events.
const generate = `
import gzip, pickle, sys
path, count, stacks = sys.argv[1], int(sys.argv[2]), sys.argv[3]
snap = pickle.load(gzip.open("snapshot/snapfile/testdata/gpt2-stacks.pickle.gz"))
native = [e["frames"] for e in pickle.load(open("snapshot/snapfile/testdata/graph-pool.pickle", "rb"))["device_traces"][0]]
recorded, events, frames = snap["device_traces"][0], [], []
for i in range(count):
    lap, j = divmod(i, len(recorded))
    e = dict(recorded[j], time_us=recorded[j]["time_us"] + lap * 10**7, compile_context=b"N/A".decode())
    if stacks == "none":
        del e["frames"]
    else:
        if e["action"] != "free_completed":
            frames = (native[j % len(native)] if stacks == "cpp" else []) + e["frames"]
        e["frames"] = frames
    events.append(e)
snap["device_traces"] = [events]
with open(path, "wb") as f:
    pickle.dump(snap, f)
`

const load = `
import gc, gzip, json, os, pickle, sys, time
path = sys.argv[1]
if sys.argv[2] == "off":
    gc.disable()
start = time.perf_counter()
snap = (json if ".json" in path else pickle).load((gzip.open if path.endswith(".gz") else open)(path, "rb"))
print(time.perf_counter() - start, sum(map(len, snap["device_traces"])), flush=True)
os._exit(0)
`

func main() {
	events := flag.String("events", "100000,1000000", "the `counts` of events to make files with")
	stacks := flag.String("stacks", "none,python,cpp", "the `kinds` of stack to make files with")
	runs := flag.Int("runs", 3, "how often to time each reader")
	ranks := flag.String("ranks", "", "time the reports on jobs with these `numbers` of ranks, in place of the readers")
	child := flag.String("read", "", "only read this `file`, and print the seconds and the events")
	flag.Parse()
	var err error
	forEach := func(measure func(name, path string) error) error {
		return run(flag.Args(), strings.Split(*events, ","), strings.Split(*stacks, ","), measure)
	}
	switch {
	case *child != "":
		err = read(*child)
	case *ranks != "":
		fmt.Println("| File | Command | Ranks | Time | CPU time | Peak memory |\n|---|---|---|---|---|---|")
		err = forEach(func(name, path string) error { return timeJobs(name, path, strings.Split(*ranks, ","), max(*runs, 1)) })
	default:
		fmt.Println("| File | Events | Size | snapfile | Python | Python, collector off |\n|---|---|---|---|---|---|")
		err = forEach(func(name, path string) error { return compare(name, path, max(*runs, 1)) })
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "snapshots:", err)
		os.Exit(1)
	}
}

func read(path string) error {
	start := time.Now()
	snap, err := snapfile.ReadFile(path)
	if err != nil {
		return err
	}
	seconds, events := time.Since(start).Seconds(), 0
	for _, t := range snap.Traces {
		events += len(t.Events)
	}
	fmt.Println(seconds, events)
	return nil
}

// run measures the files, or if there are none, one that it makes for each kind of stack and count of events.
func run(files, counts, kinds []string, measure func(name, path string) error) (err error) {
	for _, path := range files {
		if err := measure(filepath.Base(path), path); err != nil {
			return err
		}
	}
	if len(files) > 0 {
		return nil
	}
	dir, err := os.MkdirTemp("", "snapshots")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	path := filepath.Join(dir, "large.pickle")
	for _, kind := range kinds {
		if kind != "none" && kind != "python" && kind != "cpp" {
			return fmt.Errorf("-stacks takes none, python and cpp, not %q", kind)
		}
		for _, count := range counts {
			if out, err := exec.Command("python3", "-c", generate, path, count, kind).CombinedOutput(); err != nil {
				return fmt.Errorf("making a file: %w\n%s", err, out)
			}
			if err := measure("stacks: "+kind, path); err != nil {
				return err
			}
		}
	}
	return nil
}

type result struct {
	seconds float64
	events  int
	peak    device.Size
}

func compare(name, path string, runs int) error {
	info, err := os.Stat(path)
	self, selfErr := os.Executable()
	if err := errors.Join(err, selfErr); err != nil {
		return err
	}
	readers := [][]string{{self, "-read", path}, {"python3", "-c", load, path, "on"}, {"python3", "-c", load, path, "off"}}
	best := make([]result, len(readers))
	for n := range runs {
		for i, command := range readers {
			r, err := measure(command)
			if err != nil {
				return err
			}
			if n == 0 || r.seconds < best[i].seconds {
				best[i] = r
			}
		}
	}
	ours := best[0]
	row := fmt.Sprintf("| %s | %d | %v | %.3f s, %v |", name, ours.events, device.Size(info.Size()), ours.seconds, ours.peak)
	for _, r := range best[1:] {
		if r.events != ours.events {
			return fmt.Errorf("%s: Python read %d events, and snapfile %d", name, r.events, ours.events)
		}
		row += fmt.Sprintf(" %.3f s (%.1f times), %v |", r.seconds, r.seconds/ours.seconds, r.peak)
	}
	fmt.Println(row)
	return nil
}

func measure(command []string) (r result, err error) {
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return r, fmt.Errorf("%s: %w", command[0], err)
	}
	r.peak = peakMemory(cmd.ProcessState)
	_, err = fmt.Sscan(string(out), &r.seconds, &r.events)
	return r, err
}

// peakMemory returns the most that a process had resident, or 0 if the system does not say.
func peakMemory(state *os.ProcessState) device.Size {
	usage, ok := state.SysUsage().(*syscall.Rusage)
	if !ok {
		return 0
	}
	peak := device.Size(usage.Maxrss)
	if runtime.GOOS != "darwin" {
		peak *= device.KiB
	}
	return peak.RoundUp(device.MiB)
}
