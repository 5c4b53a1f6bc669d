// Package perfetto writes a snapshot in the JSON trace format that Perfetto and Chrome open.
//
// Each device is a process. It has counters of the allocated, active and reserved bytes, a slice
// for each segment, for each stay of a page at an address, and for each block, named after its site,
// a slice for each annotated range, and an instant for each failure.
//
// Time runs from the file's first event. An event whose time is not after that of the one before
// it is put a nanosecond later, so the order is the trace's. A trace without times has an event each microsecond.
package perfetto

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/site"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// Write writes snap to w as it goes.
func Write(w io.Writer, snap *snapshot.Snapshot) error {
	if w == nil || snap == nil {
		return fmt.Errorf("%w: the writer or the snapshot is nil", device.ErrInvalid)
	}
	ordinals := timeline.Devices(snap)
	for _, a := range snap.Annotations {
		ordinals = append(ordinals, a.Device)
	}
	slices.Sort(ordinals)
	c := newClock(snap)
	out, sites := newEncoder(w, c.origin), map[*trace.Stack]string{}
	for _, ordinal := range slices.Compact(ordinals) {
		t := timeline.New(snap, ordinal)
		p := process{out: out, Timeline: t, times: c.moments(t), sites: sites}
		out.beginProcess(processName(snap, ordinal))
		p.counter("allocated", t.Allocated)
		p.counter("active", t.Active)
		if len(t.Spans) > 0 {
			p.counter("reserved", t.Reserved)
		}
		p.segments()
		p.blocks()
		p.instants()
		p.ranges(c)
	}
	return out.close()
}

func processName(snap *snapshot.Snapshot, ordinal int) string {
	for _, d := range snap.Devices {
		if d.Ordinal == ordinal && d.Name != "" {
			return fmt.Sprintf("device %d: %s", ordinal, d.Name)
		}
	}
	return fmt.Sprintf("device %d", ordinal)
}

// process writes the events of one device.
type process struct {
	*timeline.Timeline
	out   *encoder
	times []nanos // of each moment, and of the end
	sites map[*trace.Stack]string
}

func (p process) site(s *trace.Stack) string {
	name, ok := p.sites[s]
	if !ok {
		name = site.Name(s, "")
		p.sites[s] = name
	}
	return name
}

func (p process) counter(name string, series []device.Size) {
	for m, bytes := range series {
		if m == 0 || bytes != series[m-1] {
			p.out.counter(name, p.times[m], &series[m])
		}
	}
	p.out.counter(name, p.times[len(series)], &series[len(series)-1]) // so that the last value has a width
}

func (p process) segments() {
	for i := range p.Spans {
		s := &p.Spans[i]
		kind := "segments"
		if s.Expandable && p.Source == snapshot.Segalloc {
			kind = "pages"
		}
		p.out.slice("segment", kind+" of pool "+textfmt.Pool(s.Pool, s.PoolID), p.times[s.From], p.times[s.Until], args{
			Bytes: &s.Size, Address: hex(s.Addr), Stream: hex(s.Stream), Site: p.site(s.Stack), Registered: strings.Join(s.Registered, ", "),
		})
	}
}

// blocks names a slice for its site, since Perfetto gives the slices of one name one track.
func (p process) blocks() {
	for i := range p.Blocks {
		b := &p.Blocks[i]
		a := args{Bytes: &b.Size, Address: hex(b.Addr), Stream: hex(b.Stream), Label: b.Label}
		if b.Until > b.Freed+1 { // a free that completes at once is two events
			a.Pending = p.times[b.Until] - p.times[b.Freed]
		}
		p.out.slice("block", cmp.Or(p.site(b.Stack), b.Label, "blocks without a stack"), p.times[b.From], p.times[b.Until], a)
	}
}

func (p process) instants() {
	for i := range p.Events {
		switch e, at := &p.Events[i], p.times[i+1]; e.Action {
		case trace.OOM:
			p.out.instant("failure", "out of memory: "+e.Size.String(), at, args{
				Bytes: &e.Size, DeviceFree: &e.DeviceFree, Stream: hex(e.Stream), Site: site.Name(e.Stack, e.Label),
			})
		case trace.Annotate, trace.Snapshot:
			p.out.instant("annotation", e.Action.String(), at, args{Label: e.Label, Site: p.site(e.Stack)})
		default:
		}
	}
}

// ranges writes the annotated ranges. One that lacks its start or its end runs to the edge of the trace.
func (p process) ranges(c clock) {
	for _, r := range p.Annotated() {
		from, until := nanos(0), p.times[len(p.times)-1]
		if r.Start != nil {
			from = c.at(r.Start.UnixMicro)
		}
		if r.End != nil {
			until = c.at(r.End.UnixMicro)
		}
		p.out.slice("annotation", cmp.Or(r.Name, "annotation"), from, max(until, from+1), args{})
	}
}
