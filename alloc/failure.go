package alloc

import (
	"slices"

	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

type oomObserver struct {
	wanted  func(*OOMError) bool
	deliver func(*OOMError, *snapshot.Snapshot)
}

// ObserveOOM has f called when an allocation has failed, until cancel is called. f gets
// a snapshot of its own, whose trace ends with the failure; without a history, the trace
// is that one event. Snapshots cost time, so wanted, unless it is nil, is asked first
// whether to take one. Both run on the goroutine that failed, with no lock held.
//
// Package snapshot/dump writes such snapshots to files.
func (a *Allocator) ObserveOOM(wanted func(*OOMError) bool, f func(*OOMError, *snapshot.Snapshot)) (cancel func()) {
	if f == nil || a.unmade() {
		return func() {}
	}
	o := &oomObserver{wanted, f}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.observers = append(slices.Clip(a.observers), o)
	return func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.observers = slices.DeleteFunc(slices.Clone(a.observers), func(other *oomObserver) bool { return other == o })
	}
}

// observersOf returns the functions that want a snapshot of e. It takes a.mu.
func (a *Allocator) observersOf(e *OOMError) (list []func(*OOMError, *snapshot.Snapshot)) {
	a.mu.Lock()
	all := a.observers
	a.mu.Unlock()
	for _, o := range all {
		if o.wanted == nil || o.wanted(e) {
			list = append(list, o.deliver)
		}
	}
	if a.config.observer != nil { // last, since it may well end the program
		list = append(list, a.config.observer)
	}
	return list
}

// fail counts, records and reports a failure.
func (m *miss) fail(e *OOMError) error {
	h, root := m.heap, m.root()
	h.pool.count(func(c *Counters) { c.OOMs++ })
	m.config.log.Error("out of memory", "pool", e.Pool, "requested_bytes", int64(e.Requested), "reason", e.Reason.String(), "error", new(*e))
	observers := root.observersOf(e)
	event := trace.Event{
		Action: trace.OOM, Stream: h.stream.id, Size: m.rounded, DeviceFree: e.DeviceFree, Pool: h.pool.name, Recorded: h.pool.recorded,
		Label: m.label, Stack: m.note.allocatedAt(),
	}
	for i, snap := range m.recordFailure(&event, len(observers)) {
		if root == m.Allocator {
			observers[i](e, withHost(snap, root.host.ownSnapshot()))
		} else {
			observers[i](e, withHost(root.ownSnapshot(), snap))
		}
	}
	return e
}

// recordFailure records an OOM event, and takes so many snapshots before any other goroutine can add one.
func (a *Allocator) recordFailure(e *trace.Event, snapshots int) (list []*snapshot.Snapshot) {
	a.lockAll()
	events := a.events.record(nil, e)
	for range snapshots {
		snap := a.snapshotLocked()
		if len(snap.Traces) == 0 || len(snap.Traces[0].Events) == 0 {
			a.events.stamp(e)
			snap.Traces = []snapshot.Trace{{Device: a.info.Ordinal, Events: []trace.Event{*e}}}
		}
		list = append(list, snap)
	}
	a.unlockAll()
	a.events.publish(events...)
	return list
}
