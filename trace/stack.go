package trace

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
)

// maxDepth is the most calls that a [Stack] keeps.
const maxDepth = 48

// Stack is a goroutine's calls, innermost first, as program counters.
type Stack []uintptr

// Frame is one call in a stack.
type Frame struct {
	Function string
	File     string
	Line     int
}

// String formats f as in "main.train (/src/main.go:12)".
func (f Frame) String() string { return fmt.Sprintf("%s (%s:%d)", f.Function, f.File, f.Line) }

// Callers returns the stack of its caller.
func Callers() Stack {
	var buffer [maxDepth]uintptr
	return slices.Clone(buffer[:runtime.Callers(2, buffer[:])])
}

// Frames looks the calls up. It leaves out the innermost ones for as long as their function's name starts with skip.
func (s Stack) Frames(skip string) (frames []Frame) {
	for list, more := runtime.CallersFrames(s), len(s) > 0; more; {
		var f runtime.Frame
		if f, more = list.Next(); len(frames) > 0 || skip == "" || !strings.HasPrefix(f.Function, skip) {
			frames = append(frames, Frame{f.Function, f.File, f.Line})
		}
	}
	return frames
}
