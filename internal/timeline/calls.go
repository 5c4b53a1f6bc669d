package timeline

import (
	"fmt"
	"iter"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/internal/site"
	"github.com/segalloc/segalloc/trace"
)

// Calls reduces stacks to the calls that the program made. The interpreter's own C frames change in number
// and in place as it warms up, so stacks that differ only in native frames come from the same line.
// The zero Calls is ready.
type Calls struct {
	byStack map[*trace.Stack]*trace.Stack
	byText  map[string]*trace.Stack
}

// Of returns the Python and Go frames of s, as the same pointer for equal frames. It is nil if s has none.
func (c *Calls) Of(s *trace.Stack) *trace.Stack {
	if reduced, ok := c.byStack[s]; ok || s == nil {
		return reduced
	}
	if c.byStack == nil {
		c.byStack = map[*trace.Stack]*trace.Stack{}
		c.byText = map[string]*trace.Stack{}
	}
	var frames []trace.Frame
	var text []byte
	for _, f := range s.Frames() {
		if !site.IsNative(f) {
			frames = append(frames, f)
			text = fmt.Appendf(text, "%s\x00%s\x00%d\x00", f.Function, f.File, f.Line)
		}
	}
	reduced, ok := c.byText[string(text)]
	if !ok {
		reduced = trace.NewStack(frames...)
		c.byText[string(text)] = reduced
	}
	c.byStack[s] = reduced
	return reduced
}

// passes has the functions whose loops go over a model's layers or tensors, and not over steps.
var passes = []string{
	"forward", "Forward", "backward", "Backward", "__init__", "_init_group", "_apply", "deepcopy",
	"load_state_dict", "from_pretrained", "load_file", "_load", "_legacy_load",
}

// WithinOnePass reports whether the stacks show that all that happened from one
// moment to another was in a single pass over a model, such as one call of its forward method.
func (t *Timeline) WithinOnePass(calls *Calls, from, to Moment) bool {
	events := t.Events[max(from, 1)-1 : min(to, t.Now()-1)]
	var pass []trace.Frame // This is the pass that the first event is in, and its callers.
	lines := map[int]bool{}
	for stack := range calls.distinct(events) {
		frames := downToPass(stack.Frames())
		if pass == nil {
			pass = frames
		}
		if !samePass(frames, pass) {
			return false
		}
		lines[frames[0].Line] = true
	}
	if pass == nil { // PyTorch's backward pass runs on a thread that has no Python frames.
		return slices.ContainsFunc(t.Blocks, func(b Block) bool { return b.From > 0 && calls.Of(b.Stack) != nil })
	}
	// A function frees its locals as it returns, so the stacks of frees would have shown the end of a call.
	if t.freeStacks || len(lines) == 1 {
		return true
	}
	// Repeated calls would have run all the function's lines, whereas a loop inside it leaves out those before and after.
	for stack := range calls.distinct(t.Events) {
		if frames := downToPass(stack.Frames()); samePass(frames, pass) && !lines[frames[0].Line] {
			return true
		}
	}
	return false
}

// distinct yields each stack once at which the program allocated or freed, but for those of the
// backward pass, which do not show who called it. A free completes, and a segment goes, inside some other call.
func (c *Calls) distinct(events []trace.Event) iter.Seq[*trace.Stack] {
	return func(yield func(*trace.Stack) bool) {
		seen := map[*trace.Stack]bool{nil: true}
		for i := range events {
			if action := events[i].Action; action != trace.Alloc && action != trace.FreeRequested {
				continue
			}
			stack := c.Of(events[i].Stack)
			if !seen[stack] && !onBackwardThread(stack) && !yield(stack) {
				return
			}
			seen[stack] = true
		}
	}
}

// onBackwardThread reports whether s begins where PyTorch's backward pass calls into
// Python: to run a custom function's backward method, or to recompute a checkpoint.
func onBackwardThread(s *trace.Stack) bool {
	frames := s.Frames()
	file := frames[len(frames)-1].File
	return strings.HasSuffix(file, "torch/autograd/function.py") || strings.HasSuffix(file, "torch/utils/checkpoint.py")
}

// samePass reports whether two results of downToPass are of one function with the same callers, at whichever of its lines.
func samePass(x, y []trace.Frame) bool {
	return len(x) > 0 && len(x) == len(y) && x[0].Function == y[0].Function && slices.Equal(x[1:], y[1:])
}

// downToPass returns the outermost pass among frames and its callers, or nil if there is no pass.
func downToPass(frames []trace.Frame) []trace.Frame {
	for i, f := range slices.Backward(frames) {
		method := f.Function[strings.LastIndexByte(f.Function, '.')+1:]
		if slices.Contains(passes, method) {
			return frames[i:]
		}
	}
	return nil
}
