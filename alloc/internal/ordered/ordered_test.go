package ordered

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestASetAgreesWithASortedMap(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var set Set[int]
	model := map[uint64]int{}
	for step := range 2000 {
		key := random.Uint64N(100)
		if step == 0 || random.IntN(3) == 0 { // The first step reads the zero Set.
			set.Delete(key)
			delete(model, key)
		} else {
			set.Put(key, step)
			model[key] = step
		}

		from := random.Uint64N(101)
		var below, rest []int
		for _, k := range slices.Sorted(maps.Keys(model)) {
			if k < from {
				below = append(below, model[k])
			} else {
				rest = append(rest, model[k])
			}
		}
		require.Equal(t, len(model), set.Len())
		require.Equal(t, model[from], set.Get(from))
		require.Equal(t, slices.Concat(below, rest), slices.Collect(set.All()))
		n := random.IntN(100)
		descending := slices.Concat(below, rest)
		slices.Reverse(descending)
		require.True(t, slices.Equal(descending[:min(n, len(model))], set.Last(n)), "the last %d at step %d", n, step)
		want := slices.Concat(rest, below)[:min(n, len(model))]
		require.True(t, slices.Equal(want, set.Some(from, n)), "%d from %d at step %d", n, from, step)
	}
}
