// Package callers captures the stacks of goroutines.
package callers

import (
	"maps"
	"runtime"
	"slices"
	"strings"
	"sync"
	"unsafe"
	"weak"

	"github.com/segalloc/segalloc/trace"
)

const (
	// MaxDepth is the most calls that a stack keeps. The outermost are the ones to go,
	// and the user's code lies outside a framework's, so it is generous.
	MaxDepth = 256
	// firstSweep is how many stacks a table can have before it drops those that nobody holds.
	firstSweep = 1024
)

// Table looks each distinct stack up once. It does not keep a stack alive, so it is bounded
// by what blocks and events hold. It is safe for concurrent use. A nil Table captures nothing.
type Table struct {
	skip []string

	mu      sync.RWMutex
	known   map[string]weak.Pointer[trace.Stack] // by the bytes of the program counters
	survive int                                  // stacks left by the last sweep
}

// NewTable returns a table whose stacks leave out the innermost calls for as long as their function's name starts with one of skip.
func NewTable(skip ...string) *Table {
	return &Table{skip: skip, known: map[string]weak.Pointer[trace.Stack]{}}
}

// Capture returns the stack of its caller. A stack that is still held from an earlier
// call is returned again, with no heap allocation. A new one is slow: hold no lock.
func (t *Table) Capture() *trace.Stack {
	if t == nil {
		return nil
	}
	var buffer [MaxDepth]uintptr
	pcs := buffer[:runtime.Callers(2, buffer[:])]
	key := unsafe.Slice((*byte)(unsafe.Pointer(&buffer)), uintptr(len(pcs))*unsafe.Sizeof(buffer[0]))
	t.mu.RLock()
	s := t.known[string(key)].Value()
	t.mu.RUnlock()
	if s != nil {
		return s
	}
	return t.intern(string(key), t.lookUp(slices.Clone(pcs)))
}

// intern returns fresh, unless another goroutine has been quicker.
func (t *Table) intern(key string, fresh *trace.Stack) *trace.Stack {
	t.mu.Lock()
	defer t.mu.Unlock()
	if s := t.known[key].Value(); s != nil {
		return s
	}
	if len(t.known) >= max(firstSweep, 2*t.survive) {
		maps.DeleteFunc(t.known, func(_ string, s weak.Pointer[trace.Stack]) bool { return s.Value() == nil })
		t.survive = len(t.known)
	}
	t.known[key] = weak.Make(fresh)
	return fresh
}

func (t *Table) lookUp(pcs []uintptr) *trace.Stack {
	frames := make([]trace.Frame, 0, len(pcs))
	for list, more := runtime.CallersFrames(pcs), len(pcs) > 0; more; {
		var f runtime.Frame
		if f, more = list.Next(); len(frames) > 0 || !t.skips(f.Function) {
			frames = append(frames, trace.Frame{Function: f.Function, File: f.File, Line: f.Line})
		}
	}
	return trace.NewStack(frames...)
}

func (t *Table) skips(function string) bool {
	return slices.ContainsFunc(t.skip, func(prefix string) bool { return strings.HasPrefix(function, prefix) })
}
