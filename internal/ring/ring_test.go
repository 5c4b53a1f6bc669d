package ring

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestItKeepsTheLatest(t *testing.T) {
	for _, capacity := range []int{-1, 0, 1, 3, chunk - 1, chunk, chunk + 1, 2*chunk + 7} {
		r := New[int](capacity)
		var all []int
		for i := range 2*max(capacity, 2) + chunk {
			if near := (i + 2) % chunk; i < 10 || near < 12 || i%97 == 0 {
				values, dropped := r.Values()
				gone := max(len(all)-max(capacity, 0), 0)
				require.EqualValues(t, gone, dropped, "%d of %d", i, capacity)
				require.Equal(t, append([]int(nil), all[gone:]...), values, "%d of %d", i, capacity)
			}
			*r.Add(), all = i, append(all, i)
		}
	}
}

func TestItTakesMemoryAsItFills(t *testing.T) {
	r := New[int](1 << 30)
	*r.Add() = 1
	require.Len(t, r.chunks, 1)
}
