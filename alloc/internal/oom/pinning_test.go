package oom

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/device"
)

// pinned returns a segment whose blocks are known by their sizes.
func pinned(free device.Size, blocks ...device.Size) Pinned[device.Size] {
	return Pinned[device.Size]{Free: free, Live: func(yield func(device.Size, device.Size) bool) {
		for _, size := range blocks {
			if !yield(size, size) {
				return
			}
		}
	}}
}

func TestPinningNamesAFewSmallBlocksOfTheEmptiestSegmentsFirst(t *testing.T) {
	got := Pinning([]Pinned[device.Size]{pinned(100, 900, 30), pinned(5000, 1, 2, 3, 4, 5), pinned(0, 64)})
	assert.Equal(t, []device.Size{1, 2, 3, 4, 30}, got)
}

func TestPinningIsBounded(t *testing.T) {
	var segments []Pinned[device.Size]
	for range 100 {
		segments = append(segments, pinned(1000, 1))
	}
	assert.Len(t, Pinning(segments), mostPinning)
}
