package oom

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/device"
)

// pinned returns a segment whose blocks are known by their sizes.
func pinned(free device.Size, blocks ...device.Size) Pinned[device.Size] {
	s := Pinned[device.Size]{Free: free}
	for _, size := range blocks {
		s.Live = append(s.Live, Live[device.Size]{size, size})
	}
	return s
}

func TestPinningNamesAFewSmallBlocksOfTheEmptiestSegmentsFirst(t *testing.T) {
	got := Pinning([]Pinned[device.Size]{pinned(100, 900, 30), pinned(5000, 1, 2, 3, 4, 5), pinned(0, 64)})
	assert.Equal(t, []device.Size{1, 2, 3, 4, 30}, got)
}

func TestPinningIsBounded(t *testing.T) {
	var segments []Pinned[device.Size]
	for size := range device.Size(100) {
		segments = append(segments, pinned(1000, size))
	}
	assert.Len(t, Pinning(segments), mostPinning)
}
