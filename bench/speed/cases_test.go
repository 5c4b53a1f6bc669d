package main

import (
	"cmp"
	"errors"
	"io"
	"regexp"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/bench/replay"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/trace"
)

type named string

func (named) close() error { return nil }

func TestTurnsRotateAndDropWhoeverFails(t *testing.T) {
	s := &session{chosen: regexp.MustCompile(""), out: io.Discard, log: io.Discard}
	var candidates []candidate[named]
	for _, name := range []named{"a", "b", "c"} {
		candidates = append(candidates, candidate[named]{string(name), func() (named, error) { return name, nil }})
	}
	var order named
	with(s, "Case", candidates, func(f group[named]) {
		f.turns("Case", 4, func(r *runner[named]) (sample, error) {
			if order += r.it; r.it == "c" && len(order) > 3 {
				return sample{}, errors.New("broken")
			}
			return sample{ops: 1}, nil
		})
	})
	assert.EqualValues(t, "abc"+"bca"+"ab"+"ab", order)
	assert.Equal(t, 9, s.samples)
	assert.Equal(t, 1, s.failures)
}

func TestPacing(t *testing.T) {
	r := new(runner[named])
	var asked []int
	run := func(_ named, n int) (reading, error) {
		if asked = append(asked, n); len(asked) == 1 {
			return reading{Ops: n, Elapsed: time.Second}, nil // a cold cache
		}
		return reading{Ops: n, Elapsed: time.Duration(n) * time.Microsecond}, nil
	}
	got, err := r.paced(time.Millisecond, run)
	require.NoError(t, err)
	assert.Equal(t, reading{Ops: 1000, Elapsed: time.Millisecond}, got)
	assert.Equal(t, []int{1, 1, 100, 1000}, asked)

	_, err = r.paced(time.Millisecond, func(named, int) (reading, error) { return reading{Ops: 1}, nil })
	assert.ErrorContains(t, err, "no number of repeats")
}

func TestPairsAreWhereTheJobSays(t *testing.T) {
	for job, want := range map[pairJob][]int{ // each goroutine first makes one pair on each of its streams
		{goroutines: 1, streams: 3, size: smallSize}:              {3, 3, 3},
		{goroutines: 3, streams: 3, size: smallSize}:              {7, 7, 7},
		{goroutines: 3, streams: 1, size: largeSize}:              {21},
		{goroutines: 1, streams: 1, size: smallSize, cross: true}: {7},
	} {
		o := open(t)
		var mu sync.Mutex
		counts := map[device.StreamID]int{}
		o.Subscribe(func(e trace.Event) {
			mu.Lock()
			defer mu.Unlock()
			counts[e.Stream]++
			assert.Equal(t, job.size, e.Size)
		}, trace.Alloc)
		got, err := o.pairs(job, 6)
		require.NoError(t, err)
		assert.Equal(t, 6*job.goroutines, got.Ops)
		assert.Len(t, counts, len(want))
		for i, n := range want {
			assert.Equal(t, n, counts[o.streams[i].ID()], "%+v", job)
		}
		assert.Zero(t, o.Stats().AllocatedBytes.All.Current)
	}
}

func TestTwoBlocksAreFreedInTheOrderOfAllocation(t *testing.T) {
	o := open(t)
	var order []device.Size
	o.Subscribe(func(e trace.Event) { order = append(order, e.Size) }, trace.Alloc, trace.FreeRequested)
	got, err := o.pairs(pairJob{goroutines: 1, streams: 1, size: smallSize, two: true}, 3)
	require.NoError(t, err)
	assert.Equal(t, 6, got.Ops)
	assert.Equal(t, slices.Repeat([]device.Size{smallSize, 2 * smallSize}, 2*(1+3)), order)
}

func TestACrossStreamFreeWaitsForTheOtherStream(t *testing.T) {
	o := open(t)
	job := pairJob{goroutines: 1, streams: 1, size: smallSize}
	_, err := o.pairs(job, 1)
	require.NoError(t, err)
	defer o.streams[1].Raw().(*sim.Stream).Hold()()
	job.cross = true
	_, err = o.pairs(job, 3)
	require.NoError(t, err)
	assert.Equal(t, 4*smallSize, o.Stats().ActiveBytes.All.Current)
}

func TestEachMissMapsAndRegistersASegment(t *testing.T) {
	o, err := withCommunicators(segalloc.Sim, 3).open()
	require.NoError(t, err)
	got, err := o.misses(5)
	require.NoError(t, err)
	assert.Equal(t, 5, got.Ops)
	assert.EqualValues(t, 5, o.Stats().DeviceAllocs)
	require.NoError(t, o.close())
	assert.Greater(t, o.Hooks.Stats().Registrations, int64(5), "15, unless a communicator is slow and skips a segment")
}

func TestChurnLayouts(t *testing.T) {
	const staying = 3000
	// span returns where the first and the last block that is too large to be one that stays were allocated.
	span := func(before layout) (first, last int) {
		c, n := &churner{ours: open(t)}, 0
		c.Subscribe(func(e trace.Event) {
			if n++; e.Size > 2*device.KiB && n <= churned+staying {
				first, last = cmp.Or(first, n), n
			}
		}, trace.Alloc)
		require.NoError(t, c.fill(staying, before))
		assert.EqualValues(t, churned+staying, c.Stats().Allocation.All.Current)
		return first, last
	}
	first, last := span(adjacent)
	assert.InDeltaSlice(t, []int{1500, 2500}, []int{first, last}, 10)
	first, last = span(scattered)
	assert.InDeltaSlice(t, []int{0, 4000}, []int{first, last}, 40)
}

func TestSeedingLeavesTheAllocatorAsItWas(t *testing.T) {
	o := open(t)
	require.NoError(t, o.mapSegments(20))
	for _, miss := range []bool{false, true} {
		_, err := o.seed(20, miss)
		require.NoError(t, err)
		assert.EqualValues(t, 20, o.Stats().Segment.All.Current)
	}
	assert.GreaterOrEqual(t, o.Hooks.Stats().Registrations, int64(40))
	_, err := o.seed(1000, false)
	assert.ErrorContains(t, err, "only 21 of 1000 segments were registered")
}

func TestRoomForAllocators(t *testing.T) {
	s := &session{dev: open(t).Device()} // of 512 GiB
	assert.Equal(t, 4, s.roomFor(&replay.Workload{RecordedPeak: 100 * device.GiB, PeakRequested: device.GiB}))
	assert.Equal(t, 2, s.roomFor(&replay.Workload{PeakRequested: 200 * device.GiB}))
	assert.Equal(t, 1, s.roomFor(&replay.Workload{PeakRequested: 900 * device.GiB}))
}

func TestSpread(t *testing.T) {
	var times []time.Duration
	for i := range 200 {
		times = append(times, time.Duration(199-i))
	}
	assert.Equal(t, reading{Ops: 200, P50: 100, P99: 198, Worst: 199}, spread(times))
}
