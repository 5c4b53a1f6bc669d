package main

import (
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/bench/replay"
)

const (
	settlingPasses = 9  // So many passes after the first make the settling sample.
	quietPasses    = 9  // An allocator is warm after so many passes in a row that took no memory from the device.
	mostPasses     = 60 // After so many passes it counts as warm all the same.
	coldSamples    = 3  // First passes are few, since each maps and unmaps all of a trace's memory.
	latencySamples = 6  // Each of these is a whole pass.
)

// traceName returns a file's name without its extensions, fit to be part of a benchmark's.
func traceName(path string) string {
	name, _, _ := strings.Cut(filepath.Base(path), ".")
	return strings.Join(strings.Fields(name), "_")
}

// traceCase is the benchmarks of one trace.
type traceCase struct {
	*session
	workload                                   *replay.Workload
	first, settling, warm, latency, statistics string                      // These are the benchmarks' names.
	afterFirst                                 map[string]map[string]int64 // These are each allocator's statistics after the first pass.
}

func (s *session) replayCases() {
	for _, path := range s.traces {
		key := "/trace=" + traceName(path)
		c := &traceCase{
			session: s, afterFirst: map[string]map[string]int64{},
			first: "Replay/phase=first" + key, settling: "Replay/phase=settling" + key, warm: "Replay/phase=warm" + key,
			latency: "Latency" + key, statistics: "Statistics" + key,
		}
		c.run(path)
	}
}

func (c *traceCase) run(path string) {
	later := []string{c.settling, c.warm, c.latency, c.statistics}
	candidates := slices.DeleteFunc(c.candidates(lean, pytorch, expandable, driverPool, torchLike), func(e candidate[contender]) bool {
		return !c.wants(e.label, c.first) && !c.wants(e.label, later...)
	})
	if len(candidates) == 0 {
		return
	}
	var err error
	if c.workload, err = replay.ReadFile(path, replay.BusiestDevice); !c.note("Replay", err) {
		return
	}
	for batch := range slices.Chunk(candidates, c.roomFor(c.workload)) {
		for range min(c.count, coldSamples) - 1 {
			with(c.session, c.first, batch, c.firstPass)
		}
		with(c.session, c.first, batch, c.fromColdToWarm, later...)
	}
	if c.wants(label(torchLike), c.statistics) {
		c.compareStatistics()
	}
}

// roomFor returns how many allocators can hold w's memory at once, and at least one.
func (s *session) roomFor(w *replay.Workload) int {
	free, err := s.dev.Available()
	if !s.note("the device's free memory", err) {
		return 1
	}
	need := max(w.RecordedPeak+w.RecordedPeak/10, w.PeakRequested+w.PeakRequested/4, 1)
	return max(1, int(free/need))
}

func (c *traceCase) efficiency(r reading) metric {
	return metric{100 * float64(c.workload.PeakRequested) / float64(max(r.PeakReserved, 1)), "efficiency-%"}
}

// history counts one allocator's passes.
type history struct{ passes, lastGrew int }

// pass replays the workload once, and counts the pass.
func (h *history) pass(c contender) (reading, error) {
	got, err := c.passes(1)
	if h.passes++; got.Grew > 0 {
		h.lastGrew = h.passes
	}
	return got, err
}

// settle makes passes until c has stopped taking memory from the device.
func (h *history) settle(c contender) error {
	for h.passes < min(h.lastGrew+quietPasses, mostPasses) {
		if _, err := h.pass(c); err != nil {
			return err
		}
	}
	return nil
}

func (c *traceCase) firstPass(g group[contender]) {
	g.each(c.first, func(r *runner[contender]) error { return r.it.load(c.workload) })
	g.turns(c.first, 1, func(r *runner[contender]) (sample, error) {
		got, err := r.history.pass(r.it)
		if err == nil && c.afterFirst[r.label] == nil {
			c.afterFirst[r.label], err = r.it.statistics()
		}
		return timing(got, c.efficiency(got)), err
	})
}

// settlingPasses makes one sample of all the passes together, because a median of them would drop the few that map memory.
func (c *traceCase) settlingPasses(g group[contender]) {
	sums := map[string]reading{}
	for range settlingPasses {
		g.each(c.settling, func(r *runner[contender]) error {
			got, err := r.history.pass(r.it)
			sums[r.label] = reading{Ops: sums[r.label].Ops + got.Ops, Elapsed: sums[r.label].Elapsed + got.Elapsed}
			return err
		})
		g.rotate()
	}
	g.turns(c.settling, 1, func(r *runner[contender]) (sample, error) { return timing(sums[r.label]), nil })
}

func (c *traceCase) fromColdToWarm(g group[contender]) {
	c.firstPass(g)
	c.settlingPasses(g.only(c.settling, c.warm, c.latency))
	g.only(c.warm, c.latency).each(c.warm, func(r *runner[contender]) error { return r.history.settle(r.it) })
	g.only(c.warm).turns(c.warm, c.count, func(r *runner[contender]) (sample, error) {
		got, err := r.paced(c.benchtime, contender.passes)
		return timing(got, c.efficiency(got), metric{float64(r.history.lastGrew), "passes-to-settle"}, metric{float64(got.Grew), "passes-that-grew"}), err
	})
	g.only(c.latency).turns(c.latency, min(c.count, latencySamples), func(r *runner[contender]) (sample, error) {
		got, err := r.it.latencies()
		return sample{got.Ops, []metric{
			{float64(got.P50), "p50-ns"}, {float64(got.P99), "p99-ns"}, {float64(got.Worst), "worst-ns"}, {float64(got.Clock), "clock-ns"},
		}}, err
	})
}

// compareStatistics counts the statistics of PyTorch's that the torch policy equals after one pass.
func (c *traceCase) compareStatistics() {
	theirs, ours := c.afterFirst[label(pytorch)], c.afterFirst[label(torchLike)]
	if len(theirs) == 0 || len(ours) == 0 {
		return
	}
	equal := 0
	for _, key := range slices.Sorted(maps.Keys(theirs)) {
		if value, ok := ours[key]; ok && value == theirs[key] {
			equal++
		} else if c.verbose {
			_, _ = fmt.Fprintf(c.log, "%s: %s is %d in PyTorch and %d here\n", c.statistics, key, theirs[key], value)
		}
	}
	c.print(c.statistics+"/"+label(torchLike), sample{1, []metric{{float64(equal), "equal"}, {float64(len(theirs)), "compared"}}})
}
