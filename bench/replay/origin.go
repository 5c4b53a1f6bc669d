package replay

import (
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// origin is what a recording says of where an operation came from.
type origin struct {
	stack *trace.Stack
	label string
}

// Attribute gives the events, segments and blocks in a snapshot of a replay of w the stacks and
// labels that the recording has for them. The allocator must have done nothing but passes of w,
// and its history must be whole; if events were dropped, snap is left as it is.
func (w *Workload) Attribute(snap *snapshot.Snapshot) {
	if snap == nil || len(w.origins) != len(w.Ops) || len(snap.Traces) != 1 || snap.Traces[0].Dropped > 0 {
		return
	}
	var calls []int // the operations that have events
	for i, op := range w.Ops {
		if op.Size > 0 {
			calls = append(calls, i)
		}
	}
	if len(calls) == 0 {
		return
	}
	blocks, frees, segments := map[device.Ptr]origin{}, map[device.Ptr]origin{}, map[device.Ptr]*trace.Stack{}
	done := 0
	for i := range snap.Traces[0].Events {
		e, next := &snap.Traces[0].Events[i], calls[done%len(calls)]
		var o origin
		switch e.Action {
		case trace.Alloc:
			o, done = w.origins[next], done+1
			blocks[e.Addr] = o
		case trace.FreeRequested:
			if w.Ops[next].Kind == Free { // otherwise it is the player's, between passes
				o, done = w.origins[next], done+1
			}
			o.label = blocks[e.Addr].label // the events of our frees have the block's
			frees[e.Addr] = o
		case trace.FreeCompleted:
			o = frees[e.Addr]
		case trace.SegmentAlloc, trace.SegmentMap:
			o.stack = w.origins[next].stack
			segments[e.Addr] = o.stack
		case trace.OOM:
			o = w.origins[next]
		default:
		}
		e.Stack, e.Label = o.stack, o.label
	}
	for i := range snap.Segments {
		seg := &snap.Segments[i]
		seg.Stack = segments[seg.Addr]
		for j := range seg.Blocks {
			if b := &seg.Blocks[j]; b.State != snapshot.Inactive {
				b.Stack, b.Label = blocks[b.Addr].stack, blocks[b.Addr].label
			}
		}
	}
}
