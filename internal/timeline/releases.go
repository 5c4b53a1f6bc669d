package timeline

import (
	"iter"
	"slices"

	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// Moves reports whether events[i] and the next show one of segalloc's pages going into use at another
// address. That is written as an unmap and a map, though no memory was given back.
func Moves(source snapshot.Source, events []trace.Event, i int) bool {
	if source != snapshot.Segalloc || i+1 >= len(events) {
		return false
	}
	from, to := &events[i], &events[i+1]
	return from.Action == trace.SegmentUnmap && to.Action == trace.SegmentMap && from.Size == to.Size
}

// Emptyings returns the indices of the events at which the program began to empty the cache.
//
// A trace does not tell those from the releases that an allocator makes of its own accord, which other
// settings would make at other times. An allocator's own come just before it maps memory or fails, and
// have that request's stack. Where there are no stacks, needed says whether the allocator would have
// made the releases from event first on for the map at event next.
func Emptyings(source snapshot.Source, events []trace.Event, needed func(first, next int) bool) (indices []int) {
	for first, next := range releaseRuns(source, events) {
		if next == len(events) || !forRequest(events, first, next, needed) {
			indices = append(indices, first)
		}
	}
	return indices
}

// releaseRuns yields the index of the first event of each run of releases, and that of the event after the run.
func releaseRuns(source snapshot.Source, events []trace.Event) iter.Seq2[int, int] {
	return func(yield func(first, next int) bool) {
		for i := 0; i < len(events); i++ {
			if !Unmaps(&events[i]) || Moves(source, events, i) {
				continue
			}
			first := i
			for i < len(events) && (Unmaps(&events[i]) || events[i].Action == trace.FreeCompleted) {
				i++
			}
			if !yield(first, i) {
				return
			}
		}
	}
}

// shareStack reports whether no release has another stack than the request's.
func shareStack(releases []trace.Event, request *trace.Event) bool {
	return !slices.ContainsFunc(releases, func(e trace.Event) bool { return Unmaps(&e) && e.Stack != request.Stack })
}

// forRequest reports whether the releases from event first on were made for the request at event next.
func forRequest(events []trace.Event, first, next int, needed func(first, next int) bool) bool {
	release, request := &events[first], &events[next]
	switch {
	case request.Action == trace.OOM:
		return true
	case !Maps(request):
		return false
	case release.Stack != nil && request.Stack != nil:
		return shareStack(events[first:next], request)
	}
	return needed(first, next)
}
