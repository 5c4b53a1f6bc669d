package cli

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/comm/nccl"
)

func TestPlaceRanks(t *testing.T) {
	for _, c := range []struct {
		gpus    int
		version nccl.Version
		want    []int
	}{{8, 22803, []int{0, 1}}, {1, 23007, []int{0, 0}}, {1, 22803, []int{0}}} {
		ordinals, notes := placeRanks(c.gpus, c.version)
		assert.Equal(t, c.want, ordinals)
		assert.Equal(t, c.gpus == 1, len(notes) == 1)
	}
}
