package timeline

import (
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/trace"
)

// Retry is a request that found no room until the allocator had flushed its cache.
type Retry struct {
	// First and Request are the indices of the flush's first release, and of the allocation that followed it.
	First, Request int
	Released       device.Size
	// Wanted is what would have been reserved without the flush. The limit was lower.
	Wanted device.Size
}

// Retries returns the retries of an allocator that releases memory only when it is
// short or is told to, as PyTorch's does. segmentFor gives what that allocator maps for a request.
//
// A flush has the stack of its request, whereas a call that empties the cache has its own. If frees have no stacks of their own, the two
// can look alike. A flush must then have released nothing that the request could have used, and all must point to one limit.
func (t *Timeline) Retries(segmentFor func(device.Size) device.Size) []Retry {
	most := slices.Max(t.Reserved)
	var retries []Retry
	for first, next := range releaseRuns(t.Source, t.Events) {
		request := next
		for request < len(t.Events) && Maps(&t.Events[request]) {
			request++
		}
		if request == next || request == len(t.Events) || t.Events[request].Action != trace.Alloc {
			continue
		}
		releases, e := t.Events[first:next], &t.Events[request]
		if !shareStack(releases, &t.Events[next]) || !t.freeStacks && couldServe(releases, e) {
			continue
		}
		r := Retry{First: first, Request: request, Released: t.Reserved[first] - t.Reserved[next], Wanted: t.Reserved[first] + segmentFor(e.Size)}
		if !t.freeStacks && r.Wanted <= most {
			return nil
		}
		retries = append(retries, r)
	}
	return retries
}

// couldServe reports whether any of the memory that was released could have held a request.
func couldServe(releases []trace.Event, request *trace.Event) bool {
	small := request.Size <= smallSegment/2
	return slices.ContainsFunc(releases, func(e trace.Event) bool {
		sameKind := e.Action == trace.SegmentUnmap || small == (e.Size == smallSegment)
		return Unmaps(&e) && sameKind && e.Stream == request.Stream && e.Size >= request.Size
	})
}
