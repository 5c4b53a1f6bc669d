// Package reentry tells whether a goroutine is inside one of the allocator's callbacks.
//
// A subscriber that allocates would be told of its own allocation, and so on without end. The
// allocator must refuse that call, and must not refuse the calls that other goroutines make at
// the same time. Go gives a goroutine no identity, so the package looks for the frame of
// [Detector.Run] in the caller's stack. That is slow, and so it is done only while some
// goroutine is in a callback.
//
// A stack does not say which allocator made a callback. So the callback of one allocator may be
// taken for that of another, but only while the other is running a callback too.
package reentry

import (
	"runtime"
	"slices"
	"sync/atomic"
)

// Callback is a kind of callback.
type Callback uint8

// The kinds. They nest: a segment's event is delivered inside Subscriber too.
const (
	Subscriber   Callback = iota // It is being told of any event.
	SegmentEvent                 // A segment waits for it to return.
	OutOfMemory                  // It is the handler or an observer of a failed allocation.
	callbacks
)

// Each kind of callback is called from a function of its own, whose return address marks the stack.
var callers = [callbacks]func(func()){callSubscriber, callForSegment, callForOutOfMemory}

//go:noinline
func callSubscriber(f func()) { f() }

//go:noinline
func callForSegment(f func()) { f() }

//go:noinline
func callForOutOfMemory(f func()) { f() }

// marks has the return address that each of the callers leaves on the stack.
var marks = func() (all [callbacks]uintptr) {
	for kind, call := range callers {
		call(func() { runtime.Callers(2, all[kind:kind+1]) })
	}
	return all
}()

// Detector counts the callbacks that are running. It is safe for concurrent use, and the zero Detector is ready.
type Detector struct {
	running [callbacks]atomic.Int32
}

// Run calls f as a callback of the given kind.
func (d *Detector) Run(kind Callback, f func()) {
	d.running[kind].Add(1)
	defer d.running[kind].Add(-1)
	// A call through the table would move f to the heap, and events must make no garbage.
	switch kind {
	case Subscriber:
		callSubscriber(f)
	case SegmentEvent:
		callForSegment(f)
	default:
		callForOutOfMemory(f)
	}
}

// Inside reports whether the calling goroutine is in a callback of the given kind.
func (d *Detector) Inside(kind Callback) bool { return d.running[kind].Load() != 0 && onStack(kind) }

func onStack(kind Callback) bool {
	var frames [64]uintptr
	for skip := 0; ; skip += len(frames) {
		n := runtime.Callers(skip, frames[:])
		if slices.Contains(frames[:n], marks[kind]) {
			return true
		}
		if n < len(frames) {
			return false
		}
	}
}
