package hooks_test

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

// markEvent makes an event, and returns its Seq.
func (w *world) markEvent() (seq uint64) {
	defer w.alloc.Subscribe(func(e trace.Event) { seq = e.Seq }, trace.Snapshot)()
	w.alloc.Snapshot()
	return seq
}

// recorded returns a snapshot that has been through a file.
func (w *world) recorded() *snapshot.Snapshot {
	var file bytes.Buffer
	require.NoError(w.t, snapfile.Write(&file, w.alloc.Snapshot(), snapfile.Format{}))
	snap, err := snapfile.Read(&file)
	require.NoError(w.t, err)
	return snap
}

// holdersAt returns who held the byte at addr at an event. It checks that the timeline agrees, if that shows a segment there.
func (w *world) holdersAt(addr device.Ptr, seq uint64) []string {
	snap := w.recorded()
	history := &snap.Traces[0]
	names, known := history.Holders(addr, 1, seq)
	require.True(w.t, known)
	line := timeline.New(snap, history.Device)
	m := line.Now()
	if i := slices.IndexFunc(history.Events, func(e trace.Event) bool { return e.Seq == seq }); i >= 0 {
		m = timeline.Moment(i + 1)
	}
	for _, seg := range line.At(m) {
		if seg.Addr <= addr && addr < seg.Addr.Add(seg.Size) {
			assert.ElementsMatch(w.t, names, seg.Registered)
		}
	}
	return names
}

const atSnapshot = math.MaxUint64

func TestTheHistoryKnowsWhoHeldAReleasedSegment(t *testing.T) {
	w := newWorld(t, alloc.WithHistory(100))
	b := w.block(20 * MiB)
	nobody := w.markEvent()
	first := w.attach("a")
	one := w.markEvent()
	w.attach("b")
	both := w.markEvent()
	require.NoError(t, first.Close(t.Context()))
	other := w.markEvent()
	w.free(b)
	require.NoError(t, w.alloc.EmptyCache())

	for seq, want := range map[uint64][]string{nobody: nil, one: {"a"}, both: {"a", "b"}, other: {"b"}, atSnapshot: nil} {
		assert.Equal(t, want, w.holdersAt(b.Ptr(), seq), "at event %d", seq)
	}
	assert.Empty(t, w.holdersAt(b.Ptr().Add(b.Size()), both))
	events := w.recorded().Traces[0].Events
	released := slices.IndexFunc(events, func(e trace.Event) bool { return e.Action == trace.SegmentFree })
	assert.Empty(t, w.holdersAt(b.Ptr(), events[released].Seq))
}

func TestAHistoryThatLacksItsBeginningKnowsTheEarlierRegistrations(t *testing.T) {
	for name, atFirst := range map[string]int{"started late": 0, "dropped": 10} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, alloc.WithHistory(atFirst))
			b := w.block(20 * MiB)
			gone, stays := w.attach("gone"), w.attach("stays")
			early := w.markEvent()
			require.NoError(t, gone.Close(t.Context()))
			if atFirst == 0 {
				w.alloc.RecordHistory(10)
			}
			for range 20 {
				w.markEvent()
			}
			held := w.markEvent()
			require.NoError(t, stays.Close(t.Context()))

			assert.Equal(t, []string{"stays"}, w.holdersAt(b.Ptr(), held))
			assert.Empty(t, w.holdersAt(b.Ptr(), atSnapshot))
			history := w.recorded().Traces[0]
			assert.Len(t, history.Registrations, 1)
			_, known := history.Holders(b.Ptr(), 1, early)
			assert.False(t, known)
		})
	}
}

func TestAPauseInterruptsARegistration(t *testing.T) {
	w := newWorld(t, alloc.WithHistory(100))
	f := w.attach("f")
	pool, err := w.alloc.NewPool("weights")
	require.NoError(t, err)
	b, err := pool.Alloc(20*MiB, nil)
	require.NoError(t, err)
	before := w.markEvent()
	require.NoError(t, pool.Pause(t.Context(), alloc.DiscardContents))
	paused := w.markEvent()
	require.NoError(t, pool.Resume(t.Context()))
	require.NoError(t, f.Sync(t.Context()))
	for seq, want := range map[uint64][]string{before: {"f"}, paused: nil, atSnapshot: {"f"}} {
		assert.Equal(t, want, w.holdersAt(b.Ptr(), seq), "at event %d", seq)
	}
}

func TestOnlyWhatSucceededIsInTheHistory(t *testing.T) {
	w := newWorld(t, alloc.WithHistory(100))
	b := w.block(20 * MiB)
	w.failAt("refuses register")
	require.ErrorIs(t, w.attach("refuses").Sync(t.Context()), errInjected)
	assert.Empty(t, w.recorded().Traces[0].Registrations)

	destroyed := w.attach("destroyed")
	adopted := w.attach("adopted", func(f *fake) { f.adopted, f.excused = true, true })
	before := w.markEvent()
	w.failAt("destroyed deregister")
	require.ErrorIs(t, destroyed.Abort(t.Context()), errInjected)
	w.failAt("adopted deregister")
	require.ErrorIs(t, adopted.Close(t.Context()), errInjected)
	history := w.recorded().Traces[0]
	for seq, want := range map[uint64][]string{before: {"adopted", "destroyed"}, atSnapshot: {"adopted"}} {
		names, _ := history.Holders(b.Ptr(), b.Size(), seq)
		assert.Equal(t, want, names, "at event %d", seq)
	}
}

func TestTheHistoryKnowsWhoHeldEachMappingOfAPage(t *testing.T) {
	w := newWorld(t, alloc.WithHistory(1000))
	first, second := w.aliased()
	f := w.attach("f")
	require.NoError(t, f.Sync(t.Context()))
	mappings, held := f.Segments(), w.markEvent()
	w.free(first, second)
	require.NoError(t, w.alloc.EmptyCache())
	for _, mapping := range mappings {
		assert.Equal(t, []string{"f"}, w.holdersAt(mapping.Addr, held), mapping)
		assert.Empty(t, w.holdersAt(mapping.Addr, atSnapshot), mapping)
	}
}

func TestARunOfPagesShowsATargetThatHoldsOnlySomeOfThem(t *testing.T) {
	w := newWorld(t)
	w.spanning()
	f := w.attach("f", func(f *fake) { f.adopted = true })
	require.NoError(t, f.Sync(t.Context()))
	newest := f.Segments()[len(f.Segments())-1]
	reached, resume := w.stallAt(fmt.Sprint("f deregister ", newest.ID))
	closed := make(chan error)
	go func() { closed <- f.Close(t.Context()) }()
	<-reached
	segments := w.alloc.Snapshot().Segments
	resume()
	require.NoError(t, <-closed)
	run := segments[slices.IndexFunc(segments, func(s snapshot.Segment) bool { return s.Expandable })]
	require.NotEqual(t, newest.ID, run.ID)
	assert.Equal(t, []string{"f"}, run.Registered)
}

func TestRegistrationsChangeNoEvent(t *testing.T) {
	run := func(targets ...string) (told, kept []trace.Event, dropped uint64) {
		w := newWorld(t, alloc.WithHistory(4))
		defer w.alloc.Subscribe(func(e trace.Event) { told = append(told, e) })()
		for _, name := range targets {
			w.attach(name)
		}
		w.free(w.block(20 * MiB))
		require.NoError(t, w.alloc.EmptyCache())
		history := w.recorded().Traces[0]
		return told, history.Events, history.Dropped
	}
	same := func(x, y trace.Event) bool { return x.Seq == y.Seq && x.Action == y.Action }
	toldAlone, keptAlone, droppedAlone := run()
	told, kept, dropped := run("a", "b")
	assert.True(t, slices.EqualFunc(toldAlone, told, same))
	assert.True(t, slices.EqualFunc(keptAlone, kept, same))
	assert.Equal(t, droppedAlone, dropped)
}
