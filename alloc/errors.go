package alloc

import (
	"errors"
	"fmt"
	"strings"

	"github.com/segalloc/segalloc/device"
)

// Errors to test for with [errors.Is]. The first three are those of package device.
var (
	// ErrOutOfMemory is matched by every [*OOMError].
	ErrOutOfMemory = device.ErrOutOfMemory
	// ErrInvalid means a bad size, range or option.
	ErrInvalid = device.ErrInvalid
	// ErrClosed means that the allocator or the stream has been closed.
	ErrClosed = device.ErrClosed
	// ErrFreed means that the block has been freed already.
	ErrFreed = errors.New("already freed")
	// ErrForeign means that the block or stream is another allocator's.
	ErrForeign = errors.New("belongs to another allocator")
	// ErrBusy is matched by every [*BusyError].
	ErrBusy = errors.New("memory is still in use")
)

var (
	errAllocatorClosed = fmt.Errorf("alloc: allocator is %w", ErrClosed)
	errNoStream        = fmt.Errorf("alloc: %w: no stream; see Allocator.DefaultStream", ErrInvalid)
)

// BusyError names what a bounded wait was still waiting for when it ended.
type BusyError struct {
	Streams []device.StreamID // have work that has not finished
	Holders []string          // watchers and pins, such as communicators, that have not let go
}

func (e *BusyError) Error() string {
	var parts []string
	for _, id := range e.Streams {
		parts = append(parts, fmt.Sprintf("stream %#x", id))
	}
	for _, name := range e.Holders {
		parts = append(parts, fmt.Sprintf("%q", name))
	}
	if len(parts) == 0 {
		parts = []string{"a driver call"}
	}
	return fmt.Sprintf("%v: gave up waiting for %s", ErrBusy, strings.Join(parts, ", "))
}

// Is reports whether target is [ErrBusy].
func (e *BusyError) Is(target error) bool { return target == ErrBusy }

// OOMError is an allocation that failed for want of memory.
type OOMError struct {
	Device     device.Info
	Requested  device.Size
	Limit      device.Size // 0 if there is none
	Reserved   device.Size // in segments
	Allocated  device.Size // in blocks that are handed out
	Pending    device.Size // in blocks that are freed, but that other work may still touch
	DeviceFree device.Size // taken by no process; 0 if the device would not say
	// Cause, if not nil, is why some memory could not be released:
	// a [*BusyError], or a driver call that failed.
	Cause error
}

func (e *OOMError) Error() string {
	var b strings.Builder
	fmt.Fprintf(&b, "%v on %v: cannot allocate %v", ErrOutOfMemory, e.Device, e.Requested)
	if e.Limit > 0 {
		fmt.Fprintf(&b, " under a limit of %v", e.Limit)
	}
	fmt.Fprintf(&b, ": %v reserved, of which %v allocated", e.Reserved, e.Allocated)
	if e.Pending > 0 {
		fmt.Fprintf(&b, " and %v waiting to be freed", e.Pending)
	}
	fmt.Fprintf(&b, "; the device has %v free of %v", e.DeviceFree, e.Device.Capacity)
	if e.Cause != nil {
		fmt.Fprintf(&b, "; %v", e.Cause)
	}
	return b.String()
}

// Is reports whether target is [ErrOutOfMemory].
func (e *OOMError) Is(target error) bool { return target == ErrOutOfMemory }

// Unwrap returns the cause.
func (e *OOMError) Unwrap() error { return e.Cause }
