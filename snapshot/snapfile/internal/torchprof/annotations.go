package torchprof

import (
	"cmp"
	"slices"
	"unsafe"

	"github.com/segalloc/segalloc/snapshot"
)

// interval is a stretch of time, in nanoseconds.
type interval struct{ start, end int64 }

// interval returns the time that an event took, if it says.
func (e *event) interval() (interval, bool) {
	start, hasStart := parseNanos(e.start)
	duration, hasDuration := parseNanos(e.duration)
	return interval{start, start + max(duration, 1)}, hasStart && hasDuration
}

// outerFirst orders intervals by their start, and puts one before those that lie within it.
func outerFirst(x, y interval) int {
	return cmp.Or(cmp.Compare(x.start, y.start), cmp.Compare(y.end, x.end))
}

// annotation is a range that the program named with record_function, or one of the profiler's steps.
type annotation struct {
	interval
	name string
}

// marks returns the starts and ends of the annotations, in order of time.
// The profiler does not tie an annotation to a device, so each device gets them all.
func (p *profile) marks(traces []snapshot.Trace) []snapshot.Annotation {
	type mark struct {
		nanos int64
		// rank breaks ties so that ranges nest: ends come first, the innermost first, and then starts, the outermost first.
		rank int
		name string
	}
	count := 2 * len(p.annotations) * len(traces)
	if count == 0 || !p.budget.Spend(count*int(unsafe.Sizeof(mark{})+unsafe.Sizeof(snapshot.Annotation{}))) {
		return nil
	}
	slices.SortStableFunc(p.annotations, func(x, y annotation) int { return outerFirst(x.interval, y.interval) })
	marks := make([]mark, 0, 2*len(p.annotations))
	for i, a := range p.annotations {
		marks = append(marks, mark{a.start, i, a.name}, mark{a.end, -1 - i, a.name})
	}
	slices.SortFunc(marks, func(x, y mark) int { return cmp.Or(cmp.Compare(x.nanos, y.nanos), cmp.Compare(x.rank, y.rank)) })
	all := make([]snapshot.Annotation, 0, count)
	for _, m := range marks {
		for i := range traces {
			all = append(all, snapshot.Annotation{Name: m.name, End: m.rank < 0, Device: traces[i].Device, UnixMicro: (p.baseNanos + m.nanos) / 1000})
		}
	}
	return all
}
