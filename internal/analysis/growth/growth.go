// Package growth finds live memory that rises from one step of a program to the next.
//
// In a sound loop, the blocks that are live at the end were made at the start or in the last step.
// Where each step leaves some behind, one line of the program has live blocks from many steps.
// A trace that marks its steps shows that after three of them. In any other, it is told by the shape of the trace.
package growth

import (
	"cmp"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// Pattern is a way in which memory grows.
type Pattern uint8

// The patterns.
const (
	None      Pattern = iota
	Leak              // Each step leaves blocks behind, and they stay.
	Collected         // Each step leaves blocks behind, and those of several steps are then freed together.
	Rising            // Each step frees what it makes, and needs more than the last.
)

// Growth is what [Find] found.
type Growth struct {
	Pattern Pattern
	Bytes   device.Size
	// Blocks is what was left behind, and Steps is the number of steps that left it. Rising has neither.
	Blocks []*timeline.Block
	Steps  int
	// Peak is the live memory of which Bytes is a part.
	Peak device.Size
	// MayBeLayers says that nothing in the trace tells its steps from the layers of a single pass.
	MayBeLayers bool
}

const (
	// What is left behind counts from this part of the peak, and from leastLeft.
	partLeft  = 200
	leastLeft = device.MiB
	// Each kind of block that is looked at costs a pass over the trace, so only the heaviest are.
	mostKinds = 256
)

// finder holds what the searches share.
type finder struct {
	t      *timeline.Timeline
	calls  timeline.Calls
	ranges []timeline.Range
	steps  []timeline.Step // This is empty unless marks or stacks show the steps.
	marked bool
}

// Find looks at a whole trace.
func Find(t *timeline.Timeline) Growth {
	f := newFinder(t)
	end := t.Now() - 1
	g := f.leftBehind(end, min(t.Peak, end))
	// The program may have freed it all on its way out.
	moments := []timeline.Moment{t.Peak}
	// Without stacks, the temporaries of the last allocations would be taken for leaks by their sizes.
	if n := t.AllocationsBy(end); n > 0 && t.HasStacks() {
		moments = append(moments, t.Blocks[n-1].From)
	}
	for _, m := range moments {
		if g.Pattern != None || m >= end || m <= end-end/3 {
			continue
		}
		earlier := f.leftBehind(m, min(t.Peak, m))
		if earlier.Pattern != Leak || f.freedTogether(earlier.Blocks) {
			g = earlier
		}
	}
	return f.finish(g, end)
}

// freedTogether reports whether most of the bytes of some blocks were freed with no allocation between them.
// A backward pass also frees what many forward passes have left, but it allocates as it goes.
func (f *finder) freedTogether(blocks []*timeline.Block) bool {
	freed := map[int]device.Size{}
	var most device.Size
	for _, b := range blocks {
		n := f.t.AllocationsBy(min(b.Freed, f.t.Now()-1))
		freed[n] += b.Size
		most = max(most, freed[n])
	}
	return most > sizeOf(blocks)/2
}

// Before looks at the part of a trace that leads to a moment, such as that of a failure.
func Before(t *timeline.Timeline, end timeline.Moment) Growth {
	f := newFinder(t)
	end = min(end, t.Now()-1)
	return f.finish(f.leftBehind(end, end), end)
}

func newFinder(t *timeline.Timeline) *finder {
	f := &finder{t: t, ranges: t.Ranges()}
	if steps, basis := t.Steps(); basis >= timeline.StepsByCall {
		f.steps = steps
		f.marked = basis == timeline.StepsByMark
	}
	return f
}

func (f *finder) finish(g Growth, end timeline.Moment) Growth {
	if g.Pattern == None {
		g = f.risingPeaks(end)
	}
	g.MayBeLayers = !f.marked && !f.t.HasStacks()
	return g
}

// leftBehind returns the larger of what has leaked by the end, and what waits to be collected at the peak.
func (f *finder) leftBehind(end, peak timeline.Moment) Growth {
	collected, cyclic := f.collected(end, peak)
	leak := Growth{Pattern: Leak, Peak: slices.Max(f.t.Allocated[:end+1])}
	for _, blocks := range f.survivors(end) {
		if cyclic[f.kindOf(blocks[0])] {
			continue
		}
		steps, left := f.leakBySteps(blocks, end)
		if steps == 0 {
			steps, left = f.leakByShape(blocks, end)
		}
		if steps > 0 && !f.withinOnePass(left[0].From, left[len(left)-1].From) {
			leak.Blocks = append(leak.Blocks, left...)
			leak.Steps = max(leak.Steps, steps)
		}
	}
	leak.Bytes = sizeOf(leak.Blocks)
	if leak.Bytes < max(leak.Peak/partLeft, leastLeft, collected.Bytes) {
		return collected
	}
	return leak
}

// kind is what the blocks from one line of the program have in common: their calls, or without a stack their size.
type kind struct {
	stack *trace.Stack
	size  device.Size
}

func (f *finder) kindOf(b *timeline.Block) kind {
	if b.Stack == nil {
		return kind{size: b.Requested}
	}
	return kind{stack: cmp.Or(f.calls.Of(b.Stack), b.Stack)}
}

// survivors groups by kind the blocks that the trace made and that are live at a moment, the heaviest kinds first.
// Blocks that have no stack and whose sizes do not recur make one group.
func (f *finder) survivors(m timeline.Moment) (groups [][]*timeline.Block) {
	index := map[kind]int{}
	for b := range f.t.AllocatedBetween(1, m) {
		if b.State(m) != snapshot.Allocated {
			continue
		}
		k := f.kindOf(b)
		if _, ok := index[k]; !ok {
			index[k] = len(groups)
			groups = append(groups, nil)
		}
		groups[index[k]] = append(groups[index[k]], b)
	}
	var mixed []*timeline.Block
	for _, group := range groups {
		if len(group) < leastKnownSteps && group[0].Stack == nil {
			mixed = append(mixed, group...)
		}
	}
	slices.SortStableFunc(mixed, func(x, y *timeline.Block) int { return cmp.Compare(x.From, y.From) })
	groups = slices.DeleteFunc(append(groups, mixed), func(group []*timeline.Block) bool { return len(group) < leastKnownSteps })
	slices.SortStableFunc(groups, func(x, y []*timeline.Block) int { return cmp.Compare(sizeOf(y), sizeOf(x)) })
	return groups[:min(len(groups), mostKinds)]
}

// withinOnePass reports whether marks or stacks show that two moments lie in one step, or in one pass over a model.
func (f *finder) withinOnePass(from, to timeline.Moment) bool {
	if i := f.stepAt(from); f.marked && i >= 0 && i == f.stepAt(to) && i < len(f.steps)-1 {
		return true
	}
	if slices.ContainsFunc(f.ranges, func(r timeline.Range) bool { return r.Holds(from) && r.Holds(to) && r.IsPass() }) {
		return true
	}
	optimizer := slices.IndexFunc(f.ranges, timeline.Range.IsOptimizerStep)
	switch {
	case optimizer >= 0 && !f.marked && !f.t.HasStacks(): // The optimizer ran only once, so all that came before was one step.
		return to < f.ranges[optimizer].Until
	case optimizer < 0 && f.marked && f.stepAt(from) != f.stepAt(to): // The stacks of a loop that only calls the model are those of one pass.
		return false
	}
	return f.t.WithinOnePass(&f.calls, from, to)
}

func sizeOf(blocks []*timeline.Block) (sum device.Size) {
	for _, b := range blocks {
		sum += b.Size
	}
	return sum
}

// alike reports whether most steps left about as much as each other. Weights, and then
// an optimizer's state, also come in a few bursts, but those are far from equal.
func alike(steps [][]*timeline.Block) bool {
	left := make([]device.Size, len(steps))
	for i, blocks := range steps {
		left[i] = sizeOf(blocks)
	}
	slices.Sort(left)
	quarter := (len(left) - 1) / 4
	return left[len(left)-1-quarter]/4 < left[quarter]
}

// withoutSetUp drops the first step if it left far more than the second.
func withoutSetUp(steps [][]*timeline.Block) [][]*timeline.Block {
	if len(steps) > 2 && sizeOf(steps[0])/4 > sizeOf(steps[1]) {
		return steps[1:]
	}
	return steps
}

// mayBeUnrelated reports whether blocks have no stacks and differ in size, so that they may have nothing in common.
func mayBeUnrelated(blocks []*timeline.Block) bool {
	return slices.ContainsFunc(blocks, func(b *timeline.Block) bool { return b.Stack == nil && b.Requested != blocks[0].Requested })
}
