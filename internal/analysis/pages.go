package analysis

import (
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/extent"
	"github.com/segalloc/segalloc/internal/whatif"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// pager knows where the pages of an allocator's expandable segments begin and end.
type pager interface {
	// idleIn returns the bytes of a segment that are in pages with no block, which could be unmapped.
	idleIn(*snapshot.Segment) device.Size
}

// pages returns the pager of the moment that the findings describe.
func (q *explainer) pages() pager {
	if !q.from(snapshot.Segalloc) {
		return evenPages{q.recorder.Tuning}
	}
	p := tracedPages{known: extent.New[struct{}](), exhausted: q.request != nil && !q.supposed()}
	for i := range q.t.Spans {
		s := &q.t.Spans[i]
		if s.From == 0 || s.From > q.at || s.From == q.t.Now() || s.Until <= q.at {
			continue
		}
		// A span can also be what an unmap has left of a run of pages from before the trace.
		if q.t.Events[s.From-1].Action == trace.SegmentMap {
			p.known.Put(s.Addr, s.Size, struct{}{})
		}
	}
	return p
}

// evenPages is PyTorch's, which have one size in a segment.
type evenPages struct{ tuning whatif.Tuning }

func (p evenPages) idleIn(seg *snapshot.Segment) (sum device.Size) {
	page := p.tuning.Page(seg.Small)
	var offset device.Size
	for _, b := range seg.Blocks {
		if seg.Expandable && b.State == snapshot.Inactive {
			sum += wholePages(offset, offset+b.Size, page)
		}
		offset += b.Size
	}
	return sum
}

// tracedPages is segalloc's, which differ in size. Only the trace shows where each ends,
// so those that it does not show are taken to be of the least size.
type tracedPages struct {
	known extent.Map[struct{}]
	// exhausted says that a request has just failed, so the allocator has used every idle page that it could.
	exhausted bool
}

func (p tracedPages) idleIn(seg *snapshot.Segment) (sum device.Size) {
	if !seg.Expandable || p.exhausted {
		return 0
	}
	for _, b := range seg.Blocks {
		if b.State != snapshot.Inactive {
			continue
		}
		start, end := b.Addr, b.Addr.Add(b.Size)
		if first, ok := p.known.Covering(start, 1); ok && first.Start < start {
			start = first.Start.Add(first.Size)
		}
		if last, ok := p.known.Covering(end, 1); ok {
			end = last.Start
		}
		sum += wholePages(device.Size(start-seg.Addr), device.Size(end-seg.Addr), granule)
	}
	return sum
}

// wholePages returns the bytes of the pages that lie wholly between two offsets.
func wholePages(from, to, page device.Size) device.Size {
	return max(to/page*page-from.RoundUp(page), 0)
}
