package peer

import (
	"fmt"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
)

var errClosed = fmt.Errorf("peer: buffer is %w", alloc.ErrClosed)

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", alloc.ErrInvalid, fmt.Sprintf(format, args...))
}

func errOtherCall(rank int) error { return invalid("rank %d is in another call", rank) }

// MapError means that [Map] failed on another rank. The communicator can still be used.
type MapError struct {
	Rank   int // the lowest that failed
	Reason string
}

func (e *MapError) Error() string { return fmt.Sprintf("rank %d failed: %s", e.Rank, e.Reason) }

// Stage is where a transfer is stuck.
type Stage uint8

// The stages.
const (
	ReceiverNotReady Stage = iota + 1 // the receiver has not called, or its stream has not got there
	SenderNotStarted                  // the sender has not called, or its stream has not got there
	CopyUnfinished                    // both got there: the copy engine or the link is at fault
)

// String describes the stage.
func (s Stage) String() string {
	switch s {
	case ReceiverNotReady:
		return "the receiver was never ready"
	case SenderNotStarted:
		return "the sender never started"
	case CopyUnfinished:
		return "the copy started and never finished"
	default:
		return fmt.Sprintf("stage %d", uint8(s))
	}
}

// StuckError is a timeout that the detector has explained. See [Buffer.DetectStuck].
type StuckError struct {
	Sequence uint64 // of the buffer's permutes, from 1
	Pair     comm.Pair
	Stage    Stage
}

func (e *StuckError) Error() string {
	return fmt.Sprintf("permute %d timed out from rank %d to rank %d: %v", e.Sequence, e.Pair.From, e.Pair.To, e.Stage)
}

// Is reports whether target is [comm.ErrTimeout].
func (e *StuckError) Is(target error) bool { return target == comm.ErrTimeout }
