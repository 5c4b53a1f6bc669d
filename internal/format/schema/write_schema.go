package schema

import (
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

func (w *writer) snapshot(snap *snapshot.Snapshot) {
	o := w.begin(snap.Extra)
	o.key(keyHeader, false, required)
	w.header(snap)
	o.key(keySegments, false, required)
	list(w, snap.Segments, w.segment)

	traces := make([][]trace.Event, min(devicesInUse(snap)+min(max(snap.IdleDevices, 0), maxOrdinal), maxOrdinal+1))
	for _, t := range snap.Traces {
		if len(t.Events) > 0 {
			traces[t.Device] = t.Events
		}
	}
	o.key(keyDeviceTraces, false, required)
	list(w, traces, func(events *[]trace.Event) { w.events(*events) })

	if o.key(keySettings, snap.Settings == "" && snap.SettingsExtra == "", optional) {
		settings := w.begin(snap.SettingsExtra)
		if !settings.keepsMarked(snap.Settings) {
			settings.text(keyConf, snap.Settings, usual)
		}
		settings.end()
	}
	if o.key(keyAnnotations, len(snap.Annotations) == 0, optional) {
		list(w, snap.Annotations, w.annotation)
	}
	if o.key(keyHostSegments, len(snap.HostSegments) == 0, optional) {
		list(w, snap.HostSegments, w.segment)
	}
	if o.key(keyHostTraces, len(snap.HostEvents) == 0, optional) {
		w.events(snap.HostEvents)
	}
	o.end()
}

// devicesInUse returns how many traces a file must list: PyTorch's viewer wants one at the index of every device.
func devicesInUse(snap *snapshot.Snapshot) int {
	last := 0
	for i := range snap.Segments {
		last = max(last, snap.Segments[i].Device)
	}
	for _, t := range snap.Traces {
		if len(t.Events) > 0 {
			last = max(last, t.Device)
		}
	}
	return last + 1
}

func (w *writer) header(snap *snapshot.Snapshot) {
	o := w.begin("")
	o.int(keyVersion, Version, required)
	o.text(keySource, snap.Source.String(), required)
	o.key(keyDevices, false, required)
	list(w, snap.Devices, w.device)
	o.key(keyDropped, false, required)
	known := slices.DeleteFunc(slices.Clone(snap.Traces), func(t snapshot.Trace) bool { return t.Dropped == 0 })
	list(w, known, func(t *snapshot.Trace) {
		dropped := w.begin("")
		dropped.int(keyDevice, int64(t.Device), required)
		dropped.uint(keyEvents, t.Dropped, required)
		dropped.end()
	})
	recorded := slices.DeleteFunc(slices.Clone(snap.Traces), func(t snapshot.Trace) bool { return t.RegistrationsFrom == 0 && len(t.Registrations) == 0 })
	if o.key(keyRegistrations, len(recorded) == 0, optional) {
		list(w, recorded, w.registrations)
	}
	profiled := slices.DeleteFunc(slices.Clone(snap.Traces), func(t snapshot.Trace) bool { return len(t.Initial)+len(t.Totals) == 0 })
	if o.key(keyProfiles, len(profiled) == 0, optional) {
		list(w, profiled, w.profile)
	}
	if o.key(keyNotes, len(snap.Notes) == 0, optional) {
		list(w, snap.Notes, func(note *string) { w.text(*note) })
	}
	o.end()
}

func (w *writer) profile(t *snapshot.Trace) {
	o := w.begin("")
	o.int(keyDevice, int64(t.Device), required)
	o.key(keyBlocks, false, required)
	list(w, t.Initial, w.block)
	o.key(keyTotals, false, required)
	list(w, t.Totals, func(total *snapshot.Total) {
		one := w.begin("")
		one.uint(keySeq, total.Seq, required)
		one.int(keyAllocatedSize, int64(total.Allocated), required)
		one.int(keyTotalSize, int64(total.Reserved), required)
		one.end()
	})
	o.end()
}

func (w *writer) registrations(t *snapshot.Trace) {
	o := w.begin("")
	o.int(keyDevice, int64(t.Device), required)
	o.uint(keyCompleteFrom, t.RegistrationsFrom, required)
	o.key(keyHeld, false, required)
	list(w, t.Registrations, w.registration)
	o.end()
}

func (w *writer) registration(r *snapshot.Registration) {
	o := w.begin("")
	o.text(keyHolder, r.Holder, required)
	o.uint(keySegmentID, uint64(r.Segment), required)
	o.uint(keyAddr, uint64(r.Addr), required)
	o.int(keySize, int64(r.Size), required)
	o.uint(keyFrom, r.From, required)
	o.uint(keyUntil, r.Until, optional)
	o.int(keyFromTime, r.FromUnixMicro, optional)
	o.int(keyUntilTime, r.UntilUnixMicro, optional)
	o.end()
}

func (w *writer) device(d *snapshot.Device) {
	o := w.begin("")
	o.int(keyDevice, int64(d.Ordinal), required)
	o.text(keyBackend, d.Backend, required)
	o.text(keyName, d.Name, required)
	o.int(keyCapacity, int64(d.Capacity), required)
	o.int(keyLimit, int64(d.Limit), required)
	o.key(keyPools, false, required)
	list(w, d.Pools, func(p *snapshot.Pool) {
		pool := w.begin("")
		pool.text(keyName, p.Name, required)
		pool.text(keyPolicy, p.Policy, required)
		pool.int(keyLimit, int64(p.Limit), required)
		pool.end()
	})
	o.end()
}

// segmentSums is the figures that PyTorch gives a segment and that follow from its blocks.
type segmentSums struct{ allocated, active, requested device.Size }

func sumsOf(seg *snapshot.Segment) (s segmentSums) {
	s.allocated = seg.Bytes(snapshot.Allocated)
	s.active = s.allocated + seg.Bytes(snapshot.PendingFree)
	for i := range seg.Blocks {
		if b := &seg.Blocks[i]; b.State == snapshot.Allocated || b.State == snapshot.PendingFree {
			s.requested += b.Requested
		}
	}
	return s
}

func (w *writer) segment(seg *snapshot.Segment) {
	o, sums := w.begin(seg.Extra), sumsOf(seg)
	o.int(keyDevice, int64(seg.Device), required)
	o.uint(keyAddress, uint64(seg.Addr), required)
	o.int(keyTotalSize, int64(seg.Size), required)
	o.int(keyAllocatedSize, int64(sums.allocated), derived)
	o.int(keyActiveSize, int64(sums.active), derived)
	o.int(keyRequestedSize, int64(sums.requested), derived)
	o.uint(keyStream, uint64(seg.Stream), usual)
	if seg.Small {
		o.text(keySegmentType, "small", required)
	} else {
		o.text(keySegmentType, "large", derived)
	}
	o.poolID(keySegmentPoolID, seg.PoolID, usual)
	o.flag(keyExpandable, seg.Expandable, usual)
	o.stack(seg.Stack, usual)
	o.uint(keySegmentID, uint64(seg.ID), optional)
	o.text(keyPoolName, seg.Pool, optional)
	o.flag(keyPaused, seg.Paused, optional)
	o.flag(keyReleasing, seg.Releasing, optional)
	if o.key(keyRegistered, len(seg.Registered) == 0, optional) {
		list(w, seg.Registered, func(name *string) { w.text(*name) })
	}
	o.key(keyBlocks, false, required)
	list(w, seg.Blocks, w.block)
	o.end()
}

func (w *writer) block(b *snapshot.Block) {
	o := w.begin(b.Extra)
	o.uint(keyAddress, uint64(b.Addr), required)
	o.int(keySize, int64(b.Size), required)
	o.int(keyRequestedSize, int64(b.Requested), usual)
	o.text(keyState, b.State.String(), required)
	o.stack(b.Stack, usual)
	o.text(keyLabel, b.Label, optional)
	o.end()
}

func (w *writer) events(events []trace.Event) {
	var seq uint64
	list(w, events, func(e *trace.Event) {
		w.event(e, seq+1)
		seq = e.Seq
	})
}

// event leaves out a Seq that is the expected one.
func (w *writer) event(e *trace.Event, expected uint64) {
	var recorded trace.Recorded
	if e.Recorded != nil {
		recorded = *e.Recorded
	}
	action := e.Action.String()
	if e.Action == trace.Unknown && recorded.Action != "" {
		action = recorded.Action
	}
	addr, deviceFree := usual, optional
	if e.Action == trace.OOM {
		addr, deviceFree = optional, usual
	}
	o := w.begin(recorded.Extra)
	o.text(keyAction, action, required)
	o.uint(keyAddr, uint64(e.Addr), addr)
	o.int(keyDeviceFree, int64(e.DeviceFree), deviceFree)
	o.int(keySize, int64(e.Size), usual)
	o.uint(keyStream, uint64(e.Stream), usual)
	o.int(keyTime, e.UnixMicro, optional)
	if e.Label != o.extra.label { // Otherwise the Extra has the dict that the label was made from.
		o.text(keyUserMetadata, e.Label, optional)
	}
	o.poolID(keyPoolID, recorded.PoolID, optional)
	o.stack(e.Stack, optional)
	o.text(keyPoolName, e.Pool, optional)
	if e.Seq != expected {
		o.uint(keySeq, e.Seq, required)
	}
	o.end()
}

func (w *writer) annotation(a *snapshot.Annotation) {
	o := w.begin(a.Extra)
	o.text(keyName, a.Name, usual)
	if a.End {
		o.text(keyStage, "END", required)
	} else {
		o.text(keyStage, "START", derived)
	}
	o.int(keyDevice, int64(a.Device), usual)
	o.int(keyTime, a.UnixMicro, usual)
	o.end()
}
