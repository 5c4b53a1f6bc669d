package viewer

import (
	"cmp"
	"slices"

	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

func (p *packer) addEvents(d *deviceData, events []trace.Event) {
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
	times := timesOf(events)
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

	ranges := rangesOf(p.snap.Annotations, d.Ordinal, times)
	d.Ranges = table{
		"depth": p.values(len(ranges), func(i int) int64 { return int64(ranges[i].depth) }),
		"from":  p.steps(len(ranges), func(i int) int64 { return int64(ranges[i].from) }),
		"until": p.steps(len(ranges), func(i int) int64 { return int64(ranges[i].until) }),
		"name":  p.values(len(ranges), func(i int) int64 { return p.texts.of(ranges[i].name) }),
	}
}

// timesOf returns a time for each event. They never go back, whatever the clock did.
func timesOf(events []trace.Event) []int64 {
	var latest int64
	if i := slices.IndexFunc(events, func(e trace.Event) bool { return e.UnixMicro > 0 }); i >= 0 {
		latest = events[i].UnixMicro
	}
	times := make([]int64, len(events))
	for i := range events {
		latest = max(latest, events[i].UnixMicro)
		times[i] = latest
	}
	return times
}

// namedRange is the moments that the events inside an annotation lead to.
type namedRange struct {
	name               string
	depth, from, until int
}

// rangesOf pairs the starts and ends of a device's annotations, and keeps the ranges that have events in them.
func rangesOf(all []snapshot.Annotation, ordinal int, times []int64) []namedRange {
	if len(times) == 0 || times[0] == 0 {
		return nil
	}
	all = slices.SortedStableFunc(slices.Values(all), func(x, y snapshot.Annotation) int { return cmp.Compare(x.UnixMicro, y.UnixMicro) })
	var ranges []namedRange
	open := map[string][]int{}
	for _, a := range all {
		if a.Device != ordinal {
			continue
		}
		before, _ := slices.BinarySearch(times, a.UnixMicro)
		if started := open[a.Name]; !a.End {
			open[a.Name] = append(started, len(ranges))
			ranges = append(ranges, namedRange{name: a.Name, from: before + 1, until: len(times) + 1})
		} else if last := len(started) - 1; last >= 0 {
			ranges[started[last]].until, open[a.Name] = before+1, started[:last]
		}
	}

	// Each goes in the first lane that is free. Those that lie deeper are not shown.
	var busyUntil [2]int
	kept := ranges[:0]
	for _, r := range ranges {
		if r.depth = slices.IndexFunc(busyUntil[:], func(until int) bool { return until <= r.from }); r.depth >= 0 && r.from < r.until {
			busyUntil[r.depth], kept = r.until, append(kept, r)
		}
	}
	slices.SortStableFunc(kept, func(x, y namedRange) int { return cmp.Compare(x.depth, y.depth) })
	return kept
}
