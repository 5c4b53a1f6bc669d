package alloc

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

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
	var b strings.Builder
	block := e.Block
	block.Frames = nil
	fmt.Fprintf(&b, "%v: %v in %v: %v changed, from offset %d", ErrCorrupt, e.What, block, e.Bytes, e.Offset)
	writeStack(&b, "allocated", e.Block.Frames)
	writeStack(&b, "freed", e.FreedAt)
	return b.String()
}

// Is reports whether target is [ErrCorrupt].
func (e *CorruptionError) Is(target error) bool { return target == ErrCorrupt }

func writeStack(b *strings.Builder, what string, frames []trace.Frame) {
	if len(frames) > 0 {
		fmt.Fprintf(b, "\n%s at:", what)
	}
	for _, f := range frames {
		fmt.Fprintf(b, "\n\t%v", f)
	}
}

// LeakError lists the blocks that were still live when an allocator in debug mode was closed.
type LeakError struct{ Blocks []BlockInfo }

// leakSites bounds the places of allocation that a message shows.
const leakSites = 20

func (e *LeakError) Error() string {
	type site struct {
		first  BlockInfo
		blocks int
		bytes  device.Size
	}
	var sites []*site
	var total device.Size
	known := map[string]*site{}
	for _, block := range e.Blocks {
		key := fmt.Sprint(block.Label, block.Frames)
		if known[key] == nil {
			known[key] = &site{first: block}
			sites = append(sites, known[key])
		}
		known[key].blocks++
		known[key].bytes += block.Size
		total += block.Size
	}
	slices.SortStableFunc(sites, func(x, y *site) int { return cmp.Compare(y.bytes, x.bytes) })

	var b strings.Builder
	fmt.Fprintf(&b, "%v: %v in %s", ErrLeak, total, blockCount(len(e.Blocks)))
	for _, s := range sites[:min(len(sites), leakSites)] {
		what := fmt.Sprintf("%v in %s", s.bytes, blockCount(s.blocks))
		if s.first.Label != "" {
			what += fmt.Sprintf(" %q", s.first.Label)
		}
		writeStack(&b, what+", allocated", s.first.Frames)
	}
	if more := len(sites) - leakSites; more > 0 {
		fmt.Fprintf(&b, "\nand from %d more places", more)
	}
	return b.String()
}

// Is reports whether target is [ErrLeak].
func (e *LeakError) Is(target error) bool { return target == ErrLeak }

func blockCount(n int) string {
	if n == 1 {
		return "1 block"
	}
	return fmt.Sprint(n, " blocks")
}
