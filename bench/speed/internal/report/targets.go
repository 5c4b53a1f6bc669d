package report

import (
	"fmt"
	"math"

	"github.com/segalloc/segalloc/internal/words"
)

// What the project holds itself to, apart from the speed-ups.
const (
	mostAddedByRecording = 100 // ns an operation
	hitNoise             = 5   // percent: a difference between medians that counts as none
	mostChurnRatio       = 3
	mostBytesABlock      = 128
)

// verdicts is the rows of the table of targets.
type verdicts [][]string

// add leaves out what was not measured.
func (v *verdicts) add(what string, measured float64, text, target string, met bool) {
	if !math.IsNaN(measured) {
		*v = append(*v, []string{what, text, target, map[bool]string{true: "yes", false: "**no**"}[met]})
	}
}

// speedUp takes an aim of 0 for none.
func (v *verdicts) speedUp(what string, measured, least, aim float64) {
	target := whole(least) + "× or more"
	if aim > 0 {
		target += "; aim " + whole(aim) + "×"
	}
	v.add(what, measured, ratio(measured)+"×", target, measured >= least)
}

func (v *verdicts) atMost(what string, measured, most float64, unit string) {
	v.add(what, measured, number(measured)+unit, whole(most)+unit+" or less", measured <= most)
}

func (r *Results) targetsTable() string {
	var v verdicts
	replays := r.speedUps(r.benchmarks(warm))
	v.speedUp("warm replay, mean of "+words.Count(len(replays), "trace"), mean(replays), 6, 10)
	v.speedUp("cached pair", r.speedUp("Pair/size=4KiB/goroutines=1"), 8, 20)
	v.speedUp("16 goroutines on a stream each", r.speedUp("Pair/size=4KiB/goroutines=16"), 200, 1000)
	for _, b := range r.benchmarks("RoundStreams/", "OneStream/") {
		v.speedUp(describe(b), r.speedUp(b), 3, 0)
	}
	for _, b := range r.baselines() {
		for _, what := range []string{"history", "subscriber"} {
			v.atMost(fmt.Sprintf("added to an operation by a %s: %s", what, describe(b)), r.addedBy(b, what), mostAddedByRecording, " ns")
		}
	}
	for _, b := range r.benchmarks("Attached/work=hit/") {
		if n := key(b, "communicators"); n != "0" {
			added := 100 * (r.time(b)/r.time(sibling(b, "communicators", "0")) - 1)
			v.add("added to a hit by communicators: "+n, added, signed(added)+"%", fmt.Sprintf("nothing, within %d%%", hitNoise), added <= hitNoise)
		}
	}
	for _, b := range r.benchmarks("Churn/") {
		if b != churnAlone {
			v.atMost("churn against alone: "+describeChurn(b), r.time(b)/r.time(churnAlone), mostChurnRatio, "×")
			v.atMost("bookkeeping a block: "+describeChurn(b), r.median(b, ours, "B/block"), mostBytesABlock, " bytes")
		}
	}
	for _, b := range r.benchmarks("Seeding/") {
		done, longest := r.median(b, ours, "ops-meanwhile"), 100*r.median(b, ours, "worst-ns")/r.time(b)
		v.add("seeding "+describeSeeding(b), done+longest, fmt.Sprintf("%s done; the slowest took %s%% of the seeding", whole(done), number(longest)),
			"some, and under 50%", done > 0 && longest < 50)
	}
	return table("Targets", "Speed-ups are on PyTorch's allocator with its default settings.", []string{"", "measured", "target", "met"}, v)
}
