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
// A flush has the stack of its request, whereas a call that empties the cache has its own. The two can look alike if frees have no
// stacks of their own, or if the cache is emptied inside the call that then allocates, as it is after cuDNN's benchmarks.
// A flush must then have released nothing that the request could have used, and all must point to one limit.
func (t *Timeline) Retries(segmentFor func(device.Size) device.Size) []Retry {
	most := slices.Max(t.Reserved)
	stacksTell := t.freeStacks
	var retries []Retry
	for first, next := range releaseRuns(t.Source, t.Events) {
		request := next
		for request < len(t.Events) && Maps(&t.Events[request]) {
			request++
		}
		if request == next || request == len(t.Events) || t.Events[request].Action != trace.Alloc || !shareStack(t.Events[first:next], &t.Events[next]) {
			continue
		}
		e := &t.Events[request]
		r := Retry{First: first, Request: request, Released: t.Reserved[first] - t.Reserved[next], Wanted: t.Reserved[first] + segmentFor(e.Size)}
		retries = append(retries, r)
		if r.Wanted <= most && t.followsOwnFree(r) && t.needless(r) {
			stacksTell = false
		}
	}
	if stacksTell {
		return retries
	}
	retries = slices.DeleteFunc(retries, t.needless)
	if slices.ContainsFunc(retries, func(r Retry) bool { return r.Wanted <= most }) {
		return nil
	}
	return retries
}

// followsOwnFree reports whether the call that made the request had freed a block just before the releases.
func (t *Timeline) followsOwnFree(r Retry) bool {
	if r.First == 0 {
		return false
	}
	before := &t.Events[r.First-1]
	return before.Action == trace.FreeCompleted && before.Stack == t.Events[r.Request].Stack
}

// needless reports whether any of the memory that was released could have held the request.
// What came free only as the allocator waited for other streams could not.
func (t *Timeline) needless(r Retry) bool {
	if r.First > 0 && t.waited(r.First-1) {
		return false
	}
	request := &t.Events[r.Request]
	small := request.Size <= smallSegment/2
	return slices.ContainsFunc(t.Events[r.First:r.Request], func(e trace.Event) bool {
		sameKind := small == (e.Size == smallSegment)
		return Unmaps(&e) && sameKind && e.Stream == request.Stream && e.Size >= request.Size
	})
}
