package alloc_test

import (
	"slices"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

func tunedRig(t *testing.T, conf string) *rig { return newRig(t, torch, alloc.WithConf(conf)) }

// segmentMiBs returns the sizes of the device's segments, smallest first.
func (r *rig) segmentMiBs() (sizes []int) {
	for _, seg := range r.Snapshot().Segments {
		sizes = append(sizes, int(seg.Size/MiB))
	}
	slices.Sort(sizes)
	return sizes
}

func TestRoundupDivisions(t *testing.T) {
	for _, c := range []struct {
		divisions  string
		size, want device.Size
	}{
		{"4", 1200, 1536}, // not above 512 bytes a division
		{"4", 2049, 2560},
		{"2", 2049, 3072},
		{"4", 64 * MiB, 64 * MiB},
		{"4", 64*MiB + 1, 80 * MiB},
		{"1", 84 * MiB, 84 * MiB},
		{"[64:2]", 600 * KiB, 768 * KiB}, // the first entry serves all below it
		{"[64:2]", 130 * MiB, 130 * MiB},
		{"[16:2,64:2]", 34 * MiB, 34 * MiB}, // a bucket that is skipped
		{"[16:2,32:0,>:4]", 34 * MiB, 34 * MiB},
		{"[16:2,32:0,>:4]", 66 * MiB, 80 * MiB},
		{"[16:2,>:4]", 66 * device.GiB, 80 * device.GiB},
		{"[1:0,1048576:2]", 66 * device.GiB, 96 * device.GiB}, // the last bucket takes larger keys
		{"[>:2]", 600 * KiB, 600 * KiB},
		{"[>:2]", 34 * MiB, 48 * MiB},
	} {
		r := tunedRig(t, "roundup_power2_divisions:"+c.divisions)
		r.alloc(c.size)
		assert.Equal(t, c.want, r.Stats().AllocatedBytes.All.Current, "%v with %s", c.size, c.divisions)
	}
}

func TestLargeSegmentSize(t *testing.T) {
	r := tunedRig(t, "max_split_size_mb:12,large_segment_size_mb:12")
	r.alloc(KiB)
	r.alloc(2 * MiB)
	r.alloc(14 * MiB)
	assert.Equal(t, []int{2, 12, 14}, r.segmentMiBs())
}

func TestMaxSplitSizeAndNonSplitRounding(t *testing.T) {
	for name, c := range map[string]struct {
		conf                    string
		cached, size, allocated device.Size
		reused                  bool
	}{
		"no bound":                   {"", 100, 30, 30, true},
		"a block below it is split":  {"max_split_size_mb:40", 38, 30, 30, true},
		"one at it is kept whole":    {"max_split_size_mb:40", 40, 38, 38, false},
		"and charged whole":          {"max_split_size_mb:40", 58, 40, 58, true},
		"a surplus of a segment":     {"max_split_size_mb:40", 60, 40, 40, false},
		"a larger segment":           {"max_split_size_mb:40,large_segment_size_mb:32", 60, 40, 60, true},
		"a larger surplus":           {"max_split_size_mb:40,max_non_split_rounding_mb:64", 102, 40, 102, true},
		"the bound on that":          {"max_split_size_mb:40,max_non_split_rounding_mb:64", 104, 40, 40, false},
		"an oversize shared segment": {"max_split_size_mb:20", 4, 4, 4, false},
	} {
		r := tunedRig(t, c.conf)
		first := r.alloc(c.cached * MiB)
		r.free(first)
		assert.Equal(t, c.reused, first.Ptr() == r.alloc(c.size*MiB).Ptr(), name)
		assert.Equal(t, c.allocated*MiB, r.Stats().AllocatedBytes.All.Current, name)
	}
}

func TestOversizeSegmentsGoBeforeTheWholeCache(t *testing.T) {
	for name, c := range map[string]struct {
		size    device.Size
		left    []int
		retries int64
	}{
		"the smallest that would hold it": {24 * MiB, []int{22, 24, 70, 100}, 0},
		"one that is too roomy to reuse":  {76 * MiB, []int{22, 40, 70, 76}, 0},
		"else from the largest down":      {150 * MiB, []int{22, 40, 150}, 0},
		"and all if those are too few":    {220 * MiB, []int{220}, 1},
		"none for a small request":        {KiB, []int{2}, 1},
	} {
		r := tunedRig(t, "max_split_size_mb:40,limit:232MiB")
		r.free(r.alloc(22*MiB), r.alloc(40*MiB), r.alloc(70*MiB), r.alloc(100*MiB))
		r.alloc(c.size)
		assert.Equal(t, c.left, r.segmentMiBs(), name)
		assert.Equal(t, c.retries, r.Stats().AllocRetries, name)
	}
}

func TestGarbageCollectionTakesTheOldFirst(t *testing.T) {
	for conf, want := range map[string][]int{
		"limit:1000MiB,garbage_collection_threshold:0.2":                   {2, 12, 30, 32, 34, 40},
		"limit:1000MiB,garbage_collection_threshold:0.1":                   {2, 12, 34, 40},
		"limit:1000MiB,garbage_collection_threshold:0.01":                  {2, 12, 40},
		"per_process_memory_fraction:0.5,garbage_collection_threshold:0.1": {2, 12, 34, 40},
		"garbage_collection_threshold:0.01":                                {2, 12, 30, 32, 34, 40},
	} {
		for _, named := range []bool{false, true} {
			r := newRigOf(t, 2000*MiB, torch, alloc.WithConf(conf))
			r.free(r.alloc(KiB))
			probe, blocks := r.alloc(12*MiB), []alloc.Block{r.alloc(30 * MiB), r.alloc(32 * MiB), r.alloc(34 * MiB)}
			for _, b := range blocks { // a search apart, so that the middle one is of the mean age
				r.free(b, probe)
				probe = r.alloc(12 * MiB)
			}
			pool := r.DefaultPool()
			if named {
				pool = r.namedPool("named")
			}
			r.allocFrom(pool, 40*MiB)
			assert.Equal(t, want, r.segmentMiBs(), "%s in %s", conf, pool.Name())
		}
	}
}

func TestNoGarbageIsCollectedDuringACapture(t *testing.T) {
	r := tunedRig(t, "limit:1000MiB,garbage_collection_threshold:0.01")
	r.free(r.alloc(30 * MiB))
	_, err := r.Capture(r.stream(), nil, func(*alloc.Graph) error { return errOf(r.Alloc(40*MiB, nil)) })
	require.NoError(t, err)
	assert.Equal(t, []int{30, 40}, r.segmentMiBs())
}

func TestThrowOnOOMKeepsTheCache(t *testing.T) {
	r := tunedRig(t, "limit:60MiB,throw_on_cudamalloc_oom:True")
	r.free(r.alloc(30 * MiB))
	r.cannotAlloc(r.DefaultPool(), 40*MiB)
	assert.Equal(t, alloc.Counters{OOMs: 1, OOMRejections: 1, DeviceAllocs: 1}, r.Stats().Counters)
	require.NoError(t, r.Configure("throw_on_cudamalloc_oom:False"))
	r.alloc(40 * MiB)

	full := newRigOf(t, 60*MiB, torch, alloc.WithConf("limit:1GiB,throw_on_cudamalloc_oom:True"))
	full.free(full.alloc(30 * MiB))
	full.alloc(40 * MiB) // it is the device that refuses, so the cache goes
}

func TestMemoryFraction(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRigOf(t, 200*MiB, policy, alloc.WithMemoryFraction(0.5))
		assert.Equal(t, 100*MiB, r.oom(102*MiB).Limit)
		require.NoError(t, r.SetLimit(50*MiB))
		assert.Equal(t, 50*MiB, r.oom(52*MiB).Limit, "the lower cap counts")
		require.NoError(t, r.Configure("limit:0,per_process_memory_fraction:0"))
		assert.ErrorContains(t, r.oom(1), "under a limit")
		require.NoError(t, r.Configure("per_process_memory_fraction:1"))
		r.alloc(200 * MiB)
	})
}

func TestTorchRoundsPinnedMemory(t *testing.T) {
	for _, c := range []struct {
		conf       string
		size, want device.Size
	}{
		{"", 600 * KiB, MiB},
		{"", 32 * MiB, 32 * MiB},
		{"roundup_power2_divisions:8", 36 * MiB, 64 * MiB},
		{"pinned_max_round_threshold_mb:36", 36 * MiB, 64 * MiB},
		{"pinned_max_round_threshold_mb:35", 36 * MiB, 36 * MiB},
		{"pinned_max_round_threshold_mb:0", 600 * KiB, 600 * KiB},
		{"pinned_max_cached_size_mb:35", 36 * MiB, 36 * MiB},
	} {
		r := newRig(t, torch)
		require.NoError(t, r.Configure(c.conf))
		r.allocFrom(r.HostPool(), c.size)
		assert.Equal(t, c.want, r.HostPool().Stats().AllocatedBytes.All.Current, "%v with %q", c.size, c.conf)
	}
}

// The clock is fake, because a free leaves its segment cached if the machine stalls while an event is recorded.
func TestPinnedMaxCachedSize(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for size, maps := range map[device.Size]int64{KiB: 1, 2 * MiB: 1, 3 * MiB: 1, 3*MiB + 1: 3, 30 * MiB: 3} {
			r := tunedRig(t, "pinned_max_cached_size_mb:3")
			for range 3 {
				r.free(r.allocFrom(r.HostPool(), size))
			}
			assert.Equal(t, maps, r.HostPool().Stats().DeviceAllocs, size)
			assert.Equal(t, maps == 1, r.dev.Usage().HostBytes > 0, size)
		}
	})
}

func TestUncachedPinnedMemoryWaitsForItsCopy(t *testing.T) {
	r := tunedRig(t, "pinned_max_cached_size_mb:3")
	b, s := r.allocFrom(r.HostPool(), 30*MiB), r.stream()
	release := r.hold(s)
	require.NoError(t, r.RecordStream(b, s))
	r.free(b)
	assert.Equal(t, 30*MiB, r.dev.Usage().HostBytes)
	release()
	r.allocFrom(r.HostPool(), KiB)
	assert.Equal(t, 2*MiB, r.dev.Usage().HostBytes)
}

func TestPinnedReserveSegment(t *testing.T) {
	r := tunedRig(t, "pinned_reserve_segment_size_mb:64,pinned_max_cached_size_mb:16")
	r.free(r.allocFrom(r.HostPool(), 20*MiB))
	for range 4 {
		r.allocFrom(r.HostPool(), 16*MiB)
	}
	assert.EqualValues(t, 1, r.HostPool().Stats().DeviceAllocs)
	r.allocFrom(r.HostPool(), 16*MiB)
	assert.Equal(t, 80*MiB, r.dev.Usage().HostBytes)
}
