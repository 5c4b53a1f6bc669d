package alloc_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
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
	pins    []*alloc.Pin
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
		pin := alloc.NewPin("a test", nil)
		require.NoError(p.t, p.Pin(p.live[i], pin))
		p.pins = append(p.pins, pin)
		p.t.Cleanup(pin.Release) // or a test that has failed would wait for it
	}
	p.do(p.Free(p.live[i]))
	p.live = slices.Delete(p.live, i, i+1)
}

func (p *program) unpin() {
	for _, pin := range p.pins {
		pin.Release()
	}
	p.pins = nil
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
		p.unpin()
	}
}

func (p *program) allStats() []alloc.Stats {
	return []alloc.Stats{p.Stats(), p.pools[0].Stats(), p.pools[1].Stats()}
}

// Reading the statistics settles them. So one copy of the program is read after
// each call, for the values, and the other only now and then, for the peaks.
func TestPeaksAreExactHoweverTheyAreKept(t *testing.T) {
	ways := map[string]int{}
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
		left.after = func() { ways[alloc.PeakKeeping(left.Allocator)]++ }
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
		watched.unpin()
		left.unpin()
	}
	for _, way := range []string{"shares", "lead", "joint"} {
		assert.Greater(t, ways[way], 500, "calls under %s", way)
	}
}

func TestAResetEndsALead(t *testing.T) {
	r := newRig(t)
	var blocks []alloc.Block
	for range 8 {
		b, err := r.Alloc(KiB, nil)
		require.NoError(t, err)
		blocks = append(blocks, b)
	}
	for _, b := range blocks[1:] {
		require.NoError(t, r.Free(b))
	}
	require.Equal(t, "lead", alloc.PeakKeeping(r.Allocator))
	r.ResetPeakStats()
	pair(t, r.Allocator, KiB, nil)
	assert.EqualValues(t, 2, r.Stats().Allocation.All.Peak)
}

// With a block on each stream at once, there is a share for each.
func TestStreamsThatStopTakingTurnsGetTheirSharesBack(t *testing.T) {
	r := newRig(t, torch)
	streams := make([]*alloc.Stream, 16)
	for i := range streams {
		streams[i] = r.stream()
	}
	for i := 0; alloc.PeakKeeping(r.Allocator) != "joint"; i++ {
		require.Less(t, i, 200)
		pair(t, r.Allocator, 4*KiB, streams[i%len(streams)])
	}
	blocks := make([]alloc.Block, len(streams))
	for i, s := range streams {
		blocks[i] = r.allocOn(4*KiB, s)
	}
	r.free(blocks...)
	for i := range 2000 {
		pair(t, r.Allocator, 4*KiB, streams[i%len(streams)])
		if i > 1000 {
			require.Equal(t, "shares", alloc.PeakKeeping(r.Allocator))
		}
	}
	assert.EqualValues(t, len(streams), r.Stats().Allocation.All.Peak)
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

func TestLeanSettlesWhereStreamsTakeTurns(t *testing.T) {
	for _, size := range []device.Size{4 * KiB, 4 * MiB, 100 * MiB} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			r := newRig(t)
			streams := make([]*alloc.Stream, 16)
			for i := range streams {
				streams[i] = r.stream()
			}
			laps := func(n int) alloc.Counters {
				for i := range n * len(streams) {
					pair(t, r.Allocator, size, streams[i%len(streams)])
				}
				return r.Stats().Counters
			}
			warm := laps(200)
			assert.Equal(t, warm, laps(10), "no segment is mapped or handed over")
			assert.EqualValues(t, len(streams), warm.DeviceAllocs)
		})
	}
}

func TestAFreeThatJoinsTwoFragmentsCountsAsOneLess(t *testing.T) {
	r := newRig(t)
	left, middle, right := r.alloc(KiB), r.alloc(KiB), r.alloc(KiB)
	r.alloc(KiB)
	r.free(left, right, middle)
	assert.Equal(t, alloc.Stat[int64]{Current: 2, Peak: 3, Allocated: 3, Freed: 1}, r.Stats().InactiveSplit.All)
}
