package replay

import (
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/trace"
)

// Limits far above any real recording. They keep sums from overflowing, and a
// damaged file from making a stream of every line.
const (
	maxBytes   = 1 << 56
	maxStreams = 4096
)

// emptySlot is the slot of every null pointer. It only ever holds the empty block.
const emptySlot = 0

// builder turns the lives of a timeline's blocks into the calls of a Workload.
type builder struct {
	*Workload
	streams map[device.StreamID]uint16
	vacant  []uint32    // the slots whose blocks have been freed
	earlier int         // the number of blocks that were live when the trace began
	live    device.Size // the bytes that the calls so far leave allocated
}

// build returns the calls in t. empties reports whether the program emptied the cache at an event that releases memory.
func build(t *timeline.Timeline, empties func(event int) bool) (*Workload, error) {
	b := &builder{Workload: &Workload{Device: t.Device, Slots: emptySlot + 1}, streams: map[device.StreamID]uint16{0: 0}}
	frees := make([]Op, t.Now()+2) // This has the call that frees a block at each moment, or else the zero Op.
	allocate := func(from timeline.Moment) error {
		for block := range t.AllocatedBetween(from, from) {
			op := Op{Kind: Alloc, Slot: b.takeSlot(), Size: block.Requested}
			if err := b.alloc(op, block.Stream, origin{block.Stack, block.Label}); err != nil {
				return err
			}
			frees[block.Until] = Op{Kind: Free, Slot: op.Slot, Size: op.Size}
		}
		return nil
	}
	if err := allocate(0); err != nil {
		return nil, err
	}
	b.earlier = len(b.Ops)

	var maps []int // For each map, this has the index of the next call, which is the allocation that needed it.
	moved := false
	for i := range t.Events {
		e, m := &t.Events[i], timeline.Moment(i+1)
		if frees[m].Kind == Free {
			b.free(frees[m], e.Stack)
		}
		var err error
		switch {
		case e.Addr == 0 && e.Action == trace.Alloc: // A timeline has no block for a null pointer, but it took a call.
			err = b.allocNull(e)
		case e.Addr == 0 && e.Action == trace.FreeCompleted:
			b.free(Op{Kind: Free, Slot: emptySlot}, e.Stack)
		case e.Action == trace.Alloc:
			err = allocate(m)
		case timeline.Maps(e):
			maps = append(maps, len(b.Ops))
		case timeline.Unmaps(e):
			moved = moved || timeline.Moves(t.Source, t.Events, i)
			if empties(i) {
				b.emptyCache()
			}
		}
		if err != nil {
			return nil, fmt.Errorf("event %d of device %d: %w", i, t.Device, err)
		}
	}
	if !moved { // A file does not say which moves of its pages took a driver call.
		early, _ := slices.BinarySearch(maps, len(b.Ops)/2)
		b.RecordedMaps = len(maps)
		b.RecordedLateMaps = len(maps) - early
	}
	if !slices.ContainsFunc(b.origins, func(o origin) bool { return o != origin{} }) {
		b.origins = nil
	}
	b.Streams = len(b.streams)
	return b.Workload, nil
}

func (b *builder) takeSlot() uint32 {
	if last := len(b.vacant) - 1; last >= 0 {
		slot := b.vacant[last]
		b.vacant = b.vacant[:last]
		return slot
	}
	b.Slots++
	return uint32(b.Slots - 1)
}

func (b *builder) add(op Op, o origin) {
	b.Ops = append(b.Ops, op)
	b.origins = append(b.origins, o)
	if op.Kind != EmptyCache {
		b.Count++
	}
}

func (b *builder) alloc(op Op, stream device.StreamID, o origin) error {
	if op.Size > maxBytes-b.live {
		return fmt.Errorf("a size of %v, with %v live, is beyond any device", op.Size, b.live)
	}
	if _, known := b.streams[stream]; !known {
		if len(b.streams) == maxStreams {
			return fmt.Errorf("more than %d streams", maxStreams)
		}
		b.streams[stream] = uint16(len(b.streams))
	}
	op.Stream = b.streams[stream]
	b.add(op, o)
	b.live += op.Size
	b.PeakRequested = max(b.PeakRequested, b.live)
	return nil
}

func (b *builder) allocNull(e *trace.Event) error {
	if e.Size > 0 {
		return fmt.Errorf("%v were allocated at a null pointer", e.Size)
	}
	return b.alloc(Op{Kind: Alloc, Slot: emptySlot}, e.Stream, origin{e.Stack, e.Label})
}

func (b *builder) free(op Op, stack *trace.Stack) {
	b.add(op, origin{stack: stack})
	b.live -= op.Size
	if op.Slot != emptySlot {
		b.vacant = append(b.vacant, op.Slot)
	}
}

// emptyCache adds one call for a run of releases. It adds none before the trace's first call, since a replay has no cache then.
func (b *builder) emptyCache() {
	if n := len(b.Ops); n > b.earlier && b.Ops[n-1].Kind != EmptyCache {
		b.add(Op{Kind: EmptyCache}, origin{})
	}
}
