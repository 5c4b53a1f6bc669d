package analysis

import (
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis/growth"
	"github.com/segalloc/segalloc/internal/timeline"
)

// growth returns a finding of no bytes if there is none.
func (q *explainer) growth() Finding {
	if q.request != nil {
		q.grown = growth.Before(q.t, q.at)
	} else {
		q.grown = growth.Find(q.t)
	}
	g := q.grown
	f := Finding{Cause: Growth, Bytes: g.Bytes, Details: q.bySite(g.Blocks)}
	switch g.Pattern {
	case growth.None:
		return f
	case growth.Leak:
		fate := "is never freed"
		if q.request != nil || slices.ContainsFunc(g.Blocks, func(b *timeline.Block) bool { return b.Freed < q.t.Now() }) {
			fate = "no later step frees"
		}
		f.Message = fmt.Sprintf("Each of %d steps left about %v behind that %s: %v so far.", g.Steps, g.Bytes/device.Size(g.Steps), fate, g.Bytes)
	case growth.Collected:
		f.Message = fmt.Sprintf("Each of %d steps left about %v behind. Such blocks are freed only several steps later, and all at once, as when they are in reference cycles, or in a list that is then cleared.",
			g.Steps, g.Bytes/device.Size(g.Steps))
	case growth.Rising:
		f.Message = fmt.Sprintf("The steps need more and more: their peak rose steadily from %v to %v over the trace.", g.Peak-g.Bytes, g.Peak)
	}
	if g.MayBeLayers {
		f.Message += " Without stacks, the layers of a single pass would look the same."
	}
	return f
}

// growthClause returns the growth that was found as the end of a sentence.
func (q *explainer) growthClause() string {
	g := q.grown
	if g.Pattern == growth.Collected {
		return fmt.Sprintf("%v of the %v peak is left from earlier steps, and seems to wait for %s garbage collector", g.Bytes, g.Peak, q.either("Python's", "the"))
	}
	clause := fmt.Sprintf("live memory grows from step to step, by %v over the trace", g.Bytes)
	if g.MayBeLayers {
		clause += ", unless those steps are the layers of one pass"
	}
	return clause
}

func (q *explainer) growthAdvice() string {
	if q.grown.Pattern == growth.Collected {
		return q.either("Break the cycle that holds those tensors, which torch.utils.viz._cycles.warn_tensor_cycles() reports; or call gc.collect() after each step.",
			"Free those blocks with the step's scope, rather than leaving them to the collector.")
	}
	return q.either("Find what each step keeps, such as a list of tensors or a loss that is not detached, or put a bound on the batch.",
		"Find what each step keeps, and free it with the step's scope; or put a bound on the batch.")
}
