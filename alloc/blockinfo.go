package alloc

import (
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/trace"
)

// BlockInfo describes a block in a report.
type BlockInfo struct {
	Ptr     device.Ptr
	Size    device.Size // as requested
	Segment Segment
	Label   string
	Frames  []trace.Frame // where it was allocated, if stacks are recorded
}

// String formats b with its label and the place of its allocation, where those are known.
func (b BlockInfo) String() string {
	text := Block{ptr: b.Ptr, size: b.Size}.String()
	if b.Label != "" {
		text += fmt.Sprintf(" %q", b.Label)
	}
	if len(b.Frames) > 0 {
		text += " from " + b.Frames[0].String()
	}
	return text
}

// info needs the heap's lock.
func (n *node) info() BlockInfo {
	return BlockInfo{
		Ptr: n.ptr, Size: n.requested, Segment: n.seg.Segment, Label: n.note.labelName(), Frames: slices.Clone(n.note.allocatedAt().Frames()),
	}
}
