package alloc_test

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/trace"
)

func ofSegment(e trace.Event) bool {
	return e.Action == trace.SegmentAlloc || e.Action == trace.SegmentFree
}

// busyStreams makes seeded calls on streams of which some are busy, some rarely used and some short-lived.
func busyStreams(r *rig, every func()) {
	random := rand.New(rand.NewPCG(4, 4))
	streams := []*alloc.Stream{nil, r.stream(), r.stream()}
	live := make([]alloc.Block, 20)
	for step := range 3000 {
		i := random.IntN(len(live))
		require.NoError(r.t, r.Free(live[i]))
		var err error
		live[i], err = r.Alloc(randomSize(random), streams[min(random.IntN(50)/24, 2)])
		require.NoError(r.t, err)
		switch random.IntN(100) {
		case 0:
			s := r.stream()
			pair(r.t, r.Allocator, KiB, s)
			require.NoError(r.t, s.Close())
		case 1:
			require.NoError(r.t, r.EmptyCache())
		case 2, 3:
			require.NoError(r.t, r.SetLabel(live[i], fmt.Sprint("step ", step)))
		case 4:
			every()
		}
	}
}

// A subscriber is the witness for the blocks' events, and a history that drops nothing for the rest.
func TestAHistoryIsTheLatestEventsInOrder(t *testing.T) {
	run := func(capacity int) (kept [][]trace.Event, dropped []uint64) {
		r := newRig(t, torch, alloc.WithHistory(capacity))
		var told []trace.Event
		r.Subscribe(func(e trace.Event) {
			e.UnixMicro = 0 // a history may have moved it
			told = append(told, e)
		})
		busyStreams(r, func() {
			witnessed := slices.DeleteFunc(slices.Clone(told), ofSegment)
			history := r.Snapshot().Traces[0]
			for i := range history.Events {
				history.Events[i].UnixMicro = 0
			}
			got := slices.DeleteFunc(slices.Clone(history.Events), ofSegment)
			require.True(t, slices.Equal(witnessed[len(witnessed)-len(got):], got))
			if history.Dropped == 0 {
				require.Len(t, got, len(witnessed))
			}
			for i := range history.Events {
				history.Events[i].Seq = 0
			}
			kept, dropped = append(kept, history.Events), append(dropped, history.Dropped)
		})
		return kept, dropped
	}
	all, _ := run(1 << 20)
	for _, capacity := range []int{1, 2, 127, 1000} {
		kept, dropped := run(capacity)
		for i, whole := range all {
			gone := max(len(whole)-capacity, 0)
			require.EqualValues(t, gone, dropped[i], "capacity %d, snapshot %d", capacity, i)
			require.True(t, slices.Equal(whole[gone:], kept[i]), "capacity %d, snapshot %d", capacity, i)
		}
	}
}

func TestAHistoryOfParallelStreamsHasNoHoles(t *testing.T) {
	r := newRig(t, torch, alloc.WithHistory(500))
	start := time.Now()
	var all sync.WaitGroup
	for range 4 {
		s := r.stream()
		all.Go(func() {
			for i := range 2000 {
				pair(t, r.Allocator, KiB, s)
				if i%700 == 0 {
					r.RecordHistory(500)
				}
				if i%100 != 0 {
					continue
				}
				events := r.Snapshot().Traces[0].Events
				for j, e := range events {
					assert.Equal(t, events[0].Seq+uint64(j), e.Seq)
					assert.LessOrEqual(t, events[max(j-1, 0)].UnixMicro, e.UnixMicro)
					assert.WithinRange(t, time.UnixMicro(e.UnixMicro), start.Add(-time.Second), time.Now().Add(time.Second))
				}
			}
		})
	}
	all.Wait()
}

func heapInUse() int64 {
	var m runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc)
}

func TestAFullHistoryStopsGrowing(t *testing.T) {
	r := newRig(t, torch, alloc.WithHistory(1000))
	r.Subscribe(func(trace.Event) {})
	rarely := r.stream()
	pair(t, r.Allocator, KiB, rarely)
	work := func() {
		for range 300 {
			s := r.stream()
			for range 100 {
				pair(t, r.Allocator, KiB, s)
			}
			require.NoError(t, s.Close())
		}
	}
	work()
	before := heapInUse()
	work()
	assert.Less(t, heapInUse()-before, int64(256*KiB), "the events alone would be 3 MiB")
}

func TestEventsThatNobodyWantsTakeNoNumber(t *testing.T) {
	for _, action := range []trace.Action{trace.Alloc, trace.FreeRequested, trace.FreeCompleted} {
		r := newRig(t)
		var numbers []uint64
		cancel := r.Subscribe(func(e trace.Event) { numbers = append(numbers, e.Seq) }, action)
		for range 3 {
			pair(t, r.Allocator, KiB, nil)
		}
		cancel()
		assert.Equal(t, []uint64{1, 2, 3}, numbers, action)
	}
}

func TestANewHistoryHasNothingOfTheLast(t *testing.T) {
	r := newRig(t, alloc.WithHistory(1000))
	s := r.stream()
	pair(t, r.Allocator, KiB, s)
	r.RecordHistory(1000)
	assert.Zero(t, r.Snapshot().Traces[0].Events)
	r.RecordHistory(0)
	require.NoError(t, s.Close())
	assert.Empty(t, r.Snapshot().Traces)
}

func TestAHistoryCanBeginWithTheSecondHalfOfAFree(t *testing.T) {
	r := newRig(t)
	r.alloc(KiB)
	for pairs := 60; pairs < 70; pairs++ { // around the end of a page
		r.RecordHistory(2)
		for range pairs {
			pair(t, r.Allocator, KiB, nil)
		}
		r.alloc(KiB)
		events := r.Snapshot().Traces[0].Events
		require.Len(t, events, 2)
		assert.Equal(t, trace.FreeCompleted, events[0].Action, "after %d pairs", pairs)
	}
}
