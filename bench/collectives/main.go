// Collectives times each collective between two NCCL ranks, on memory that is not registered, registered and
// in windows. It also times matrix products beside all-gathers, and what a call costs beside NCCL's own. It prints Markdown tables.
//
// It uses two GPUs. With one, the ranks share it, which needs NCCL 2.30.3.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/device/cuda"
)

const ranks = 2

func main() {
	only := flag.String("only", "", "print one table: registration, overlap or overhead")
	peer := flag.String("peer", "", "be the second process of the communicators with these ids")
	flag.Parse()
	if err := run(*only, *peer); err != nil {
		fmt.Fprintln(os.Stderr, "collectives:", err)
		os.Exit(1)
	}
}

func run(only, peer string) error {
	if !slices.Contains([]string{"", "registration", "overlap", "overhead"}, only) {
		return fmt.Errorf("no table %q", only)
	}
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	defer cancel()
	m, err := findMachine()
	switch {
	case errors.Is(err, errTooFew):
		fmt.Println(err)
		return nil
	case err != nil:
		return err
	case peer != "":
		return m.playPeer(ctx, peer)
	}
	fmt.Printf("NCCL %v, two ranks; GPUs: %d.\n\n", m.lib.Version(), min(m.gpus, ranks))
	wanted := func(table string) bool { return err == nil && (only == "" || only == table) }
	if wanted("registration") {
		err = m.eachRank(ctx, timeRows)
	}
	if wanted("overlap") {
		err = m.eachRank(ctx, timeOverlap)
	}
	if wanted("overhead") {
		err = m.overhead(ctx)
	}
	return err
}

var errTooFew = fmt.Errorf("no timings of collectives: two ranks need two GPUs, or NCCL %v", nccl.SharedGPUVersion)

type machine struct {
	lib  *nccl.Library
	gpus int
}

func findMachine() (machine, error) {
	driver, err := cuda.Load()
	if err != nil {
		return machine{}, err
	}
	settings := map[string]string{"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}
	if driver.Count() == 1 {
		settings["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
	}
	for name, value := range settings {
		if err := os.Setenv(name, value); err != nil {
			return machine{}, err
		}
	}
	lib, err := nccl.Load("")
	if err == nil && driver.Count() == 1 && lib.Version() < nccl.SharedGPUVersion {
		err = errTooFew
	}
	return machine{lib, driver.Count()}, err
}

func (m machine) open(rank int) (*segalloc.Memory, error) {
	return segalloc.Open(segalloc.CUDA, rank%m.gpus)
}

// quantile sorts its argument.
func quantile(times []time.Duration, q float64) time.Duration {
	slices.Sort(times)
	return times[int(q*float64(len(times)-1)+0.5)]
}

func microseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
