package torchprof

import (
	"slices"
	"strings"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// FromPlot returns the memory timeline that snap stands for, if torch.cuda._memory_viz.profile_plot made it.
// Otherwise it returns snap. The timeline reuses the memory of snap.
//
// profile_plot dresses a timeline up as a snapshot. Each device has one made-up
// segment from its lowest address to its highest, and the last device is the CPU.
func FromPlot(snap *snapshot.Snapshot) *snapshot.Snapshot {
	if !isPlot(snap) {
		return snap
	}
	timeline := &snapshot.Snapshot{Source: snapshot.MemoryTimeline, Notes: []string{tensorsNote}}
	traces := snap.Traces
	last := traces[len(traces)-1].Device
	endsWithCPU := snap.IdleDevices == 0 && !slices.ContainsFunc(snap.Segments, func(s snapshot.Segment) bool { return s.Device > last })
	onlyCPU := endsWithCPU && len(traces) == 1
	if onlyCPU {
		timeline.Notes = append(timeline.Notes, cpuNote)
	} else if endsWithCPU {
		traces = traces[:len(traces)-1]
	}
	for _, t := range traces {
		b := &builder{trace: snapshot.Trace{Device: t.Device}}
		if onlyCPU {
			b.trace.Device = 0
		}
		addPlot(b, t, snap.Segments)
		timeline.Traces = append(timeline.Traces, b.trace)
	}
	return timeline
}

// plotCategory returns the category of one of profile_plot's allocations.
func plotCategory(e *trace.Event) (category string, ok bool) {
	if e.Recorded == nil {
		return "", false
	}
	_, rest, ok := strings.Cut(string(e.Recorded.Extra), `"category":"`)
	name, _, _ := strings.Cut(rest, `"`)
	if i := slices.Index(categories[:], strings.ToUpper(name)); i >= 0 {
		return categories[i], ok
	}
	return "", ok
}

func isPlot(snap *snapshot.Snapshot) bool {
	for _, t := range snap.Traces {
		if len(t.Events) == 0 {
			return false
		}
		for i := range t.Events {
			e := &t.Events[i]
			_, categorised := plotCategory(e)
			isFree := e.Action == trace.FreeRequested || e.Action == trace.FreeCompleted
			if e.UnixMicro != 0 || !isFree && !categorised {
				return false
			}
		}
	}
	return slices.ContainsFunc(snap.Traces, func(t snapshot.Trace) bool {
		return slices.ContainsFunc(t.Events, func(e trace.Event) bool { return e.Action == trace.Alloc })
	})
}

// addPlot takes over the events of a trace, and finds the blocks that were there before it: those of the last state that it did not allocate.
// They are matched by size, since profile_plot gives the last state's blocks no addresses.
func addPlot(b *builder, t snapshot.Trace, segments []snapshot.Segment) {
	live := map[device.Ptr]device.Size{}
	b.trace.Events = t.Events
	for i := range t.Events {
		e := &t.Events[i]
		e.Label, _ = plotCategory(e)
		e.Recorded = nil
		e.Device = b.trace.Device
		if e.Action == trace.Alloc {
			live[e.Addr] = e.Size
		} else {
			delete(live, e.Addr)
		}
	}
	traced := map[device.Size]int{}
	for _, size := range live {
		traced[size]++
	}
	for i := range segments {
		if segments[i].Device != t.Device {
			continue
		}
		for _, block := range segments[i].Blocks {
			switch {
			case block.State != snapshot.Allocated:
			case traced[block.Size] > 0:
				traced[block.Size]--
			default:
				b.existed(b.newAddress(block.Size), block.Size, "")
			}
		}
	}
}
