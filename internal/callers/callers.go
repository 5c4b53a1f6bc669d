// Package callers captures the stacks of goroutines.
package callers

import (
	"runtime"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/trace"
)

// maxDepth is the most calls that a [Stack] keeps.
const maxDepth = 48

// Stack is a goroutine's calls, innermost first, as program counters.
type Stack []uintptr

// Capture returns the stack of its caller.
func Capture() Stack {
	var buffer [maxDepth]uintptr
	return slices.Clone(buffer[:runtime.Callers(2, buffer[:])])
}

// Frames looks the calls up. It leaves out the innermost ones for as long as their function's name starts with skip.
func (s Stack) Frames(skip string) (frames []trace.Frame) {
	for list, more := runtime.CallersFrames(s), len(s) > 0; more; {
		var f runtime.Frame
		if f, more = list.Next(); len(frames) > 0 || skip == "" || !strings.HasPrefix(f.Function, skip) {
			frames = append(frames, trace.Frame{Function: f.Function, File: f.File, Line: f.Line})
		}
	}
	return frames
}
