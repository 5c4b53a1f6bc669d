package timeline_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

const (
	page = 2 * device.MiB
	base = device.Ptr(1 << 40)
)

func pageEvent(action trace.Action, index device.Size) trace.Event {
	return trace.Event{Action: action, Addr: base.Add(index * page), Size: page}
}

func timelineOf(source snapshot.Source, events ...trace.Event) *timeline.Timeline {
	return timeline.New(&snapshot.Snapshot{Source: source, Traces: []snapshot.Trace{{Events: events}}}, 0)
}

func TestOnlyPyTorchHasSmallPages(t *testing.T) {
	mapped, whole := pageEvent(trace.SegmentMap, 0), pageEvent(trace.SegmentAlloc, 0)
	assert.True(t, timelineOf(snapshot.PyTorch, mapped).At(1)[0].Small)
	assert.False(t, timelineOf(snapshot.Segalloc, mapped).At(1)[0].Small)
	assert.True(t, timelineOf(snapshot.Segalloc, whole).At(1)[0].Small)
}

func TestABlockLiesWholeOnAPageThatMovedNextToAnother(t *testing.T) {
	l := timelineOf(snapshot.Segalloc,
		pageEvent(trace.SegmentMap, 0), pageEvent(trace.SegmentMap, 5),
		pageEvent(trace.SegmentUnmap, 5), pageEvent(trace.SegmentMap, 1),
		trace.Event{Action: trace.Alloc, Addr: base, Size: 3 * device.MiB})
	segments := l.At(5)
	require.Len(t, segments, 1)
	assert.Equal(t, 2*page, segments[0].Size)
	assert.Equal(t, 3*device.MiB, segments[0].Bytes(snapshot.Allocated))
	assert.Equal(t, 2*page, l.Reserved[5])
}

func TestWhatAPartialUnmapLeavesKeepsTheMomentOfItsMap(t *testing.T) {
	three := pageEvent(trace.SegmentMap, 0)
	three.Size = 3 * page
	spans := timelineOf(snapshot.PyTorch, three, pageEvent(trace.SegmentUnmap, 1)).Spans
	require.Len(t, spans, 3)
	for i, from := range []timeline.Moment{1, 2, 2} {
		assert.Equal(t, from, spans[i].From)
		assert.Equal(t, timeline.Moment(1), spans[i].Mapped)
	}
}

func TestMoves(t *testing.T) {
	gone, back := pageEvent(trace.SegmentUnmap, 0), pageEvent(trace.SegmentMap, 4)
	larger := back
	larger.Size *= 2
	assert.True(t, timeline.Moves(snapshot.Segalloc, []trace.Event{gone, back}, 0))
	assert.False(t, timeline.Moves(snapshot.PyTorch, []trace.Event{gone, back}, 0), "its pages have one address")
	assert.False(t, timeline.Moves(snapshot.Segalloc, []trace.Event{gone, larger}, 0))
	assert.False(t, timeline.Moves(snapshot.Segalloc, []trace.Event{gone, gone, back}, 0))
	assert.False(t, timeline.Moves(snapshot.Segalloc, []trace.Event{gone}, 0))
}

func TestAFailedRequestBeginsBeforeThePagesThatItTook(t *testing.T) {
	l := timelineOf(snapshot.Segalloc,
		pageEvent(trace.SegmentMap, 0), trace.Event{Action: trace.Alloc, Addr: base, Size: page},
		pageEvent(trace.SegmentMap, 1), pageEvent(trace.SegmentUnmap, 1), trace.Event{Action: trace.OOM, Size: 2 * page})
	assert.EqualValues(t, 2, l.AttemptBefore(4))
}
