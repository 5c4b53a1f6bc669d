// Package oom names the blocks that pin segments after a request has failed, and decides whether it is worth trying again.
package oom

import (
	"cmp"
	"slices"

	"github.com/segalloc/segalloc/device"
)

const (
	// mostPinning and mostPerSegment keep an error short, and have it name blocks of several segments.
	mostPinning    = 32
	mostPerSegment = 4
	// pinningRatio says which blocks are worth naming: those whose segment is at least a quarter free on their account.
	pinningRatio = 3
)

// Pinned is a segment that live blocks keep from being released. B is the type of the blocks.
type Pinned[B any] struct {
	Free device.Size
	Live []Live[B]
}

// Live is a live block, and its size.
type Live[B any] struct {
	Block B
	Size  device.Size
}

// Pinning returns live blocks that are small beside the free bytes of their segments, from the segments with the most of those.
func Pinning[B any](segments []Pinned[B]) (list []B) {
	slices.SortStableFunc(segments, func(x, y Pinned[B]) int { return cmp.Compare(y.Free, x.Free) })
	for _, s := range segments {
		enough := min(len(list)+mostPerSegment, mostPinning)
		for _, b := range s.Live {
			if len(list) == enough {
				break
			}
			if b.Size/pinningRatio <= s.Free {
				list = append(list, b.Block)
			}
		}
	}
	return list
}
