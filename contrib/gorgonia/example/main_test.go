package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorgonia.org/tensor"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/testenv"
)

func TestMain(m *testing.M) {
	tensor.DontUsePool() // as main does
	testenv.Main(m)
}

func TestTwoRanksMatchOne(t *testing.T) {
	const steps = 30
	one, err := trainRanks(t.Context(), 1, steps)
	require.NoError(t, err)
	two, err := trainRanks(t.Context(), 2, steps)
	require.NoError(t, err)

	assert.Less(t, one[0].steps[steps-1].loss, one[0].steps[0].loss/3)
	assert.NotEqual(t, two[0].steps[0].loss, two[1].steps[0].loss, "the ranks have different data")
	require.NotEmpty(t, one[0].weights)
	assert.Equal(t, two[0].weights, two[1].weights)
	assert.InDeltaSlice(t, one[0].weights, two[0].weights, 1e-10)
	for _, r := range append(one, two...) {
		for _, s := range r.steps[2:] {
			assert.Positive(t, s.blocks)
			assert.Zero(t, s.segments)
		}
	}
}

func TestTwoRanksReadNoPoison(t *testing.T) {
	plain, err := trainRanks(t.Context(), 2, 4)
	require.NoError(t, err)
	debug, err := trainRanks(t.Context(), 2, 4, alloc.WithDebug()) // also reports leaks and stray writes
	require.NoError(t, err)
	assert.Equal(t, plain[1].weights, debug[1].weights)
}

func TestRun(t *testing.T) {
	var out strings.Builder
	require.NoError(t, run(t.Context(), &out, 3))
	assert.Contains(t, out.String(), "the weights of the two ranks differ by 0,")
	assert.Equal(t, 5, strings.Count(out.String(), "\n"))
	assert.Error(t, run(t.Context(), &out, 0))
}
