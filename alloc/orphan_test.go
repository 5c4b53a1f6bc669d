package alloc_test

import (
	"errors"
	"fmt"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

func TestAStreamForEachRequestWarmsTheCache(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRig(t, policy)
		serve := func() {
			s := r.stream()
			r.free(r.allocOn(4*KiB, s), r.allocOn(3*MiB, s), r.allocOn(64*MiB, s))
			require.NoError(t, s.Close())
		}
		serve()
		warm := r.Stats().DeviceAllocs
		for range 100 {
			serve()
		}
		assert.Equal(t, warm, r.Stats().DeviceAllocs)
		assert.Equal(t, 1, r.HeapCount())
	})
}

func TestBlocksThatOutliveTheirStreamsShareSegments(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRig(t, policy)
		var kept []alloc.Block
		for range 200 {
			s := r.stream()
			kept = append(kept, r.allocOn(KiB, s))
			require.NoError(t, s.Close())
		}
		assert.Equal(t, 2*MiB, r.reserved())

		kept = append(kept, r.alloc(KiB))
		assert.Equal(t, 2*MiB, r.reserved(), "a stream that stays open gets the room too")
		r.free(kept...)
	})
}

func TestAnOpenStreamTakesOverTheSegmentsOfClosedOnes(t *testing.T) {
	r := newRig(t, alloc.WithLimit(8*MiB))
	r.alloc(MiB)
	r.alloc(MiB)
	streams := []*alloc.Stream{r.stream(), r.stream(), r.stream()}
	for _, s := range streams {
		r.allocOn(MiB, s)
	}
	for _, s := range streams {
		require.NoError(t, s.Close())
	}
	for range streams {
		r.alloc(MiB)
	}
	assert.Equal(t, 1, r.HeapCount())
}

func TestABlockThatHasChangedStreamsWaitsForItsUsers(t *testing.T) {
	r := newRig(t)
	first, user := r.stream(), r.stream()
	b := r.allocOn(MiB, first)
	require.NoError(t, errors.Join(r.RecordStream(b, user), first.Close()))
	r.hold(user)

	second := r.stream()
	r.allocOn(MiB, second)
	r.free(b)
	assert.NotEqual(t, b.Ptr(), r.allocOn(MiB, second).Ptr())
}

func TestClosedStreamsAndPoolsStrandNothing(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		for _, options := range [][]alloc.PoolOption{nil, {alloc.Lockstep()}, {alloc.Lent()}} {
			r := newRig(t, policy)
			r.free(r.alloc(8 * device.GiB)) // The budget now has room for thousands of small segments.
			require.NoError(t, r.EmptyCache())
			for i := range 50 {
				s, p := r.stream(), r.mustPool(fmt.Sprint("request ", i), options...)
				onStream, inPool := r.allocOn(KiB, s), r.mustAllocIn(p, KiB, nil)
				require.NoError(t, errors.Join(s.Close(), p.Close()))
				r.free(onStream, inPool)
			}
			assert.LessOrEqual(t, r.reserved(), 4*MiB)
			assert.LessOrEqual(t, r.HeapCount(), 2)
		}
	})
}

func TestANewStreamDoesNotHoldUpTheLargeBlocksOfAClosedOne(t *testing.T) {
	for name, holdUp := range map[string]func(*rig, *alloc.Stream, alloc.Block){
		"it hangs": func(r *rig, s *alloc.Stream, b alloc.Block) {
			r.hold(s)
			r.free(b)
		},
		"it is captured": func(r *rig, s *alloc.Stream, b alloc.Block) {
			r.mustCapture(s, nil, func(*alloc.Graph) { r.free(b) })
		},
	} {
		r := newRig(t, alloc.WithLimit(200*MiB), shortWaits)
		loader := r.stream()
		weights := r.allocOn(150*MiB, loader)
		require.NoError(t, loader.Close())
		next := r.stream()
		r.allocOn(KiB, next)
		holdUp(r, next, weights)
		assert.NoError(t, errOf(r.Alloc(150*MiB, nil)), name)
	}
}

// The clock is fake, because a miss maps a segment instead of taking one over if the machine stalls during its wait.
func TestSegmentsThatChangeHeapsLeakNoGoMemory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, size := range []device.Size{KiB, 2 * MiB} {
			r := newRig(t, alloc.WithPolicy(alloc.Tight))
			serve := func(requests int) {
				for range requests {
					s, scope := r.stream(), r.NewScope("")
					for range 3 {
						require.NoError(t, errOf(scope.Alloc(size, s)))
					}
					require.NoError(t, errors.Join(s.Close(), errOf(scope.Alloc(size, nil)), scope.Free()))
				}
			}
			serve(100)
			before := heapInUse()
			serve(2000)
			assert.Greater(t, r.Stats().Handovers, int64(1000))
			assert.Less(t, heapInUse()-before, int64(200*KiB), size)
		}
	})
}
