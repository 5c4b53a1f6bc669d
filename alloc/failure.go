package alloc

import (
	"slices"

	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

type oomObserver func(*OOMError, func() *snapshot.Snapshot)

// ObserveOOM has f called when an allocation has failed, until cancel is called.
// It runs on the goroutine that failed, with no lock held, before subscribers are told.
//
// Snapshots cost time, so f gets a function that takes one. Its trace ends with the failure,
// but for what other goroutines have done since; without a history, it is that one event.
// Package snapshot/dump writes such snapshots to files.
func (a *Allocator) ObserveOOM(f func(e *OOMError, take func() *snapshot.Snapshot)) (cancel func()) {
	if f == nil || a.unmade() {
		return func() {}
	}
	o := new(oomObserver(f))
	a.mu.Lock()
	defer a.mu.Unlock()
	a.observers = append(slices.Clip(a.observers), o)
	return func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.observers = slices.DeleteFunc(slices.Clone(a.observers), func(other *oomObserver) bool { return other == o })
	}
}

// fail counts, records and reports a failure. It is recorded before anything
// can wait, so that the history has it beside the state that caused it.
func (m *miss) fail(e *OOMError) error {
	a, h, root := m.Allocator, m.heap, m.root()
	h.pool.count(func(c *Counters) { c.OOMs++ })
	event := &trace.Event{
		Action: trace.OOM, Stream: h.stream.id, Size: m.rounded, DeviceFree: e.DeviceFree, Pool: h.pool.name, Recorded: h.pool.recorded,
		Label: m.label, Stack: m.note.allocatedAt(),
	}
	var exact *snapshot.Snapshot
	a.lockAll()
	outbox := a.events.record(nil, event)
	if a.events.number(event); root.config.observer != nil {
		exact = a.snapshotWith(event)
	}
	a.unlockAll()
	a.config.log.Error("out of memory", "pool", e.Pool, "requested_bytes", int64(e.Requested), "reason", e.Reason.String(), "error", new(*e))

	take := func() *snapshot.Snapshot {
		a.lockAll()
		snap := a.snapshotWith(event)
		a.unlockAll()
		return a.completed(snap)
	}
	root.mu.Lock()
	observers := root.observers
	root.mu.Unlock()
	for _, observe := range observers {
		(*observe)(e, take)
	}
	a.events.publish(outbox...)
	if exact != nil { // last, since it may well end the program
		root.config.observer(e, a.completed(exact))
	}
	return e
}

// snapshotWith returns a snapshot whose trace has a failure: last, if the history has lost it or is off. It needs every lock.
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
