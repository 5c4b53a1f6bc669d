package alloc_test

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

// Reading the statistics merges a parked block. So the copy that is read after each call is what the other must equal.
func TestParkingChangesNothing(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		run := func(after func(*rig)) (places []string, stats alloc.Stats) {
			r, random := newRig(t, policy), rand.New(rand.NewPCG(9, 9))
			sizes := []device.Size{1, 500, 513, 1000, 600 * KiB, MiB, 3 * MiB}
			var live []alloc.Block
			size := sizes[0]
			for range 4000 {
				if n := len(live); n > 0 && random.IntN(2) == 0 {
					i := max(n-1-random.IntN(2)*random.IntN(4), 0) // mostly the last
					require.NoError(t, r.Free(live[i]))
					live = append(live[:i], live[i+1:]...)
				} else {
					if random.IntN(3) == 0 {
						size = sizes[random.IntN(len(sizes))]
					}
					b, err := r.Alloc(size, nil)
					require.NoError(t, err)
					require.Equal(t, size, b.Size())
					live, places = append(live, b), append(places, b.String())
				}
				after(r)
			}
			require.NoError(t, audit(r.Allocator))
			return places, r.Stats()
		}
		parked := 0
		places, stats := run(func(r *rig) { parked += alloc.Parked(r.Allocator) })
		wantPlaces, wantStats := run(func(r *rig) { r.Stats() })
		assert.Equal(t, wantPlaces, places)
		assert.Equal(t, wantStats, stats)
		assert.Greater(t, parked, 400)
	})
}

func TestAParkedBlockIsFree(t *testing.T) {
	r := newRig(t)
	park := func() alloc.Block {
		for range 2 { // the first may be a miss
			pair(t, r.Allocator, KiB, nil)
		}
		b, err := r.Alloc(KiB, nil)
		require.NoError(t, err)
		require.NoError(t, r.Free(b))
		require.Equal(t, 1, alloc.Parked(r.Allocator))
		return b
	}
	assert.ErrorIs(t, r.Free(park()), alloc.ErrFreed)

	stale := park()
	again, err := r.Alloc(KiB, nil)
	require.NoError(t, err)
	assert.Equal(t, stale.Ptr(), again.Ptr())
	assert.ErrorIs(t, r.Free(stale), alloc.ErrFreed)
	r.free(again)

	_, found, _ := r.Lookup(park().Ptr())
	assert.Zero(t, found)

	park()
	require.NoError(t, r.EmptyCache())
	assert.Zero(t, r.reserved())
}

func TestAParkedBlockLosesItsLabel(t *testing.T) {
	r := newRig(t)
	r.alloc(KiB)
	pair(t, r.Allocator, KiB, nil) // so that the next raises no peak, which would lock the heap
	s := r.NewScope("step")
	b, err := s.Alloc(KiB, nil)
	require.NoError(t, err)
	require.NoError(t, r.Free(b))
	require.Equal(t, 1, alloc.Parked(r.Allocator))
	pair(t, r.Allocator, KiB, nil)
	assert.Equal(t, alloc.LabelStats{PeakBytes: KiB}, r.Labels()["step"])
}

func TestAParkedBlockWaitsForTheWorkBeforeItsFreeAlone(t *testing.T) {
	for _, finished := range []bool{false, true} {
		r := newRig(t, shortWaits)
		catchUp := func() {
			done, err := r.DefaultStream().Mark().Done()
			require.NoError(t, err)
			require.True(t, done)
		}
		pair(t, r.Allocator, KiB, nil)
		catchUp()
		if pair(t, r.Allocator, KiB, nil); finished {
			catchUp()
		}
		r.hold(r.DefaultStream())
		require.Equal(t, 1, alloc.Parked(r.Allocator))
		if err := r.EmptyCache(); finished {
			assert.NoError(t, err)
			assert.Zero(t, r.reserved())
		} else {
			assert.ErrorIs(t, err, alloc.ErrBusy)
			assert.Equal(t, 2*MiB, r.reserved())
		}
	}
}

func TestASlowFreeMergesTheParkedBlockFirst(t *testing.T) {
	r, pin := newRig(t), alloc.NewPin("a test", nil)
	first := r.alloc(KiB)
	require.NoError(t, r.Pin(first, pin))
	pin.Release()
	for range 2 { // the first raises a peak, which locks the heap
		pair(t, r.Allocator, KiB, nil)
	}
	require.Equal(t, 1, alloc.Parked(r.Allocator))
	require.NoError(t, r.Free(first))
	assert.Equal(t, first.Ptr(), r.alloc(KiB).Ptr())
}
