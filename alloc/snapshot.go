package alloc

import (
	"cmp"
	"slices"

	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// Snapshot returns every segment and block at one moment, and the history up to
// it if [Allocator.RecordHistory] is on. Allocation pauses while it is taken.
// Pinned host memory is seen a moment later.
//
// Its Settings is the last settings string. If that alone would not give the
// [TorchSettings] in force, it is a string that does.
func (a *Allocator) Snapshot() *snapshot.Snapshot {
	if a.unmade() {
		return new(snapshot.Snapshot)
	}
	a.lockAll()
	snap := a.snapshotLocked()
	events := a.events.record(nil, &trace.Event{Action: trace.Snapshot, Size: a.bytes(activeBytes)})
	a.unlockAll()
	a.events.publish(events...)
	return a.completed(snap)
}

// completed joins a snapshot of a with one of the other allocator: that of pinned host memory, or its parent. It takes that one's locks.
func (a *Allocator) completed(own *snapshot.Snapshot) *snapshot.Snapshot {
	other := cmp.Or(a.host, a.parent)
	other.lockAll()
	snap, host := own, other.snapshotLocked()
	other.unlockAll()
	if a.parent != nil {
		snap, host = host, own
	}
	snap.HostSegments = host.Segments
	for _, t := range host.Traces {
		snap.HostEvents = t.Events
	}
	return snap
}

// snapshotLocked needs every lock.
func (a *Allocator) snapshotLocked() *snapshot.Snapshot {
	snap := &snapshot.Snapshot{Source: snapshot.Segalloc, Devices: []snapshot.Device{a.describe()}, Settings: a.tuning.Load().settings}
	for e := range a.segments.All() {
		snap.Segments = append(snap.Segments, e.Value.describe())
	}
	for _, seg := range a.releasing {
		snap.Segments = append(snap.Segments, seg.describe())
	}
	slices.SortFunc(snap.Segments, func(x, y snapshot.Segment) int { return cmp.Compare(x.Addr, y.Addr) })
	if history, ok := a.history(); ok {
		snap.Traces = []snapshot.Trace{history}
	}
	return snap
}

// describe needs a.mu.
func (a *Allocator) describe() snapshot.Device {
	d := snapshot.Device{Ordinal: a.info.Ordinal, Backend: a.info.Backend, Name: a.info.Name, Capacity: a.info.Capacity}
	if limit := a.ceiling(); limit != unlimited {
		d.Limit = limit
	}
	for _, p := range a.pools {
		d.Pools = append(d.Pools, snapshot.Pool{Name: p.name, Policy: p.policy.String(), Limit: p.limit})
	}
	return d
}

// describe needs every lock.
func (s *segment) describe() snapshot.Segment {
	d := snapshot.Segment{
		ID: s.ID, Device: s.Device, Addr: s.Addr, Size: s.Size, Stream: s.heap.stream.id, Small: s.kind == small,
		Pool: s.Pool, PoolID: s.pool.id, Paused: !s.backed, Releasing: s.phase != inService && !s.pausing, Stack: s.stack,
	}
	if s.first == nil {
		d.Blocks = []snapshot.Block{{Addr: s.Addr, Size: s.Size}}
		return d
	}
	for n := s.first; n != nil; n = n.next {
		b := snapshot.Block{Addr: n.ptr, Size: n.size, State: n.state, Label: n.note.labelName(), Stack: n.note.allocatedAt()}
		if n.state != snapshot.Inactive {
			b.Requested = n.requested
		}
		d.Blocks = append(d.Blocks, b)
	}
	return d
}
