package alloc_test

import (
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

// program makes seeded calls, in phases that suit each way of keeping peaks.
type program struct {
	*rig
	random  *rand.Rand
	pools   []*alloc.Pool
	streams []*alloc.Stream
	live    []alloc.Block
	holds   []*alloc.Hold
	after   func() // each call
}

func newProgram(t *testing.T, seed uint64) *program {
	r := newRig(t, torch)
	return &program{
		rig: r, random: rand.New(rand.NewPCG(seed, 5)),
		pools:   []*alloc.Pool{r.DefaultPool(), r.namedPool("a")},
		streams: []*alloc.Stream{r.DefaultStream(), r.stream(), r.stream()},
	}
}

func (p *program) do(err error) {
	require.NoError(p.t, err)
	p.after()
}

func (p *program) take(pool, stream int, size device.Size) alloc.Block {
	b, err := p.pools[pool].Alloc(size, p.streams[stream])
	p.do(err)
	return b
}

func (p *program) size() device.Size { return 1 + device.Size(p.random.Int64N(int64(2*MiB))) }

// freeOne frees a block, and one time in four leaves the free pending.
func (p *program) freeOne() {
	i := p.random.IntN(len(p.live))
	if p.random.IntN(4) == 0 {
		hold := alloc.NewHold("a test", nil)
		require.NoError(p.t, p.Hold(p.live[i], hold))
		p.holds = append(p.holds, hold)
		p.t.Cleanup(hold.Release) // or a test that has failed would wait for it
	}
	p.do(p.Free(p.live[i]))
	p.live = slices.Delete(p.live, i, i+1)
}

func (p *program) releaseHolds() {
	for _, hold := range p.holds {
		hold.Release()
	}
	p.holds = nil
	alloc.ReapNow(p.Allocator)
	p.after()
}

func (p *program) phase() {
	pool, stream := p.random.IntN(len(p.pools)), p.random.IntN(len(p.streams))
	switch p.random.IntN(6) {
	case 0: // one heap climbs and comes down, and now and then its stream goes
		if stream > 0 {
			p.do(p.streams[stream].Close())
			p.streams[stream] = p.stream()
		}
		var own []alloc.Block
		for range 4 + p.random.IntN(20) {
			own = append(own, p.take(pool, stream, p.size()))
		}
		for _, b := range own {
			p.do(p.Free(b))
		}
		if stream > 0 && p.random.IntN(2) == 0 {
			p.do(p.streams[stream].Close())
			p.streams[stream] = p.stream()
		}
	case 1: // one heap climbs while blocks of any are freed
		for range 20 {
			if p.live = append(p.live, p.take(pool, stream, p.size())); p.random.IntN(6) == 0 {
				p.freeOne()
			}
		}
	case 2: // the heaps take turns at the peak
		size := p.size() + 40*MiB
		for i := range 100 {
			p.do(p.Free(p.take(i%len(p.pools), i%len(p.streams), size)))
		}
	case 3:
		for range len(p.live) / 2 {
			p.freeOne()
		}
	default:
		p.releaseHolds()
	}
}

func (p *program) allStats() []alloc.Stats {
	return []alloc.Stats{p.Stats(), p.pools[0].Stats(), p.pools[1].Stats()}
}

// Reading the statistics brings the peaks up to date. So one copy of the program is read after
// each call, for the values, and the other only now and then, for the peaks.
func TestPeaksAreExactHoweverTheyAreKept(t *testing.T) {
	for seed := range uint64(6) {
		watched, left := newProgram(t, seed), newProgram(t, seed)
		var highest [3][27]int64
		watched.after = func() {
			for i, stats := range watched.allStats() {
				for j, g := range gauges(&stats) {
					highest[i][j] = max(highest[i][j], g.Current)
				}
			}
		}
		left.after = func() {}
		for round := range 12 {
			for range 4 {
				watched.phase()
				left.phase()
			}
			for i, stats := range left.allStats() {
				for j, g := range gauges(&stats) {
					// Fragments can peak inside a call, between two frees that it completes.
					if fragments := j/3 == 2 || j/3 == 7; g.Peak < highest[i][j] || g.Peak > highest[i][j] && !fragments {
						t.Fatalf("seed %d, round %d, account %d: gauge %d is %+v, and its highest value was %d", seed, round, i, j, g, highest[i][j])
					}
				}
			}
			require.NoError(t, audit(left.Allocator))
			if round%3 != 1 {
				watched.ResetPeakStats()
				left.ResetPeakStats()
				highest = [3][27]int64{}
				watched.after()
			}
		}
		watched.releaseHolds()
		left.releaseHolds()
	}
}

func TestPeaksOfGoroutinesThatGoRoundStreams(t *testing.T) {
	const goroutines, pairs = 4, 4000
	r := newRig(t, torch)
	var all sync.WaitGroup
	for range goroutines {
		streams := []*alloc.Stream{r.stream(), r.stream(), r.stream()}
		all.Go(func() {
			for i := range pairs {
				pair(t, r.Allocator, 4*KiB, streams[i%len(streams)])
			}
		})
	}
	all.Wait()
	got := r.Stats().Allocation.All
	assert.Equal(t, alloc.Stat[int64]{Peak: min(max(got.Peak, 1), goroutines), Allocated: goroutines * pairs, Freed: goroutines * pairs}, got)
}

func TestAFreeThatJoinsTwoFragmentsCountsAsOneLess(t *testing.T) {
	r := newRig(t)
	left, middle, right := r.alloc(KiB), r.alloc(KiB), r.alloc(KiB)
	r.alloc(KiB)
	r.free(left, right, middle)
	assert.Equal(t, alloc.Stat[int64]{Current: 2, Peak: 3, Allocated: 3, Freed: 1}, r.Stats().InactiveSplit.All)
}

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

func TestPeaksOutliveTheHeapThatSetThem(t *testing.T) {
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
			assert.EqualValues(t, 20, p.Stats().Allocation.All.Peak)
			assert.EqualValues(t, 21, r.Stats().Allocation.All.Peak)

			r.ResetPeakStats()
			r.climb(r.DefaultPool(), nil, 10)
			assert.EqualValues(t, 11, r.Stats().Allocation.All.Peak)
		})
	}
}

// pendMany frees n blocks, one at a time, under a hold that it returns.
func (r *rig) pendMany(n int, size device.Size, s *alloc.Stream) *alloc.Hold {
	hold := alloc.NewHold("a test", nil)
	for range n {
		b, err := r.Alloc(size, s)
		require.NoError(r.t, err)
		require.NoError(r.t, r.Hold(b, hold))
		require.NoError(r.t, r.Free(b))
	}
	return hold
}

func TestAFreeThatCompletesIsNotAllocatedAgainMeanwhile(t *testing.T) {
	r := newRig(t)
	streams := []*alloc.Stream{r.stream(), r.stream()}
	for range 10 {
		hold := r.pendMany(2000, 512, nil)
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
		hold.Release()
		alloc.ReapNow(r.Allocator)
		stop.Store(true)
		other.Wait()
	}
	assert.EqualValues(t, 1, r.Stats().Allocation.All.Peak)
}

// Frees that complete together split the segment more and more, and then leave it whole.
func TestPeaksAreTakenAtTheEndOfACall(t *testing.T) {
	run := func(central bool) int64 {
		r := newRig(t, torch)
		p, hold := r.namedPool("a"), alloc.NewHold("a test", nil)
		blocks := make([]alloc.Block, 8)
		for i := range blocks {
			var err error
			blocks[i], err = p.Alloc(KiB, nil)
			require.NoError(t, err)
			require.NoError(t, r.Hold(blocks[i], hold))
		}
		for _, i := range []int{0, 2, 4, 6, 1, 3, 5, 7} {
			r.free(blocks[i])
		}
		if central {
			r.takeTurns([]*alloc.Stream{r.stream(), r.stream()})
		}
		hold.Release()
		alloc.ReapNow(r.Allocator)
		return p.Stats().InactiveSplit.All.Peak
	}
	assert.EqualValues(t, 1, run(false))
	assert.EqualValues(t, 1, run(true))
}

// takeTurns goes around the streams with one block for long enough that the peaks are then kept centrally.
func (r *rig) takeTurns(streams []*alloc.Stream) {
	for i := range 100 {
		pair(r.t, r.Allocator, KiB, streams[i%len(streams)])
	}
}
