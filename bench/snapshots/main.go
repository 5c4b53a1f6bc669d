// Command snapshots times snapfile against Python's pickle.load on large snapshots.
//
// Run it from the repository's root, with python3 on the path:
//
//	go run ./bench/snapshots [-events 100000,1000000] [-stacks none,python,cpp] [-runs 3] [FILE...]
//
// Without files, it has Python make them by repeating a recorded trace. Each reader runs in a process
// of its own, in turn, and its best time counts. The time is that of the one call; the memory is the process's peak.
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
	child := flag.String("read", "", "only read this `file`, and print the seconds and the events")
	flag.Parse()
	var err error
	if *child != "" {
		err = read(*child)
	} else {
		err = run(flag.Args(), strings.Split(*events, ","), strings.Split(*stacks, ","), max(*runs, 1))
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

func run(files, counts, kinds []string, runs int) (err error) {
	fmt.Println("| File | Events | Size | snapfile | Python | Python, collector off |\n|---|---|---|---|---|---|")
	for _, path := range files {
		if err := compare(filepath.Base(path), path, runs); err != nil {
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
			if err := compare("stacks: "+kind, path, runs); err != nil {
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
	if usage, ok := cmd.ProcessState.SysUsage().(*syscall.Rusage); ok {
		if r.peak = device.Size(usage.Maxrss); runtime.GOOS != "darwin" {
			r.peak *= device.KiB
		}
		r.peak = r.peak.RoundUp(device.MiB)
	}
	_, err = fmt.Sscan(string(out), &r.seconds, &r.events)
	return r, err
}
