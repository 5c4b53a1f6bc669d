package category

import (
	"cmp"
	"slices"
	"sort"

	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/trace"
)

const (
	// leastDescents is how often a backward pass must go back to an older block, between its own allocations.
	leastDescents = 3
	// firstRelease is how many events may pass before a backward pass frees the first thing that was saved for it.
	firstRelease = 200
	// longestPause is how many events may lie between two such frees. It allows for the recomputation of a layer.
	longestPause = 5000
	// mostAscents is by how many the frees in the wrong order may outnumber the others before the search gives up.
	mostAscents = 20
)

// findUnwindings returns the backward passes of a trace that has no stacks. Such a pass lasts as long as a scalar,
// the gradient of the loss, and meanwhile it frees the blocks of the forward pass from the newest to the oldest.
// No pass crosses the start or the end of an optimizer step.
func findUnwindings(t *timeline.Timeline, optimizerSteps passes) []pass {
	// This has, for the moment of each free, the moment at which the block was allocated.
	born := make([]timeline.Moment, t.Now()+2)
	for i := range t.Blocks {
		born[t.Blocks[i].Freed] = t.Blocks[i].From
	}
	var borders []timeline.Moment
	for _, p := range optimizerSteps {
		borders = append(borders, p.from, p.until)
	}
	slices.Sort(borders)

	type candidate struct {
		pass
		score float64
	}
	var candidates []candidate
	for b := range t.AllocatedBetween(1, t.Now()-1) {
		if !isScalar(t, b) {
			continue
		}
		p := pass{kind: Backward, from: b.From, until: min(b.Freed+1, t.Now())}
		if i, _ := slices.BinarySearch(t.Failures, int(p.from)); i < len(t.Failures) {
			p.until = min(p.until, timeline.Moment(t.Failures[i]+2)) // A failure ends the pass.
		}
		if i, _ := slices.BinarySearch(borders, p.from+1); i < len(borders) && borders[i] < p.until {
			continue
		}
		// The loss itself sees the same frees as its gradient but lives longer, and a scalar
		// that lives for a part of the pass sees only some. This score is lower for both.
		if n := descents(t, born, p); n >= leastDescents {
			candidates = append(candidates, candidate{p, float64(n) * float64(n) / float64(p.until-p.from)})
		}
	}
	slices.SortStableFunc(candidates, func(x, y candidate) int { return cmp.Compare(y.score, x.score) })
	var found []pass
	for _, c := range candidates {
		i := sort.Search(len(found), func(i int) bool { return found[i].until > c.from })
		if i == len(found) || found[i].from >= c.until {
			found = slices.Insert(found, i, c.pass)
		}
	}
	return found
}

// descents counts the times that p allocates and then frees a block that is older than the one it freed last.
// It returns 0 if p frees older blocks mostly in another order, or pauses for too long.
func descents(t *timeline.Timeline, born []timeline.Moment, p pass) int {
	var down, up int
	previous := p.from
	deadline := p.from + firstRelease
	allocated := true
	for m := p.from + 1; m < p.until; m++ {
		if m > deadline || up > down+mostAscents {
			return 0
		}
		if t.Events[m-1].Action == trace.Alloc {
			allocated = true
		}
		if born[m] == 0 || born[m] >= p.from {
			continue
		}
		if allocated && born[m] < previous {
			down++
		} else if allocated {
			up++
		}
		previous = born[m]
		deadline = m + longestPause
		allocated = false
	}
	if down < 2*up {
		return 0
	}
	return down
}
