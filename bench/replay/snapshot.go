package replay

import (
	"context"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/internal/whatif"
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
	w, _, err := fromSnapshot(snap, ordinal)
	return w, err
}

// FromSnapshotWithBaseline is [FromSnapshot], and also returns the peak that the recorded allocator, with the recorded
// settings, reserves when it is given the same calls. Another allocator's peak can be compared with [Workload.RecordedPeak]
// only if the baseline is close to that. The baseline is 0 if the recording cannot be reproduced, as when it has private pools.
func FromSnapshotWithBaseline(ctx context.Context, snap *snapshot.Snapshot, ordinal int) (w *Workload, baseline device.Size, err error) {
	w, t, err := fromSnapshot(snap, ordinal)
	if err != nil || w.RecordedPeak == 0 {
		return w, 0, err
	}
	return w, whatif.Baseline(ctx, snap, t), nil
}

func fromSnapshot(snap *snapshot.Snapshot, asked int) (*Workload, *timeline.Timeline, error) {
	if snap == nil {
		return nil, nil, fmt.Errorf("%w: no snapshot", device.ErrInvalid)
	}
	ordinal, notes, err := chooseDevice(snap, asked)
	if err != nil {
		return nil, nil, err
	}
	t := timeline.New(snap, ordinal)
	w, err := build(t, emptying(snap, t))
	if err != nil {
		return nil, nil, err
	}
	if len(w.Ops) == 0 {
		return nil, nil, errNoCalls
	}
	// Less than was requested means that the recording lacks segments or their events.
	if peak := slices.Max(t.ReservedForTrace()); peak >= w.PeakRequested {
		w.RecordedPeak = peak
	}
	w.Notes = slices.Concat(notes, snap.Notes, differences(snap, t, w))
	return w, t, nil
}

// differences returns a note for each way in which a replay of w must differ from what the program did.
func differences(snap *snapshot.Snapshot, t *timeline.Timeline, w *Workload) (notes []string) {
	note := func(applies bool, format string, args ...any) {
		if applies {
			notes = append(notes, fmt.Sprintf(format, args...))
		}
	}
	private := slices.ContainsFunc(snap.Segments, func(s snapshot.Segment) bool { return s.Device == t.Device && s.Private() })
	earlier, most := t.AllocationsBy(0), slices.Max(t.Reserved)
	note(len(t.Failures) > 0, "allocations that failed in the recording (%d) are left out", len(t.Failures))
	note(t.Gaps > 0, "the trace has gaps: allocations or frees without their counterpart (%d) are patched over", t.Gaps)
	note(snap.Settings != "", "recorded with the settings %.200q, which are not replayed", snap.Settings)
	note(private, "recorded with private pools, which are replayed as one cache")
	note(earlier > 0, "the recording begins mid-run; the blocks that were live then (%d) are allocated first", earlier)
	note(w.RecordedPeak > 0 && most > w.RecordedPeak,
		"the recorded peak leaves out cache that earlier work left and that these calls did not use; with it, the peak is %v", most)
	return notes
}

var errNoCalls = fmt.Errorf("%w: there are no allocations or frees in it", ErrNoTrace)

func has(t snapshot.Trace, action trace.Action) bool {
	return slices.ContainsFunc(t.Events, func(e trace.Event) bool { return e.Action == action })
}

// chooseDevice returns the device to replay, and a note if it was chosen among several.
func chooseDevice(snap *snapshot.Snapshot, ordinal int) (chosen int, notes []string, err error) {
	var traces []snapshot.Trace
	var devices []int
	for _, t := range snap.Traces {
		if has(t, trace.Alloc) || has(t, trace.FreeCompleted) {
			traces, devices = append(traces, t), append(devices, t.Device)
		}
	}
	switch {
	case snap.Source == snapshot.RMM && ordinal > 0:
		return 0, nil, fmt.Errorf("%w: there is no device %d: only a snapshot can hold several", ErrNoTrace, ordinal)
	case len(traces) > 0:
	case snap.Source == snapshot.RMM:
		return 0, nil, errNoCalls
	case snap.Source == snapshot.Segalloc:
		return 0, nil, fmt.Errorf("%w: the snapshot has no trace of allocations; set SEGALLOC_CONF=history:100000, or call RecordHistory on the allocator before the work that you want to record; in PyTorch, call torch.cuda.memory._record_memory_history()", ErrNoTrace)
	default:
		return 0, nil, fmt.Errorf("%w: the snapshot has no trace of allocations; call torch.cuda.memory._record_memory_history() before the work that you want to record", ErrNoTrace)
	}
	if ordinal == BusiestDevice {
		t := traces[slices.Index(devices, timeline.Choose(&snapshot.Snapshot{Traces: traces}, nil))]
		why := "the busiest"
		if has(t, trace.OOM) {
			why = "which ran out of memory"
		}
		if len(traces) > 1 {
			notes = append(notes, fmt.Sprintf("of the recorded devices %v, this is device %d, %s", devices, t.Device, why))
		}
		return t.Device, notes, nil
	}
	if slices.Contains(devices, ordinal) {
		return ordinal, nil, nil
	}
	return 0, nil, fmt.Errorf("%w: the snapshot has traces for devices %v, and none for %d", ErrNoTrace, devices, ordinal)
}

// emptying returns a function that reports whether the cache is to be emptied at a release in t.
// PyTorch's placement releases memory only by emptying it, whereas lean and tight do so as they go.
func emptying(snap *snapshot.Snapshot, t *timeline.Timeline) func(event int) bool {
	releasesUnasked := slices.ContainsFunc(snap.Devices, func(d snapshot.Device) bool {
		return d.Ordinal == t.Device && slices.ContainsFunc(d.Pools, func(p snapshot.Pool) bool { return p.Policy != alloc.Torch.String() })
	})
	if !releasesUnasked {
		return func(int) bool { return true }
	}
	indices := timeline.Emptyings(snap.Source, t.Events, func(int, int) bool { return true })
	return func(event int) bool {
		_, found := slices.BinarySearch(indices, event)
		return found
	}
}
