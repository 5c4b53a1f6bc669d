package report

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// The beginnings of benchmarks' names.
const (
	warm     = "Replay/phase=warm/"
	settling = "Replay/phase=settling/"
	first    = "Replay/phase=first/"
)

var pairs = []string{"Pair/", "TwoBlocks", "RoundStreams/", "OneStream/", "CrossStream/"}

// Markdown returns a table for each kind of case that has results.
func (r *Results) Markdown() string {
	return strings.TrimPrefix(r.setting(configKeys)+". Figures are medians, unless a table says otherwise.\n", ". ") +
		r.sideBySide("Warm replay", "Nanoseconds an allocation or free, after the last pass that mapped a segment.", warm) +
		r.sideBySide("Settling", "The same as a mean over passes 2 to 10, driver calls included.", settling) +
		r.sideBySide("First pass", "The same in one pass from an empty cache.", first) +
		r.memoryTable() + r.latencyTable() +
		r.sideBySide("Cached pairs", "Nanoseconds of wall time for an allocation and its free, over all goroutines.", pairs...) +
		r.sideBySide("First block", "Nanoseconds for one allocation from an empty cache.", "FirstBlock/") +
		r.recordingTable() + r.attachedTable() + r.churnTable() + r.seedingTable()
}

func (r *Results) sideBySide(title, note string, prefixes ...string) string {
	benchmarks := r.benchmarks(prefixes...)
	allocators := r.allocators(benchmarks)
	var rows [][]string
	for _, b := range benchmarks {
		row := []string{describe(b)}
		for _, a := range allocators {
			row = append(row, number(r.timeOf(b, a)))
		}
		rows = append(rows, append(row, ratio(r.speedUp(b))))
	}
	if all := r.speedUps(benchmarks); len(all) > 1 && key(benchmarks[0], "trace") != "" {
		blank := make([]string, len(allocators))
		rows = append(rows,
			slices.Concat([]string{"mean"}, blank, []string{ratio(mean(all))}),
			slices.Concat([]string{"geometric mean"}, blank, []string{ratio(geometricMean(all))}))
	}
	return table(title, note, slices.Concat([]string{""}, allocators, []string{"speed-up on pytorch"}), rows)
}

func (r *Results) memoryTable() string {
	benchmarks := r.benchmarks(first)
	allocators := r.allocators(benchmarks)
	var rows [][]string
	for _, b := range benchmarks {
		row := []string{describe(b)}
		for _, a := range allocators {
			row = append(row, number(r.median(b, a, "efficiency-%")))
		}
		warmed, statistics, equal := sibling(b, "phase", "warm"), "Statistics/trace="+key(b, "trace"), ""
		if n := r.median(statistics, "segalloc-torch", "compared"); !math.IsNaN(n) {
			equal = whole(r.median(statistics, "segalloc-torch", "equal")) + " of " + whole(n)
		}
		rows = append(rows, append(row, number(r.median(warmed, ours, "efficiency-%")), whole(r.median(warmed, ours, "passes-to-settle")), equal))
	}
	return table("Efficiency", "Peak requested as a percentage of peak reserved, in the first pass unless it says warm.",
		slices.Concat([]string{""}, allocators, []string{"segalloc, warm", "warm after pass", "segalloc-torch's statistics equal to pytorch's"}), rows)
}

func (r *Results) latencyTable() string {
	benchmarks := r.benchmarks("Latency/")
	allocators := r.allocators(benchmarks)
	var rows [][]string
	clock := []string{"of which the clock"}
	for _, b := range benchmarks {
		row := []string{describe(b)}
		clock = clock[:1]
		for _, a := range allocators {
			cell := ""
			if p50 := r.median(b, a, "p50-ns"); !math.IsNaN(p50) {
				cell = whole(p50) + " / " + whole(r.median(b, a, "p99-ns")) + " / " + whole(r.median(b, a, "worst-ns"))
			}
			row, clock = append(row, cell), append(clock, whole(r.median(b, a, "clock-ns")))
		}
		rows = append(rows, row)
	}
	if len(rows) > 0 {
		rows = append(rows, clock)
	}
	return table("Latency", "Nanoseconds for one operation of a warm replay: p50 / p99 / worst of a pass.", append([]string{""}, allocators...), rows)
}

// recorded returns a recording benchmark's nanoseconds for one allocation or free.
func (r *Results) recorded(benchmark, what string) float64 {
	ns := r.time(sibling(benchmark, "record", what))
	if key(benchmark, "work") == "pair" {
		return ns / 2
	}
	return ns
}

func (r *Results) addedBy(benchmark, what string) float64 {
	return r.recorded(benchmark, what) - r.recorded(benchmark, "nothing")
}

// baselines returns the recording benchmarks that record nothing.
func (r *Results) baselines() []string {
	return slices.DeleteFunc(r.benchmarks("Recording/"), func(b string) bool { return key(b, "record") != "nothing" })
}

func (r *Results) recordingTable() string {
	var rows [][]string
	for _, b := range r.baselines() {
		rows = append(rows, []string{
			describe(b), number(r.recorded(b, "nothing")), signed(r.addedBy(b, "history")), signed(r.addedBy(b, "subscriber")), signed(r.addedBy(b, "stacks")),
		})
	}
	return table("Recording", "Nanoseconds an allocation or free, which is half a pair, and what recording adds. It is wall time over all goroutines: each of 16 waits 16 times as long.",
		[]string{"", "not recorded", "history", "a subscriber", "history with stacks"}, rows)
}

func (r *Results) attachedTable() string {
	var rows [][]string
	for _, b := range r.benchmarks("Attached/") {
		row := []string{key(b, "communicators"), number(r.time(sibling(b, "work", "hit"))), number(r.time(sibling(b, "work", "miss")))}
		if !slices.ContainsFunc(rows, func(other []string) bool { return other[0] == row[0] }) {
			rows = append(rows, row)
		}
	}
	return table("Attached communicators", "Nanoseconds for a cached pair, and for an allocation that maps a segment.", []string{"communicators", "hit", "miss"}, rows)
}

const churnAlone = "Churn/among=0/layout=alone"

func describeChurn(benchmark string) string {
	if benchmark == churnAlone {
		return "alone"
	}
	return fmt.Sprintf("%s, among %s", key(benchmark, "layout"), commas(key(benchmark, "among")))
}

func (r *Results) churnTable() string {
	var rows [][]string
	for _, b := range r.benchmarks("Churn/") {
		rows = append(rows, []string{describeChurn(b), number(r.time(b)), ratio(r.time(b) / r.time(churnAlone)), number(r.median(b, ours, "B/block"))})
	}
	return table("Churn", "Replacing one of 1,000 blocks of mixed sizes.", []string{"", "ns a free and allocation", "times the cost alone", "bytes of Go's heap a live block"}, rows)
}

func describeSeeding(benchmark string) string {
	return fmt.Sprintf("%s segments on %s, beside a %s at a time", commas(key(benchmark, "segments")), key(benchmark, "backend"), key(benchmark, "work"))
}

func (r *Results) seedingTable() string {
	var rows [][]string
	for _, b := range r.benchmarks("Seeding/") {
		rows = append(rows, []string{describeSeeding(b), number(r.time(b) / 1e3), whole(r.median(b, ours, "ops-meanwhile")), number(r.median(b, ours, "worst-ns") / 1e3)})
	}
	return table("Seeding", "A communicator attaches while another goroutine allocates.", []string{"", "µs to attach", "operations meanwhile", "µs of the slowest"}, rows)
}
