package analysis

import (
	"github.com/segalloc/segalloc/internal/analysis/category"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
)

// Recording makes several reports on one snapshot, and follows each device's trace only once
// for all of them. Its methods must not be called at the same time.
type Recording struct {
	snap       *snapshot.Snapshot
	timelines  map[int]*timeline.Timeline // by the ordinal of the device
	categories map[*timeline.Timeline]*category.Table
	phases     map[*timeline.Timeline]*phases
}

// NewRecording returns the recording in a snapshot, which must not change while the recording is in use.
func NewRecording(snap *snapshot.Snapshot) *Recording {
	return &Recording{
		snap:       snap,
		timelines:  map[int]*timeline.Timeline{},
		categories: map[*timeline.Timeline]*category.Table{},
		phases:     map[*timeline.Timeline]*phases{},
	}
}

// Timeline returns the history of one device.
func (rec *Recording) Timeline(ordinal int) *timeline.Timeline {
	return kept(rec.timelines, ordinal, func(ordinal int) *timeline.Timeline { return timeline.New(rec.snap, ordinal) })
}

// kept returns what build makes of a key, and calls it only if the result is not yet known.
func kept[K comparable, V any](known map[K]*V, key K, build func(K) *V) *V {
	if known[key] == nil {
		known[key] = build(key)
	}
	return known[key]
}

// Growth looks for live memory that rises from step to step on a device, as [Explain]
// does, without the cost of its replays. The finding has no bytes if there is no growth.
func (rec *Recording) Growth(ordinal int) (Finding, error) {
	if err := checkDevice(rec.snap, &ordinal); err != nil {
		return Finding{}, err
	}
	q := &explainer{Explanation: &Explanation{Device: ordinal}, snap: rec.snap, t: rec.Timeline(ordinal)}
	q.findFailure(0)
	return q.growth(), nil
}
