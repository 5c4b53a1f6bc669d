package category

import (
	"slices"
	"strings"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/trace"
)

// briefLife is the most events that a block may live for, and still count as scratch space and not as a weight or a bucket.
const briefLife = 6

// judge gives a block its category by its stack and its lifetime.
type judge struct {
	t        *timeline.Timeline
	reader   *clueReader
	passes   passes
	backward passes
	// ends has the last allocation of each forward pass and of each step, and the failures, in order.
	ends []timeline.Moment
	// recomputations has the last allocation of each forward pass that a backward pass repeats, in order.
	recomputations []timeline.Moment
	// zeroGrads are the annotations of zero_grad.
	zeroGrads passes
	// setUp is the moment at which the model first ran, and lastAlloc is that of the trace's last allocation.
	setUp, lastAlloc timeline.Moment
	// lastingSizes has the sizes that a parameter may have.
	lastingSizes map[device.Size]bool
}

func newJudge(t *timeline.Timeline, reader *clueReader, all passes) *judge {
	j := &judge{t: t, reader: reader, passes: all, backward: all.ofKind(Backward), lastingSizes: map[device.Size]bool{}}
	if len(all) > 0 {
		j.lastAlloc = all[len(all)-1].lastAlloc
	}
	for _, r := range t.Ranges() {
		if strings.HasPrefix(r.Name, "Optimizer.zero_grad#") {
			j.zeroGrads = append(j.zeroGrads, pass{from: r.From, until: r.Until})
		}
	}
	j.findEnds()
	j.findRecomputations()
	for i := range t.Blocks {
		b := &t.Blocks[i]
		c := reader.of(b.Stack)
		if b.From < j.setUp && j.lasts(b) && c.kind() == NoPass || c.role == loading || c.role == gathering {
			j.lastingSizes[b.Requested] = true
		}
	}
	return j
}

func (j *judge) findEnds() {
	j.ends = []timeline.Moment{j.lastAlloc}
	j.setUp = j.t.Now()
	for _, p := range j.passes {
		if p.kind == Forward {
			j.ends = append(j.ends, p.lastAlloc)
		}
		if p.kind == Forward || p.kind == Backward {
			j.setUp = min(j.setUp, p.from)
		}
	}
	// Where nothing marks the first forward pass, it has begun by the time of the first block that is saved for the backward pass.
	for b := range j.t.AllocatedBetween(1, j.setUp) {
		if b.Stack == nil && j.passes.at(b.Freed).kind == Backward {
			j.setUp = b.From
			break
		}
	}
	for _, failure := range j.t.Failures {
		j.ends = append(j.ends, timeline.Moment(failure))
	}
	// Steps are needed only to part one forward pass from the next, where no backward pass lies between them.
	if len(j.backward) == 0 {
		steps, _ := j.t.Steps()
		for _, step := range steps {
			last := step.Until - 1
			for last > step.From && j.t.Events[last-1].Action != trace.Alloc {
				last--
			}
			j.ends = append(j.ends, last)
			j.setUp = min(j.setUp, step.Until)
		}
	}
	slices.Sort(j.ends)
}

func (j *judge) findRecomputations() {
	inside := false
	for b := range j.t.AllocatedBetween(1, j.t.Now()-1) {
		c := j.reader.of(b.Stack)
		switch {
		case !c.recomputing:
		case inside:
			j.recomputations[len(j.recomputations)-1] = b.From
		default:
			j.recomputations = append(j.recomputations, b.From)
		}
		inside = c.recomputing
	}
}

// lasts reports whether b is never freed, or else stays from the set-up or from an early step to the
// last allocation. After that allocation a program may free everything.
func (j *judge) lasts(b *timeline.Block) bool {
	n := len(j.backward)
	early := b.From < j.setUp || n > 1 && b.From < j.backward[n-2].from
	return b.Freed > j.t.Now() || early && b.Freed > j.lastAlloc
}

func (j *judge) isBrief(b *timeline.Block) bool { return !j.lasts(b) && b.Freed-b.From <= briefLife }

// liveAtAny reports whether b is allocated at one of some moments, which are in order.
func liveAtAny(b *timeline.Block, moments []timeline.Moment) bool {
	i, _ := slices.BinarySearch(moments, b.From)
	return i < len(moments) && moments[i] < b.Freed
}

// category returns Unknown for a block that only its size can explain.
func (j *judge) category(b *timeline.Block) Category {
	c := j.reader.of(b.Stack)
	made := j.passes.at(b.From)
	switch {
	case c.role == gathering:
		return Parameters
	case c.role == exchanging, c.role == bucketing && !j.isBrief(b):
		return Communication
	case c.role == preparing && j.lasts(b):
		return Workspaces
	case c.role == updating:
		return Temporaries
	case c.role == loading && !j.isBrief(b), c.role == constructing && j.lasts(b) && b.From < j.setUp:
		return Parameters
	case c.role == optimizing && (made.kind != Optimizer || c.backward):
		return j.ofOptimizer(b, made)
	case made.kind == Backward:
		return j.ofBackward(b, c, made)
	case j.freedByZeroGrad(b):
		return Gradients
	case c.backward:
		return j.ofUnfinishedBackward(b, c)
	case j.passes.at(b.Freed).kind == Backward:
		return Activations
	case made.kind == Optimizer:
		return j.ofOptimizer(b, made)
	case c.role == caching && (liveAtAny(b, j.ends) || j.lasts(b)):
		return KVCache
	case made.kind == Forward, c.kind() == Forward:
		return j.ofForward(b)
	}
	return j.ofProgram(b)
}

func (j *judge) freedByZeroGrad(b *timeline.Block) bool {
	if b.Freed == 0 || b.Freed >= j.t.Now() {
		return false
	}
	return j.reader.of(j.t.Events[b.Freed-1].Stack).role == clearing || j.zeroGrads.at(b.Freed).until != 0
}

// ofOptimizer judges a block that an optimizer made. It is state if it is still there when the next pass begins.
func (j *judge) ofOptimizer(b *timeline.Block, made pass) Category {
	next, ok := j.passes.after(made.until - 1)
	if b.Freed > j.t.Now() || made.until == 0 || ok && b.Freed > next.from {
		return OptimizerState
	}
	return Temporaries
}

// ofBackward judges a block that a backward pass made.
func (j *judge) ofBackward(b *timeline.Block, c clues, made pass) Category {
	switch survives := b.Freed >= made.until; {
	case survives && made.unfinished:
		return j.ofUnfinishedBackward(b, c)
	case survives:
		return Gradients
	case c.recomputing && liveAtAny(b, j.recomputations):
		return Activations
	case c.role == reducing:
		return Communication
	}
	return Temporaries
}

// ofUnfinishedBackward judges a block of a backward pass whose end is not in the trace.
func (j *judge) ofUnfinishedBackward(b *timeline.Block, c clues) Category {
	switch {
	case c.recomputing:
		return Activations
	case j.lastingSizes[b.Requested], c.role == reducing:
		return Gradients
	}
	return Temporaries
}

// ofForward judges a block that a forward pass made, and that no backward pass freed.
func (j *judge) ofForward(b *timeline.Block) Category {
	next, trained := j.backward.after(b.From)
	switch {
	case j.interrupted(b), !trained && (liveAtAny(b, j.ends) || j.lasts(b)):
		return Activations
	case !trained, b.Freed < next.from:
		return Temporaries
	}
	return Outputs
}

// interrupted reports whether b is still live when its step is cut short: by a
// failure in the forward pass, or by anything in the backward pass.
func (j *judge) interrupted(b *timeline.Block) bool {
	next, trained := j.backward.after(b.From)
	if i, _ := slices.BinarySearch(j.t.Failures, int(b.From)); i < len(j.t.Failures) {
		if failure := timeline.Moment(j.t.Failures[i]); failure < b.Freed && (!trained || failure < next.from) {
			return true
		}
	}
	return trained && next.unfinished && b.Freed >= next.from
}

// ofProgram judges a block that was made outside any pass, or before the trace began.
func (j *judge) ofProgram(b *timeline.Block) Category {
	next, trained := j.backward.after(b.From)
	traced := 0 < b.From && b.From < j.t.Now()
	switch {
	case !traced && b.Stack == nil:
		return Unknown
	case traced && b.From >= j.setUp && len(j.backward) > 0 && j.interrupted(b):
		return Activations
	case trained && b.Freed < next.from, !trained && traced && !liveAtAny(b, j.ends):
		return Temporaries
	case b.Stack == nil, j.lasts(b) && b.From < j.setUp:
		return Unknown
	}
	return Other
}

// revise decides what the blocks cannot tell one at a time.
func (j *judge) revise(categories map[*timeline.Block]Category) {
	j.findRetainedGraphs(categories)
	j.findWorkspaces(categories)
	j.findBucketViews(categories)
	matchSizes(j, categories)
	j.followReplacements(categories)
}

// findRetainedGraphs corrects the outputs of a backward pass that frees few of the blocks that were saved
// for it, as with retain_graph=True. Those that it leaves are then activations.
func (j *judge) findRetainedGraphs(categories map[*timeline.Block]Category) {
	freed := map[timeline.Moment]int{}
	kept := map[timeline.Moment][]*timeline.Block{}
	for b := range j.t.AllocatedBetween(1, j.t.Now()-1) {
		if category := categories[b]; category == Activations || category == Outputs {
			next, _ := j.backward.after(b.From)
			if category == Outputs {
				kept[next.from] = append(kept[next.from], b)
			} else {
				freed[next.from]++
			}
		}
	}
	for start, blocks := range kept {
		if len(blocks) > 2*freed[start] {
			for _, b := range blocks {
				categories[b] = Activations
			}
		}
	}
}

// findBucketViews corrects DDP's buckets where no backward pass leaves gradients of its own behind.
// The gradients are then views of the buckets, as with gradient_as_bucket_view=True.
func (j *judge) findBucketViews(categories map[*timeline.Block]Category) {
	var buckets []*timeline.Block
	for i := range j.t.Blocks {
		b := &j.t.Blocks[i]
		switch {
		case categories[b] == Gradients, b.From == 0 && categories[b] == Unknown && !isWorkspaceSize(b.Requested) && j.lasts(b):
			return
		case categories[b] == Communication && j.reader.of(b.Stack).role == bucketing:
			buckets = append(buckets, b)
		}
	}
	if len(buckets) == 0 || len(j.backward) == 0 || j.backward[0].unfinished {
		return
	}
	// DDP makes its buckets anew after the first backward pass, and the first ones may stay allocated although unused.
	rebuilt := buckets[len(buckets)-1].From > j.backward[0].from
	for _, b := range buckets {
		if stale := rebuilt && b.From < j.backward[0].from && j.lasts(b); !stale {
			categories[b] = Gradients
		}
	}
}

// followReplacements corrects the blocks with which an optimizer replaces parameters, as in p.data = p.data - update.
// The new block is the last of its size to be allocated before the old one is freed.
func (j *judge) followReplacements(categories map[*timeline.Block]Category) {
	for i := range j.t.Blocks {
		old := &j.t.Blocks[i]
		if categories[old] != Parameters {
			continue
		}
		step := j.passes.at(old.Freed)
		if step.kind != Optimizer {
			continue
		}
		var replacement *timeline.Block
		for b := range j.t.AllocatedBetween(max(step.from, old.Freed-2*briefLife), old.Freed) {
			if b.Requested == old.Requested && categories[b] == OptimizerState {
				replacement = b
			}
		}
		if replacement != nil {
			categories[replacement] = Parameters
		}
	}
}
