package alloc_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// retake allocates a block that has been freed again.
func (r *rig) retake(p *alloc.Pool, old alloc.Block, s *alloc.Stream) alloc.Block {
	r.t.Helper()
	b, err := p.AllocAt(old.Ptr(), old.Size(), s)
	require.NoError(r.t, err)
	require.NoError(r.t, audit(r.Allocator))
	require.Equal(r.t, old.Ptr(), b.Ptr())
	require.Equal(r.t, old.Size(), b.Size())
	return b
}

// freeUnder frees a block that work on a new stream uses until release is called.
func (r *rig) freeUnder(b alloc.Block) (release func()) {
	side := r.stream()
	release = r.hold(side)
	require.NoError(r.t, r.RecordStream(b, side))
	r.free(b)
	return release
}

// afterQueries calls f when the allocator has asked the device so many times whether work has ended.
func (r *rig) afterQueries(n int, f func()) {
	r.onCall(sim.OpQuery, n, func() error { f(); return nil })
}

func TestFreedBlocksCanBeTakenAgainInAnyOrder(t *testing.T) {
	kinds := map[string]alloc.PoolOption{"plain": nil, "no split": alloc.NoSplit(), "lockstep": alloc.Lockstep()}
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		for name, kind := range kinds {
			for seed := range uint64(3) {
				t.Run(fmt.Sprint(name, seed), func(t *testing.T) {
					r, random := newRig(t, policy, noPages), rand.New(rand.NewPCG(seed, 2))
					p := r.mustPool("p", kind)
					blocks := make([]alloc.Block, 40)
					for i := range blocks {
						blocks[i] = r.mustAllocIn(p, randomSize(random), nil)
					}
					before, stats := r.Segments(), r.Stats()
					for range 5 {
						some := random.Perm(len(blocks))[:1+random.IntN(len(blocks))]
						for _, i := range some {
							r.free(blocks[i])
						}
						random.Shuffle(len(some), func(i, j int) { some[i], some[j] = some[j], some[i] })
						for _, i := range some {
							blocks[i] = r.retake(p, blocks[i], nil)
						}
						require.Equal(t, before, r.Segments())
						require.Equal(t, stats.DeviceAllocs, r.Stats().DeviceAllocs)
					}
				})
			}
		}
	})
}

func TestAllocAtRefusesWhatIsNotFree(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRig(t, policy)
		p, unsplit := r.mustPool("p"), r.mustPool("unsplit", alloc.NoSplit())
		gap, live, large := r.mustAllocIn(p, KiB, nil), r.mustAllocIn(p, KiB, nil), r.mustAllocIn(p, whole, nil)
		alone, pinned := r.mustAllocIn(unsplit, KiB, nil), r.mustAllocIn(r.HostPool(), KiB, nil)
		r.free(gap, large, alone, pinned)
		r.freeUnder(r.mustAllocIn(p, KiB, nil)) // No refusal may wait for this.
		before := r.Stats()
		for name, c := range map[string]struct {
			pool   *alloc.Pool
			at     device.Ptr
			size   device.Size
			stream *alloc.Stream
		}{
			"no address":               {p, 0, KiB, nil},
			"not aligned":              {p, gap.Ptr() + 256, 1, nil},
			"in no segment":            {p, math.MaxUint64 &^ 511, KiB, nil},
			"no bytes":                 {p, gap.Ptr(), 0, nil},
			"negative":                 {p, gap.Ptr(), -1, nil},
			"absurd":                   {p, gap.Ptr(), math.MaxInt64, nil},
			"live":                     {p, live.Ptr(), KiB, nil},
			"runs into a live block":   {p, gap.Ptr(), KiB + 1, nil},
			"runs off the segment":     {p, large.Ptr() + 512, whole, nil},
			"small among large":        {p, large.Ptr(), KiB, nil},
			"another stream":           {p, gap.Ptr(), KiB, r.stream()},
			"another pool":             {r.DefaultPool(), gap.Ptr(), KiB, nil},
			"inside an unsplit":        {unsplit, alone.Ptr() + 512, KiB, nil},
			"pinned host memory":       {r.HostPool(), pinned.Ptr(), KiB, nil},
			"live, and then a pending": {p, live.Ptr(), 2 * KiB, nil},
		} {
			_, err := c.pool.AllocAt(c.at, c.size, c.stream)
			assert.ErrorIs(t, err, alloc.ErrInvalid, name)
		}
		assert.Equal(t, before, r.Stats())
	})
}

func TestAllocAtRefusesPagesAndPoolsThatTakeNoRequests(t *testing.T) {
	r := newRig(t)
	r.free(r.alloc(whole))
	paged := r.alloc(4 * whole)
	_, err := r.SegmentOf(paged)
	require.ErrorIs(t, err, alloc.ErrSpans)
	r.free(paged)
	_, err = r.DefaultPool().AllocAt(paged.Ptr(), paged.Size(), nil)
	assert.ErrorIs(t, err, alloc.ErrInvalid)

	p := r.mustPool("p")
	b, neighbour := r.mustAllocIn(p, KiB, nil), r.mustAllocIn(p, KiB, nil)
	r.free(b)
	require.NoError(t, p.Pause(t.Context(), alloc.DiscardContents))
	_, err = p.AllocAt(b.Ptr(), KiB, nil)
	assert.ErrorIs(t, err, alloc.ErrPaused)
	require.NoError(t, p.Resume(t.Context()))
	r.free(r.retake(p, b, nil))
	require.NoError(t, p.Close())
	_, err = p.AllocAt(b.Ptr(), KiB, nil)
	assert.ErrorIs(t, err, alloc.ErrClosed)
	r.free(neighbour)
}

func TestAllocAtWaitsOnlyForTheFreesInItsWay(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRig(t, policy)
		b, other := r.alloc(KiB), r.alloc(KiB)
		r.freeUnder(other)
		r.afterQueries(10, r.freeUnder(b))
		r.retake(r.DefaultPool(), b, nil)
		assert.EqualValues(t, 2, r.Stats().Active.All.Current)
	})
}

func TestAllocAtNamesTheStreamThatKeepsItWaiting(t *testing.T) {
	r := newRig(t, shortWaits)
	b := r.alloc(KiB)
	release := r.freeUnder(b)
	_, err := r.DefaultPool().AllocAt(b.Ptr(), KiB, nil)
	var busy *alloc.BusyError
	require.ErrorAs(t, err, &busy)
	assert.Len(t, busy.Streams, 1)
	release()
	r.retake(r.DefaultPool(), b, nil)
}

func TestAllocAtDoesNotWaitForABlockThatAGraphHolds(t *testing.T) {
	r := newRig(t)
	b, other, s := r.alloc(KiB), r.alloc(KiB), r.stream()
	g := r.mustCapture(s, nil, func(*alloc.Graph) { require.NoError(t, s.Fill(b, 1)) })
	r.free(b)
	r.freeUnder(other)
	_, err := r.DefaultPool().AllocAt(b.Ptr(), KiB, nil)
	assert.ErrorIs(t, err, alloc.ErrInvalid)
	require.NoError(t, g.Close())
	r.retake(r.DefaultPool(), b, nil)
}

// Whichever work ends first, a rank must be left with the same free blocks.
func TestAllocAtKeepsALockstepPoolInStep(t *testing.T) {
	r := newRig(t)
	p := r.mustPool("p", alloc.Lockstep())
	b, other := r.mustAllocIn(p, KiB, nil), r.mustAllocIn(p, KiB, nil)
	r.freeUnder(b)()
	r.afterQueries(10, r.freeUnder(other))
	r.retake(p, b, nil)
	assert.Equal(t, other.Ptr(), r.mustAllocIn(p, KiB, nil).Ptr())
}

func TestAllocAtInDebugMode(t *testing.T) {
	r := newHostRig(t, alloc.WithConf("debug:True,patience_ms:0"))
	b, side := r.alloc(KiB), r.stream()
	release := r.stallStream(side)
	require.NoError(t, r.RecordStream(b, side))
	r.free(b)
	// The block reaches the quarantine only after AllocAt has begun to wait, which is when it completes this other free.
	finished, done := r.alloc(KiB), r.stream()
	require.NoError(t, r.RecordStream(finished, done))
	r.free(finished)
	require.NoError(t, done.Synchronize(t.Context()))
	r.Subscribe(func(trace.Event) { release() }, trace.FreeCompleted)
	b = r.retake(r.DefaultPool(), b, nil)

	require.NoError(t, r.DefaultStream().Raw().Fill(b.Ptr(), 1, KiB+1))
	assert.ErrorIs(t, r.Check(), alloc.ErrCorrupt, "the block has a guard")
	_ = r.Free(b) // It finds the overrun again, unless the stream is behind.
	_ = r.Check()
}

func TestTheOutputOfAGraphIsTakenAgainWithItsContents(t *testing.T) {
	for _, conf := range []string{"policy:lean", "policy:tight", "policy:torch", "debug:True"} {
		t.Run(conf, func(t *testing.T) {
			r := newHostRig(t, alloc.WithConf(conf))
			p, s := r.mustPool("p", alloc.OpenDuringGraphs()), r.stream()
			var output alloc.Block
			g := r.mustCapture(s, p, func(*alloc.Graph) { output = r.useScratch(3*MiB, s) })
			require.NoError(t, g.Launch(s))
			assert.True(t, r.holdsOnly(s, r.retake(p, output, s), 1))
		})
	}
}

func TestOnlyAnOpenPoolTakesOrdinaryRequestsWhileItHasGraphs(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRig(t, policy)
		open, shut, s := r.mustPool("open", alloc.OpenDuringGraphs()), r.mustPool("shut"), r.stream()
		var scratch alloc.Block
		record := func(*alloc.Graph) { scratch = r.useScratch(8*whole, s) }
		r.mustCapture(s, shut, record)
		_, err := shut.AllocAt(scratch.Ptr(), scratch.Size(), s)
		assert.ErrorContains(t, err, "serves only captures")

		g := r.mustCapture(s, open, record)
		b := r.mustAllocIn(open, 2*MiB, s)
		assert.Equal(t, scratch.Ptr(), b.Ptr(), "to refuse the segment would save nothing")
		b, err = r.Resize(b, 10*whole)
		require.NoError(t, err)
		r.free(b)
		require.NoError(t, open.EmptyCache())
		assert.True(t, r.isMapped(scratch))
		assert.False(t, slices.ContainsFunc(r.Segments(), func(seg snapshot.Segment) bool { return seg.Expandable }))

		require.NoError(t, open.Close())
		_, err = open.Alloc(1, s)
		assert.ErrorIs(t, err, alloc.ErrClosed)
		require.NoError(t, g.Close())
		assert.Zero(t, open.Stats().ReservedBytes.All.Current)
	})
}
