package whatif

import (
	"slices"

	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/trace"
)

// emptyings returns the moments, up to last, at which the program emptied the cache.
//
// A trace does not tell those from the releases that an allocator makes when it is short, which
// other settings would make at other times. An allocator's own releases come just before it
// maps a segment or fails, have that request's stack, and were needed to stay under the limit.
func emptyings(t *timeline.Timeline, last timeline.Moment, p Plan) (moments []timeline.Moment) {
	events := t.Events
	for i := 0; i < min(int(last), len(events)); i++ {
		if !timeline.Unmaps(&events[i]) {
			continue
		}
		first := i
		for i < len(events) && (timeline.Unmaps(&events[i]) || events[i].Action == trace.FreeCompleted) {
			i++
		}
		if i == len(events) || !forced(t, first, i, p) {
			moments = append(moments, timeline.Moment(first+1))
		}
	}
	return slices.Clip(moments)
}

// forced reports whether the releases from event first on were made for the request at event next.
func forced(t *timeline.Timeline, first, next int, p Plan) bool {
	release, request := &t.Events[first], &t.Events[next]
	switch {
	case request.Action == trace.OOM:
		return true
	case !timeline.Maps(request):
		return false
	case release.Stack != nil && request.Stack != nil:
		return release.Stack == request.Stack
	case p.Thrifty:
		return true
	}
	return p.Limit > 0 && t.Reserved[first]+request.Size > p.Limit
}
