package commtest

import (
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/pagetest"
)

// spanning runs every kind of operation on blocks from before the group took their pool, which span pages.
func spanning(f fixture) {
	_, aliases := f.mem.Device().(device.Aliaser)
	if !aliases || f.c.Registration() != comm.RegisterAll {
		f.Skip("the device has no pages, or the group does not register all pools")
	}
	p, err := f.mem.NewPool(f.Name(), alloc.ByInvitation(), alloc.PoolPolicy(alloc.Lean), alloc.PoolPages(true))
	require.NoError(f, err)
	f.Cleanup(func() { assert.NoError(f, p.Close()) })
	// No test uses more blocks at once than this: mixedBatch has five, and unevenBatch two for each rank.
	blocks := make([]alloc.Block, max(5, 2*f.size))
	for i := range blocks {
		blocks[i] = pagetest.Spanning(f, f.mem, p, f.s)
		f.Cleanup(func() { assert.NoError(f, f.mem.Free(blocks[i])) })
	}
	f = f.on(f.c.Split(f.ctx, 0, f.rank))
	require.NoError(f, f.c.AddPool(f.ctx, p))
	allocated := p.Stats().AllocatedBytes.All.Current

	for _, spans := range []func(nth int) bool{
		func(int) bool { return true },
		func(int) bool { return f.rank == 0 },
		func(nth int) bool { return (nth+f.rank)%3 == 0 }, // So an operation has one block that spans and one that does not.
	} {
		made := 0
		f.source = func(n device.Size) alloc.Block {
			if made++; !spans(made) || n > pagetest.Size {
				return f.allocate(n)
			}
			return pagetest.Across(f, f.mem, blocks[made%len(blocks)], n)
		}
		tests := []func(fixture){largeReductions, allGather, broadcast, gather, scatter, allToAll, permute, unevenBatch, mixedBatch}
		if f.size > 1 {
			tests = append(tests, sendsInOrder)
		}
		for _, test := range tests {
			test(f)
		}
	}
	assert.Equal(f, allocated, p.Stats().AllocatedBytes.All.Current, "the staging blocks have been freed")
}
