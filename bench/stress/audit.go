package stress

import (
	"slices"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
)

// checkSnapshot checks what holds at any moment. The blocks were live before it was taken.
func (k *rank) checkSnapshot(snap *snapshot.Snapshot, live []*block) {
	allocated := map[device.Ptr]device.Size{}
	for _, segments := range [][]snapshot.Segment{snap.Segments, snap.HostSegments} {
		var end device.Ptr
		for _, seg := range segments {
			if seg.Addr < end {
				k.violation("%s: in a snapshot, segment %d overlaps the one before", k.name, seg.ID)
			}
			end = seg.Addr
			for _, b := range seg.Blocks {
				if b.Addr != end || b.Size <= 0 || b.Requested > b.Size {
					k.violation("%s: in a snapshot, segment %d has %v for a request of %v at %v, after a block that ends at %v", k.name, seg.ID, b.Size, b.Requested, b.Addr, end)
				}
				if end = b.Addr.Add(b.Size); b.State == snapshot.Allocated {
					allocated[b.Addr] = b.Requested
				}
			}
			if end != seg.Addr.Add(seg.Size) {
				k.violation("%s: in a snapshot, the blocks of segment %d do not add up to its %v", k.name, seg.ID, seg.Size)
			}
		}
	}
	for _, b := range live {
		if allocated[b.Ptr()] != b.Size() && !b.freed.Load() {
			k.violation("%s: a snapshot lacks the live %v", k.name, b)
		}
	}
}

// checkStats checks what holds at any moment.
func (k *rank) checkStats(s alloc.Stats) {
	ordered := []device.Size{0, s.AllocatedBytes.All.Current, s.ActiveBytes.All.Current, s.ReservedBytes.All.Current + s.PausedBytes}
	if !slices.IsSorted(ordered) || s.ReservedBytes.All.Peak > k.limit {
		k.violation("%s: the statistics have %v allocated, %v active and %v in segments, and a peak of %v under a limit of %v",
			k.name, ordered[1], ordered[2], ordered[3], s.ReservedBytes.All.Peak, k.limit)
	}
	for name, of := range map[string]alloc.BySize[device.Size]{
		"allocated": s.AllocatedBytes, "active": s.ActiveBytes, "requested": s.RequestedBytes,
		"inactive split": s.InactiveSplitBytes, "reserved": s.ReservedBytes,
	} {
		if all := of.All; all.Current < 0 || all.Current > all.Peak || all.Current != all.Allocated-all.Freed || all.Current != of.Small.Current+of.Large.Current {
			k.violation("%s: the statistics of %s bytes do not add up: %+v", k.name, name, of)
		}
	}
}

// audit checks, while nothing changes, that the statistics, a snapshot, the model and the monitor agree exactly.
func (k *rank) audit() error {
	live, snap, stats := k.model.live(), k.mem.Snapshot(), k.mem.Stats()
	k.checkSnapshot(snap, live)
	k.checkStats(stats)
	var reserved, allocated, active, requested, inPools device.Size
	for _, seg := range snap.Segments {
		if !seg.Paused {
			reserved += seg.Size
		}
		allocated += seg.Bytes(snapshot.Allocated)
		active += seg.Size - seg.Bytes(snapshot.Inactive)
		for _, b := range seg.Blocks {
			requested += b.Requested
		}
	}
	for _, p := range k.mem.Pools() {
		inPools += p.Stats().AllocatedBytes.All.Current
	}
	for _, c := range []struct {
		what      string
		got, want int64
	}{
		{"live blocks, against the model", stats.Allocation.All.Current + k.mem.HostPool().Stats().Allocation.All.Current, int64(len(live))},
		{"reserved bytes, against the device", int64(stats.ReservedBytes.All.Current), int64(k.dev.Backed())},
		{"reserved bytes, against a snapshot", int64(stats.ReservedBytes.All.Current), int64(reserved)},
		{"allocated bytes, against a snapshot", int64(stats.AllocatedBytes.All.Current), int64(allocated)},
		{"active bytes, against a snapshot", int64(stats.ActiveBytes.All.Current), int64(active)},
		{"requested bytes, against a snapshot", int64(stats.RequestedBytes.All.Current), int64(requested)},
		{"allocated bytes, against the pools'", int64(stats.AllocatedBytes.All.Current), int64(inPools)},
	} {
		if c.got != c.want {
			k.violation("%s: the statistics are wrong in %s: %d, not %d", k.name, c.what, c.got, c.want)
		}
	}
	return nil
}
