// Package device says what the allocator needs of a device: memory, streams,
// events and copies.
//
// There are three back ends: [github.com/segalloc/segalloc/device/cuda]
// for GPUs, [github.com/segalloc/segalloc/device/host] for CPU memory and
// [github.com/segalloc/segalloc/device/sim] for addresses alone. Another
// is right when it passes [github.com/segalloc/segalloc/device/devicetest].
//
// Every method of every interface here may be called from any goroutine.
package device

import (
	"context"
	"errors"
	"fmt"
)

// Errors that back ends wrap.
var (
	// ErrOutOfMemory means that the device cannot supply the memory asked for.
	ErrOutOfMemory = errors.New("out of memory")
	// ErrInvalid means a bad size or address, or a stream or event of another device.
	ErrInvalid = errors.New("invalid argument")
	// ErrClosed means that the device, stream or event has been closed.
	ErrClosed = errors.New("closed")
	// ErrFault means that work crashed, and that its stream runs nothing more.
	ErrFault = errors.New("device fault")
)

// Ptr is an address on a device. On a GPU it is a CUdeviceptr.
type Ptr uintptr

// Add returns the address n bytes after p.
func (p Ptr) Add(n Size) Ptr { return p + Ptr(n) }

// String formats p in hexadecimal.
func (p Ptr) String() string { return fmt.Sprintf("%#x", uintptr(p)) }

// StreamID tells a device's open streams apart. On a GPU it is the CUstream.
// The default stream is 0.
type StreamID uintptr

// Info holds the facts about a device that never change.
type Info struct {
	Backend     string // "cuda", "host" or "sim"
	Ordinal     int    // index among the back end's devices
	Name        string
	Capacity    Size // all of the device's memory
	Granularity Size // Map takes multiples of this, and aligns to it
	HoldsData   bool // false where memory is only addresses
	// Multicast says that one write can reach several devices, which NCCL uses for NVLS.
	Multicast bool
	// SharesAcrossMachines says that GPUs on other machines may be able to map the device's memory, over NVLink.
	SharesAcrossMachines bool
	// UUID identifies a GPU across processes and libraries. It is zero on other devices.
	UUID [16]byte
}

// String names the device as in "cuda:0".
func (i Info) String() string { return fmt.Sprintf("%s:%d", i.Backend, i.Ordinal) }

// Device is one device's memory and queues of work.
type Device interface {
	Info() Info
	// Available returns the memory that no process has taken.
	Available() (Size, error)

	// Map makes one physical allocation and maps it at fresh addresses.
	// When it fails, it holds nothing.
	Map(size Size) (Ptr, error)
	// Unmap gives back what Map returned. It does not wait for work that uses
	// the memory: that is the caller's job. When it fails, it may be called again.
	Unmap(p Ptr) error

	// DefaultStream returns the stream that always exists. Closing it does nothing.
	DefaultStream() Stream
	// NewStream makes a stream that runs independently of all others.
	NewStream() (Stream, error)
	NewEvent() (Event, error)

	// Close gives back whatever is still mapped or reserved. Work must have finished.
	// A second Close does nothing.
	Close() error
}

// Stream is a queue of work that runs in order, asynchronously to the caller.
// A range given to a copy must lie inside one mapping, unless the device is an [Aliaser].
type Stream interface {
	ID() StreamID
	// Device returns the device that the stream runs on.
	Device() Device

	// Upload enqueues a copy from Go memory. The caller may change src at once.
	// A back end may block until earlier work has made room for the bytes.
	Upload(dst Ptr, src []byte) error
	// Download waits for the work enqueued so far, then copies into Go memory.
	Download(ctx context.Context, dst []byte, src Ptr) error
	// Copy enqueues a copy between two ranges that do not overlap.
	Copy(dst, src Ptr, n Size) error
	// Fill enqueues setting n bytes to value.
	Fill(dst Ptr, value byte, n Size) error

	// Wait holds later work back until the work that e last recorded has finished.
	Wait(e Event) error
	// Synchronize waits for the work enqueued so far.
	Synchronize(ctx context.Context) error
	// Close destroys the stream. Work already enqueued still runs.
	Close() error
}

// Event marks a point in a stream.
type Event interface {
	// Record moves the event behind all work enqueued on s so far.
	Record(s Stream) error
	// Done reports, without waiting, whether that work has finished.
	// An event that was never recorded is done.
	Done() (bool, error)
	Close() error
}
