package alloc

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/alloc/internal/oom"
	"github.com/segalloc/segalloc/alloc/internal/reentry"
	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/alloc/internal/stats"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/shortage"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// explain describes a request of the given size that needed a new segment of the given size. Two failures can be compared by the second result.
func (p *Pool) explain(size, segmentSize device.Size, cause error) (*OOMError, oom.Failure) {
	a := p.alloc
	segmentSize = min(segmentSize, sizes.MaxRequest)
	e := &OOMError{Device: a.info, Pool: p.name, Requested: size, Cause: cause}
	available, availableErr := a.dev.Available()
	if availableErr == nil {
		e.DeviceFree = available
	} else {
		e.Cause = errors.Join(cause, fmt.Errorf("asking for the device's free memory: %w", availableErr))
	}

	a.lockAll()
	ownRoom, sharedRoom := p.room()
	e.PoolLimit = segmentSize > ownRoom
	blame := p.survey(e)
	if !a.isHost() && availableErr == nil {
		e.Outside = max(a.info.Capacity-available-a.reserved(), 0)
	}
	frees := a.readGauges(&a.account)[stats.AllocatedBlocks][stats.BothPools].Decreases
	a.unlockAll()

	short := segmentSize - sharedRoom
	limit := e.Limit
	switch {
	case e.PoolLimit:
		short = segmentSize - ownRoom
	case short <= 0, availableErr == nil && e.DeviceFree < sharedRoom: // The device had less left than the limit allowed.
		short = max(segmentSize-e.DeviceFree, 1)
		limit = e.Reserved + e.DeviceFree
		known := a.listProcesses(e)
		taken := shortage.TakenByOthers(e.Outside, a.info.Capacity, e.Processes, known)
		blame.AddOutside(shortage.WithinLimit(taken, limit, e.Limit))
	}
	// Bytes that could have held the block itself need not add up to a segment.
	e.Reason = Reason(blame.Reason(shortage.Request{Size: min(size, sizes.MaxRequest), Short: min(short, size), Limit: limit}))
	return e, oom.Failure{Allocated: e.Allocated, Limit: e.Limit, Frees: frees}
}

// survey fills in the figures of the memory under the limit that counts. The caller holds every lock.
func (p *Pool) survey(e *OOMError) (blame shortage.Blame) {
	a := p.alloc
	e.Reserved, e.Limit = p.reserved(), p.limit
	if !e.PoolLimit {
		e.Reserved, e.Limit = a.reserved(), a.limitInForce()
	}
	// Step 4 has released every idle segment that it could, so one that is left was held up.
	idleIsHeldUp := !p.mustKeepSegments() && !p.options.lockstep && (e.Cause != nil || a.captures > 0)
	var own []oom.Pinned[*block]
	for seg, parts := range a.layout() {
		if !seg.backed || e.PoolLimit && seg.pool != p {
			continue
		}
		s := shortage.Segment{Size: seg.Size, OtherPool: seg.pool != p, HeldUp: seg.isIdle() && idleIsHeldUp}
		var live []oom.Live[*block]
		for _, part := range parts {
			switch stateOf(part.block) {
			case snapshot.Allocated:
				s.Allocated += part.size
				if part.size == part.block.Size() { // A block that spans pages is not what pins them.
					live = append(live, oom.Live[*block]{Block: part.block, Size: part.size})
				}
			case snapshot.PendingFree:
				s.Pending += part.size
				if uses := part.block.Data.uses; uses != nil && uses.Tainted() {
					e.Tainted += part.size
				}
			case snapshot.Inactive:
			}
		}
		blame.Add(s)
		if seg.pool == p {
			own = append(own, oom.Pinned[*block]{Free: s.Size - s.Allocated - s.Pending, Live: live})
		}
	}
	for seg := range a.segments.releasing.All() {
		if seg.reservedBytes() > 0 && (!e.PoolLimit || seg.pool == p) {
			blame.Add(shortage.Segment{Size: seg.Size, OtherPool: seg.pool != p, HeldUp: true})
		}
	}
	e.Allocated, e.Pending = blame.Allocated, blame.Pending
	e.Cached = e.Reserved - e.Allocated - e.Pending
	for _, b := range oom.Pinning(own) {
		e.Pinning = append(e.Pinning, infoOf(b))
	}
	for _, other := range a.pools {
		if other != p && other.reserved() > 0 {
			e.Pools = append(e.Pools, PoolUse{other.name, other.reserved(), a.peaks.Allocated(other.totals)})
		}
	}
	slices.SortStableFunc(e.Pools, func(x, y PoolUse) int { return cmp.Compare(y.Reserved, x.Reserved) })
	return blame
}

// listProcesses fills in e.Processes, and reports whether they are known.
func (a *Allocator) listProcesses(e *OOMError) bool {
	if a.config.processes == nil {
		return false
	}
	others, err := a.config.processes(a.info)
	if err != nil {
		return false
	}
	e.Processes = slices.SortedStableFunc(slices.Values(others), func(x, y device.Process) int { return cmp.Compare(y.Used, x.Used) })
	return true
}

type oomObserver func(*OOMError, func() *snapshot.Snapshot)

// ObserveOOM has f called when an allocation has failed, until cancel is called.
// It runs on the goroutine that failed, with no lock held, before subscribers are told.
// It is not called for an allocation that an observer or the out-of-memory handler makes.
//
// Snapshots cost time, so f gets a function that takes one. Its trace ends with the failure,
// but for what other goroutines have done since; without a history, it is that one event.
// Package snapshot/dump writes such snapshots to files.
func (a *Allocator) ObserveOOM(f func(e *OOMError, take func() *snapshot.Snapshot)) (cancel func()) {
	if f == nil {
		return func() {}
	}
	o := new(oomObserver(f))
	a.lock()
	defer a.unlock()
	a.observers = append(slices.Clip(a.observers), o)
	return func() {
		a.lock()
		defer a.unlock()
		a.observers = slices.DeleteFunc(slices.Clone(a.observers), func(other *oomObserver) bool { return other == o })
	}
}

// fail counts, records and reports a failure. It is recorded before anything
// can wait, so that the history has it beside the state that caused it.
func (r *request) fail(e *OOMError) error {
	a, p := r.alloc, r.pool
	p.count(func(c *Counters) { c.OOMs++ })
	event := &trace.Event{
		Action: trace.OOM, Stream: r.stream.id, Size: r.rounded.Size, DeviceFree: e.DeviceFree,
		Pool: p.name, Recorded: p.recorded, Label: r.meta.Name(), Stack: r.meta.Stack(),
	}
	nested := a.callbacks.Inside(reentry.OutOfMemory)
	var atFailure *snapshot.Snapshot
	a.lockAll()
	a.events.Keep(event)
	a.events.Stamp(event)
	if a.config.oomObserver != nil && !nested {
		atFailure = a.snapshotWith(event)
	}
	a.unlockAll()
	a.config.log.Error("out of memory", "pool", e.Pool, "requested_bytes", int64(e.Requested), "reason", e.Reason.String(), "error", new(*e))

	if !nested {
		a.callbacks.Run(reentry.OutOfMemory, func() { a.tellObservers(e, event) })
	}
	a.publishEvents(event)
	if atFailure != nil { // This observer comes last, since it may well end the program.
		a.callbacks.Run(reentry.OutOfMemory, func() { a.config.oomObserver(e, a.resolveStacks(a.withOtherMemory(atFailure))) })
	}
	return e
}

func (a *Allocator) tellObservers(e *OOMError, event *trace.Event) {
	take := func() *snapshot.Snapshot {
		a.lockAll()
		snap := a.snapshotWith(event)
		a.unlockAll()
		return a.resolveStacks(a.withOtherMemory(snap))
	}
	a.root.lock()
	observers := a.root.observers
	a.root.unlock()
	for _, observe := range observers {
		(*observe)(e, take)
	}
}

// snapshotWith returns a snapshot whose trace has a failure. The failure
// is appended if the history is off or has lost it. The caller holds every lock.
func (a *Allocator) snapshotWith(failure *trace.Event) *snapshot.Snapshot {
	snap := a.snapshotLocked()
	if snap.Traces == nil {
		snap.Traces = []snapshot.Trace{{Device: a.info.Ordinal}}
	}
	if t := &snap.Traces[0]; len(t.Events) == 0 || t.Events[0].Seq > failure.Seq {
		t.Events = append(t.Events, *failure)
	}
	return snap
}
