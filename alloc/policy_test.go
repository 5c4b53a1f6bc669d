package alloc_test

import (
	"log/slog"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
)

// step allocates size bytes and expects them at a place, or frees the block of an earlier step.
type step struct {
	size  device.Size
	place string
}

func free(index int) step { return step{size: device.Size(index)} }

func TestPlacementInWholeSegments(t *testing.T) {
	for _, c := range []struct {
		name     string
		policy   alloc.Policy
		steps    []step
		reserved device.Size
	}{
		{"sizes round up to 512", alloc.Torch, []step{{1, "1+0 B"}, {513, "1+512 B"}, {512, "1+1.50 KiB"}}, 2 * MiB},
		{"1 MiB is small, and a byte more is large", alloc.Torch, []step{{MiB, "1+0 B"}, {MiB + 1, "2+0 B"}, {MiB, "1+1 MiB"}, {MiB, "3+0 B"}}, 24 * MiB},
		{"under 10 MiB shares 20 MiB", alloc.Torch, []step{{10*MiB - 512, "1+0 B"}, {4 * MiB, "1+10.00 MiB"}}, 20 * MiB},
		{"from 10 MiB a segment is the size in 2 MiB units", alloc.Torch, []step{{10 * MiB, "1+0 B"}, {10*MiB + 1, "2+0 B"}}, 22 * MiB},
		{"a surplus of 1 MiB stays in a large block", alloc.Torch, []step{{9 * MiB, "1+0 B"}, {10 * MiB, "1+9 MiB"}, free(0), {10 * MiB, "2+0 B"}}, 30 * MiB},
		{"best fit beats first fit", alloc.Torch, []step{{4 * KiB, "1+0 B"}, {KiB, "1+4 KiB"}, {2 * KiB, "1+5 KiB"}, {KiB, "1+7 KiB"}, free(0), free(2), {2 * KiB, "1+5 KiB"}}, 2 * MiB},
		{"among equal holes the lowest wins", alloc.Torch, []step{{KiB, "1+0 B"}, {KiB, "1+1 KiB"}, {KiB, "1+2 KiB"}, {KiB, "1+3 KiB"}, free(2), free(0), {KiB, "1+0 B"}}, 2 * MiB},
		{"among equal segments the newer wins", alloc.Torch, []step{{12 * MiB, "1+0 B"}, {12 * MiB, "2+0 B"}, free(1), free(0), {12 * MiB, "2+0 B"}}, 24 * MiB},
		{"a free merges both neighbours", alloc.Torch, []step{{5 * MiB, "1+0 B"}, {5 * MiB, "1+5 MiB"}, {5 * MiB, "1+10 MiB"}, free(0), free(2), free(1), {20 * MiB, "1+0 B"}}, 20 * MiB},
		{"idle segments are kept", alloc.Torch, []step{{30 * MiB, "1+0 B"}, free(0), {40 * MiB, "2+0 B"}}, 70 * MiB},

		{"idle segments go before a new high", alloc.Lean, []step{{30 * MiB, "1+0 B"}, free(0), {40 * MiB, "2+0 B"}}, 40 * MiB},
		{"the largest go first", alloc.Lean, []step{{12 * MiB, "1+0 B"}, {30 * MiB, "2+0 B"}, {40 * MiB, "3+0 B"}, free(0), free(1), free(2), {50 * MiB, "4+0 B"}}, 62 * MiB},
		{"but for the smallest", alloc.Lean, []step{{KiB, "1+0 B"}, {40 * MiB, "2+0 B"}, free(0), free(1), {30 * MiB, "3+0 B"}, {KiB, "1+0 B"}}, 32 * MiB},
		{"unless those are needed too", alloc.Lean, []step{{MiB, "1+0 B"}, {MiB, "1+1 MiB"}, {MiB, "2+0 B"}, free(0), free(1), free(2), {12 * MiB, "3+0 B"}}, 12 * MiB},
		{"the oldest segment that fits wins", alloc.Lean, []step{{44 * MiB, "1+0 B"}, {40 * MiB, "2+0 B"}, free(0), free(1), {40 * MiB, "1+0 B"}}, 84 * MiB},
		{"none go below the old high", alloc.Lean, []step{{100 * MiB, "1+0 B"}, free(0), {20 * MiB, "2+0 B"}, free(2), {30 * MiB, "3+0 B"}}, 50 * MiB},
		{"a block may pin an eighth more than itself", alloc.Lean, []step{{90 * MiB, "1+0 B"}, free(0), {80 * MiB, "1+0 B"}}, 90 * MiB},
		{"and no more", alloc.Lean, []step{{94 * MiB, "1+0 B"}, free(0), {80 * MiB, "2+0 B"}}, 80 * MiB},
		{"every surplus is split off", alloc.Lean, []step{{17 * MiB, "1+0 B"}, free(0), {16 * MiB, "1+0 B"}, {MiB + 512, "1+16 MiB"}}, 18 * MiB},
		{"a shared segment holds a whole number of blocks", alloc.Lean, []step{{7 * MiB, "1+0 B"}, {7 * MiB, "1+7 MiB"}}, 14 * MiB},

		{"a block may pin a sixteenth more than itself", alloc.Tight, []step{{84 * MiB, "1+0 B"}, free(0), {80 * MiB, "1+0 B"}}, 84 * MiB},
		{"and no more", alloc.Tight, []step{{88 * MiB, "1+0 B"}, free(0), {80 * MiB, "2+0 B"}}, 80 * MiB},
		{"any idle memory is worth a reclaim", alloc.Tight, []step{{1000 * MiB, "1+0 B"}, {12 * MiB, "2+0 B"}, free(1), {14 * MiB, "3+0 B"}}, 1014 * MiB},
		{"rounding is not wasted on each block", alloc.Tight, []step{{4096 * MiB, "1+0 B"}, {5 * MiB, "2+0 B"}, {5 * MiB, "2+5 MiB"}}, 4106 * MiB},
	} {
		t.Run(c.policy.String()+"/"+c.name, func(t *testing.T) {
			r := newRig(t, alloc.WithPolicy(c.policy), noPages)
			blocks := make([]alloc.Block, len(c.steps))
			for i, s := range c.steps {
				if s.place == "" {
					r.free(blocks[s.size])
					continue
				}
				blocks[i] = r.alloc(s.size)
				assert.Equal(t, s.place, r.place(blocks[i]), "step %d", i)
			}
			assert.Equal(t, c.reserved, r.reserved())
		})
	}
}

func TestOnlyTorchChargesASurplusToTheBlock(t *testing.T) {
	for policy, want := range map[alloc.Policy]device.Size{alloc.Torch: 12 * MiB, alloc.Lean: 11 * MiB} {
		r := newRig(t, alloc.WithPolicy(policy))
		r.alloc(11 * MiB)
		assert.Equal(t, want, r.Stats().AllocatedBytes.Large.Current)
	}
}

func TestBestFitAmongVeryLargeBlocks(t *testing.T) {
	r := newRigOf(t, 64*device.TiB, torch)
	blocks := []alloc.Block{r.alloc(3 * device.TiB), r.alloc(device.TiB), r.alloc(2 * device.TiB)}
	r.free(blocks...)
	assert.Equal(t, blocks[2].Ptr(), r.alloc(device.TiB+1).Ptr())
}

// Blocks of random sizes and lifetimes never leave the same holes, so these loops need more than the default leeway.
func TestALoopOfFixedShapesStopsCallingTheDriverIfTheLeewayAllows(t *testing.T) {
	for seed := range uint64(6) {
		r := newRig(t, alloc.WithLeeway(1), alloc.WithPages(seed%2 == 0))
		iteration := func() {
			random := rand.New(rand.NewPCG(seed, 0))
			var live []alloc.Block
			for range 300 {
				if i := random.IntN(2*len(live) + 10); i < len(live) {
					require.NoError(t, r.Free(live[i]))
					live = append(live[:i], live[i+1:]...)
					continue
				}
				b, err := r.Alloc(randomSize(random), nil)
				require.NoError(t, err)
				live = append(live, b)
			}
			for _, b := range live {
				require.NoError(t, r.Free(b))
			}
			require.NoError(t, audit(r.Allocator))
		}
		for range 300 {
			iteration()
		}
		calls := 0
		r.dev.Intercept(func(sim.Call) error { calls++; return nil })
		iteration()
		assert.Zero(t, calls, "seed %d", seed)
	}
}

func TestLeanTakesMemoryFromOtherStreams(t *testing.T) {
	r := newRig(t)
	r.free(r.allocOn(40*MiB, r.stream()))
	r.alloc(20 * MiB)
	stats := r.Stats()
	assert.Equal(t, 20*MiB, stats.ReservedBytes.All.Current)
	assert.EqualValues(t, 1, stats.Reclaims)
}

func TestASegmentChangesStreamsOnceTheFirstIsDoneWithIt(t *testing.T) {
	for _, policy := range []alloc.Policy{alloc.Lean, alloc.Tight} {
		// A miss waits for another stream only while memory is scarce. The limit still has room for a second segment.
		r := newRig(t, alloc.WithPolicy(policy), alloc.WithPatience(time.Minute), alloc.WithLimit(80*MiB))
		side := r.stream()
		release, done := r.hold(side), false
		old := r.allocOn(40*MiB, side)
		r.free(old)
		r.onCall(sim.OpQuery, 10, func() error { release(); done = true; return nil })
		assert.Equal(t, old.Ptr(), r.alloc(40*MiB).Ptr())
		assert.True(t, done)
		assert.Equal(t, alloc.Counters{DeviceAllocs: 1, Handovers: 1}, r.Stats().Counters)
		assert.Zero(t, r.Snapshot().Segments[0].Stream)
		assert.NoError(t, side.Close())
	}
}

func TestASegmentStaysInItsPool(t *testing.T) {
	r := newRig(t)
	p, err := r.NewPool("other")
	require.NoError(t, err)
	b, err := p.Alloc(40*MiB, r.stream())
	require.NoError(t, err)
	r.free(b)
	assert.Equal(t, "2+0 B", r.place(r.alloc(40*MiB)))
	assert.Equal(t, 40*MiB, r.Stats().ReservedBytes.All.Peak)
}

func TestLeewayHeedsEveryLimit(t *testing.T) {
	laps := func(r *rig) error {
		for range 40 {
			random := rand.New(rand.NewPCG(17, 0))
			var live []alloc.Block
			for range 60 {
				if i := random.IntN(2*len(live) + 3); i < len(live) {
					require.NoError(t, r.Free(live[i]))
					live = append(live[:i], live[i+1:]...)
					continue
				}
				b, err := r.Alloc(device.Size(10+random.IntN(200))*2*MiB, nil)
				if err != nil {
					return err
				}
				live = append(live, b)
			}
			r.free(live...)
		}
		return nil
	}
	r := newRig(t)
	require.NoError(t, laps(r))
	limit := (r.Stats().AllocatedBytes.All.Peak * 6 / 5).RoundUp(2 * MiB)
	assert.NoError(t, laps(newRig(t, alloc.WithLimit(limit))), "the allocator's limit")

	r = newRig(t)
	require.NoError(t, r.DefaultPool().SetLimit(limit))
	assert.NoError(t, laps(r), "the pool's limit")

	r = newRig(t)
	taken, err := r.dev.Map(r.dev.Info().Capacity - limit)
	require.NoError(t, err)
	assert.NoError(t, laps(r), "what other processes leave")
	require.NoError(t, r.dev.Unmap(taken))
}

func TestLeanGrowsRatherThanWaitForABusyStream(t *testing.T) {
	r := newRig(t, alloc.WithPatience(time.Millisecond))
	side := r.stream()
	release := r.hold(side)
	old := r.allocOn(40*MiB, side)
	r.free(old)
	r.alloc(40 * MiB)
	assert.True(t, r.dev.Mapped(old.Ptr(), old.Size()), "the stream may still touch it")

	release()
	r.alloc(40 * MiB)
	assert.Equal(t, 80*MiB, r.Stats().ReservedBytes.All.Peak)
}

func TestAStreamThatIsKnownToBeBusyIsHardlyPolled(t *testing.T) {
	r := newRig(t, alloc.WithPatience(200*time.Millisecond))
	side := r.stream()
	r.hold(side)
	r.free(r.allocOn(40*MiB, side))
	r.alloc(40 * MiB)

	polls := 0
	r.dev.Intercept(func(c sim.Call) error {
		if c.Op == sim.OpQuery {
			polls++
		}
		return nil
	})
	r.alloc(40 * MiB)
	assert.LessOrEqual(t, polls, 3, "a look for a hand-over, and two for a release")
}

func TestLeanGrowsOnceAWaitForABusyStreamRunsOut(t *testing.T) {
	var log nosyLog
	r := newRig(t, alloc.WithPatience(time.Millisecond), alloc.WithLimit(80*MiB), log.option(slog.LevelInfo))
	side := r.stream()
	r.hold(side)
	old := r.allocOn(40*MiB, side)
	r.free(old)
	r.alloc(40 * MiB)
	log.want(t, `level=INFO msg="stopped waiting to save memory"`)
	assert.True(t, r.isMapped(old), "the stream may still touch it")
}

func TestAHungStreamDelaysOnlyAFewMisses(t *testing.T) {
	const misses = 40
	var log nosyLog
	r := newRig(t, alloc.WithPolicy(alloc.Tight), alloc.WithPatience(50*time.Millisecond), alloc.WithLimit(2000*MiB), log.option(slog.LevelInfo))
	r.alloc(1000 * MiB) // A miss waits for another stream only while memory is scarce.
	hung, healthy := r.stream(), r.stream()
	r.hold(hung)
	r.free(r.allocOn(100*MiB, hung))
	for range misses {
		r.free(r.allocOn(2*MiB, healthy))
		r.alloc(20 * MiB) // It releases the healthy stream's segment, and that wait's success must not end the backoff.
	}
	// Each wait that runs out is logged. The pauses between them double, so even a slow machine sees few.
	assert.NotEmpty(t, log.lines)
	assert.Less(t, len(log.lines), misses/4)
}

func TestParsePolicy(t *testing.T) {
	p, err := alloc.ParsePolicy("torch")
	require.NoError(t, err)
	assert.Equal(t, alloc.Torch, p)
	_, err = alloc.ParsePolicy("greedy")
	assert.ErrorContains(t, err, `no policy "greedy"`)
}
