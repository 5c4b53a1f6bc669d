package analysis

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// A trace does not mark its steps, so growth is told by its shape. In a sound loop, the blocks
// that are live at the end were made at the start or in the last step; where each step leaves
// some behind, they were made at even intervals all along. Where nothing is left behind but
// the steps get larger, each stretch of the trace peaks above the one before.
const (
	leastSteps = 4
	// Blocks of different sizes with no stack may have nothing in common, so more is asked of them.
	leastMixedSteps = 6
	// What is left behind counts from this part of the peak, and from leastLeft.
	partLeft  = 200
	leastLeft = device.MiB
	// Each kind of block that is looked at costs a pass over the trace, so only the heaviest are.
	mostGroups = 256
	// Rising peaks are looked for in this many stretches, and count from this part of the last.
	stretches = 6
	partRisen = 10
)

// growth returns a finding of no bytes if there is none.
func (q *inquiry) growth() Finding {
	end := q.t.Now() - 1
	if q.request != nil {
		end = min(end, q.at)
	}
	f := q.leftBehind(end)
	if peak := q.t.Peak; f.Bytes == 0 && q.request == nil && peak < end && peak > end-end/4 { // the program may have freed it all on its way out
		f = q.leftBehind(peak)
	}
	if f.Bytes == 0 {
		f = q.risingPeaks(end)
	}
	if f.Cause = Growth; !q.t.HasStacks() {
		f.Message += " Without stacks, the layers of a single pass would look the same."
	}
	return f
}

// leftBehind looks for blocks that step after step made, and that are still live at the end.
func (q *inquiry) leftBehind(end timeline.Moment) Finding {
	var left []*timeline.Block
	var steps int
	groups := q.survivors(end)
	slices.SortStableFunc(groups, func(x, y []*timeline.Block) int { return cmp.Compare(sizeOf(y), sizeOf(x)) })
	for _, group := range groups[:min(len(groups), mostGroups)] {
		if n, blocks := q.recurrence(group, end); n > 0 && !q.withinOneCall(blocks[0].From, blocks[len(blocks)-1].From) {
			left, steps = append(left, blocks...), max(steps, n)
		}
	}
	f := Finding{Bytes: sizeOf(left), Details: q.bySite(left)}
	if f.Bytes < max(slices.Max(q.t.Allocated[:end+1])/partLeft, leastLeft) {
		return Finding{}
	}
	f.Message = fmt.Sprintf("Each of %d steps left about %v behind that is never freed: %v so far.", steps, f.Bytes/device.Size(steps), f.Bytes)
	return f
}

func sizeOf(blocks []*timeline.Block) (sum device.Size) {
	for _, b := range blocks {
		sum += b.Size
	}
	return sum
}

// survivors groups the blocks that the trace made and that are live at the end: by
// stack, or without one by size. Sizes that do not recur are taken together.
func (q *inquiry) survivors(end timeline.Moment) (groups [][]*timeline.Block) {
	type kind struct {
		stack *trace.Stack
		size  device.Size
	}
	index := map[kind]int{}
	for b := range q.t.Born(1, end) {
		if b.State(end) != snapshot.Allocated {
			continue
		}
		k := kind{stack: b.Stack}
		if b.Stack == nil {
			k.size = b.Requested
		}
		if _, ok := index[k]; !ok {
			index[k], groups = len(groups), append(groups, nil)
		}
		groups[index[k]] = append(groups[index[k]], b)
	}
	var mixed []*timeline.Block
	groups = slices.DeleteFunc(groups, func(g []*timeline.Block) bool {
		rare := len(g) < leastSteps
		if rare && g[0].Stack == nil {
			mixed = append(mixed, g...)
		}
		return rare
	})
	slices.SortStableFunc(mixed, func(x, y *timeline.Block) int { return cmp.Compare(x.From, y.From) })
	return append(groups, mixed)
}

// recurrence returns the number of steps that made the blocks, if they came at even intervals
// over half the trace or more, up to its end, and raised the least that was live as they did.
// It leaves out the blocks from before those steps.
func (q *inquiry) recurrence(blocks []*timeline.Block, end timeline.Moment) (steps int, made []*timeline.Block) {
	if len(blocks) < leastSteps {
		return 0, nil
	}
	least := leastSteps
	if slices.ContainsFunc(blocks, func(b *timeline.Block) bool { return b.Stack == nil && b.Requested != blocks[0].Requested }) {
		least = leastMixedSteps
	}
	gaps := make([]timeline.Moment, len(blocks)-1)
	for i := range gaps {
		gaps[i] = blocks[i+1].From - blocks[i].From
	}
	usual := slices.Sorted(slices.Values(gaps))[max(len(gaps)-least+1, 0)] // there are enough gaps this long
	starts := []int{0}
	for i, gap := range gaps {
		if gap/4 > usual {
			starts = starts[:0]
		}
		if gap > usual/2 {
			starts = append(starts, i+1)
		}
	}
	if len(starts) > 2 && sizeOf(blocks[starts[0]:starts[1]])/4 > sizeOf(blocks[starts[1]:starts[2]]) { // the set-up, not a step
		starts = starts[1:]
	}
	made = blocks[starts[0]:]
	first, last := made[0].From, made[len(made)-1].From
	if len(starts) < least || last-first < end/2 || (end-last)/3 > usual {
		return 0, nil
	}
	if !alike(blocks, starts) {
		return 0, nil
	}
	floor := func(step int) device.Size {
		return slices.Min(q.t.Allocated[blocks[starts[step]].From:blocks[starts[step+1]].From])
	}
	// The first step makes more than its share, and the last may be unfinished.
	from, to := 1, len(starts)-2
	added := sizeOf(blocks[starts[from+1]:starts[to+1]])
	if floor(to)-floor(from) < max(added/2, 1) {
		return 0, nil
	}
	return len(starts), made
}

// alike reports whether most steps left about as much as each other. Weights, and then
// an optimizer's state, also come in a few bursts, but those are far from equal.
func alike(blocks []*timeline.Block, starts []int) bool {
	left := make([]device.Size, len(starts))
	for i, start := range starts {
		end := len(blocks)
		if i+1 < len(starts) {
			end = starts[i+1]
		}
		left[i] = sizeOf(blocks[start:end])
	}
	slices.Sort(left)
	quarter := (len(left) - 1) / 4
	return left[len(left)-1-quarter]/4 < left[quarter]
}

// risingPeaks looks for steps that free what they make, and each need more than the last.
func (q *inquiry) risingPeaks(end timeline.Moment) Finding {
	if end < stretches {
		return Finding{}
	}
	var peaks [stretches]device.Size
	for i := range peaks {
		peaks[i] = slices.Max(q.t.Allocated[int(end)*i/stretches : int(end)*(i+1)/stretches+1])
	}
	first, last := peaks[0], peaks[stretches-1]
	for i := 1; i < stretches; i++ {
		if peaks[i]-peaks[i-1] <= max((last-first)/(4*stretches), 0) {
			return Finding{}
		}
	}
	fellBack := slices.Min(q.t.Allocated[end/2:end+1]) < first // as a pass over the layers never does
	if last-first < max(last/partRisen, leastLeft) || q.turnover(end)/leastSteps < last || !fellBack && q.withinOneCall(end/stretches, end) {
		return Finding{}
	}
	return Finding{Bytes: last - first, Message: fmt.Sprintf("The steps need more and more: their peak rose steadily from %v to %v over the trace.", first, last)}
}

// passes is the functions whose loops go over a model's layers, and not over steps.
var passes = []string{"forward", "__init__", "_apply", "load_state_dict", "from_pretrained", "deepcopy", "backward"}

// withinOneCall reports whether all that was allocated between two moments came from one line of such a function.
func (q *inquiry) withinOneCall(from, to timeline.Moment) bool {
	var shared []trace.Frame // the outermost frames that all have
	seen := map[*trace.Stack]bool{}
	for b := range q.t.Born(from, to) {
		frames := b.Stack.Frames()
		if seen[b.Stack] {
			continue
		}
		if seen[b.Stack] = true; len(seen) == 1 {
			shared = frames
		}
		n := 0
		for n < min(len(shared), len(frames)) && shared[len(shared)-1-n] == frames[len(frames)-1-n] {
			n++
		}
		shared = shared[len(shared)-n:]
		if !slices.ContainsFunc(shared, func(f trace.Frame) bool { return slices.Contains(passes, f.Function) }) {
			return false
		}
	}
	return len(seen) > 0
}
