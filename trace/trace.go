// Package trace defines the events that an allocator emits.
package trace

import (
	"fmt"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/device"
)

// Action is what happened. The actions are PyTorch's.
type Action uint8

// The actions. Subscribers are told of those from Alloc to Snapshot. An allocator's history has SegmentMap and SegmentUnmap too.
const (
	Unknown       Action = iota // in a recording: an action that is not listed here
	Alloc                       // a block was handed out
	FreeRequested               // its owner freed it
	FreeCompleted               // other streams are done with it too
	SegmentAlloc                // a segment is mapped, and no block of it is handed out yet
	SegmentFree                 // a segment has left the cache; subscribers are told while it is still mapped
	OOM                         // an allocation failed
	Snapshot                    // a snapshot was taken
	SegmentMap                  // pages were added to an expandable segment, or a page went into use at this address
	SegmentUnmap                // pages were taken from one, or a page left this address
	Annotate                    // the program attached a note
)

var actionNames = [...]string{
	Unknown: "unknown", Alloc: "alloc", FreeRequested: "free_requested", FreeCompleted: "free_completed",
	SegmentAlloc: "segment_alloc", SegmentFree: "segment_free", OOM: "oom", Snapshot: "snapshot",
	SegmentMap: "segment_map", SegmentUnmap: "segment_unmap", Annotate: "annotate",
}

// String returns PyTorch's name for the action.
func (a Action) String() string {
	if int(a) >= len(actionNames) {
		a = Unknown
	}
	return actionNames[a]
}

// ActionNamed returns the action that PyTorch calls name, or [Unknown].
func ActionNamed(name string) Action {
	return Action(max(slices.Index(actionNames[:], name), 0))
}

// Event is one thing that an allocator did.
type Event struct {
	// Seq counts an allocator's events from 1, in the order in which they took effect.
	Seq    uint64
	Action Action
	Device int
	Stream device.StreamID
	Addr   device.Ptr
	// Size is the size that was asked for, for a block; the rounded request, for
	// OOM; the active bytes, for Snapshot; and the whole size, for a segment.
	Size device.Size
	// DeviceFree is the memory that the device had left, for OOM.
	DeviceFree device.Size
	// UnixMicro is right to about a microsecond. Seq, and not this, has the order of events.
	UnixMicro int64
	Pool      string // empty for Snapshot, and in a recording of PyTorch's
	Label     string // the block's, if it has one; PyTorch's user_metadata
	// Stack is where the program was, if stacks are recorded.
	Stack *Stack
	// Recorded may be nil. An allocator sets it only to give the ID of a pool other than the default.
	Recorded *Recorded
}

// String formats e as in "SEGMENT_ALLOC 0x7f0000000000 2 MiB stream 0x0".
func (e Event) String() string {
	return fmt.Sprintf("%s %v %v stream %#x", strings.ToUpper(e.Action.String()), e.Addr, e.Size, e.Stream)
}

// Subscriber is a function that is told of events.
type Subscriber func(Event)
