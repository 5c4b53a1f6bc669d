// Package snapshot is the data model of an allocator's state at one moment,
// segalloc's or PyTorch's. Its sub-packages read, write, analyse and show it.
package snapshot

import (
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/trace"
)

// Snapshot is every segment and block, and the events that led to them.
type Snapshot struct {
	Source Source
	// Devices describes the allocators, by ordinal. PyTorch's snapshots have none; its profiler's traces name the devices.
	Devices  []Device
	Segments []Segment // by device, then address
	Traces   []Trace   // by device; one for each that has recorded anything
	// IdleDevices counts the empty traces that a file lists after the last device that has anything.
	IdleDevices int
	// HostSegments is the pinned host memory, by address, and HostEvents its history.
	HostSegments []Segment
	HostEvents   []trace.Event
	Annotations  []Annotation
	// Notes says what the reader left out of the file or had to assume, in clauses without a full stop.
	Notes []string

	Settings      string      // the last settings string that the allocator was given
	SettingsExtra trace.Extra // the other keys of PyTorch's allocator_settings
	Extra         trace.Extra
}

// Source is what made the recording. Converting a file does not change it.
type Source uint8

// The sources.
const (
	PyTorch  Source = iota
	Segalloc        // this module's allocator
	RMM             // a log of RMM's: a trace without segments
	// Profiler is a trace of PyTorch's profiler. It has no segments or streams, and its
	// sizes are those of the blocks, not of the requests. See [Trace.Initial] and [Trace.Totals].
	Profiler
	// MemoryTimeline is the memory timeline of PyTorch's profiler. It is like Profiler, but has no totals
	// and its addresses may be made up. A block's label is its category, such as "PARAMETER", or is empty.
	MemoryTimeline
)

// HasSegments reports whether recordings of this kind say where the segments were.
// A replay can be compared with a recording only if they do.
func (s Source) HasSegments() bool { return s == PyTorch || s == Segalloc }

// Allocator returns the allocator that was recorded: PyTorch, Segalloc or RMM.
func (s Source) Allocator() Source {
	if s == Profiler || s == MemoryTimeline {
		return PyTorch
	}
	return s
}

// String returns "pytorch", "segalloc", "rmm", "pytorch-profiler" or "pytorch-timeline".
func (s Source) String() string {
	switch s {
	case Segalloc:
		return "segalloc"
	case RMM:
		return "rmm"
	case Profiler:
		return "pytorch-profiler"
	case MemoryTimeline:
		return "pytorch-timeline"
	default:
		return "pytorch"
	}
}

// Device is one device's allocator.
type Device struct {
	Ordinal  int
	Backend  string
	Name     string
	Capacity device.Size
	Limit    device.Size // the cap on reserved bytes, from a limit or a fraction; 0 if there is none
	Pools    []Pool      // the default pool first
}

// Pool is the settings of one of a device's pools.
type Pool struct {
	Name   string
	Policy string      // "lean", "tight" or "torch"
	Limit  device.Size // 0 if it has none of its own
}

// Trace is one device's latest events, oldest first.
type Trace struct {
	Device  int
	Events  []trace.Event
	Dropped uint64 // earlier events that were not kept, where that is known
	// Registrations lists those that were in force at any time from the first event on, oldest first.
	// They are kept apart from Events because PyTorch has no action for them. See [Trace.Holders].
	Registrations []Registration
	// RegistrationsFrom is the Seq from which on no registration is missing. It is 0 if they were not recorded.
	RegistrationsFrom uint64
	// Initial lists blocks that were live before the first event, in a recording that has no segments to hold them.
	Initial []Block
	// Totals is the allocator's own count of its bytes, oldest first, in a recording that has no segments.
	Totals []Total
}

// Total is what an allocator held just after an event. Until the next Total, the reserved
// bytes stay the same, and the allocated bytes change by the sizes of the blocks that come and go.
type Total struct {
	Seq uint64 // of the event; 0 stands for the moment before the first
	// Allocated differs from the sum of the live blocks if the recording missed some calls.
	Allocated device.Size
	Reserved  device.Size
}

// Annotation is the start or the end of a range that a PyTorch program named with record_function.
type Annotation struct {
	Name      string
	End       bool
	Device    int
	UnixMicro int64
	Extra     trace.Extra
}

// SegmentID counts an allocator's segments from 1. Unlike an address, it is never reused.
type SegmentID uint64

// Segment is one physical allocation; or, if it is expandable, one run of mapped pages.
type Segment struct {
	ID     SegmentID // 0 in a snapshot of PyTorch's
	Device int
	Addr   device.Ptr
	Size   device.Size
	Stream device.StreamID
	// Pool is the name of its pool. It is empty in a snapshot of PyTorch's.
	Pool string
	// PoolID is zero for the default pool, and only for that.
	PoolID trace.PoolID
	Small  bool // serves requests of up to 1 MiB
	// Expandable marks a run of neighbouring pages: segalloc's, or those of one of PyTorch's expandable segments.
	Expandable bool
	// Paused marks a segment that has addresses and no memory.
	Paused bool
	// Releasing marks a segment that has left the cache and is not yet unmapped.
	Releasing bool
	// Registered names the communicators that hold it, or any of its pages. Package hooks fills it in.
	Registered []string
	Stack      *trace.Stack // of the request that it was made for, if stacks are recorded
	Blocks     []Block      // they tile the segment, in address order
	Extra      trace.Extra
}

// Private reports whether s is outside the default pool.
func (s *Segment) Private() bool { return s.PoolID != trace.PoolID{} }

// Bytes returns the size of the blocks of s that are in a state.
func (s *Segment) Bytes(state State) (sum device.Size) {
	for i := range s.Blocks {
		if s.Blocks[i].State == state {
			sum += s.Blocks[i].Size
		}
	}
	return sum
}

// Block is a part of a segment.
type Block struct {
	Addr device.Ptr
	Size device.Size
	// Requested is the size that was asked for. For an inactive block it is 0, or stale.
	Requested device.Size
	State     State
	Label     string
	Stack     *trace.Stack // where it was allocated, if stacks are recorded
	Extra     trace.Extra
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
