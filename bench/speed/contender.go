package main

import (
	"time"

	"github.com/segalloc/segalloc/bench/replay"
	"github.com/segalloc/segalloc/device"
)

// contender is an allocator that times itself: ours, or a peer in another process. It starts with an empty cache.
type contender interface {
	// load sets the workload of passes and latencies.
	load(*replay.Workload) error
	// passes replays the workload n times. It resets the peak statistics before each pass and frees what is left after it, untimed.
	passes(n int) (reading, error)
	// latencies replays the workload once, and times each operation.
	latencies() (reading, error)
	statistics() (map[string]int64, error)
	// pairs has each goroutine allocate and free n times, and counts a pair for each block.
	pairs(job pairJob, n int) (reading, error)
	// firstBlock empties the cache, and times one allocation.
	firstBlock(device.Size) (reading, error)
	// close gives the allocator's memory back.
	close() error
}

// pairJob says who allocates and frees, and where.
type pairJob struct {
	goroutines int
	streams    int // A lone goroutine uses each in turn. With several goroutines, each keeps to one.
	size       device.Size
	cross      bool // One more stream is recorded for each block.
	two        bool // Two blocks are live at a time, as in runTwos.
}

// reading is what a contender has measured. Each call fills in its own part.
type reading struct {
	Ops     int           `json:"ops"`
	Elapsed time.Duration `json:"ns"`

	Grew         int         `json:"grew"`          // So many of the passes took memory from the device.
	PeakReserved device.Size `json:"peak_reserved"` // This is the peak of the last pass.

	P50   time.Duration `json:"p50"`
	P99   time.Duration `json:"p99"`
	Worst time.Duration `json:"worst"`
	Clock time.Duration `json:"clock"` // Reading the clock takes this much of each latency.
}
