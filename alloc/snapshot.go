package alloc

import (
	"cmp"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/alloc/internal/reentry"
	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// Snapshot returns every segment and block at one moment, with the targets that have each segment registered, and the history
// up to that moment if [Allocator.RecordHistory] is on. Allocation pauses while it is taken, but it waits for no target.
// Pinned host memory is seen a moment later.
//
// Its Settings is the last settings string. If that alone would not give the
// [TorchSettings] in force, it is a string that does. It has pages:False if pages are off.
//
// It shows each page once, where it is or was last in use. Neighbouring pages are one expandable segment.
func (a *Allocator) Snapshot() *snapshot.Snapshot { return a.resolveStacks(a.UnresolvedSnapshot()) }

// Segments returns the segments of a snapshot, without the cost of its history. Foreign stacks are left as they were captured.
func (a *Allocator) Segments() []snapshot.Segment {
	a.lockAll()
	defer a.unlockAll()
	return a.describeSegments()
}

// UnresolvedSnapshot is [Allocator.Snapshot] for the runtime that was given to [Allocator.RecordStacks]. It has that runtime's stacks as they were captured.
func (a *Allocator) UnresolvedSnapshot() *snapshot.Snapshot {
	// A subscriber that took a snapshot on every event would never return if it were told of its own.
	inSubscriber := a.callbacks.Inside(reentry.Subscriber)
	event := &trace.Event{Action: trace.Snapshot}
	a.lockAll()
	snap := a.snapshotLocked()
	for h := range a.heaps.All() {
		event.Size += h.shard.ActiveBytes()
	}
	a.events.Keep(event)
	wanted := !inSubscriber && a.events.Announce(event)
	a.unlockAll()
	if wanted {
		a.publishEvents(event)
	}
	return a.withOtherMemory(snap)
}

// withOtherMemory completes a's own snapshot with one of the other of the two allocators.
func (a *Allocator) withOtherMemory(own *snapshot.Snapshot) *snapshot.Snapshot {
	take := func(of *Allocator) *snapshot.Snapshot {
		if of == a {
			return own
		}
		of.lockAll()
		defer of.unlockAll()
		return of.snapshotLocked()
	}
	snap, host := take(a.root), take(a.host)
	snap.HostSegments = host.Segments
	for _, t := range host.Traces {
		snap.HostEvents = t.Events
	}
	return snap
}

// snapshotLocked is called under every lock.
func (a *Allocator) snapshotLocked() *snapshot.Snapshot {
	d := snapshot.Device{Ordinal: a.info.Ordinal, Backend: a.info.Backend, Name: a.info.Name, Capacity: a.info.Capacity, Limit: a.limitInForce()}
	for _, p := range a.pools {
		d.Pools = append(d.Pools, snapshot.Pool{Name: p.name, Policy: p.options.policy.String(), Limit: p.limit})
	}
	snap := &snapshot.Snapshot{Source: snapshot.Segalloc, Devices: []snapshot.Device{d}, Settings: a.settingsText()}
	snap.Segments = a.describeSegments()
	if history, ok := a.events.Trace(a.logs()); ok {
		snap.Traces = []snapshot.Trace{history}
	}
	return snap
}

// describeSegments is called under every lock.
func (a *Allocator) describeSegments() (segments []snapshot.Segment) {
	insideBlock := map[device.Ptr]bool{}
	for seg, parts := range a.layout() {
		if len(parts) > 0 && parts[0].addr != parts[0].block.Addr() {
			insideBlock[seg.Addr] = true
		}
		segments = append(segments, seg.describe(parts, false))
	}
	for seg := range a.segments.releasing.All() {
		if !seg.isAlias() {
			segments = append(segments, seg.describe(nil, true))
		}
	}
	slices.SortFunc(segments, func(x, y snapshot.Segment) int { return cmp.Compare(x.Addr, y.Addr) })
	return joinPages(segments, insideBlock)
}

// settingsText says if pages are off, however they were turned off, so that a replay of the snapshot does without them too.
func (a *Allocator) settingsText() string {
	const noPages = "pages:False"
	text := a.tuning.Load().Text()
	if a.config.Pages || strings.Contains(text, noPages) {
		return text
	}
	return strings.TrimPrefix(text+","+noPages, ",")
}

// limitInForce returns the lower of the limit and the memory fraction, or 0 if there is neither.
func (a *Allocator) limitInForce() device.Size {
	if limit := a.ceiling(); limit != sizes.Unlimited {
		return limit
	}
	return 0
}

func (s *segment) describe(parts []part, releasing bool) snapshot.Segment {
	d := snapshot.Segment{
		ID: s.ID, Device: s.Device, Addr: s.Addr, Size: s.Size, Stream: s.heap.stream.id, Small: s.sizePool == sizes.Small,
		Pool: s.Pool, PoolID: s.pool.id, Paused: !s.backed, Releasing: releasing, Expandable: s.mapping != nil, Stack: s.stack,
	}
	for l := range s.state.Leases() {
		if s.pool.alloc.events.InForce(l) {
			d.Registered = append(d.Registered, l.Holder().Name)
		}
	}
	for _, part := range parts {
		b := part.block
		described := snapshot.Block{Addr: part.addr, Size: part.size, State: stateOf(b), Label: b.Data.meta.Name(), Stack: b.Data.meta.Stack()}
		if described.State != snapshot.Inactive {
			described.Requested = min(max(b.Data.requested-device.Size(part.addr-b.Addr()), 0), part.size)
		}
		d.Blocks = append(d.Blocks, described)
	}
	if d.Blocks == nil { // The segment is on its way into its heap, or out of it.
		d.Blocks = []snapshot.Block{{Addr: s.Addr, Size: s.Size}}
	}
	return d
}

// joinPages makes one segment of each run of neighbouring pages, as PyTorch shows an expandable segment,
// and one block of the parts of each block. The caller gives the addresses of the pages that start inside a block.
// Partway through a pause, a block is shown in parts if only some of its pages have memory.
func joinPages(segments []snapshot.Segment, insideBlock map[device.Ptr]bool) []snapshot.Segment {
	joined := segments[:0]
	for _, s := range segments {
		if len(joined) == 0 || !continuesRun(&joined[len(joined)-1], &s) {
			joined = append(joined, s)
			continue
		}
		run := &joined[len(joined)-1]
		if last, first := &run.Blocks[len(run.Blocks)-1], s.Blocks[0]; insideBlock[s.Addr] {
			last.Size += first.Size
			last.Requested += first.Requested
			s.Blocks = s.Blocks[1:]
		}
		for _, name := range s.Registered {
			if !slices.Contains(run.Registered, name) {
				run.Registered = append(run.Registered, name)
			}
		}
		run.Size += s.Size
		run.Blocks = append(run.Blocks, s.Blocks...)
	}
	return joined
}

func continuesRun(run, s *snapshot.Segment) bool {
	sameRange := run.Expandable && s.Expandable && run.Stream == s.Stream && run.PoolID == s.PoolID
	return sameRange && run.Addr.Add(run.Size) == s.Addr && run.Paused == s.Paused && run.Releasing == s.Releasing
}
