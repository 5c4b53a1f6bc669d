package arena

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
)

type testIndex = bestFitIndex[struct{}, struct{}]

func TestSizeClassesRiseWithoutAGap(t *testing.T) {
	last := classOf(sizes.Alignment)
	for size := 2 * sizes.Alignment; size < sizes.MaxRequest; size = sizes.Align(size + size/128) {
		require.Contains(t, []sizeClass{last, last + 1}, classOf(size), size)
		last = classOf(size)
	}
	assert.EqualValues(t, classCount-1, last)
}

// The index fills and drains by turns, so that its classes become treaps, and lists again.
func TestACrowdedIndexAgreesWithASearchOfAllBlocks(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	segments := []testSegment{{id: 1}, {id: 2}, {id: 3}}
	randomSize := func() device.Size {
		base := []device.Size{sizes.Alignment, 64 * MiB, 66 * MiB, 1 << 50}[random.IntN(4)]
		return base + sizes.Alignment*device.Size(random.IntN(2)*random.IntN(100))
	}
	var index testIndex
	var blocks, spare []*testBlock
	removedFromTreap := map[bool]int{}
	for step := range 8000 {
		if filling := step/1000%2 == 0; len(blocks) == 0 || filling == (random.IntN(5) > 0) {
			if len(spare) == 0 {
				spare = append(spare, new(testBlock))
			}
			b := spare[0]
			spare = spare[1:]
			b.addr = device.Ptr(step)
			b.size = randomSize()
			b.segment = &segments[random.IntN(len(segments))]
			index.insert(b)
			blocks = append(blocks, b)
		} else {
			i := random.IntN(len(blocks))
			removedFromTreap[blocks[i].inTreap]++
			index.remove(blocks[i])
			require.False(t, blocks[i].inTreap)
			spare = append(spare, blocks[i])
			blocks = slices.Delete(blocks, i, i+1)
		}
		var best *testBlock
		size := randomSize()
		for _, b := range blocks {
			if b.size >= size && (best == nil || b.before(best)) {
				best = b
			}
		}
		require.Same(t, best, index.find(size), "step %d", step)
		if step%50 == 0 {
			indexed := map[*testBlock]bool{}
			require.NoError(t, index.validate(indexed))
			require.Len(t, indexed, len(blocks))
		}
	}
	assert.Greater(t, removedFromTreap[true], 500)
	assert.Greater(t, removedFromTreap[false], 500)
}

func depth(b *testBlock) int {
	if b == nil {
		return 0
	}
	return 1 + max(depth(b.left), depth(b.right))
}

func TestEachKindOfLongWalkTurnsAListIntoAShallowTreap(t *testing.T) {
	const count, size = 10_000, 64 * MiB
	for name, walk := range map[string]func(x *testIndex, last *testBlock){
		"insert": func(x *testIndex, last *testBlock) {
			x.insert(&testBlock{size: size, segment: last.segment, addr: last.addr + 1})
		},
		"remove": (*testIndex).remove,
		"find":   func(x *testIndex, _ *testBlock) { x.find(size + sizes.Alignment) },
	} {
		var index testIndex
		blocks := make([]testBlock, count)
		segment := new(testSegment)
		for i := range slices.Backward(blocks) { // Each block goes to the front, which takes no walk.
			blocks[i] = testBlock{size: size, segment: segment, addr: device.Ptr(i) * device.Ptr(2*size)}
			index.insert(&blocks[i])
		}
		require.Equal(t, count, depth(index.roots[classOf(size)]))
		walk(&index, &blocks[count-1])
		assert.Less(t, depth(index.roots[classOf(size)]), 50, name)
	}
}
