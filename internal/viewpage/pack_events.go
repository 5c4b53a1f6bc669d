package viewpage

import (
	"cmp"
	"slices"

	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/trace"
)

func (p *packer) addEvents(d *deviceData, t *timeline.Timeline) {
	events := t.Events
	var others []int
	var actions [256]int64
	for a := range actions {
		actions[a] = p.texts.of(trace.Action(a).String())
	}
	for i := range events {
		if a := events[i].Action; a != trace.Alloc && a != trace.FreeRequested && a != trace.FreeCompleted {
			others = append(others, i)
		}
	}
	times := timeline.SteadyTimes(events)
	d.Events = table{
		"action": p.values(len(events), func(i int) int64 { return actions[events[i].Action] }),
		"micros": p.steps(len(events), func(i int) int64 { return times[i] - times[0] }),
	}

	n, stream := len(others), p.streamNames()
	d.Others = table{
		"event":  p.steps(n, func(i int) int64 { return int64(others[i]) }),
		"size":   p.values(n, func(i int) int64 { return shown(events[others[i]].Size) }),
		"free":   p.values(n, func(i int) int64 { return shown(events[others[i]].DeviceFree) }),
		"stream": p.values(n, func(i int) int64 { return stream(events[others[i]].Stream) }),
		"stack":  p.values(n, func(i int) int64 { return p.stacks.of(events[others[i]].Stack) }),
		"label": p.values(n, func(i int) int64 {
			e := &events[others[i]]
			if e.Action == trace.Unknown && e.Recorded != nil {
				return p.texts.of(e.Recorded.Action)
			}
			return p.texts.of(e.Label)
		}),
	}

	ranges := inLanes(t.Ranges())
	d.Ranges = table{
		"depth": p.values(len(ranges), func(i int) int64 { return int64(ranges[i].Depth) }),
		"from":  p.steps(len(ranges), func(i int) int64 { return int64(ranges[i].From) }),
		"until": p.steps(len(ranges), func(i int) int64 { return int64(ranges[i].Until) }),
		"name":  p.values(len(ranges), func(i int) int64 { return p.texts.of(ranges[i].Name) }),
	}
}

// mostLanes bounds the search for a free lane, since annotations that never end each keep one. page/history.js has it too.
const mostLanes = 32

// inLanes keeps the ranges that have events in them, and sorts them by lane. A range's Depth becomes the first lane
// that is free, because the ranges of several threads need not nest. If none is, it becomes mostLanes.
func inLanes(ranges []timeline.Range) []timeline.Range {
	ranges = slices.DeleteFunc(ranges, func(r timeline.Range) bool { return r.From >= r.Until })
	var busyUntil [mostLanes]timeline.Moment
	for i := range ranges {
		r := &ranges[i]
		r.Depth = slices.IndexFunc(busyUntil[:], func(until timeline.Moment) bool { return until <= r.From })
		if r.Depth < 0 {
			r.Depth = mostLanes
		} else {
			busyUntil[r.Depth] = r.Until
		}
	}
	slices.SortStableFunc(ranges, func(x, y timeline.Range) int { return cmp.Compare(x.Depth, y.Depth) })
	return ranges
}
