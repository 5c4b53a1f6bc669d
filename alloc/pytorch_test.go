package alloc_test

import (
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// Each test here has the sizes and the expected values of the PyTorch test that it is named after.

func TestPyTorchAllocatorSettingsRounding(t *testing.T) {
	r := newRig(t, torch)
	const list = "garbage_collection_threshold:0.5,roundup_power2_divisions:[64:8,128:2,256:2,512:2,1024:1,>:1]"
	for _, c := range []struct {
		conf         string
		size, active device.Size
	}{
		{"", 84 * MiB, 88_080_384},
		{"roundup_power2_divisions:4", 84 * MiB, 100_663_296},
		{"garbage_collection_threshold:0.5,max_split_size_mb:40", 84 * MiB, 88_080_384},
		{list, 84 * MiB, 92_274_688},
		{list, 400 * MiB, 512 * MiB},
	} {
		require.NoError(t, r.Configure(c.conf))
		before := r.Stats()
		r.alloc(c.size)
		after := r.Stats()
		assert.Equal(t, c.active, after.ActiveBytes.All.Current-before.ActiveBytes.All.Current, c.conf)
		assert.Equal(t, c.size, after.RequestedBytes.All.Current-before.RequestedBytes.All.Current, c.conf)
	}
}

func TestPyTorchAllocatorSettingsRejects(t *testing.T) {
	r := newRig(t, torch)
	for _, text := range []string{
		"foo:1,bar:2", "garbage_collection_threshold:1.2", "max_split_size_mb:2",
		"per_process_memory_fraction:-0.1", "per_process_memory_fraction:1.1",
	} {
		assert.ErrorIs(t, r.Configure(text), alloc.ErrInvalid, text)
	}
	for _, fraction := range []string{"0", "0.5", "1"} {
		assert.NoError(t, r.Configure("per_process_memory_fraction:"+fraction))
	}
}

func TestPyTorchGraphMemoryStatsAndUseResultAfterDestroyGraph(t *testing.T) {
	for _, c := range []struct {
		size           device.Size
		segments       int64
		reserved, left device.Size
	}{
		{512, 1, 2 * MiB, 2 * MiB},
		{MiB, 2, 4 * MiB, 2 * MiB},
		{MiB + 512, 1, 20 * MiB, 20 * MiB},
		{10*MiB - 512, 2, 40 * MiB, 20 * MiB},
		{10*MiB + 512, 3, 36 * MiB, 12 * MiB},
	} {
		t.Run(fmt.Sprint(int64(c.size)), func(t *testing.T) {
			r := newRig(t, torch)
			s := r.stream()
			var result alloc.Block
			g, err := r.Capture(s, nil, func(*alloc.Graph) error {
				result = r.allocOn(c.size, s)
				for range 5 { // b = b.clone() + 1
					clone := r.allocOn(c.size, s)
					sum := r.allocOn(c.size, s)
					r.free(clone, result)
					result = sum
				}
				return s.Fill(result, 6)
			})
			require.NoError(t, err)
			require.NoError(t, r.EmptyCache())
			stats := r.Stats()
			assert.Equal(t, c.segments, stats.Segment.All.Current)
			assert.Equal(t, c.reserved, stats.ReservedBytes.All.Current)
			assert.EqualValues(t, 1, stats.Active.All.Current)

			require.NoError(t, g.Launch(s))
			require.NoError(t, g.Close())
			require.NoError(t, r.EmptyCache())
			assert.Equal(t, c.left, r.reserved())
			assert.NoError(t, s.Fill(result, 0))
		})
	}
}

func TestPyTorchMemPoolLimitedMemoryWithAllocator(t *testing.T) {
	r := newRig(t, torch, alloc.WithLimit(80*MiB))
	a, b := r.namedPool("a"), r.namedPool("b", alloc.Lent())
	inA, inB := r.allocFrom(a, 40*MiB), r.allocFrom(b, 40*MiB)
	r.cannotAlloc(r.DefaultPool(), 40*MiB)
	r.free(inA, inB)
	borrowed := r.alloc(30 * MiB)
	assert.Equal(t, inB.Ptr(), borrowed.Ptr())
	r.cannotAlloc(r.DefaultPool(), 30*MiB)
	r.free(borrowed)
	assert.Equal(t, inB.Ptr(), r.allocFrom(b, 20*MiB).Ptr())
}

func TestPyTorchMemPoolNoSplit(t *testing.T) {
	r := newRig(t, torch)
	for _, p := range []*alloc.Pool{r.namedPool("split"), r.namedPool("whole", alloc.NoSplit())} {
		r.allocFrom(p, 4*MiB)
		r.allocFrom(p, 4*MiB)
	}
	blocks := map[string][]int{}
	for _, seg := range r.Snapshot().Segments {
		assert.Equal(t, 20*MiB, seg.Size)
		blocks[seg.Pool] = append(blocks[seg.Pool], len(seg.Blocks))
	}
	assert.Equal(t, map[string][]int{"split": {3}, "whole": {1, 1}}, blocks)
}

func TestPyTorchNestedMemPool(t *testing.T) {
	r := newRig(t, torch)
	pools := []*alloc.Pool{r.namedPool("1"), r.namedPool("2"), r.namedPool("3")}
	for _, i := range []int{0, 1, 2, 1, 0} {
		r.allocFrom(pools[i], 20*MiB)
	}
	for i, want := range []int64{2, 2, 1} {
		assert.Equal(t, want, pools[i].Stats().Segment.All.Current)
	}
}

func TestPyTorchMaxSplitExpandable(t *testing.T) {
	r := newRig(t, torch, alloc.WithLimit(120*MiB), alloc.WithConf("max_split_size_mb:40"))
	blocks := []alloc.Block{r.alloc(40 * MiB), r.alloc(40 * MiB), r.alloc(40 * MiB)}
	r.cannotAlloc(r.DefaultPool(), 40*MiB)
	r.free(blocks...)
	r.alloc(120 * MiB)
	assert.EqualValues(t, 1, r.Stats().AllocRetries, "only the failure emptied the cache")
}

func TestPyTorchGarbageCollectExpandable(t *testing.T) {
	r := newRig(t, torch, alloc.WithLimit(120*MiB), alloc.WithConf("garbage_collection_threshold:0.5"))
	r.free(r.alloc(40*MiB), r.alloc(40*MiB))
	r.alloc(80 * MiB)
	assert.Zero(t, r.Stats().AllocRetries)
}

func TestPyTorchCachingAllocatorRecordStreamOOM(t *testing.T) {
	r := newRigOf(t, 480*MiB, torch)
	side := r.stream()
	r.allocOn(160*MiB, side)
	// The side stream runs behind, until the allocator has asked often enough to be waiting for it.
	var mu sync.Mutex
	var work []func()
	queries := 0
	r.dev.Intercept(func(c sim.Call) error {
		mu.Lock()
		defer mu.Unlock()
		if c.Op == sim.OpQuery {
			if queries++; queries%6 == 0 && len(work) > 0 {
				work[0]()
				work = work[1:]
			}
		}
		return nil
	})
	for range 100 {
		b := r.alloc(160 * MiB)
		release := r.hold(side)
		mu.Lock()
		work = append(work, release)
		mu.Unlock()
		require.NoError(t, r.RecordStream(b, side))
		r.free(b)
	}
	assert.Positive(t, r.Stats().AllocRetries, "memory did run short")
}

// The rig compares the nine current values with the sums over a snapshot after each step.
func TestPyTorchMemoryStats(t *testing.T) {
	r := newRig(t, torch)
	random := rand.New(rand.NewPCG(11, 0))
	var live []alloc.Block
	for range 100 {
		if live = append(live, r.alloc(1+device.Size(random.Int64N(1<<random.IntN(26))))); random.IntN(3) == 0 {
			r.free(live[0])
			live = live[1:]
		}
	}
	before := r.Stats()
	r.free(r.alloc(0))
	assert.Equal(t, before, r.Stats())

	r.free(live[1:]...)
	require.NoError(t, r.EmptyCache())
	require.NoError(t, audit(r.Allocator))
	assert.Equal(t, before.SyncAllStreams+1, r.Stats().SyncAllStreams)

	r.ResetPeakStats()
	after := r.Stats()
	for i, g := range gauges(&after) {
		assert.Equal(t, g.Current, g.Peak, "gauge %d", i)
	}
}

func TestPyTorchMemPoolCtxMultithread(t *testing.T) {
	r := newRig(t, torch)
	pool := r.namedPool("mine")
	r.alloc(MiB)
	r.free(r.allocFrom(pool, MiB))
	var side sync.WaitGroup
	side.Go(func() { assert.NoError(t, errOf(r.Alloc(MiB, nil))) })
	side.Wait()
	assert.Len(t, r.Snapshot().Segments, 2)
	assert.EqualValues(t, 2_097_152, r.DefaultPool().Stats().ActiveBytes.All.Current)
	assert.Zero(t, pool.Stats().ActiveBytes.All.Current)
}

func TestPyTorchOutOfMemoryRetry(t *testing.T) {
	r := newRigOf(t, 1000*MiB, torch)
	first := r.alloc(510 * MiB)
	r.cannotAlloc(r.DefaultPool(), 510*MiB)
	r.free(first)
	r.alloc(510 * MiB)
}

func TestPyTorchMemorySnapshot(t *testing.T) {
	r := newRig(t, torch, alloc.WithStacks())
	r.RecordHistory(100)
	b := r.alloc(311 * 411 * 4)
	block := r.Snapshot().Segments[0].Blocks[0]
	assert.Equal(t, b.Ptr(), block.Addr)
	assert.EqualValues(t, 511_284, block.Requested)
	assert.Equal(t, snapshot.Allocated, block.State)
	assert.Contains(t, fmt.Sprint(block.Stack.Frames()), "TestPyTorchMemorySnapshot")

	r.free(b)
	require.NoError(t, r.EmptyCache())
	events := r.Snapshot().Traces[0].Events
	assert.Equal(t, trace.SegmentFree, events[len(events)-1].Action)
}
