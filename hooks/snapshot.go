package hooks

import (
	"log/slog"
	"slices"
	"sort"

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
	for _, at := range h.all() {
		for _, seg := range at.Segments() {
			if shown := shownAs(snap.Segments, seg); shown != nil && !slices.Contains(shown.Registered, at.name) {
				shown.Registered = append(shown.Registered, at.name)
			}
		}
	}
	return snap
}

// shownAs returns the segment of a snapshot that is seg, or the run of pages that seg is a part of. It returns nil if there is neither.
func shownAs(segments []snapshot.Segment, seg alloc.Segment) *snapshot.Segment {
	above := sort.Search(len(segments), func(i int) bool { return segments[i].Addr > seg.Addr })
	if above == 0 {
		return nil
	}
	shown := &segments[above-1]
	if shown.ID == seg.ID || shown.Expandable && seg.Addr < shown.Addr.Add(shown.Size) {
		return shown
	}
	return nil
}
