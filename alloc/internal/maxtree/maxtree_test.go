package maxtree

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
)

// The list grows to four levels. Few values are large, so that most searches cross groups.
func TestNextAgreesWithAScanOfTheList(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var tree Tree
	var list []device.Size
	require.Equal(t, -1, tree.Next(0, 1))
	for len(list) < groupSize*groupSize*groupSize+100 {
		tree.Append()
		list = append(list, 0)
		i := max(len(list)-1-random.IntN(2)*random.IntN(len(list)), 0)
		value := device.Size(1) << random.IntN(1+random.IntN(20))
		tree.Raise(i, value)
		list[i] = max(list[i], value)
		require.Equal(t, list[i], tree.At(i))

		for _, from := range []int{0, random.IntN(len(list) + 1)} {
			size := device.Size(1) << random.IntN(21)
			want := slices.IndexFunc(list[from:], func(v device.Size) bool { return v >= size })
			if want >= 0 {
				want += from
			}
			require.Equal(t, want, tree.Next(from, size), "%d from %d of %d", size, from, len(list))
			if want >= 0 && random.IntN(4) == 0 {
				list[want] /= 4
				tree.Lower(want, list[want])
			}
		}
	}
}

func TestSearchesCorrectStaleBounds(t *testing.T) {
	var tree Tree
	for range 2 * groupSize * groupSize {
		tree.Append()
	}
	tree.Raise(3, 100)
	tree.Lower(3, 7)
	for level := 1; level <= 2; level++ {
		require.Equal(t, -1, tree.Next(0, 50))
		assert.EqualValues(t, 7, *tree.entry(level, 0))
	}
}
