package timeline

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// Range is a part of the trace that the program named, as with PyTorch's record_function.
// The events inside it lead to the moments from From up to but not including Until,
// so it holds the blocks whose From is among those. It is empty if no event fell inside it.
type Range struct {
	Name        string
	From, Until Moment
	// Depth is the number of ranges that were open when it began.
	Depth int
	// Unfinished says that it had not ended when the snapshot was taken.
	Unfinished bool
}

// Holds reports whether the event that leads to m is inside r.
func (r Range) Holds(m Moment) bool { return r.From <= m && m < r.Until }

// passMark matches the names of ranges that are around one pass over a model's layers or tensors.
var passMark = regexp.MustCompile(`(?i)(^|[^a-z])(forward|backward|fwd|bwd)([^a-z]|$)|^Optimizer\.step#`)

// IsPass reports whether r's name says that it is around one pass over a model, so that a loop inside it is not over steps.
func (r Range) IsPass() bool { return passMark.MatchString(r.Name) }

// IsOptimizerStep reports whether r is the mark that PyTorch puts around an optimizer's step method.
func (r Range) IsOptimizerStep() bool { return strings.HasPrefix(r.Name, "Optimizer.step#") }

// Ranges returns the device's annotations in the order of their starts. It leaves out those that
// ended before the trace began, and returns none if the events have no times to place them by.
func (t *Timeline) Ranges() []Range {
	if len(t.annotations) == 0 {
		return nil
	}
	times := SteadyTimes(t.Events)
	if len(times) == 0 || times[0] == 0 {
		return nil
	}
	after := func(mark *snapshot.Annotation) Moment {
		before, _ := slices.BinarySearch(times, mark.UnixMicro)
		return Moment(before + 1)
	}
	var ranges []Range
	for _, pair := range t.Annotated() {
		if pair.Start == nil {
			continue
		}
		r := Range{Name: pair.Name, From: after(pair.Start), Until: t.Now(), Depth: pair.depth, Unfinished: pair.End == nil}
		if pair.End != nil {
			r.Until = after(pair.End)
		}
		if r.Until > 1 {
			ranges = append(ranges, r)
		}
	}
	return ranges
}

// AnnotationPair is the two annotations of one range. Start or End is nil if the recording lacks it.
type AnnotationPair struct {
	Name       string
	Start, End *snapshot.Annotation
	depth      int // the number of ranges that were open at Start
}

// Annotated returns the device's annotations in the order of their times, with each end joined to the latest open start of its name.
func (t *Timeline) Annotated() []AnnotationPair {
	marks := slices.DeleteFunc(slices.Clone(t.annotations), func(a snapshot.Annotation) bool { return a.Device != t.Device })
	slices.SortStableFunc(marks, func(x, y snapshot.Annotation) int { return cmp.Compare(x.UnixMicro, y.UnixMicro) })

	var pairs []AnnotationPair
	open := map[string][]int{} // This has the indices of the unfinished pairs of each name.
	depth := 0
	for i := range marks {
		mark := &marks[i]
		started := open[mark.Name]
		switch {
		case !mark.End:
			open[mark.Name] = append(started, len(pairs))
			pairs = append(pairs, AnnotationPair{Name: mark.Name, Start: mark, depth: depth})
			depth++
		case len(started) == 0:
			pairs = append(pairs, AnnotationPair{Name: mark.Name, End: mark})
		default:
			pairs[started[len(started)-1]].End = mark
			open[mark.Name] = started[:len(started)-1]
			depth--
		}
	}
	return pairs
}

// SteadyTimes returns a time for each event. The times never go back, whatever the clock did.
func SteadyTimes(events []trace.Event) []int64 {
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
