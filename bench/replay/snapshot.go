package replay

import (
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// FromSnapshot returns the workload in one device's trace.
//
// A block is freed at its free_completed event, which is when its memory could be
// reused. The cache is emptied where the recording released segments, unless lean or tight
// did so of its own accord. If the trace begins mid-run, the blocks that were live then are
// allocated first.
func FromSnapshot(snap *snapshot.Snapshot, ordinal int) (*Workload, error) {
	if snap == nil {
		return nil, fmt.Errorf("%w: no snapshot", device.ErrInvalid)
	}
	b := newBuilder()
	t, err := chooseTrace(snap, ordinal, b)
	if err != nil {
		return nil, err
	}
	for _, note := range snap.Notes {
		b.note("%s", note)
	}
	for _, block := range t.Initial {
		if err := b.existed(block.Addr, block.Size, 0); err != nil {
			return nil, err
		}
	}
	if err := addEvents(b, snap, t); err != nil {
		return nil, err
	}
	private := false
	for _, seg := range snap.Segments {
		if seg.Device != t.Device {
			continue
		}
		private = private || seg.Private()
		for _, block := range seg.Blocks {
			if block.State != snapshot.Inactive {
				if err := b.existed(block.Addr, block.Requested, seg.Stream); err != nil {
					return nil, err
				}
				b.creditFinal(&block)
			}
		}
	}
	if snap.Settings != "" {
		b.note("recorded with the settings %.200q, which are not replayed", snap.Settings)
	}
	if private {
		b.note("recorded with private pools, which are replayed as one cache")
	}
	w, err := b.finish()
	if err != nil {
		return nil, err
	}
	w.Device = t.Device
	recorded := timeline.New(snap, t.Device)
	// Less than was requested means that the recording lacks segments or their events.
	if peak := slices.Max(recorded.ReservedForTrace()); peak >= w.PeakRequested {
		w.RecordedPeak = peak
	}
	if most := slices.Max(recorded.Reserved); w.RecordedPeak > 0 && most > w.RecordedPeak {
		w.Notes = append(w.Notes, fmt.Sprintf("the recorded peak leaves out cache that earlier work left and that these calls did not use; with it, the peak is %v", most))
	}
	return w, nil
}

func has(t snapshot.Trace, action trace.Action) bool {
	return slices.ContainsFunc(t.Events, func(e trace.Event) bool { return e.Action == action })
}

func chooseTrace(snap *snapshot.Snapshot, ordinal int, b *builder) (snapshot.Trace, error) {
	var traces []snapshot.Trace
	var devices []int
	for _, t := range snap.Traces {
		if has(t, trace.Alloc) || has(t, trace.FreeCompleted) {
			traces, devices = append(traces, t), append(devices, t.Device)
		}
	}
	switch {
	case snap.Source == snapshot.RMM && ordinal > 0:
		return snapshot.Trace{}, fmt.Errorf("%w: there is no device %d: only a snapshot can hold several", ErrNoTrace, ordinal)
	case len(traces) > 0:
	case snap.Source == snapshot.RMM:
		return snapshot.Trace{}, errNoCalls
	case snap.Source == snapshot.Segalloc:
		return snapshot.Trace{}, fmt.Errorf("%w: the snapshot has no trace of allocations; set SEGALLOC_CONF=history:100000, or call RecordHistory on the allocator before the work that you want to record; in PyTorch, call torch.cuda.memory._record_memory_history()", ErrNoTrace)
	default:
		return snapshot.Trace{}, fmt.Errorf("%w: the snapshot has no trace of allocations; call torch.cuda.memory._record_memory_history() before the work that you want to record", ErrNoTrace)
	}
	if ordinal == BusiestDevice {
		t := traces[slices.Index(devices, timeline.Choose(&snapshot.Snapshot{Traces: traces}, nil))]
		why := "the busiest"
		if has(t, trace.OOM) {
			why = "which ran out of memory"
		}
		if len(traces) > 1 {
			b.note("of the recorded devices %v, this is device %d, %s", devices, t.Device, why)
		}
		return t, nil
	}
	if i := slices.Index(devices, ordinal); i >= 0 {
		return traces[i], nil
	}
	return snapshot.Trace{}, fmt.Errorf("%w: the snapshot has traces for devices %v, and none for %d", ErrNoTrace, devices, ordinal)
}

func addEvents(b *builder, snap *snapshot.Snapshot, t snapshot.Trace) error {
	free := trace.FreeCompleted
	if !has(t, free) { // recorded with skip_actions
		free = trace.FreeRequested
	}
	empties := emptying(snap, t)
	failures, gaps, moved := 0, 0, false
	for i, e := range t.Events {
		var err error
		switch e.Action {
		case trace.Alloc:
			if err = b.alloc(e.Addr, e.Size, e.Stream); errors.Is(err, errStillLive) {
				gaps++
				err = errors.Join(b.free(e.Addr, e.Size, e.Stream), b.alloc(e.Addr, e.Size, e.Stream))
			}
		case free:
			if err = b.free(e.Addr, e.Size, e.Stream); errors.Is(err, errFreedTwice) {
				gaps, err = gaps+1, nil
			}
		case trace.SegmentAlloc, trace.SegmentMap:
			b.mapped()
		case trace.SegmentFree, trace.SegmentUnmap:
			moved = moved || timeline.Moves(snap.Source, t.Events, i)
			if empties(i) {
				b.emptyCache()
			}
		case trace.OOM:
			failures++
		default:
		}
		if err != nil {
			return fmt.Errorf("event %d of device %d: %w", i, t.Device, err)
		}
		b.credit(&t.Events[i])
	}
	if moved { // A file does not say which of its moves took a driver call.
		b.maps = nil
	}
	b.noteFailures(failures)
	if gaps > 0 { // PyTorch's recording can be paused and resumed
		b.note("the trace has gaps: allocations or frees without their counterpart (%d) are patched over", gaps)
	}
	return nil
}

// emptying returns a function that reports whether the cache is to be emptied at a release in t.
// PyTorch's placement releases memory only by emptying it, whereas lean and tight do so as they go.
func emptying(snap *snapshot.Snapshot, t snapshot.Trace) func(event int) bool {
	thrifty := slices.ContainsFunc(snap.Devices, func(d snapshot.Device) bool {
		return d.Ordinal == t.Device && slices.ContainsFunc(d.Pools, func(p snapshot.Pool) bool { return p.Policy != alloc.Torch.String() })
	})
	if !thrifty {
		return func(int) bool { return true }
	}
	indices := timeline.Emptyings(snap.Source, t.Events, func(int, int) bool { return true })
	return func(event int) bool {
		_, found := slices.BinarySearch(indices, event)
		return found
	}
}
