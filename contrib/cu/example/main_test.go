package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm/local"
	"github.com/segalloc/segalloc/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func runOnBothBackEnds(t *testing.T, g group) {
	for _, backend := range []string{"cuda", "cu"} {
		t.Run(backend, func(t *testing.T) {
			var out strings.Builder
			require.NoError(t, run(backend, g, &out))
			assert.Equal(t, len(g.ordinals), strings.Count(out.String(), " of "+backend+":"))
			assert.Equal(t, len(g.ordinals), strings.Count(out.String(), "sums are right"))
		})
	}
}

func TestWithLocalRanks(t *testing.T) { runOnBothBackEnds(t, group{[]int{0, 0}, local.New}) }

func TestMistakesAreReported(t *testing.T) {
	assert.EqualError(t, verify(make([]byte, 4*count), 2), "sum 0 is 0, and should be 5")
	assert.ErrorContains(t, run("host", group{ordinals: []int{0}}, nil), "choose cuda or cu")
}
