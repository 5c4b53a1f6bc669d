package hooks

import (
	"log/slog"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/snapshot"
)

// Snapshot returns the allocator's snapshot, with the targets that hold each segment.
// It does not wait for a target that is stuck.
func (h *Hooks) Snapshot() *snapshot.Snapshot {
	return h.withHolders(h.alloc.Snapshot())
}

// ObserveOOM is [alloc.Allocator.ObserveOOM], with the targets that hold each segment in its snapshots.
func (h *Hooks) ObserveOOM(f func(e *alloc.OOMError, take func() *snapshot.Snapshot)) (cancel func()) {
	if f == nil {
		return func() {}
	}
	return h.alloc.ObserveOOM(func(e *alloc.OOMError, take func() *snapshot.Snapshot) {
		f(e, func() *snapshot.Snapshot { return h.withHolders(take()) })
	})
}

// Logger returns the allocator's.
func (h *Hooks) Logger() *slog.Logger { return h.alloc.Logger() }

func (h *Hooks) withHolders(snap *snapshot.Snapshot) *snapshot.Snapshot {
	holders := map[snapshot.SegmentID][]string{}
	for _, at := range h.all() {
		for _, seg := range at.Segments() {
			holders[seg.ID] = append(holders[seg.ID], at.name)
		}
	}
	for i := range snap.Segments {
		snap.Segments[i].Registered = holders[snap.Segments[i].ID]
	}
	return snap
}
