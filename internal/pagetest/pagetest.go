// Package pagetest makes blocks that span pages, for tests.
package pagetest

import (
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

// Size is large enough for [Spanning], and larger than the pages of a pool of a few gigabytes.
const Size = 64 * device.MiB

// Fragment turns a stream's heap in a young pool to pages, by following a block with a larger one. It frees both.
func Fragment(t require.TestingT, a *alloc.Allocator, p *alloc.Pool, s *alloc.Stream) {
	for _, size := range []device.Size{Size / 2, Size} {
		b, err := p.Alloc(size, s)
		require.NoError(t, err)
		require.NoError(t, a.Free(b))
	}
}

// Spanning returns a block of [Size] bytes that spans pages. No target may have taken the pool.
func Spanning(t require.TestingT, a *alloc.Allocator, p *alloc.Pool, s *alloc.Stream) alloc.Block {
	Fragment(t, a, p, s)
	b, err := p.Alloc(Size, s)
	require.NoError(t, err)
	_, err = a.SegmentOf(b)
	require.ErrorIs(t, err, alloc.ErrSpans)
	return b
}

// Across returns a slice of n bytes with a boundary between two of b's pages near its middle.
// It starts at a multiple of 8, so it spans that boundary if n is 16 or more.
func Across(t require.TestingT, a *alloc.Allocator, b alloc.Block, n device.Size) alloc.Block {
	segments, err := a.SegmentsOf(b)
	require.NoError(t, err)
	boundary := device.Size(segments[len(segments)/2].Addr - b.Ptr())
	start := max(min(boundary-n/2, b.Size()-n), 0)
	part, err := b.Slice(start&^7, n)
	require.NoError(t, err)
	return part
}
