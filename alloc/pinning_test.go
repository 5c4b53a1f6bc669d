package alloc_test

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device" // These tests are of memory that is reserved and cannot be used. Each request in them fits, and must not be refused.
)

func TestASmallBlockLeavesALargeSegmentAlone(t *testing.T) {
	for name, streamOf := range map[string]func(*rig) *alloc.Stream{
		"its own stream's": (*rig).stream,
		"the default's":    func(*rig) *alloc.Stream { return nil },
	} {
		for _, size := range []device.Size{2 * MiB, 20 * MiB, device.GiB} {
			r := newRig(t, alloc.WithLimit(80*device.GiB))
			s := streamOf(r)
			for range 100 { // The placer learns that this stream's blocks are short-lived, and the allowance grows.
				r.free(r.allocOn(size, s))
				r.free(r.allocOn(3*size, s))
			}
			r.free(r.alloc(41 * device.GiB))
			r.allocOn(size, s)
			assert.NoError(t, errOf(r.Alloc(41*device.GiB, nil)), "%v in %s heap", size, name)
		}
	}
}

func TestALargeRequestFitsBesideSmallBlocksOnManyStreams(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r, random := newRig(t, policy, alloc.WithLimit(2*device.GiB)), rand.New(rand.NewPCG(5, 0))
		live := map[*alloc.Stream]alloc.Block{}
		streams := []*alloc.Stream{r.stream(), r.stream(), r.stream(), r.stream(), r.stream(), r.stream()}
		for round := range 60 {
			for range 50 {
				s := streams[random.IntN(len(streams))]
				require.NoError(t, r.Free(live[s]))
				b, err := r.Alloc(1+device.Size(random.Int64N(int64(24*MiB))), s)
				require.NoError(t, err)
				live[s] = b
			}
			b, err := r.Alloc(1600*MiB, nil)
			require.NoError(t, err, "round %d", round)
			r.free(b)
		}
	})
}

// A watcher keeps the segments that a capture has seen from being released for a while. That must not raise the budget.
func TestReservedMemoryDoesNotRiseWithEachCapture(t *testing.T) {
	r, random := newRig(t), rand.New(rand.NewPCG(9, 0))
	r.watch(new(watcher))
	s := r.stream()
	for range 200 {
		size, passing := device.Size(32+random.IntN(224))*MiB, r.stream()
		b := r.allocOn(size, passing)
		require.NoError(t, passing.Close())
		r.free(b)
		g := r.mustCapture(s, nil, func(*alloc.Graph) { r.free(r.allocOn(size, s)) })
		require.NoError(t, g.Close())
	}
	assert.LessOrEqual(t, r.Stats().ReservedBytes.All.Peak, 3*256*MiB)
}

func TestAnAllocationDoesNotWaitForANeighbourWhileMemoryIsPlentiful(t *testing.T) {
	r := newRig(t, alloc.WithPatience(time.Hour)) // A wait would outlast the test.
	neighbour := r.stream()
	r.hold(neighbour)
	cached := r.allocOn(256*MiB, neighbour)
	r.free(cached)
	for range 20 {
		r.alloc(30 * MiB)
	}
	assert.True(t, r.isMapped(cached))
}

func TestAnAllocationWaitsForANeighbourWhenMemoryIsScarce(t *testing.T) {
	r := newRig(t, alloc.WithPatience(time.Hour), alloc.WithLimit(400*MiB))
	neighbour := r.stream()
	release := r.hold(neighbour)
	r.free(r.allocOn(256*MiB, neighbour))
	time.AfterFunc(20*time.Millisecond, release)
	r.alloc(100 * MiB)
	assert.Equal(t, 256*MiB, r.Stats().ReservedBytes.All.Peak)
}

func TestABlockJoinsALiveOneInALargeSegmentAndNotAPendingOne(t *testing.T) {
	for pending, want := range map[bool]string{false: "1+26 MiB", true: "2+0 B"} {
		r := newRig(t)
		r.free(r.alloc(30 * MiB))
		b, hold := r.alloc(26*MiB), alloc.NewHold("collective", nil)
		require.NoError(t, r.Hold(b, hold))
		if pending {
			r.free(b)
		}
		assert.Equal(t, want, r.place(r.alloc(4*MiB)))
		hold.Release()
	}
}
