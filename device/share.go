package device

import (
	"fmt"
	"os"
)

// Route is a way for memory to reach another device.
type Route uint8

// The routes. Each reaches further than the one before.
const (
	Direct       Route = iota + 1 // inside a process
	ByDescriptor                  // inside a machine
	ByFabric                      // inside a [Fabric]
)

// String names the route.
func (r Route) String() string {
	switch r {
	case Direct:
		return "direct"
	case ByDescriptor:
		return "file descriptor"
	case ByFabric:
		return "fabric handle"
	default:
		return fmt.Sprintf("route %d", uint8(r))
	}
}

// Handle stands for a whole mapping. Only the fields of its route are set.
type Handle struct {
	Route Route
	Size  Size
	Host  bool // it is from [Sharer.MapShared]

	Owner  Device   // Direct
	Ptr    Ptr      // Direct: the mapping on Owner
	File   *os.File // ByDescriptor: it keeps the memory alive, and is the holder's to close
	Fabric [64]byte // ByFabric
}

// Sharer is a [Device] whose memory other devices of its back end can map. Its
// streams implement [Signaler]. A route that a device or a machine lacks, or does not
// permit, is an error that matches [errors.ErrUnsupported].
type Sharer interface {
	Pinner
	// MapShared is MapHost for memory that can be exported. Its contents are undefined.
	MapShared(size Size) (Ptr, error)
	// Export returns a handle for what Map or MapShared returned, or an [Aliaser] mapped. It is good until that is unmapped or evicted.
	Export(p Ptr, r Route) (Handle, error)
	// Import maps the memory of h, which then lasts even if its owner unmaps it or
	// dies. Give it back with Unmap, or with UnmapHost if h.Host. It does not count
	// towards the capacity, and cannot be evicted. When Import fails, it holds nothing.
	Import(h Handle) (Ptr, error)
}

// SpanImporter is a [Device] that can map imports side by side, and so import a range that spans several mappings.
type SpanImporter interface {
	Aliaser
	Sharer
	// ImportAt is Import of device memory at reserved addresses that have no mapping. Give it back with Unmap.
	ImportAt(at Ptr, h Handle) error
}

// Signaler is a [Stream] that can set and wait for a counter: 8 aligned bytes of
// pinned host memory, below 1<<63. Counters do the work of events between
// processes. Unlike an event, one can be raised by the CPU, which frees a stream whose peer has died.
//
// Streams can share a hardware queue, whose scheduler does not know of counters.
// So enqueue a Signal before any Await that depends on it, as with an event.
type Signaler interface {
	// Signal enqueues setting the counter at p. Whoever sees the value sees what earlier work wrote.
	Signal(p Ptr, value uint64) error
	// Await holds later work back until the counter at p is value or more.
	Await(p Ptr, value uint64) error
}
