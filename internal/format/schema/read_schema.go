package schema

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/format/tree"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

func (w *walker) snapshot(root tree.Value) *snapshot.Snapshot {
	snap := new(snapshot.Snapshot)
	if root.Kind() == tree.List { // torch.cuda.memory_snapshot() gives the segments alone
		snap.Segments = w.segments(root, 0)
		return snap
	}
	r := w.record("its top level", root)
	byDevice := map[int]snapshot.Trace{}
	if r.left.has(keyHeader) {
		w.header(snap, r.peek(keyHeader), byDevice)
		r.left.remove(keyHeader)
	}
	if !r.left.has(keySegments) && !r.left.has(keyDeviceTraces) {
		w.fail(fmt.Errorf(`it has neither "segments" nor "device_traces"%s`, w.firstKeys(root)))
	}
	snap.Segments = w.segments(r.list(keySegments), 0)
	w.traces(snap, r.list(keyDeviceTraces), byDevice)
	if v := r.peek(keySettings); v.Kind() == tree.Dict {
		if w.settings(snap, v); snap.Settings != "" || snap.SettingsExtra != "" {
			r.left.remove(keySettings)
		}
	}
	snap.Annotations = optionalList(r, keyAnnotations, func(v tree.Value) []snapshot.Annotation { return each(w, v, w.annotation) })
	snap.HostSegments = optionalList(r, keyHostSegments, func(v tree.Value) []snapshot.Segment { return w.segments(v, hostDevice) })
	snap.HostEvents = optionalList(r, keyHostTraces, func(v tree.Value) []trace.Event { return w.events(v, hostDevice) })
	snap.Extra = r.extra()
	return snap
}

// firstKeys helps to tell what some other dict is.
func (w *walker) firstKeys(dict tree.Value) string {
	var names []string
	for name := range w.doc.Pairs(dict) {
		if text, _ := w.doc.KeyText(name); len(names) < 3 {
			names = append(names, fmt.Sprintf("%+.40q", text))
		}
	}
	if names == nil {
		return ""
	}
	return "; its keys begin " + strings.Join(names, ", ")
}

// header reads what only our files have. It puts what that says of the traces in byDevice.
func (w *walker) header(snap *snapshot.Snapshot, v tree.Value, byDevice map[int]snapshot.Trace) {
	r := w.record(`"segalloc"`, v)
	switch version := r.int(keyVersion, required); {
	case version > Version:
		w.fail(fmt.Errorf("%w: the file is of format version %d, and this build reads up to %d", ErrVersion, version, Version))
	case version < 1:
		w.fail(fmt.Errorf("there is no format version %d", version))
	}
	name := r.text(keySource, usual)
	for _, source := range []snapshot.Source{snapshot.Segalloc, snapshot.RMM, snapshot.Profiler, snapshot.MemoryTimeline} {
		if source.String() == name {
			snap.Source = source
		}
	}
	snap.Devices = each(w, r.list(keyDevices), w.device)
	for _, t := range each(w, r.list(keyDropped), w.dropped) {
		byDevice[t.Device] = t
	}
	for _, t := range each(w, r.list(keyRegistrations), w.registrations) {
		t.Dropped = byDevice[t.Device].Dropped
		byDevice[t.Device] = t
	}
	for _, profile := range each(w, r.list(keyProfiles), w.profile) {
		t := byDevice[profile.Device]
		t.Device = profile.Device
		t.Initial = profile.Initial
		t.Totals = profile.Totals
		byDevice[t.Device] = t
	}
	snap.Notes = each(w, r.list(keyNotes), w.name)
}

func (w *walker) profile(t *snapshot.Trace, v tree.Value) {
	r := w.record("a device's profile", v)
	t.Device = int(r.int(keyDevice, required))
	block := &record{walker: w, what: "a block"}
	t.Initial = each(w, r.list(keyBlocks), func(b *snapshot.Block, v tree.Value) {
		block.load(v)
		block.block(b, 0)
	})
	one := &record{walker: w, what: "a total"}
	t.Totals = each(w, r.list(keyTotals), func(total *snapshot.Total, v tree.Value) {
		one.load(v)
		total.Seq = one.bits(keySeq, required)
		total.Allocated = one.size(keyAllocatedSize, required, maxSize)
		total.Reserved = one.size(keyTotalSize, required, maxSize)
	})
}

func (w *walker) dropped(t *snapshot.Trace, v tree.Value) {
	r := w.record("a count of dropped events", v)
	t.Device, t.Dropped = int(r.int(keyDevice, required)), r.bits(keyEvents, required)
	w.fail(checkOrdinal(t.Device, 0))
}

func (w *walker) registrations(t *snapshot.Trace, v tree.Value) {
	r := w.record("a device's registrations", v)
	t.Device, t.RegistrationsFrom = int(r.int(keyDevice, required)), r.bits(keyCompleteFrom, required)
	w.fail(checkOrdinal(t.Device, 0))
	one := &record{walker: w, what: "a registration"}
	t.Registrations = each(w, r.list(keyHeld), func(held *snapshot.Registration, v tree.Value) {
		one.load(v)
		one.registration(held)
	})
}

func (r *record) registration(held *snapshot.Registration) {
	held.Holder, held.Segment = r.text(keyHolder, required), snapshot.SegmentID(r.bits(keySegmentID, usual))
	held.Addr, held.Size = device.Ptr(r.bits(keyAddr, required)), r.size(keySize, required, maxSize)
	held.From, held.Until = r.bits(keyFrom, required), r.bits(keyUntil, r.ifGiven(keyUntil))
	held.FromUnixMicro, held.UntilUnixMicro = r.int(keyFromTime, optional), r.int(keyUntilTime, optional)
}

func (w *walker) device(d *snapshot.Device, v tree.Value) {
	r := w.record("a device", v)
	d.Ordinal, d.Backend, d.Name = int(r.int(keyDevice, required)), r.text(keyBackend, usual), r.text(keyName, usual)
	d.Capacity, d.Limit = r.size(keyCapacity, usual, math.MaxInt64), r.size(keyLimit, usual, math.MaxInt64)
	d.Pools = each(w, r.list(keyPools), func(p *snapshot.Pool, v tree.Value) {
		r := w.record("a pool", v)
		p.Name, p.Policy, p.Limit = r.text(keyName, usual), r.text(keyPolicy, usual), r.size(keyLimit, usual, math.MaxInt64)
	})
}

func (w *walker) settings(snap *snapshot.Snapshot, v tree.Value) {
	r := w.record("allocator_settings", v)
	if !r.left.has(keyConf) { // PyTorch's other back ends have their own name for the variable.
		for name, value := range w.doc.Pairs(v) {
			if strings.HasSuffix(w.doc.Text(name), "_ALLOC_CONF") && value.Kind() == tree.String {
				snap.Settings = w.doc.Text(value)
			}
		}
	}
	if rest, marked := cutMark(w.doc.Text(r.peek(keyConf))); marked {
		// The key is not taken, so it stays in the Extra and a conversion keeps the mark.
		if snap.Source, snap.Settings = snapshot.Segalloc, rest; len(snap.Devices) == 0 {
			snap.Devices = devicesBySettings(snap)
		}
	} else {
		snap.Settings = cmp.Or(r.text(keyConf, usual), snap.Settings)
	}
	snap.SettingsExtra = r.extra()
}

func (w *walker) segments(list tree.Value, ordinal int) []snapshot.Segment {
	segments := each(w, list, func(seg *snapshot.Segment, v tree.Value) { w.segment(seg, v, ordinal) })
	slices.SortStableFunc(segments, func(x, y snapshot.Segment) int {
		return cmp.Or(cmp.Compare(x.Device, y.Device), cmp.Compare(x.Addr, y.Addr))
	})
	return segments
}

// segment reads one that is on the device ordinal, unless it says otherwise.
func (w *walker) segment(seg *snapshot.Segment, v tree.Value, ordinal int) {
	r := w.record("a segment", v)
	if seg.Device = ordinal; r.ifGiven(keyDevice) == required {
		seg.Device = int(r.int(keyDevice, required))
	}
	seg.Addr, seg.Size = device.Ptr(r.bits(keyAddress, required)), r.size(keyTotalSize, required, maxSize)
	seg.Stream, seg.Small = device.StreamID(r.bits(keyStream, r.ifGiven(keyStream))), r.choice(keySegmentType, "small", "large")
	seg.PoolID, seg.Expandable, seg.Stack = r.poolID(keySegmentPoolID, usual), r.flag(keyExpandable, usual), r.stack(usual)
	seg.ID, seg.Pool = snapshot.SegmentID(r.bits(keySegmentID, optional)), r.text(keyPoolName, optional)
	seg.Paused, seg.Releasing = r.flag(keyPaused, optional), r.flag(keyReleasing, optional)
	seg.Registered = optionalList(r, keyRegistered, func(v tree.Value) []string { return each(w, v, w.name) })

	block, next := &record{walker: w, what: "a block"}, seg.Addr
	seg.Blocks = each(w, r.list(keyBlocks), func(b *snapshot.Block, v tree.Value) {
		block.load(v)
		block.block(b, next)
		next = b.Addr.Add(b.Size)
	})
	sums := sumsOf(seg)
	r.expect(keyAllocatedSize, sums.allocated)
	r.expect(keyActiveSize, sums.active)
	r.expect(keyRequestedSize, sums.requested)
	seg.Extra = r.extra()
}

func (w *walker) name(s *string, v tree.Value) {
	if *s = w.doc.Text(v); v.Kind() != tree.String {
		w.fail(errors.New("a name is not a string"))
	}
}

// block reads one that is at addr, unless it says otherwise. Before PyTorch 2.1 none did.
func (r *record) block(b *snapshot.Block, addr device.Ptr) {
	if b.Addr = addr; r.ifGiven(keyAddress) == required {
		b.Addr = device.Ptr(r.bits(keyAddress, required))
	}
	b.Size, b.Stack, b.Label = r.size(keySize, required, maxSize), r.stack(usual), r.text(keyLabel, optional)
	switch state := r.text(keyState, required); state {
	case snapshot.Inactive.String():
	case snapshot.Allocated.String():
		b.State = snapshot.Allocated
	case snapshot.PendingFree.String(), "active_awaiting_free":
		b.State = snapshot.PendingFree
	default:
		r.fail(fmt.Errorf("a block has the unknown state %+.40q", state))
	}
	requested := r.peek(keyRequestedSize)
	b.Requested = r.size(keyRequestedSize, usual, maxSize)
	if b.State != snapshot.Inactive {
		r.history(b, requested == 0 || r.left.has(keyRequestedSize))
	}
	b.Extra = r.extra()
}

// history fills in what PyTorch 2.0 says of a block in use only there.
func (r *record) history(b *snapshot.Block, lacksRequested bool) {
	var realSize device.Size
	for _, v := range r.doc.Items(r.peek(keyHistory)) {
		if v.Kind() == tree.Dict {
			latest := r.record("a block's history", v)
			if realSize = latest.size(keyRealSize, usual, maxSize); b.Stack == nil {
				b.Stack = latest.stack(usual)
			}
		}
		break
	}
	if b.Stack != nil {
		r.left.remove(keyFrames)
	}
	if lacksRequested {
		b.Requested = cmp.Or(realSize, b.Size)
		r.left.remove(keyRequestedSize)
	}
}

func (w *walker) traces(snap *snapshot.Snapshot, lists tree.Value, byDevice map[int]snapshot.Trace) {
	for ordinal, v := range w.doc.Items(lists) {
		if v.Kind() != tree.List && v != 0 {
			w.wrongKind(fmt.Sprintf("the trace of device %d", ordinal), v, "a list")
		}
		if w.fail(checkOrdinal(ordinal, 0)); w.err != nil {
			return
		}
		if events := w.events(v, ordinal); len(events) > 0 {
			t := byDevice[ordinal]
			t.Device, t.Events = ordinal, events
			byDevice[ordinal] = t
		}
	}
	maps.DeleteFunc(byDevice, func(_ int, t snapshot.Trace) bool {
		return len(t.Events)+len(t.Registrations)+len(t.Initial)+len(t.Totals) == 0 && t.Dropped == 0
	})
	snap.Traces = slices.SortedFunc(maps.Values(byDevice), func(x, y snapshot.Trace) int { return cmp.Compare(x.Device, y.Device) })
	snap.IdleDevices = max(w.doc.Len(lists)-devicesInUse(snap), 0)
}

func (r *record) event(e *trace.Event) {
	name := r.text(keyAction, required)
	if e.Action = trace.ActionNamed(name); name == e.Action.String() {
		name = ""
	}
	addr, size, deviceFree, most := required, required, optional, device.Size(maxSize)
	switch e.Action {
	case trace.OOM:
		addr, size, deviceFree, most = optional, usual, usual, math.MaxInt64
	case trace.Unknown, trace.Annotate, trace.Snapshot:
		addr, size = usual, usual
	default:
	}
	e.Addr, e.Size = device.Ptr(r.bits(keyAddr, addr)), r.size(keySize, size, most)
	e.Stream, e.UnixMicro = device.StreamID(r.bits(keyStream, usual)), r.int(keyTime, optional)
	e.Label, e.Stack = r.text(keyUserMetadata, optional), r.stack(optional)
	e.DeviceFree, e.Pool = r.size(keyDeviceFree, deviceFree, math.MaxInt64), r.text(keyPoolName, optional)
	if _, given := r.doc.Bits(r.peek(keySeq)); given {
		e.Seq = r.bits(keySeq, required)
	}
	e.Recorded = r.recorded(name, r.poolID(keyPoolID, optional))
	if r.peek(keyUserMetadata).Kind() == tree.Dict {
		e.Label = r.dictLabel(e.Recorded)
	}
}

func (w *walker) annotation(a *snapshot.Annotation, v tree.Value) {
	r := w.record("an annotation", v)
	a.Name, a.End = r.text(keyName, usual), r.choice(keyStage, "END", "START")
	a.Device, a.UnixMicro = int(r.int(keyDevice, usual)), r.int(keyTime, usual)
	a.Extra = r.extra()
}
