// Package viewpage makes the viewer's web page. [Pack] turns a snapshot into a block of data, and [Page.Write]
// puts such blocks into one HTML file with the sources in the directory page.
//
// All that comes from a snapshot is shown as text, and the page's Content-Security-Policy allows
// its own script and style and no request. The tests of package viewer drive the page in a browser.
package viewpage

import (
	"context"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
)

// Options has the fields of viewer.Options, which documents them.
type Options struct {
	Title    string
	Device   *int
	Limit    device.Size
	Request  device.Size
	Progress func(done, total int)
}

// Data is a snapshot and its explanation, compressed, as the page's script reads them.
type Data []byte

// Pack explains each device of snap, which may take replays. If snap lacks something, or cannot be explained, the data says so.
// If known is not nil, it is the explanation of one device under the same options, whose replays are then not made again.
func Pack(ctx context.Context, snap *snapshot.Snapshot, o Options, known *analysis.Explanation) (Data, error) {
	if min(o.Limit, o.Request) < 0 {
		return nil, fmt.Errorf("%w: the limit or the request is negative", device.ErrInvalid)
	}
	ordinals := timeline.Devices(snap)
	if len(ordinals) == 0 {
		ordinals = []int{0}
	}
	first := timeline.Choose(snap, o.Device)
	if !slices.Contains(ordinals, first) {
		return nil, fmt.Errorf("%w: it has nothing of device %d, only of %v", analysis.ErrLacks, first, ordinals)
	}

	p := newPacker(snap)
	p.Title, p.First = o.Title, slices.Index(ordinals, first)
	for i, ordinal := range ordinals {
		choices := analysis.ExplainOptions{Device: &ordinal, Limit: o.Limit, Progress: o.progressOf(i, len(ordinals))}
		if ordinal == first {
			choices.Request = o.Request
		}
		rec := analysis.NewRecording(snap)
		why := known
		var err error
		if why == nil || why.Device != ordinal {
			why, err = rec.Explain(ctx, choices)
		}
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		d := p.addDevice(rec.Timeline(ordinal), why)
		d.Request = choices.Request
		if err != nil {
			d.Unexplained, d.Limit = err.Error(), o.Limit
		}
		o.progressOf(i, len(ordinals))(1, 1)
	}
	return p.bytes()
}

// progressOf returns the progress function for the ith of n equal parts of the work.
func (o *Options) progressOf(i, n int) func(done, total int) {
	const steps = 100
	return func(done, total int) {
		if o.Progress != nil {
			o.Progress(i*steps+done*steps/max(total, 1), n*steps)
		}
	}
}
