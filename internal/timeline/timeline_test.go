package timeline_test

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

func open(t *testing.T, name string) *snapshot.Snapshot {
	snap, err := snapfile.ReadFile("../../snapshot/snapfile/testdata/" + name)
	require.NoError(t, err)
	return snap
}

// layout is what a trace can tell of segments: their ranges, and where the blocks in use begin.
func layout(segments []snapshot.Segment) (all []device.Ptr) {
	for _, s := range segments {
		all = append(all, s.Addr, s.Addr.Add(s.Size))
		for _, b := range s.Blocks {
			if b.State != snapshot.Inactive {
				all = append(all, b.Addr)
			}
		}
	}
	return all
}

var recordings = []string{"oom.pickle", "expandable.pickle", "graph-pool.pickle", "gpt2-stacks.pickle.gz"}

func TestAWholeTraceLeadsFromNothingToTheSnapshot(t *testing.T) {
	for _, name := range recordings {
		snap := open(t, name)
		l := timeline.New(snap, 0)
		assert.Empty(t, l.Notes, name)
		assert.Empty(t, l.At(0), name)
		assert.Equal(t, layout(snap.Segments), layout(l.At(l.Now()-1)), name)
	}
}

func TestATraceThatBeginsMidRunHasTheSameStates(t *testing.T) {
	for _, name := range recordings {
		snap := open(t, name)
		whole, events := timeline.New(snap, 0), snap.Traces[0].Events
		for _, cut := range []int{len(events) / 3, len(events) / 2, len(events) - 3} {
			snap.Traces[0].Events = events[cut:]
			late := timeline.New(snap, 0)
			assert.Equal(t, whole.Allocated[cut:], late.Allocated, name)
			assert.Equal(t, whole.Reserved[cut:], late.Reserved, name)
			assert.Equal(t, layout(whole.At(timeline.Moment(cut))), layout(late.At(0)), name)
		}
	}
}

func TestATraceWithOneKindOfFree(t *testing.T) {
	for _, skipped := range []trace.Action{trace.FreeRequested, trace.FreeCompleted} {
		snap := open(t, "oom.pickle")
		snap.Traces[0].Events = slices.DeleteFunc(snap.Traces[0].Events, func(e trace.Event) bool { return e.Action == skipped })
		l := timeline.New(snap, 0)
		assert.Empty(t, l.Notes)
		assert.Equal(t, l.Allocated, l.Active)
		assert.Equal(t, 120*device.MiB, l.Allocated[l.Now()-1])
	}
}

func TestAPendingBlockWhoseFreeIsNotInTheTrace(t *testing.T) {
	pending := snapshot.Block{Addr: 512, Size: 512, Requested: 512, State: snapshot.PendingFree}
	made, failure := trace.Event{Action: trace.Alloc, Addr: 512, Size: 512}, trace.Event{Action: trace.OOM}
	for want, events := range map[timeline.Moment][]trace.Event{0: {failure}, 2: {made, {Action: trace.SegmentFree}, failure}} {
		l := timeline.New(&snapshot.Snapshot{
			Segments: []snapshot.Segment{{Addr: 512, Size: 512, Blocks: []snapshot.Block{pending}}}, Traces: []snapshot.Trace{{Events: events}},
		}, 0)
		assert.Equal(t, want, l.Blocks[0].Freed)
		assert.Equal(t, want > 0, strings.Contains(strings.Join(l.Notes, ""), "no free_requested events"))
	}
}

func TestATraceThatStopsBeforeTheSnapshot(t *testing.T) {
	snap := open(t, "oom.pickle")
	snap.Traces[0].Events = snap.Traces[0].Events[:8] // four blocks of 400 MiB, where those of 30 will be
	l := timeline.New(snap, 0)
	assert.Equal(t, []device.Size{1600 * device.MiB, 120 * device.MiB}, l.Allocated[8:])
	assert.Zero(t, l.Allocated[0])
	assert.Contains(t, strings.Join(l.Notes, ""), "8 blocks came or went")
}

func TestBlocksHaveTheirSegmentsPool(t *testing.T) {
	l := timeline.New(open(t, "graph-pool.pickle"), 0)
	pools := map[timeline.Pool]bool{}
	for _, seg := range l.At(l.Now()) {
		for b := range l.Live(l.Now()) {
			if seg.Addr <= b.Addr && b.Addr < seg.Addr.Add(seg.Size) {
				pools[b.Pool] = true
				assert.Equal(t, seg.PoolID, b.Pool.ID)
			}
		}
	}
	assert.Len(t, pools, 2)
}

func TestAttemptBefore(t *testing.T) {
	for _, c := range []struct {
		gap  int64 // microseconds between a free and its completion
		want timeline.Moment
	}{{3, 3}, {500_000, 2}} {
		l := timeline.New(&snapshot.Snapshot{Traces: []snapshot.Trace{{Events: []trace.Event{
			{Action: trace.Alloc, Addr: 512, Size: 1}, {Action: trace.FreeRequested, Addr: 512, Size: 1},
			{Action: trace.FreeCompleted, Addr: 512, Size: 1, UnixMicro: c.gap}, {Action: trace.SegmentFree, Addr: 512, Size: 512}, {Action: trace.OOM},
		}}}}, 0)
		assert.Equal(t, []int{4}, l.Failures)
		assert.Equal(t, c.want, l.AttemptBefore(4))
	}
}

func TestAnyEventsGiveSegmentsThatAreTiled(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 5))
	for range 300 {
		snap := open(t, "oom.pickle")
		base := snap.Segments[0].Addr
		snap.Segments = snap.Segments[:random.IntN(3)]
		for i := range snap.Traces[0].Events {
			snap.Traces[0].Events[i] = trace.Event{
				Action: trace.Action(random.IntN(11)), Addr: base.Add(device.Size(random.IntN(8)) * 100 * device.MiB), Size: device.Size(random.IntN(4)) * 130 * device.MiB,
			}
		}
		l := timeline.New(snap, 0)
		require.True(t, slices.IsSortedFunc(l.Spans, func(x, y timeline.Span) int { return int(x.From - y.From) }))
		for m := range l.Now() + 1 {
			var reserved device.Size
			var next device.Ptr
			for _, seg := range l.At(m) {
				require.LessOrEqual(t, next, seg.Addr)
				next, reserved = seg.Addr, reserved+seg.Size
				for _, b := range seg.Blocks {
					require.Equal(t, next, b.Addr)
					next = next.Add(b.Size)
				}
				require.Equal(t, seg.Addr.Add(seg.Size), next)
			}
			require.Equal(t, l.Reserved[m], reserved)
			require.True(t, 0 <= l.Allocated[m] && l.Allocated[m] <= l.Active[m])
		}
	}
}
