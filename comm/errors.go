package comm

import (
	"errors"
	"fmt"
	"time"

	"github.com/segalloc/segalloc/hooks"
)

var (
	// ErrAborted means that the group was aborted, by its owner or by its watchdog.
	ErrAborted = hooks.ErrAborted
	// ErrTimeout is what a [*TimeoutError] matches.
	ErrTimeout = errors.New("timed out")
)

// AbortError is how the work of an aborted group fails. It matches [ErrAborted].
type AbortError struct {
	// Cause is a [*TimeoutError], a [*PeerError], the error of an engine or a
	// device, or what was given to [Comm.Fail]. It is nil after [Comm.Abort].
	Cause error
	// Dump is the file of recent operations that `segalloc hang` reads, if one was written.
	Dump string
}

func (e *AbortError) Error() string {
	text := ErrAborted.Error()
	if e.Cause != nil {
		text += ": " + e.Cause.Error()
	}
	if e.Dump != "" {
		text += "; recent operations are in " + e.Dump
	}
	return text
}

// Is reports whether target is ErrAborted.
func (e *AbortError) Is(target error) bool { return target == ErrAborted }

// Unwrap returns the cause.
func (e *AbortError) Unwrap() error { return e.Cause }

// TimeoutError means that a group made no progress for as long as its timeout.
type TimeoutError struct {
	// Kind and Sequence name the first operation of the oldest unfinished work. They
	// are zero for the application's own calls, and for a call that never got its turn.
	Kind     Kind
	Sequence uint64
	Timeout  time.Duration
	// Launching says that the call which issues the operation had not returned. An engine may block there until the peers call too.
	Launching bool
}

func (e *TimeoutError) Error() string {
	if e.Kind == 0 {
		return fmt.Sprintf("a call timed out after %v", e.Timeout)
	}
	text := fmt.Sprintf("%v %d timed out after %v", e.Kind, e.Sequence, e.Timeout)
	if e.Launching {
		text += " in its launch: a peer has not made the same call, or one goroutine calls several ranks in turn and needs comm.Together"
	}
	return text
}

// Is reports whether target is ErrTimeout.
func (e *TimeoutError) Is(target error) bool { return target == ErrTimeout }

// AttachError means that [Attach] could not register the segments that the allocator already had.
type AttachError struct {
	Err error
	// Done is closed once the engine will not be called again. Unless a call to
	// it hangs, that is before Attach returns.
	Done <-chan struct{}
}

func (e *AttachError) Error() string { return e.Err.Error() }

// Unwrap returns the cause.
func (e *AttachError) Unwrap() error { return e.Err }
