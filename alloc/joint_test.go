package alloc_test

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

// climb allocates n blocks and frees them, and reads no statistics.
func (r *rig) climb(p *alloc.Pool, s *alloc.Stream, n int) {
	blocks := make([]alloc.Block, n)
	for i := range blocks {
		var err error
		blocks[i], err = p.Alloc(KiB, s)
		require.NoError(r.t, err)
	}
	for _, b := range blocks {
		require.NoError(r.t, r.Free(b))
	}
}

// takeTurns goes round the streams with one block until peaks are booked jointly.
func (r *rig) takeTurns(streams []*alloc.Stream) {
	for i := 0; alloc.PeakKeeping(r.Allocator) != "joint"; i++ {
		require.Less(r.t, i, 1000)
		pair(r.t, r.Allocator, KiB, streams[i%len(streams)])
	}
}

func TestPeaksOutliveTheHeapThatLed(t *testing.T) {
	for _, closed := range []string{"pool", "stream"} {
		t.Run(closed, func(t *testing.T) {
			r := newRig(t, torch)
			r.alloc(KiB)
			p, s := r.namedPool("a", alloc.PoolPolicy(alloc.Lean)), r.stream()
			r.climb(p, s, 20)
			if closed == "pool" {
				require.NoError(t, p.Close())
			} else {
				require.NoError(t, s.Close())
			}
			require.Equal(t, "lead", alloc.PeakKeeping(r.Allocator))
			assert.EqualValues(t, 20, p.Stats().Allocation.All.Peak)
			assert.EqualValues(t, 21, r.Stats().Allocation.All.Peak)

			r.ResetPeakStats()
			r.climb(r.DefaultPool(), nil, 10)
			assert.EqualValues(t, 11, r.Stats().Allocation.All.Peak, "the next lead inherits nothing")
		})
	}
}

func TestAHeapThatIsNewInATermBooksJointly(t *testing.T) {
	r := newRig(t, torch)
	r.takeTurns([]*alloc.Stream{r.stream(), r.stream()})
	p := r.namedPool("a")
	r.climb(p, r.stream(), 5)
	require.Equal(t, "joint", alloc.PeakKeeping(r.Allocator))
	assert.EqualValues(t, 5, p.Stats().Allocation.All.Peak)
	assert.EqualValues(t, 5, r.Stats().Allocation.All.Peak)
}

func TestTermsGrowWhileStreamsGoOnTakingTurns(t *testing.T) {
	r := newRig(t, torch)
	streams := []*alloc.Stream{r.stream(), r.stream()}
	ways := map[string]int{}
	for i := range 20_000 {
		pair(t, r.Allocator, KiB, streams[i%len(streams)])
		ways[alloc.PeakKeeping(r.Allocator)]++
	}
	assert.InDelta(t, 500, ways["shares"], 300)
}

// pendMany frees n blocks, one at a time, under a pin that it returns.
func (r *rig) pendMany(n int, size device.Size, s *alloc.Stream) *alloc.Pin {
	pin := alloc.NewPin("a test", nil)
	for range n {
		b, err := r.Alloc(size, s)
		require.NoError(r.t, err)
		require.NoError(r.t, r.Pin(b, pin))
		require.NoError(r.t, r.Free(b))
	}
	return pin
}

func TestPendingFreesAreBookedJointly(t *testing.T) {
	r := newRig(t, torch)
	r.takeTurns([]*alloc.Stream{r.stream(), r.stream()})
	r.pendMany(5, KiB, nil).Release()
	alloc.ReapNow(r.Allocator)
	r.climb(r.DefaultPool(), nil, 3)
	require.Equal(t, "joint", alloc.PeakKeeping(r.Allocator))
	stats := r.Stats()
	assert.EqualValues(t, 3, stats.Allocation.All.Peak)
	assert.EqualValues(t, 5, stats.Active.All.Peak)
}

func TestAFreeThatCompletesIsNotAllocatedAgainMeanwhile(t *testing.T) {
	r := newRig(t)
	streams := []*alloc.Stream{r.stream(), r.stream()}
	for range 10 {
		pin := r.pendMany(2000, 512, nil)
		r.takeTurns(streams)
		var started, stop atomic.Bool
		var other sync.WaitGroup
		other.Go(func() {
			for i := 0; !stop.Load(); i++ {
				pair(t, r.Allocator, KiB, streams[i%len(streams)])
				started.Store(true)
			}
		})
		for !started.Load() {
			runtime.Gosched()
		}
		pin.Release()
		alloc.ReapNow(r.Allocator)
		stop.Store(true)
		other.Wait()
	}
	assert.EqualValues(t, 1, r.Stats().Allocation.All.Peak)
}

// Frees that complete together split the segment more and more, and then leave it whole.
func TestPeaksAreTakenAtTheEndOfACall(t *testing.T) {
	run := func(joint bool) int64 {
		r := newRig(t, torch)
		p, pin := r.namedPool("a"), alloc.NewPin("a test", nil)
		blocks := make([]alloc.Block, 8)
		for i := range blocks {
			var err error
			blocks[i], err = p.Alloc(KiB, nil)
			require.NoError(t, err)
			require.NoError(t, r.Pin(blocks[i], pin))
		}
		for _, i := range []int{0, 2, 4, 6, 1, 3, 5, 7} {
			r.free(blocks[i])
		}
		if joint {
			r.takeTurns([]*alloc.Stream{r.stream(), r.stream()})
		}
		pin.Release()
		alloc.ReapNow(r.Allocator)
		return p.Stats().InactiveSplit.All.Peak
	}
	assert.EqualValues(t, 1, run(false))
	assert.EqualValues(t, 1, run(true))
}
