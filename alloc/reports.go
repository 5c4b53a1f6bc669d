package alloc

import (
	"fmt"

	"github.com/segalloc/segalloc/alloc/internal/memcheck"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/trace"
)

// Corruption is a kind of stray write.
type Corruption uint8

// The kinds that debug mode finds.
const (
	Overrun        Corruption = iota // past the end of a block
	WriteAfterFree                   // to a block that had been freed, by work that its free did not cover
)

// String returns "overrun" or "write after free".
func (c Corruption) String() string {
	switch c {
	case Overrun:
		return "overrun"
	case WriteAfterFree:
		return "write after free"
	default:
		return fmt.Sprintf("Corruption(%d)", uint8(c))
	}
}

// CorruptionError is a stray write that debug mode has found.
type CorruptionError struct {
	What    Corruption
	Block   BlockInfo
	Offset  device.Size   // of the first wrong byte, from the start of the block
	Bytes   device.Size   // how many are wrong
	FreedAt []trace.Frame // nil if the block is live
}

func (e *CorruptionError) Error() string {
	block := e.Block
	block.Frames = nil
	summary := fmt.Sprintf("%v: %v in %v: %v changed, from offset %d", ErrCorrupt, e.What, block, e.Bytes, e.Offset)
	return summary + memcheck.StackLines("allocated", e.Block.Frames) + memcheck.StackLines("freed", e.FreedAt)
}

// Is reports whether target is [ErrCorrupt].
func (e *CorruptionError) Is(target error) bool { return target == ErrCorrupt }

// LeakError lists the blocks that were still live when an allocator in debug mode was closed.
type LeakError struct{ Blocks []BlockInfo }

func (e *LeakError) Error() string {
	var leaks memcheck.Leaks
	for _, b := range e.Blocks {
		leaks.Add(b.Size, b.Label, b.Frames)
	}
	return fmt.Sprintf("%v: %v", ErrLeak, &leaks)
}

// Is reports whether target is [ErrLeak].
func (e *LeakError) Is(target error) bool { return target == ErrLeak }
