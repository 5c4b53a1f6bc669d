package analysis

import (
	"context"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
)

// ExplainOptions are the choices for [Explain].
type ExplainOptions struct {
	// Device is an ordinal, or AnyDevice for the one that failed, or else the busiest.
	Device int
	// Limit is the most that may be reserved. If it is 0, it is taken from the snapshot.
	Limit device.Size
	// Progress, if not nil, is told how many of the replays are done.
	Progress func(done, total int)
}

// Explain finds out why a device ran out of memory, or what wastes it.
func Explain(ctx context.Context, snap *snapshot.Snapshot, o ExplainOptions) (*Explanation, error) {
	if o.Device == AnyDevice {
		o.Device = timeline.Main(snap)
	}
	t := timeline.New(snap, o.Device)
	now := t.Now()
	return &Explanation{Device: o.Device, Moment: int(now), Reserved: t.Reserved[now], Allocated: t.Allocated[now], Notes: t.Notes}, ctx.Err()
}
