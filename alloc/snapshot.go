package alloc

import (
	"cmp"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// Snapshot returns every segment and block at one moment, and the history up to
// it if [Allocator.RecordHistory] is on. Allocation pauses while it is taken.
func (a *Allocator) Snapshot() *snapshot.Snapshot {
	a.lockAll()
	snap := a.snapshotLocked()
	events := a.events.record(nil, trace.Event{Action: trace.Snapshot, Size: device.Size(a.total(bothKinds, activeBytes))})
	a.unlockAll()
	a.events.publish(events...)
	return snap
}

// snapshotLocked needs every lock.
func (a *Allocator) snapshotLocked() *snapshot.Snapshot {
	snap := new(snapshot.Snapshot)
	for e := range a.segments.All() {
		snap.Segments = append(snap.Segments, e.Value.describe())
	}
	for _, seg := range a.releasing {
		snap.Segments = append(snap.Segments, seg.describe())
	}
	slices.SortFunc(snap.Segments, func(x, y snapshot.Segment) int { return cmp.Compare(x.Addr, y.Addr) })
	if ring := a.events.history(); ring != nil {
		events, dropped := ring.Events()
		snap.Traces = []snapshot.Trace{{Device: a.info.Ordinal, Events: events, Dropped: dropped}}
	}
	return snap
}

func (s *segment) describe() snapshot.Segment {
	d := snapshot.Segment{
		ID: s.ID, Device: s.Device, Addr: s.Addr, Size: s.Size,
		Stream: s.heap.stream.id, Small: s.kind == small, Releasing: s.phase != inService,
	}
	if d.Releasing || s.first == nil {
		d.Blocks = []snapshot.Block{{Addr: s.Addr, Size: s.Size}}
		return d
	}
	for n := s.first; n != nil; n = n.next {
		b := snapshot.Block{Addr: n.ptr, Size: n.size, State: n.state}
		if n.state != snapshot.Inactive {
			b.Requested = n.requested
		}
		d.Blocks = append(d.Blocks, b)
	}
	return d
}
