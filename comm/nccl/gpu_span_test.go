//go:build gpu

package nccl

import (
	"errors"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/internal/gputest"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/pagetest"
)

// spanning returns a block that spans pages. To grow a block puts it in pages even on a stream that has none yet.
func (r *rank) spanning(size device.Size) alloc.Block {
	b, err := r.Mem.Resize(r.Alloc(2*device.MiB), size)
	require.NoError(r, err)
	r.requireSpans(b)
	return b
}

func (r *rank) requireSpans(b alloc.Block) alloc.Block {
	_, err := r.Mem.SegmentOf(b)
	require.ErrorIs(r, err, alloc.ErrSpans)
	return b
}

func runWithSpans(t *testing.T, scenario func(*rank)) {
	if lib, err := loadOnce(); err == nil && lib.Version() < SpanVersion {
		t.Skipf("spans need NCCL %v", SpanVersion)
	}
	runPair(t, processes, scenario)
}

func (r *rank) closeAndCheck(c *comm.Comm) {
	r.Barrier()
	require.NoError(r, c.Close(r.Context()))
	assert.NotContains(r, r.NCCLLog(), leftover)
	assert.NotContains(r, r.NCCLLog(), "failed to IPC register")
	stats := r.Mem.Hooks.Stats()
	assert.Equal(r, stats.Registrations, stats.Deregistrations)
}

func (r *rank) reserved() device.Size { return r.Mem.Stats().ReservedBytes.All.Current }

func TestGPUSpans(t *testing.T) {
	runWithSpans(t, func(r *rank) {
		const size = pagetest.Size
		early := pagetest.Spanning(r, r.Mem.Allocator, r.Mem.DefaultPool(), r.Stream)
		c := r.create()
		require.True(r, c.TakesSpans())
		send := r.Alloc(chunk + device.Size(r.Index)*3*device.MiB) // So the ranks' blocks lie at different offsets.
		gatherInto := func(b alloc.Block, what string) {
			from, err := send.Slice(0, chunk)
			require.NoError(r, err)
			r.gather(c, from, r.requireSpans(pagetest.Across(r, r.Mem.Allocator, b, size)), what)
		}
		gatherInto(early, "a block from before the communicator")
		late := r.Alloc(size)
		gatherInto(late, "a block from after it")

		r.Free(late)
		before := r.reserved()
		grown := r.Alloc(size + size/2)
		require.Equal(r, late.Ptr(), grown.Ptr())
		require.Greater(r, r.reserved(), before)
		gatherInto(grown, "a block across old pages and new")

		r.Free(early)
		before = r.reserved()
		moved := r.Alloc(size + size/4)
		require.Less(r, r.reserved()-before, size/2, "most of its pages have come from the hole")
		gatherInto(moved, "a block on pages that have moved")
		r.Free(moved)
		back := r.Alloc(size)
		require.Equal(r, early.Ptr(), back.Ptr())
		gatherInto(back, "a block on pages that have moved back")

		r.Free(back)
		require.NoError(r, r.Mem.EmptyCache())
		gatherInto(r.Alloc(size), "a block on new pages at old addresses")
		gatherInto(grown, "a block whose neighbours have been unmapped")

		require.NoError(r, r.Mem.DefaultPool().Pause(r.Context(), alloc.KeepContents))
		require.NoError(r, r.Mem.DefaultPool().Resume(r.Context()))
		gatherInto(grown, "a block after a pause")
		r.Note("%d 'IPC reuse buffer' lines", strings.Count(r.NCCLLog(), "IPC reuse buffer"))
		r.closeAndCheck(c)
	})
}

// The host runs ahead, each rank has blocks of its own between the shared ones, and the cache is emptied under running collectives.
func TestGPUSpansWhilePagesComeAndGo(t *testing.T) {
	runWithSpans(t, func(r *rank) {
		check, c := r.newChecker(), r.create()
		shared, own := rand.New(rand.NewPCG(1, 0)), rand.New(rand.NewPCG(2, uint64(r.Index)))
		var kept [6]alloc.Block
		spanned := 0
		for i := range 300 {
			slot := &kept[own.IntN(len(kept))]
			r.Free(*slot)
			*slot = r.Alloc(device.Size(2+own.IntN(100)) * device.MiB)
			share, tag := device.Size(4+shared.IntN(40))*device.MiB, byte(i)
			recv := r.Alloc(worldSize * share)
			if _, err := r.Mem.SegmentOf(recv); err != nil {
				spanned++
			}
			send, err := recv.Slice(share*device.Size(r.Index), share)
			require.NoError(r, errors.Join(err, r.Stream.Fill(recv, ^tag), r.Stream.Fill(send, tag)))
			work, err := c.AllGather(r.Context(), send, recv, r.Stream)
			require.NoError(r, err)
			if own.IntN(10) == 0 {
				require.NoError(r, r.Mem.EmptyCache())
			}
			require.NoError(r, work.Before(r.Stream))
			check.expect(recv, tag, 0)
			r.Free(recv)
		}
		assert.Zero(r, check.failures())
		assert.Greater(r, spanned, 100)
		r.Note("%d of 300 blocks spanned; %d registrations", spanned, r.Mem.Hooks.Stats().Registrations)
		r.closeAndCheck(c)
	})
}

// The graph's collective uses a span that reaches beyond its block, and the pages out there must stay.
func TestGPUAGraphKeepsItsSpan(t *testing.T) {
	runWithSpans(t, func(r *rank) {
		pagetest.Fragment(r, r.Mem.Allocator, r.Mem.DefaultPool(), r.Stream)
		c := r.create()
		send, wide := r.Alloc(chunk), r.requireSpans(r.Alloc(4*worldSize*chunk))
		work, err := c.Broadcast(r.Context(), wide, 0, r.Stream)
		require.NoError(r, err)
		require.NoError(r, work.Wait(r.Context()))
		r.Free(wide)
		recv := r.requireSpans(r.Alloc(worldSize * chunk))
		g, err := r.Mem.Capture(r.Stream, nil, func(*alloc.Graph) error {
			_, err := c.AllGather(r.Context(), send, recv, r.Stream)
			return err
		})
		require.NoError(r, err)
		require.NoError(r, r.Mem.EmptyCache())
		assert.GreaterOrEqual(r, r.reserved(), wide.Size())
		r.checkGather(send, recv, func() { require.NoError(r, g.Launch(r.Stream)) })
		r.Barrier()
		r.Free(send, recv)
		require.NoError(r, errors.Join(g.Close(), r.Mem.EmptyCache()))
		assert.Zero(r, r.reserved())
		r.closeAndCheck(c)
	})
}

// NCCL would hang if the block of the pool that is by invitation were not registered.
func TestGPURanksAreNeverMixed(t *testing.T) {
	for _, l := range []gputest.Layout{threads, processes} {
		t.Run(string(l), func(t *testing.T) {
			runPair(t, l, func(r *rank) {
				pool, err := r.Mem.NewPool("apart", alloc.ByInvitation())
				require.NoError(r, err)
				c, send, recv := r.create(), r.Alloc(chunk), r.Alloc(worldSize*chunk)
				if r.Index == 0 {
					recv, err = pool.Alloc(recv.Size(), r.Stream)
					require.NoError(r, err)
				}
				r.gather(c, send, recv, "blocks of different pools")
				r.closeAndCheck(c)

				c = r.create([]comm.Option{comm.NoRegistration(), nil}[r.Index])
				assert.Empty(r, c.Segments())
				assert.False(r, r.checkGather(send, recv, func() { r.gatherOnce(c, send, recv) }))
				r.closeAndCheck(c)
			})
		})
	}
}
