// Package viewer turns a snapshot, ours or PyTorch's, into one web page that needs no network.
//
// The page has [analysis.Explain]'s answer, live and reserved memory over time, and the
// map of the segments at any moment. Its sources are in the directory page. All that
// comes from the snapshot travels in one compressed block of data and is shown as text,
// and the page's Content-Security-Policy allows its own script and style and no request.
package viewer

import (
	"context"
	"fmt"
	"io"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/analysis"
)

// Options are the choices for [Write].
type Options struct {
	// Title heads the page. It is usually the name of the file.
	Title string
	// Device is the ordinal that the page opens at, or nil for
	// the one that failed, or else the busiest. The page has the others too.
	Device *int
	// Limit is the most that a device may reserve. If it is 0, it is inferred from the snapshot.
	Limit device.Size
	// Request, if not 0, is the size of a request that failed on that device just after
	// the snapshot's last state. It is for files that do not record the failure themselves.
	Request device.Size
	// Progress, if not nil, is told how much of the work is done.
	Progress func(done, total int)
}

// Write writes the page of snap to w, as one HTML file. It explains each device, which may
// take replays. If snap lacks something, or cannot be explained, the page says so and shows the rest.
// Nothing is written until the page is complete.
func Write(ctx context.Context, w io.Writer, snap *snapshot.Snapshot, o Options) error {
	if w == nil || snap == nil {
		return fmt.Errorf("%w: a page needs a writer and a snapshot", device.ErrInvalid)
	}
	if min(o.Limit, o.Request) < 0 {
		return fmt.Errorf("%w: the limit or the request is negative", device.ErrInvalid)
	}
	ordinals := timeline.Devices(snap)
	if len(ordinals) == 0 {
		ordinals = []int{0}
	}
	first := timeline.Choose(snap, o.Device)
	if !slices.Contains(ordinals, first) {
		return fmt.Errorf("%w: it has nothing of device %d, only of %v", analysis.ErrLacks, first, ordinals)
	}

	p := newPacker(snap)
	p.Title, p.First = o.Title, slices.Index(ordinals, first)
	for i, ordinal := range ordinals {
		choices := analysis.ExplainOptions{Device: &ordinal, Limit: o.Limit, Progress: o.share(i, len(ordinals))}
		if ordinal == first {
			choices.Request = o.Request
		}
		why, err := analysis.Explain(ctx, snap, choices)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		d := p.addDevice(timeline.New(snap, ordinal), why)
		d.Request = choices.Request
		if err != nil {
			d.Unexplained, d.Limit = err.Error(), o.Limit
		}
		o.share(i, len(ordinals))(1, 1)
	}
	data, err := p.bytes()
	if err != nil {
		return err
	}
	return writePage(w, data)
}

// share returns the progress function for the ith of n equal parts of the work.
func (o *Options) share(i, n int) func(done, total int) {
	const steps = 100
	return func(done, total int) {
		if o.Progress != nil {
			o.Progress(i*steps+done*steps/max(total, 1), n*steps)
		}
	}
}
