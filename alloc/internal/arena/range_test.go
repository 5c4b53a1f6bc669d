package arena

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
)

const rangeStart device.Ptr = 1 << 40

// fitting returns the free blocks of at least size bytes, by a walk over all blocks.
func fitting(r *Range[struct{}, struct{}], size device.Size) (holes []span) {
	for b := range r.Blocks() {
		if b.Free() && b.Size() >= size {
			holes = append(holes, spanOf(b))
		}
	}
	return holes
}

// A thousand blocks make enough holes for the zones to narrow on the way.
func TestARangeFindsEveryHoleInOrder(t *testing.T) {
	for seed, blocks := range []int{20, 1000} {
		random, a := rand.New(rand.NewPCG(uint64(seed), 0)), new(testArena)
		r := a.NewRange(rangeStart, device.TiB)
		var live []*testBlock
		for step := range 4 * blocks {
			size := MiB + 512*(1+device.Size(random.IntN(1<<random.IntN(20))))
			var found []span
			for hole := r.FirstFit(size); hole != nil; hole = r.NextFit(hole, size) {
				found = append(found, spanOf(hole))
			}
			require.Equal(t, fitting(r, size), found)

			switch hole := r.FirstFit(size); {
			case step > blocks && len(live) > 0 && random.IntN(5) < 3:
				i := random.IntN(len(live))
				r.Coalesce(live[i])
				live = slices.Delete(live, i, i+1)
			case random.IntN(4) == 0:
				addr := hole.Addr().Add(min(hole.Size()-size, 3*MiB))
				live = append(live, r.TakeAt(hole, addr, size))
				require.Equal(t, span{addr, size}, spanOf(live[len(live)-1]))
			default:
				r.Take(hole, size)
				live = append(live, hole)
			}
			require.NoError(t, r.Validate())
		}
		require.Equal(t, blocks > manyHoles, r.zoneBits == narrowZoneBits)
	}
}

func TestJoinUndoesSplit(t *testing.T) {
	a := new(testArena)
	r := a.NewRange(rangeStart, device.GiB)
	b := r.TakeAt(r.FirstFit(8*MiB), rangeStart, 8*MiB)
	require.Equal(t, span{rangeStart.Add(3 * MiB), 5 * MiB}, spanOf(a.Split(b, 3*MiB)))
	require.NoError(t, r.Validate())
	r.Join(b)
	require.Equal(t, span{rangeStart, 8 * MiB}, spanOf(b))
	require.NoError(t, r.Validate())
}

// Each hole is too small for the request, which goes at the top. A block between two holes is freed and taken again.
func BenchmarkRangeAmongHoles(b *testing.B) {
	for _, holes := range []int{10, 1000, 100_000} {
		b.Run(fmt.Sprint(holes), func(b *testing.B) {
			r := new(testArena).NewRange(rangeStart, device.TiB)
			blocks := make([]*testBlock, 2*holes+1)
			for i := range blocks {
				blocks[i] = r.FirstFit(2 * MiB)
				r.Take(blocks[i], 2*MiB)
			}
			for i := 1; i < len(blocks); i += 2 {
				r.Coalesce(blocks[i])
			}
			random := rand.New(rand.NewPCG(1, 1))
			for b.Loop() {
				top := r.FirstFit(3 * MiB)
				r.Take(top, 3*MiB)
				r.Coalesce(top)
				i := 2 + 2*random.IntN(holes-1)
				addr := blocks[i].Addr()
				r.Coalesce(blocks[i])
				blocks[i] = r.TakeAt(r.FirstFit(6*MiB), addr, 2*MiB)
			}
		})
	}
}
