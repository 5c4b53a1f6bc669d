package category

import (
	"regexp"
	"slices"
	"sort"

	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// Kind is a kind of pass. Where two overlap, the later in this list counts: an optimizer
// may run the forward pass in a closure, and a backward pass may recompute it.
type Kind uint8

// The kinds of pass.
const (
	NoPass Kind = iota
	Optimizer
	Forward
	Backward
)

// String returns a name for people, which is empty for NoPass.
func (k Kind) String() string {
	return [...]string{"", "optimizer step", "forward pass", "backward pass"}[k]
}

// pass is a run of allocations of one kind, with the frees that belong to it.
// Its events lead to the moments from `from` up to but not including `until`.
type pass struct {
	kind        Kind
	from, until timeline.Moment
	lastAlloc   timeline.Moment
	// unfinished says that a request failed in a backward pass, or that the trace ends inside it.
	unfinished bool
}

// passes are in order and do not overlap.
type passes []pass

// after returns the first pass that has an event after a moment, and false if there is none.
func (all passes) after(m timeline.Moment) (pass, bool) {
	i := sort.Search(len(all), func(i int) bool { return all[i].until > m+1 })
	if i == len(all) {
		return pass{}, false
	}
	return all[i], true
}

// at returns the pass of the event before a moment, or the zero pass.
func (all passes) at(m timeline.Moment) pass {
	if p, ok := all.after(m - 1); ok && p.from <= m {
		return p
	}
	return pass{}
}

func (all passes) ofKind(kind Kind) passes {
	return slices.DeleteFunc(slices.Clone(all), func(p pass) bool { return p.kind != kind })
}

// passNames matches the annotations that programs and PyTorch put around a pass.
var passNames = map[Kind]*regexp.Regexp{
	Optimizer: regexp.MustCompile(`^Optimizer\.step#`),
	Forward:   regexp.MustCompile(`(?i)^[#\s]*(model[\s_.]|DistributedDataParallel\.)?(forward|fwd)([\s_]pass)?[#\s_\d]*$`),
	Backward:  regexp.MustCompile(`(?i)^[#\s]*((model|loss)[\s_.])?(backward|bwd)([\s_]pass)?[#\s_\d]*$`),
}

// annotatedPasses returns the passes that annotations name. They may overlap.
func annotatedPasses(t *timeline.Timeline) []pass {
	var marked []pass
	kinds := map[string]Kind{}
	for _, r := range t.Ranges() {
		if _, known := kinds[r.Name]; !known {
			kinds[r.Name] = NoPass
			for kind, pattern := range passNames {
				if pattern.MatchString(r.Name) {
					kinds[r.Name] = kind
				}
			}
		}
		if kind := kinds[r.Name]; kind != NoPass {
			marked = append(marked, pass{kind: kind, from: r.From, until: r.Until})
		}
	}
	return marked
}

// kindsByMoment returns the kind of pass that each moment up to now is in.
func kindsByMoment(marked []pass, now timeline.Moment) []Kind {
	kinds := make([]Kind, now+1)
	var painted [Backward + 1]timeline.Moment // Each kind is filled in up to here, so that no moment is visited twice for it.
	slices.SortFunc(marked, func(x, y pass) int { return int(x.from - y.from) })
	for _, p := range marked {
		for m := max(p.from, painted[p.kind]); m < p.until; m++ {
			kinds[m] = max(kinds[m], p.kind)
		}
		painted[p.kind] = max(painted[p.kind], p.until)
	}
	return kinds
}

// passFinder divides a trace into passes.
type passFinder struct {
	t      *timeline.Timeline
	reader *clueReader
	marked []Kind // This has an entry for each moment.
}

func findPasses(t *timeline.Timeline, reader *clueReader) (passes, Basis) {
	if !t.HasTrace() {
		if reader.anyPython {
			return nil, StacksOnly
		}
		return nil, Nothing
	}
	marked := annotatedPasses(t)
	finder := passFinder{t: t, reader: reader, marked: kindsByMoment(marked, t.Now())}
	found := finder.divide()
	if len(found.ofKind(Backward)) > 0 {
		return found, Passes
	}
	if reader.python[trace.Alloc] {
		return found, NoBackward
	}
	if unwound := findUnwindings(t, passes(marked).ofKind(Optimizer)); len(unwound) > 0 {
		finder.marked = kindsByMoment(append(marked, unwound...), t.Now())
		return finder.divide(), Order
	}
	if t.Source.Allocator() == snapshot.PyTorch || reader.anyPython {
		return found, NoBackward
	}
	return nil, Nothing
}

// kindAt returns the kind of pass of the event before a moment.
func (f *passFinder) kindAt(m timeline.Moment) Kind {
	return max(f.marked[m], f.reader.ofEvent(&f.t.Events[m-1]).kind())
}

// divide returns a pass for each run of allocations of one kind, including the runs that are in no pass.
func (f *passFinder) divide() passes {
	var found passes
	var first *timeline.Block // This is the first block of the latest pass.
	for b := range f.t.AllocatedBetween(1, f.t.Now()-1) {
		kind := f.kindAt(b.From)
		if len(found) > 0 {
			last := &found[len(found)-1]
			if kind == last.kind || last.kind == Backward && f.isHook(first, b) {
				last.lastAlloc = b.From
				continue
			}
			f.finish(last, first, b.From)
		}
		found = append(found, pass{kind: kind, from: b.From, lastAlloc: b.From})
		first = b
	}
	if len(found) > 0 {
		f.finish(&found[len(found)-1], first, f.t.Now())
	}
	return found
}

// isRootGradient reports whether b, the first block of a backward pass, is the gradient of the loss. The call
// of backward makes that scalar on the caller's thread before anything else, and frees it when it returns.
func (f *passFinder) isRootGradient(b *timeline.Block) bool {
	return isScalar(f.t, b) && (f.reader.of(b.Stack).caller || b.Stack == nil && !f.reader.python[trace.Alloc])
}

// isHook reports whether b, whose stack does not show a backward pass, is nevertheless made
// during the one that began with first: by a hook on autograd's thread, or by some other thread.
func (f *passFinder) isHook(first, b *timeline.Block) bool {
	return b.Stack != nil && !f.reader.of(b.Stack).main && f.isRootGradient(first) && first.Freed > b.From
}

// finish finds the end of a pass, which is before the next one begins.
func (f *passFinder) finish(p *pass, first *timeline.Block, next timeline.Moment) {
	p.until = p.lastAlloc + 1
	for m := p.until; m < next; m++ {
		if action := f.t.Events[m-1].Action; action != trace.FreeRequested && f.t.Counts[trace.FreeRequested] > 0 {
			continue
		}
		if f.kindAt(m) != p.kind {
			break
		}
		p.until = m + 1
	}
	if p.kind == Backward {
		f.finishBackward(p, first, next)
	}
}

// finishBackward extends a backward pass to the free of its root gradient, or else finds that it is unfinished.
func (f *passFinder) finishBackward(p *pass, first *timeline.Block, next timeline.Moment) {
	root := f.rootGradient(p, first)
	if root != nil && root.Freed < next {
		p.until = max(p.until, root.Freed+1)
	} else if next == f.t.Now() {
		p.unfinished = root != nil || p.lastAlloc == next-1
	}
	// After a failure the exception frees the pass's blocks in no telling order, so the pass is taken to end there.
	i, _ := slices.BinarySearch(f.t.Failures, int(p.lastAlloc))
	if i == len(f.t.Failures) {
		return
	}
	failure := timeline.Moment(f.t.Failures[i])
	if failure < next && f.t.AttemptBefore(failure) < p.until && (root == nil || root.Freed > failure) {
		p.until = failure + 1
		p.unfinished = true
	}
}

// rootGradient returns the root gradient of a backward pass whose first block is first, or nil if none can be told.
func (f *passFinder) rootGradient(p *pass, first *timeline.Block) (root *timeline.Block) {
	if f.isRootGradient(first) {
		return first
	}
	for earlier := range f.t.AllocatedBetween(1, p.from) {
		if earlier != first || f.reader.python[trace.FreeRequested] {
			return nil
		}
	}
	// The trace begins inside the pass, and its frees have no stacks to show where that ends.
	for b := range f.t.AllocatedBetween(0, 0) {
		if isScalar(f.t, b) && p.lastAlloc < b.Freed && b.Freed < f.t.Now() && (root == nil || b.Freed < root.Freed) {
			root = b
		}
	}
	return root
}

// isScalar reports whether b can be a tensor of one element. The profiler records no size below that of the smallest block.
func isScalar(t *timeline.Timeline, b *timeline.Block) bool {
	return b.Requested <= 8 || t.Source == snapshot.Profiler && b.Requested <= 512
}
