package alloc

import (
	"fmt"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/callers"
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

// sighting is a BlockInfo whose stack has not been looked up, which is too slow to do under a lock.
type sighting struct {
	BlockInfo
	stack callers.Stack
}

// sight needs the heap's lock.
func (n *node) sight() sighting {
	s := sighting{BlockInfo: BlockInfo{Ptr: n.ptr, Size: n.requested, Segment: n.seg.Segment, Label: n.note.labelName()}}
	if n.note != nil {
		s.stack = n.note.stack
	}
	return s
}

func (s sighting) info() BlockInfo {
	s.Frames = callerFrames(s.stack)
	return s.BlockInfo
}
