package alloc_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
)

const manyIdle = 100

// fillSmall fills segments 1 to manyIdle, and returns the two blocks of each.
func (r *rig) fillSmall(s *alloc.Stream) (pairs [][]alloc.Block) {
	for range manyIdle {
		pairs = append(pairs, []alloc.Block{r.allocOn(MiB, s), r.allocOn(MiB, s)})
	}
	return pairs
}

// released returns those of segments 1 to manyIdle that are gone.
func (r *rig) released() (ids []int) {
	segments := r.Snapshot().Segments
	for id := 1; id <= manyIdle; id++ {
		if !slices.ContainsFunc(segments, func(s snapshot.Segment) bool { return s.ID == snapshot.SegmentID(id) }) {
			ids = append(ids, id)
		}
	}
	return ids
}

func TestAReclaimTakesTheNewestOfManySmallSegments(t *testing.T) {
	r := newRig(t, noPages)
	pairs := r.fillSmall(nil)
	r.alloc(2 * device.GiB)
	r.free(slices.Concat(pairs...)...)
	r.alloc(16 * MiB)
	assert.Equal(t, []int{93, 94, 95, 96, 97, 98, 99, 100}, r.released())

	taken := r.alloc(MiB)
	assert.Equal(t, "92+0 B", r.place(taken))
	r.alloc(16 * MiB)
	assert.NotContains(t, r.released(), 92)
	assert.Contains(t, r.released(), 91)

	r.free(taken)
	require.NoError(t, r.EmptyCache())
	assert.Len(t, r.released(), manyIdle)
}

func TestAReclaimPassesOverSmallSegmentsThatAreStillInUse(t *testing.T) {
	r := newRig(t, alloc.WithPatience(0))
	s := r.stream()
	pairs := r.fillSmall(s)
	r.free(slices.Concat(pairs[:30]...)...)
	r.alloc(16 * MiB)
	require.Equal(t, []int{23, 24, 25, 26, 27, 28, 29, 30}, r.released())

	r.hold(s)
	r.free(slices.Concat(pairs[30:]...)...)
	r.alloc(16 * MiB)
	assert.Equal(t, []int{15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30}, r.released())
}
