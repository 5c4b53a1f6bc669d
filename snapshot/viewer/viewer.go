// Package viewer turns a snapshot, ours or PyTorch's, into one web page that needs no network.
//
// The page has the answer of analysis.Explain, live and reserved memory over time, and the map of the
// segments at any moment. All that comes from the snapshot travels in one compressed block of data and
// is shown as text, and the page's Content-Security-Policy allows its own script and style and no request.
package viewer

import (
	"context"
	"fmt"
	"io"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/viewpage"
	"github.com/segalloc/segalloc/snapshot"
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
	data, err := viewpage.Pack(ctx, snap, viewpage.Options(o), nil)
	if err != nil {
		return err
	}
	return viewpage.Page{Snapshot: data}.Write(w)
}
