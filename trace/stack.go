package trace

import "fmt"

// Frame is one call in a stack.
type Frame struct {
	Function string
	File     string
	Line     int
	Extra    Extra
}

// String formats f as in "main.train (/src/main.go:12)".
func (f Frame) String() string { return fmt.Sprintf("%s (%s:%d)", f.Function, f.File, f.Line) }

// Stack is the calls that led to an event. It never changes, and the events and
// blocks that have the same calls share one. A nil Stack has no frames.
type Stack struct {
	frames  []Frame
	foreign uintptr
}

// NewStack returns the stack of frames, innermost first, and nil if there are none.
// It keeps the slice, which must not be changed afterwards.
func NewStack(frames ...Frame) *Stack {
	if len(frames) == 0 {
		return nil
	}
	return &Stack{frames: frames}
}

// NewForeignStack returns a stack that another language's runtime has captured, and knows by a handle that is not zero.
// It has no frames: that runtime looks them up when a snapshot needs them.
func NewForeignStack(handle uintptr) *Stack { return &Stack{foreign: handle} }

// Foreign returns the handle of a stack from [NewForeignStack], and zero for any other.
func (s *Stack) Foreign() uintptr {
	if s == nil {
		return 0
	}
	return s.foreign
}

// Frames returns the calls, innermost first. They must not be changed.
func (s *Stack) Frames() []Frame {
	if s == nil {
		return nil
	}
	return s.frames
}
