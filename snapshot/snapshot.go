// Package snapshot is the data model of an allocator's state at one moment,
// ours or PyTorch's. Its sub-packages read files into it.
package snapshot

import (
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/trace"
)

// Snapshot is every segment and block, and the events that led to them.
type Snapshot struct {
	Segments []Segment // by device, then address
	// HostSegments is the pinned host memory, by address.
	HostSegments []Segment
	Traces       []Trace // one for each device that has recorded anything
	Settings     string  // the last settings string that the allocator was given
}

// Trace is one device's latest events, oldest first.
type Trace struct {
	Device  int
	Events  []trace.Event
	Dropped uint64 // earlier events that were not kept, where that is known
}

// SegmentID counts an allocator's segments from 1. Unlike an address, it is never reused.
type SegmentID uint64

// Segment is one physical allocation.
type Segment struct {
	ID     SegmentID // 0 in a snapshot of PyTorch's
	Device int
	Addr   device.Ptr
	Size   device.Size
	Stream device.StreamID
	Small  bool // serves requests of up to 1 MiB
	// Pool is the name of its pool. It is empty in a snapshot of PyTorch's.
	Pool string
	// Private marks a segment that is not in the default pool.
	Private bool
	// Paused marks a segment that has addresses and no memory.
	Paused bool
	// Releasing marks a segment that has left the cache and is not yet unmapped.
	Releasing bool
	// Registered names the communicators that hold it. Package hooks fills it in.
	Registered []string
	Blocks     []Block // they tile the segment, in address order
}

// Block is a part of a segment.
type Block struct {
	Addr      device.Ptr
	Size      device.Size
	Requested device.Size // 0 when inactive
	State     State
	Label     string
	Frames    []trace.Frame // where it was allocated, innermost first, if stacks are recorded
}

// State says whether a block is in use.
type State uint8

// The states of a block.
const (
	Inactive    State = iota // in the cache
	Allocated                // handed out
	PendingFree              // freed, but other work may still touch it
)

// String returns PyTorch's name for the state.
func (s State) String() string {
	switch s {
	case Allocated:
		return "active_allocated"
	case PendingFree:
		return "active_pending_free"
	default:
		return "inactive"
	}
}
