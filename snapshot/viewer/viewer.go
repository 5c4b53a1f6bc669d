// Package viewer turns a snapshot, ours or PyTorch's, into one web page that needs no network.
//
// The page has the answer of analysis.Explain, live and reserved memory over time, and the map of the
// segments at any moment. All that comes from the snapshot travels in one compressed block of data and
// is shown as text, and the page's Content-Security-Policy allows its own script and style and no request.
// The page holds the snapshot's stacks, with their paths, so it is as confidential as the snapshot.
//
// # Limits
//
//   - If the file has not recorded its registrations, each moment shows the snapshot's communicators,
//     and "not known" for a segment that was released before the snapshot.
//   - A profiler's file or an RMM log has no segments, so the map shows only its blocks.
//   - One of segalloc's pages is drawn once, where it is or was last in use. Neighbouring pages are drawn as one segment.
//   - A trace records only the size that was requested. So a block that was freed before the
//     snapshot is drawn at that size, rounded up to 512 bytes.
//   - Each column of pixels in the chart shows the fullest moment in it, so that no spike is lost.
//   - The map has one scale, but very small segments and blocks are drawn wider so that they can be seen.
//     A segment shows at most four of its communicators until it is selected.
//   - Annotations are drawn three deep; a search finds the others. Pinned host memory is not shown.
//   - The page is tested in Chromium only.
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
