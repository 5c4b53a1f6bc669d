package alloc

import (
	"cmp"
	"encoding/binary"
	"slices"

	"github.com/segalloc/segalloc/internal/callers"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// Snapshot returns every segment and block at one moment, and the history up to
// it if [Allocator.RecordHistory] is on. Allocation pauses while it is taken.
func (a *Allocator) Snapshot() *snapshot.Snapshot {
	if a.unmade() {
		return new(snapshot.Snapshot)
	}
	var stacks stackTable
	a.lockAll()
	snap := a.snapshotLocked(&stacks)
	events := a.events.record(nil, trace.Event{Action: trace.Snapshot, Size: a.bytes(activeBytes)})
	a.unlockAll()
	a.events.publish(events...)
	if a.host != nil {
		snap.HostSegments = a.host.Snapshot().Segments
	}
	stacks.resolve()
	return snap
}

// stackTable puts off looking stacks up until the locks are released.
type stackTable []stackEntry

type stackEntry struct {
	stack callers.Stack
	block *snapshot.Block
}

// resolve fills in the frames. Blocks with equal stacks share them.
func (t stackTable) resolve() {
	known := map[string]*trace.Stack{}
	var key []byte
	for _, entry := range t {
		key = key[:0]
		for _, pc := range entry.stack {
			key = binary.AppendUvarint(key, uint64(pc))
		}
		if known[string(key)] == nil {
			known[string(key)] = trace.NewStack(callerFrames(entry.stack)...)
		}
		entry.block.Stack = known[string(key)]
	}
}

// snapshotLocked needs every lock.
func (a *Allocator) snapshotLocked(stacks *stackTable) *snapshot.Snapshot {
	snap := &snapshot.Snapshot{Source: snapshot.Segalloc, Settings: a.tuning.Load().text}
	for e := range a.segments.All() {
		snap.Segments = append(snap.Segments, e.Value.describe(stacks))
	}
	for _, seg := range a.releasing {
		snap.Segments = append(snap.Segments, seg.describe(stacks))
	}
	slices.SortFunc(snap.Segments, func(x, y snapshot.Segment) int { return cmp.Compare(x.Addr, y.Addr) })
	if ring := a.events.history(); ring != nil {
		events, dropped := ring.Events()
		snap.Traces = []snapshot.Trace{{Device: a.info.Ordinal, Events: events, Dropped: dropped}}
	}
	return snap
}

// describe needs every lock.
func (s *segment) describe(stacks *stackTable) snapshot.Segment {
	d := snapshot.Segment{
		ID: s.ID, Device: s.Device, Addr: s.Addr, Size: s.Size, Stream: s.heap.stream.id, Small: s.kind == small,
		Pool: s.Pool, Paused: !s.backed, Releasing: s.phase != inService && !s.pausing,
	}
	if !s.pool.isDefault() {
		d.PoolID = trace.PoolID{0, 1}
	}
	if s.first == nil {
		d.Blocks = []snapshot.Block{{Addr: s.Addr, Size: s.Size}}
		return d
	}
	for n := s.first; n != nil; n = n.next {
		b := snapshot.Block{Addr: n.ptr, Size: n.size, State: n.state, Label: n.note.labelName()}
		if n.state != snapshot.Inactive {
			b.Requested = n.requested
		}
		d.Blocks = append(d.Blocks, b)
	}
	for i, n := 0, s.first; n != nil; i, n = i+1, n.next {
		if n.note != nil && n.note.stack != nil {
			*stacks = append(*stacks, stackEntry{n.note.stack, &d.Blocks[i]})
		}
	}
	return d
}
