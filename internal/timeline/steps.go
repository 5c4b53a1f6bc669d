package timeline

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/trace"
)

// Step is one turn of the program's main loop. Its events lead to the moments from From up to
// but not including Until. So it starts in the state of moment From-1, and ends in that of Until-1.
type Step struct {
	Name        string // This is its mark's, if the mark is around the whole step.
	From, Until Moment
	// Trailing marks what follows the optimizer's last step: the start of a step that failed, or only the program's tidying up.
	Trailing bool
}

// StepBasis says how the steps of a trace were found.
type StepBasis uint8

// The bases, from the weakest to the surest.
const (
	NoSteps     StepBasis = iota
	StepsBySize           // A size is requested at even intervals. The layers of a single pass look the same.
	StepsByCall           // A line allocates at even intervals, and not within one pass over a model.
	StepsByMark           // The program or its framework annotates each step.
)

// String returns words that can follow "the steps are".
func (b StepBasis) String() string {
	return [...]string{"not known", "inferred from sizes that recur", "inferred from calls that recur", "marked by annotations"}[b]
}

// Steps returns the steps in order, and how they were found. Each ends where the next begins, and the last one
// at the end of the trace, so that it may be unfinished. What comes before the first step is in none.
func (t *Timeline) Steps() ([]Step, StepBasis) {
	steps := markedSteps(t.Ranges(), t.Now())
	basis := StepsByMark
	if len(steps) == 0 {
		steps, basis = t.recurringSteps()
	}
	for i := range steps {
		steps[i].Until = t.Now()
		if i > 0 {
			steps[i-1].Until = steps[i].From
		}
	}
	return steps, basis
}

var (
	// wholeStep matches marks that are around a step, such as "ProfilerStep#3", "train_step" and "## iteration 7 ##".
	wholeStep = regexp.MustCompile(`(?i)^[#\s]*(profiler|train(ing)?[\s_-]?)?(step|iter|iteration)[\s_#:-]*\d*[#\s]*$`)
	// partOfStep matches marks that come once in a step, from the one that tells most.
	partOfStep = []*regexp.Regexp{
		regexp.MustCompile(`^Optimizer\.step#`),
		regexp.MustCompile(`^enumerate\(DataLoader\)#`),
		regexp.MustCompile(`(?i)^[#\s]*(model[\s_]|DistributedDataParallel\.)?(forward|fwd|inference)([\s_]pass)?[#\s]*$`),
	}
)

// markedSteps returns the steps that annotations show, without their Until.
func markedSteps(ranges []Range, end Moment) []Step {
	var steps []Step
	for _, r := range outermost(ranges, wholeStep) {
		steps = append(steps, Step{Name: r.Name, From: r.From})
	}
	for _, pattern := range partOfStep {
		if len(steps) >= 2 {
			break
		}
		if around := stepsAround(ranges, outermost(ranges, pattern), end); len(around) > len(steps) {
			steps = around
		}
	}
	if len(steps) == 1 && steps[0].Name == "" { // A mark that comes once shows no loop.
		return nil
	}
	return steps
}

// outermost returns the ranges whose names match, but for those inside another that does.
func outermost(ranges []Range, pattern *regexp.Regexp) (found []Range) {
	matches := map[string]bool{}
	for _, r := range ranges {
		match, known := matches[r.Name]
		if !known {
			match = pattern.MatchString(r.Name)
			matches[r.Name] = match
		}
		if match && (len(found) == 0 || r.From >= found[len(found)-1].Until) {
			found = append(found, r)
		}
	}
	return found
}

// stepsAround returns a step for each of marks, which come once in a step.
func stepsAround(ranges, marks []Range, end Moment) (steps []Step) {
	if len(marks) == 0 {
		return nil
	}
	if !marks[0].IsOptimizerStep() {
		for _, mark := range marks {
			steps = append(steps, Step{From: mark.From})
		}
		return slices.Compact(steps)
	}
	// The optimizer ends a step. Where several run one after another, as for groups of parameters, the last does.
	from := Moment(1)
	if ranges[0].From < marks[0].From && !strings.HasPrefix(ranges[0].Name, "Optimizer.") {
		from = ranges[0].From
	}
	for _, mark := range marks {
		if mark.From > from {
			steps = append(steps, Step{From: from})
		}
		from = mark.Until
	}
	if len(steps) >= 2 && from < end {
		steps = append(steps, Step{From: from, Trailing: true})
	}
	return steps
}

// leastRecurrences is how often a request must come to show a loop.
const leastRecurrences = 3

// recurringSteps begins a step at each allocation of one kind: the rarest that comes at even intervals.
// A kind that comes with each layer is more frequent, and in training it comes in bursts.
func (t *Timeline) recurringSteps() ([]Step, StepBasis) {
	type kind struct {
		calls *trace.Stack
		size  device.Size
	}
	var calls Calls
	byCalls := slices.ContainsFunc(t.Blocks, func(b Block) bool { return b.From > 0 && calls.Of(b.Stack) != nil })
	made := map[kind][]Moment{}
	latest := map[kind]Moment{}
	for b := range t.AllocatedBetween(1, t.Now()-1) {
		k := kind{size: b.Requested}
		if byCalls {
			k = kind{calls: calls.Of(b.Stack)}
		}
		if before, ok := latest[k]; !ok || b.From-before > sameCall {
			made[k] = append(made[k], b.From)
		}
		latest[k] = b.From
	}
	var even [][]Moment
	for _, moments := range made {
		if t.comeEvenly(moments) {
			even = append(even, moments)
		}
	}
	slices.SortFunc(even, func(x, y []Moment) int { return cmp.Or(cmp.Compare(len(x), len(y)), cmp.Compare(x[0], y[0])) })
	starts := usualKind(even)
	if starts == nil {
		return nil, NoSteps
	}
	// The layers of two passes also recur, and then the middle one is at the end of a pass.
	for _, i := range []int{len(starts) / 2, max(len(starts)/4, 1)} {
		if byCalls && t.WithinOnePass(&calls, starts[i-1], starts[i+1]) {
			return nil, NoSteps
		}
	}
	steps := make([]Step, len(starts))
	for i, start := range starts {
		steps[i].From = start
	}
	if byCalls {
		return steps, StepsByCall
	}
	return steps, StepsBySize
}

// sameCall is how many events may lie between the blocks of one call, such as its result and its workspace.
const sameCall = 2

// comeEvenly reports whether moments recur over half the trace or more, at intervals that differ by no more than a factor of four.
func (t *Timeline) comeEvenly(moments []Moment) bool {
	if len(moments) < leastRecurrences || moments[len(moments)-1]-moments[0] < t.Now()/2 {
		return false
	}
	gaps := make([]Moment, len(moments)-1)
	for i := range gaps {
		gaps[i] = moments[i+1] - moments[i]
	}
	slices.Sort(gaps)
	tenth := len(gaps) / 10 // A few steps may be odd, as when the model is evaluated between two.
	return gaps[len(gaps)-1-tenth]/4 <= gaps[tenth]
}

// usualKind chooses among kinds that are sorted by their number of moments. It returns the first to begin of the rarest,
// but passes over a kind that no other matches in number, since that may be a report that is made every few steps.
func usualKind(kinds [][]Moment) []Moment {
	for i := 0; i+1 < len(kinds); i++ {
		// The trace may end in mid-step, so that the kinds of one loop differ in number by one.
		end := i + 1
		for end < len(kinds) && len(kinds[end]) <= len(kinds[i])+1 {
			end++
		}
		if end > i+1 {
			return slices.MinFunc(kinds[i:end], func(x, y []Moment) int { return cmp.Compare(x[0], y[0]) })
		}
	}
	if len(kinds) == 0 {
		return nil
	}
	return kinds[0]
}
