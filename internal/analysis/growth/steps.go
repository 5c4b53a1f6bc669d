package growth

import (
	"cmp"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
)

const (
	// leastKnownSteps is how many steps must have left blocks. A sound loop often holds those of two: the last step's and its own.
	leastKnownSteps = 3
	// A leak that began after the middle of the trace must have lasted this many steps.
	leastLateSteps = 8
	// Blocks that wait to be collected count from this part of the peak, since they do go in the end.
	partCollected = 10
)

// stepAt returns the index of the step in which the event that leads to m lies, or -1 if it is before the first.
func (f *finder) stepAt(m timeline.Moment) int {
	after, _ := slices.BinarySearchFunc(f.steps, m+1, func(s timeline.Step, m timeline.Moment) int { return cmp.Compare(s.From, m) })
	return after - 1
}

// byStep splits blocks, which are in the order of their allocation, by the step that made them. It drops those from before the first step.
func (f *finder) byStep(blocks []*timeline.Block) (steps [][]*timeline.Block) {
	previous := -1
	for _, b := range blocks {
		step := f.stepAt(b.From)
		if step < 0 {
			continue
		}
		if step != previous {
			steps = append(steps, nil)
			previous = step
		}
		steps[len(steps)-1] = append(steps[len(steps)-1], b)
	}
	return steps
}

// leakBySteps returns the number of steps that made the blocks, and those blocks, if most steps up to
// the end made some and live memory rose as they did. It does not rise where a queue replaces its oldest blocks.
func (f *finder) leakBySteps(blocks []*timeline.Block, end timeline.Moment) (int, []*timeline.Block) {
	left := withoutSetUp(f.byStep(blocks))
	if len(left) < leastKnownSteps || len(left) < leastMixedSteps && mayBeUnrelated(blocks) || !alike(left) {
		return 0, nil
	}
	stepOf := func(i int) int { return f.stepAt(left[i][0].From) }
	first, last, final := stepOf(0), stepOf(len(left)-1), f.stepAt(end)
	if last < final-1 || 2*len(left) <= final-first || len(left) < min(final/2, leastLateSteps) {
		return 0, nil
	}
	// The first step makes more than its share, and the last may be unfinished.
	from, to := f.steps[stepOf(1)], f.steps[last]
	added := sizeOf(slices.Concat(left[1 : len(left)-1]...))
	if f.rise(from, to, end) < added/2 {
		return 0, nil
	}
	return len(left), slices.Concat(left...)
}

// rise returns how much more is live in one step than in an earlier one. What a step starts with includes
// the last step's output, which may vary in size, so the least that is live in each is compared too.
func (f *finder) rise(from, to timeline.Step, end timeline.Moment) device.Size {
	live := func(s timeline.Step) []device.Size { return f.t.Allocated[s.From-1 : min(s.Until, end+1)] }
	earlier, later := live(from), live(to)
	return max(later[0]-earlier[0], slices.Min(later)-slices.Min(earlier))
}

// collected returns the blocks that are live at the peak and that wait to be freed together with those of
// other steps. It also returns the kinds of block that are freed in that way, whether or not they amount to much.
func (f *finder) collected(end, peak timeline.Moment) (Growth, map[kind]bool) {
	if len(f.steps) < leastKnownSteps {
		return Growth{}, nil
	}
	made := map[kind][]*timeline.Block{}
	var kinds []kind
	for _, blocks := range slices.Concat(f.survivors(peak), f.survivors(end)) {
		k := f.kindOf(blocks[0])
		if _, seen := made[k]; !seen && len(f.byStep(blocks)) >= leastKnownSteps {
			made[k] = nil
			kinds = append(kinds, k)
		}
	}
	for b := range f.t.AllocatedBetween(1, end) {
		k := f.kindOf(b)
		if blocks, wanted := made[k]; wanted {
			made[k] = append(blocks, b)
		}
	}

	g := Growth{Pattern: Collected, Peak: f.t.Allocated[peak]}
	cyclic := map[kind]bool{}
	for _, k := range kinds {
		waiting, ok := f.waiting(made[k], end, peak)
		if ok {
			cyclic[k] = true
			g.Blocks = append(g.Blocks, waiting...)
			g.Steps = max(g.Steps, len(f.byStep(waiting)))
		}
	}
	g.Bytes = sizeOf(g.Blocks)
	if g.Bytes < max(g.Peak/partCollected, leastLeft) {
		return Growth{}, cyclic
	}
	return g, cyclic
}

// waiting reports whether the blocks of one kind are collected while the program goes on, and returns those that wait for it at the peak.
func (f *finder) waiting(blocks []*timeline.Block, end, peak timeline.Moment) (waiting []*timeline.Block, ok bool) {
	// Frees are together if no allocation lies between them.
	together := map[int][]*timeline.Block{}
	for _, b := range blocks {
		if b.Freed <= end {
			n := f.t.AllocationsBy(b.Freed)
			together[n] = append(together[n], b)
		}
	}
	collected := map[*timeline.Block]bool{}
	var latest timeline.Moment // This is when the last collection was.
	for _, freed := range together {
		if len(freed) < leastKnownSteps || len(f.byStep(freed)) < leastKnownSteps {
			continue
		}
		// A program that frees everything as it ends has no collector to blame.
		ok = ok || freed[0].Freed < blocks[len(blocks)-1].From
		latest = max(latest, freed[0].Freed)
		for _, b := range freed {
			collected[b] = true
		}
	}
	for _, b := range blocks {
		// Without stacks, the blocks of the step that is under way may only share a size with the others.
		uncollected := b.Freed > end && b.From > latest && (b.Stack != nil || f.stepAt(b.From) < f.stepAt(end))
		if b.From <= peak && peak < b.Freed && (collected[b] || uncollected) {
			waiting = append(waiting, b)
		}
	}
	return waiting, ok
}
