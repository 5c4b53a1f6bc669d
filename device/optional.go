package device

import (
	"fmt"
	"time"
)

// A back end may lack what is in this file. The allocator then refuses the
// feature that needs it, with an error that matches [errors.ErrUnsupported], or does without.

// Pager is a [Device] that can take the memory from under a mapping and keep its
// addresses. [Device.Unmap] works on a mapping in any state.
type Pager interface {
	// Evict takes the physical memory from under a mapping, and gives it back unless an [Aliaser] has mapped it elsewhere too. Like Unmap, it
	// does not wait for work. When it fails, it may be called again, and so may Restore.
	Evict(p Ptr) error
	// Restore puts new physical memory, with undefined contents, under a mapping
	// that has none. On any other mapping it does nothing.
	Restore(p Ptr) error
}

// Aliaser is a [Device] that can map physical allocations side by side in reserved addresses, and one of them
// at several addresses. The allocator keeps whole segments on a device that is not an Aliaser.
//
// A range given to a copy may span neighbouring mappings of one reservation. [Device.Unmap] removes one mapping and
// leaves its addresses reserved. A physical allocation counts once towards the capacity, until its last mapping is removed.
// Work sees what earlier work wrote through another mapping only if it is ordered after that work.
//
// A mapping in a reservation can be exported and evicted like any other.
// Addresses and sizes are multiples of Info.Granularity. A call that fails holds nothing new.
type Aliaser interface {
	// Reserve sets addresses aside, with no memory under them. If there are none left, the error matches [ErrOutOfMemory].
	Reserve(size Size) (Ptr, error)
	// Unreserve gives back what Reserve returned, which must hold no mapping. When it fails, it may be called again.
	Unreserve(p Ptr) error
	// MapAt makes one physical allocation, and maps it at reserved addresses that have no mapping.
	MapAt(at Ptr, size Size) error
	// Alias maps the memory of the mapping that starts at source a second time, at reserved addresses that have no mapping.
	// The source is from Map, MapAt or Alias, and is not evicted.
	Alias(at, source Ptr) error
}

// Pinner is a [Device] with page-locked host memory. [Stream.Copy] takes such
// memory as either range or both, and stays asynchronous.
type Pinner interface {
	// MapHost makes one page-locked allocation, a multiple of Info.Granularity
	// in size. It does not count towards the device's capacity.
	MapHost(size Size) (Ptr, error)
	// UnmapHost gives back what MapHost returned. Work on it must have finished.
	UnmapHost(p Ptr) error
	// HostBytes returns n bytes inside one such allocation, valid until it is unmapped.
	HostBytes(p Ptr, n Size) ([]byte, error)
}

// Viewer is a [Device] whose own memory the CPU can read and write in place.
type Viewer interface {
	// Bytes returns the n bytes at p themselves, valid until they are unmapped or evicted. They may span what a copy may.
	Bytes(p Ptr, n Size) ([]byte, error)
}

// Capturer is a [Stream] whose work can be recorded as a graph. The default stream cannot be.
//
// During a capture, work enqueued on the stream is recorded and does not run.
// Another stream joins the capture by waiting for an event that was recorded in
// it, and the first stream must wait for that one in turn before the end.
// To wait for or download from such a stream, or to query such an event, is an
// error that breaks the capture. So is to launch a graph on it, or to have it
// wait for an event that was recorded outside the capture. [Stream.Upload] is
// refused and breaks nothing: a graph cannot keep Go memory.
type Capturer interface {
	BeginCapture() error
	// EndCapture ends the capture even when it fails.
	EndCapture() (Graph, error)
}

// Graph is recorded work. It keeps addresses, not memory.
type Graph interface {
	// Launch enqueues the work on s. On a GPU, if the graph has a copy from host
	// memory to host memory, it also waits for s.
	Launch(s Stream) error
	// Close destroys the graph. Launches already enqueued still run. A second Close does nothing.
	Close() error
}

// Timer is a [Device] that can time its work.
type Timer interface {
	// NewTimedEvent makes an event that notes when the work before it ends. It costs more to record.
	NewTimedEvent() (Event, error)
	// Elapsed returns the time between two such events. Both must have been recorded, and be done.
	Elapsed(start, end Event) (time.Duration, error)
}

// Binder is a [Device] that must bind itself to the thread for each call, and can do so once for many.
type Binder interface {
	// Bind calls f on one thread. The Orderer may be used only on that thread, and until f returns.
	Bind(f func(Orderer) error) error
}

// Orderer makes the calls [Event.Record] and [Stream.Wait] on a thread that a [Binder] has bound, where they are cheaper.
type Orderer interface {
	Record(Event, Stream) error
	Wait(Stream, Event) error
}

// Bind is [Binder.Bind] on a device that has it, and just calls f on any other.
func Bind(d Device, f func(Orderer) error) error {
	if f == nil {
		return fmt.Errorf("device: %w: nil function", ErrInvalid)
	}
	if b, ok := d.(Binder); ok {
		return b.Bind(f)
	}
	return f(unbound{})
}

type unbound struct{}

func (unbound) Record(e Event, s Stream) error { return e.Record(s) }
func (unbound) Wait(s Stream, e Event) error   { return s.Wait(e) }

// Process is a process that holds memory of a device.
type Process struct {
	PID  int
	Name string // empty if it cannot be read
	Used Size
}
