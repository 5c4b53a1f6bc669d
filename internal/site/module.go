package site

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/segalloc/segalloc/trace"
)

// profiledModule begins the name of the frame that PyTorch's profiler adds for each call of a module.
const profiledModule = "nn.Module: "

// Module names the innermost nn.Module that is running in s, or returns "" if none is.
//
// A snapshot's frames do not have their class, and many classes may share a file. So the name is the file of the
// module's forward method with the line that called it, as in "torch/nn/modules/linear.py, called at model.py:12".
// That line tells a layer's projections apart, and is the same for all the layers. The profiler records the class.
func Module(s *trace.Stack) string {
	frames := s.Frames()
	for _, f := range frames {
		if class, ok := strings.CutPrefix(f.Function, profiledModule); ok {
			return strings.TrimSuffix(strings.TrimRight(class, "0123456789"), "_") // The number counts the instances.
		}
	}
	inner := nextForward(frames, 0)
	if inner < 0 {
		return ""
	}
	name := shortFile(frames[inner].File)
	if caller := moduleCaller(frames, inner); caller >= 0 {
		name += fmt.Sprintf(", called at %s:%d", shortFile(frames[caller].File), frames[caller].Line)
	}
	return name
}

// nextForward returns the position of the first forward method of a module from a position on, or -1.
// An autograd function has a method of that name too, and its apply calls it.
func nextForward(frames []trace.Frame, from int) int {
	for i := from; i < len(frames); i++ {
		if frames[i].Function != "forward" || !IsPython(frames[i]) {
			continue
		}
		caller := i + 1
		for caller < len(frames) && (!IsPython(frames[caller]) || InTorch(frames[caller]) == "amp/autocast_mode.py") {
			caller++
		}
		if caller == len(frames) || InTorch(frames[caller]) != "autograd/function.py" {
			return i
		}
	}
	return -1
}

// moduleCaller returns the position of the frame that called the forward method at a position, or -1.
// It passes over the method's decorators, the machinery of Module.__call__, and containers such as Sequential.
func moduleCaller(frames []trace.Frame, forward int) int {
	for i := forward + 1; i < len(frames); i++ {
		f := frames[i]
		file := InTorch(f)
		wraps := f.Function == "__call__" || containsAny(f.Function, "wrap", "decorat")
		model := file == "" || strings.HasPrefix(file, "nn/modules/") && file != "nn/modules/module.py" && file != "nn/modules/container.py"
		if IsPython(f) && model && !wraps {
			return i
		}
	}
	return -1
}

// File returns the file of f, without the directory of installed packages that it is in. A frame of C++ may not have one.
func File(f trace.Frame) string {
	if f.File == "" || f.File == unknownFile {
		return "(C++ without a file name)"
	}
	inside, _ := installed(slashed(f.File))
	return cmp.Or(inside, f.File)
}
