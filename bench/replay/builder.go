package replay

import (
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/device"
)

// Limits far above any real recording. They keep sums from overflowing, and a
// damaged file from making a stream of every line.
const (
	maxBytes   = 1 << 56
	maxStreams = 4096
)

// Errors that mean a gap in a recording. The builder is unchanged after them.
var (
	errStillLive  = errors.New("is allocated again before it is freed")
	errFreedTwice = errors.New("is freed twice")
)

var errNoCalls = fmt.Errorf("%w: there are no allocations or frees in it", ErrNoTrace)

// builder turns calls on addresses into a Workload.
type builder struct {
	ops     []Op
	earlier []Op // allocations made before the recording began
	live    map[device.Ptr]Op
	seen    map[device.Ptr]bool // addresses that have been allocated or freed
	streams map[device.StreamID]uint16
	vacant  []uint32
	slots   uint32
	maps    []int // for each map in the recording, the index in ops of the call that made it
	notes   []string
	origins origins
}

// emptySlot is the slot of every null pointer. It only ever holds the empty block.
const emptySlot = 0

func newBuilder() *builder {
	return &builder{
		live: map[device.Ptr]Op{}, seen: map[device.Ptr]bool{},
		streams: map[device.StreamID]uint16{0: 0}, slots: emptySlot + 1,
	}
}

func (b *builder) note(format string, args ...any) {
	b.notes = append(b.notes, fmt.Sprintf(format, args...))
}

func (b *builder) newAlloc(size device.Size, stream device.StreamID) (Op, error) {
	if size > maxBytes {
		return Op{}, fmt.Errorf("a size of %v is beyond any device", size)
	}
	index, ok := b.streams[stream]
	if !ok {
		if len(b.streams) == maxStreams {
			return Op{}, fmt.Errorf("more than %d streams", maxStreams)
		}
		index = uint16(len(b.streams))
		b.streams[stream] = index
	}
	return Op{Kind: Alloc, Stream: index, Size: size}, nil
}

func (b *builder) newSlot() uint32 {
	b.slots++
	return b.slots - 1
}

func (b *builder) alloc(p device.Ptr, size device.Size, stream device.StreamID) error {
	op, err := b.newAlloc(size, stream)
	if err != nil {
		return err
	}
	switch _, taken := b.live[p]; {
	case p == 0 && size > 0:
		return fmt.Errorf("%v were allocated at a null pointer", size)
	case p == 0:
		b.ops = append(b.ops, op)
		return nil
	case taken:
		return fmt.Errorf("%v %w", p, errStillLive)
	}
	if last := len(b.vacant) - 1; last >= 0 {
		op.Slot, b.vacant = b.vacant[last], b.vacant[:last]
	} else {
		op.Slot = b.newSlot()
	}
	b.live[p], b.seen[p] = op, true
	b.ops = append(b.ops, op)
	return nil
}

// existed declares a block that was live when the recording began, unless the recording accounts for p.
func (b *builder) existed(p device.Ptr, size device.Size, stream device.StreamID) error {
	if b.seen[p] || p == 0 {
		return nil
	}
	op, err := b.newAlloc(size, stream)
	if err != nil {
		return err
	}
	op.Slot = b.newSlot()
	b.live[p], b.seen[p] = op, true
	b.earlier = append(b.earlier, op)
	return nil
}

func (b *builder) free(p device.Ptr, size device.Size, stream device.StreamID) error {
	if p == 0 {
		b.ops = append(b.ops, Op{Kind: Free, Slot: emptySlot})
		return nil
	}
	if err := b.existed(p, size, stream); err != nil {
		return err
	}
	op, ok := b.live[p]
	if !ok {
		return fmt.Errorf("%v %w", p, errFreedTwice)
	}
	delete(b.live, p)
	b.vacant = append(b.vacant, op.Slot)
	b.ops = append(b.ops, Op{Kind: Free, Slot: op.Slot, Size: op.Size})
	return nil
}

func (b *builder) emptyCache() {
	if n := len(b.ops); n > 0 && b.ops[n-1].Kind != EmptyCache {
		b.ops = append(b.ops, Op{Kind: EmptyCache})
	}
}

// mapped counts a map, which a recording shows just before the allocation that needed it.
func (b *builder) mapped() {
	b.maps = append(b.maps, len(b.ops))
}

func (b *builder) finish() (*Workload, error) {
	if len(b.ops) == 0 {
		return nil, errNoCalls
	}
	if len(b.earlier) > 0 {
		b.note("the recording begins mid-run; the blocks that were live then (%d) are allocated first", len(b.earlier))
	}
	w := &Workload{Ops: slices.Concat(b.earlier, b.ops), Streams: len(b.streams), Slots: int(b.slots), Notes: b.notes}
	w.origins = b.allOrigins(w.Ops)
	early, _ := slices.BinarySearch(b.maps, len(w.Ops)/2-len(b.earlier))
	w.RecordedMaps, w.RecordedLateMaps = len(b.maps), len(b.maps)-early
	var live device.Size
	for _, op := range w.Ops {
		switch op.Kind {
		case Alloc:
			live += op.Size
		case Free:
			live -= op.Size
		case EmptyCache:
			continue
		}
		w.Count++
		if w.PeakRequested = max(w.PeakRequested, live); live > maxBytes {
			return nil, fmt.Errorf("%v live at once is beyond any device", live)
		}
	}
	return w, nil
}

func (b *builder) noteFailures(n int) {
	if n > 0 {
		b.note("allocations that failed in the recording (%d) are left out", n)
	}
}
