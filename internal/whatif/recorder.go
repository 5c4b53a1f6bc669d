package whatif

import (
	"context"
	"slices"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
)

// Recorder is the allocator that made a recording.
type Recorder struct {
	Setup
	// Device is zero unless the snapshot is segalloc's.
	Device snapshot.Device
	// Understood is false if Tuning leaves out some of the recorded settings.
	Understood bool
	// Whole says that a communicator has kept the program from using pages.
	Whole bool
	// Retries lists the requests that the allocator served only after it had flushed its cache. It is empty for
	// lean and tight, or with garbage_collection_threshold, since those release memory when there is no shortage too.
	Retries []timeline.Retry
}

// RecorderOf returns what snap says of the allocator of t's device.
func RecorderOf(snap *snapshot.Snapshot, t *timeline.Timeline) Recorder {
	r := readSettings(snap, t)
	if !r.releasesUnasked() {
		r.Retries = t.Retries(SegmentFor)
	}
	return r
}

func readSettings(snap *snapshot.Snapshot, t *timeline.Timeline) Recorder {
	r := Recorder{Setup: Setup{Policy: alloc.Torch, PyTorch: snap.Source != snapshot.Segalloc, Recorded: true}}
	r.Tuning, r.Understood = ParseTuning(snap.Settings)
	r.Whole = !t.HasPages() && slices.ContainsFunc(t.Spans, func(s timeline.Span) bool { return len(s.Registered) > 0 })
	if r.PyTorch {
		// The string is only the last that was given, and an earlier one may have turned these on.
		if t.HasPages() && !r.Tuning.Expandable() {
			r.Tuning = r.Tuning.With(KeyExpandable, "True")
		}
		return r
	}
	r.Tuning = r.Tuning.Without(KeyExpandable, KeyPolicy)
	if i := slices.IndexFunc(snap.Devices, func(d snapshot.Device) bool { return d.Ordinal == t.Device }); i >= 0 {
		r.Device = snap.Devices[i]
	}
	r.Policy = alloc.Lean
	if len(r.Device.Pools) > 0 {
		if p, err := alloc.ParsePolicy(r.Device.Pools[0].Policy); err == nil {
			r.Policy = p
		}
	}
	return r
}

// releasesUnasked reports whether the allocator gives memory back even when it is under its limit.
func (r Recorder) releasesUnasked() bool { return r.Policy != alloc.Torch || r.Tuning.Has(KeyGC) }

// Plan returns the plan for the whole of t, with the blocks that were live at its start packed together.
func (r Recorder) Plan(t *timeline.Timeline) Plan {
	p := Plan{End: t.Now(), Whole: r.Whole, ReleasesUnasked: r.releasesUnasked(), Retries: r.Retries, Capacity: r.Device.Capacity}
	for _, pool := range r.Device.Pools {
		if pool.Policy == r.Policy.String() { // It most likely follows the allocator's.
			pool.Policy = ""
		}
		p.Pools = append(p.Pools, pool)
	}
	return p
}

// Baseline returns what the recorded allocator reserves for the calls in t if it starts with an empty cache, and has a limit only if
// it had to retry. It is 0 if the calls cannot be replayed, or if they used several pools, which a workload does not keep apart.
func Baseline(ctx context.Context, snap *snapshot.Snapshot, t *timeline.Timeline) device.Size {
	if slices.ContainsFunc(t.Spans, func(s timeline.Span) bool { return !timeline.PoolOf(&s.Segment).IsDefault() }) {
		return 0
	}
	r := RecorderOf(snap, t)
	limit := Limit{Bytes: max(r.Device.Limit, 0), Cap: true}
	if limit.Bytes == 0 && len(r.Retries) > 0 {
		limit = Limit{Bytes: slices.Max(t.Reserved)}
	}
	script, err := NewScript(t, r.Plan(t))
	if err != nil {
		return 0
	}
	out, err := script.Run(ctx, r.Setup, limit)
	if err != nil || !out.Fits {
		return 0
	}
	return out.PeakReserved
}

// Agree reports whether two peaks are as close as a faithful replay comes to its recording, which is within 2%.
func Agree(replayed, recorded device.Size) bool {
	return max(replayed-recorded, recorded-replayed) <= recorded/50
}
