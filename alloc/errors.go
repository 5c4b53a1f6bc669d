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
	// ErrInvalid means a bad size, range or option, or a call that a subscriber must not make.
	ErrInvalid = device.ErrInvalid
	// ErrClosed means that the allocator, stream, pool or graph has been closed.
	ErrClosed = device.ErrClosed
	// ErrFreed means that the block has been freed already.
	ErrFreed = errors.New("already freed")
	// ErrForeign means that the block, stream or pool is another allocator's.
	ErrForeign = errors.New("belongs to another allocator")
	// ErrBusy is matched by every [*BusyError].
	ErrBusy = errors.New("memory is still in use")
	// ErrPaused means that the pool is paused.
	ErrPaused = errors.New("paused")
	// ErrCapturing means that the call cannot be made during a capture.
	ErrCapturing = errors.New("being captured")
	// ErrSpans means that the block lies in several segments, and the call needs it in one.
	ErrSpans = errors.New("spans several segments")
	// ErrCorrupt is matched by every [*CorruptionError].
	ErrCorrupt = errors.New("memory corruption")
	// ErrLeak is matched by every [*LeakError].
	ErrLeak = errors.New("blocks were never freed")
)

var errAllocatorClosed = fmt.Errorf("alloc: allocator is %w", ErrClosed)

// BusyError names what a bounded wait was still waiting for when it ended.
type BusyError struct {
	Streams []device.StreamID // have work that has not finished
	Holders []string          // communicators and holds that have not let go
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
