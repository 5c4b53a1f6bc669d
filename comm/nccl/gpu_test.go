//go:build gpu

package nccl

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/internal/gputest"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
)

// leftover is what NCCL logs for each registration that it finds at teardown.
const leftover = "Cleanup buffer"

func TestGPUZeroCopy(t *testing.T) {
	for _, l := range []gputest.Layout{threads, processes} {
		t.Run(string(l), func(t *testing.T) {
			runPair(t, l, func(r *rank) {
				r.lifeCycle((*comm.Comm).Close) // the first loads NCCL's kernels, which stay
				before := r.available()
				for _, end := range []func(*comm.Comm, context.Context) error{(*comm.Comm).Abort, (*comm.Comm).Close} {
					r.lifeCycle(end)
					assert.Equal(r, before, r.available(), "the device's free memory")
				}
				assert.NotContains(r, r.NCCLLog(), leftover)
				assert.NotContains(r, r.NCCLLog(), "failed to IPC register")
				stats := r.Mem.Hooks.Stats()
				assert.Equal(r, stats.Registrations, stats.Deregistrations)
				r.Note("NCCL %v, %d registrations, %d 'IPC reuse buffer' lines, %d bytes free before and %d after",
					r.lib.Version(), stats.Registrations, strings.Count(r.NCCLLog(), "IPC reuse buffer"), before, r.available())
			})
		})
	}
}

func (r *rank) available() device.Size {
	r.Barrier()
	defer r.Barrier()
	free, err := r.Mem.Device().Available()
	require.NoError(r, err)
	return free
}

func (r *rank) lifeCycle(end func(*comm.Comm, context.Context) error) {
	send, early := r.Alloc(chunk), r.Alloc((1+worldSize)*chunk)
	middle, err := early.Slice(chunk, worldSize*chunk) // NCCL must cope with a buffer that does not start its segment.
	require.NoError(r, err)
	c := r.create()
	r.gather(c, send, middle, "a segment made before the communicator")

	late := r.Alloc(worldSize * chunk)
	r.gather(c, send, late, "a segment made after it")

	r.Free(send, early, late)
	require.NoError(r, r.Mem.EmptyCache())
	require.Empty(r, c.Segments())
	require.Zero(r, r.Mem.Stats().ReservedBytes.All.Current)
	send, again := r.Alloc(chunk), r.Alloc(worldSize*chunk)
	r.gather(c, send, again, "a segment made after emptying the cache")

	r.Barrier()
	require.Len(r, c.Segments(), int(r.Mem.Stats().Segment.All.Current))
	require.NoError(r, end(c, r.Context()))
	require.Empty(r, c.Segments())
	r.Free(send, again)
	require.NoError(r, r.Mem.EmptyCache())
}

// createRaw makes a communicator as an application would, without this package's help.
func (r *rank) createRaw() *engine {
	e, err := r.lib.newEngine(r.Mem.Hooks)
	require.NoError(r, err)
	e.rank, e.size, e.owned = r.Index, worldSize, true
	require.NoError(r, e.init(r.Context(), r.uniqueID()))
	return e
}

func (r *rank) rawGather(e *engine, send, recv alloc.Block) {
	require.NoError(r, e.call(r.Context(), "ncclAllGather", func() result {
		return e.api.allGather(send.Ptr(), recv.Ptr(), uintptr(send.Size()), int32(comm.Uint8), e.handle, r.Stream.ID())
	}))
}

// The check for leftovers can fail: here is a registration that the hooks know nothing of.
func TestGPUPlantedLeakIsLogged(t *testing.T) {
	runPair(t, processes, func(r *rank) {
		app := r.createRaw()
		seg, err := r.Mem.SegmentOf(r.Alloc(chunk))
		require.NoError(r, err)
		handle, err := app.Register(seg)
		require.NoError(r, err)
		require.NotEqual(r, hooks.Handle(0), handle)
		require.NoError(r, app.Close())
		assert.Contains(r, r.NCCLLog(), leftover)
	})
}

func TestGPUAdopt(t *testing.T) {
	runPair(t, processes, func(r *rank) {
		send, early := r.Alloc(chunk), r.Alloc(worldSize*chunk)
		app := r.createRaw()
		c, err := r.lib.Adopt(r.Context(), r.Mem.Hooks, app.handle)
		require.NoError(r, err)
		assert.Equal(r, []int{r.Index, worldSize}, []int{c.Rank(), c.Size()})
		r.gather(c, send, early, "a segment made before adopting")

		g, err := c.Lock(r.Context())
		require.NoError(r, err)
		late := r.Alloc(worldSize * chunk)
		require.NoError(r, g.Use(r.Stream, send, late))
		assert.Equal(r, r.Shared, r.checkGather(send, late, func() { r.rawGather(app, send, late) }), "zero copy for a block allocated under the lock")
		work, err := g.Unlock()
		require.NoError(r, err)
		require.NoError(r, work.Wait(r.Context()))

		r.Barrier()
		require.NoError(r, c.Close(r.Context()))
		r.Barrier()
		assert.False(r, r.checkGather(send, late, func() { r.rawGather(app, send, late) }), "alive, with nothing registered")
		require.NoError(r, app.Close())
		assert.NotContains(r, r.NCCLLog(), leftover)
	})
}

func TestGPUCreateGivesUpOnAMissingRank(t *testing.T) {
	runPair(t, processes, func(r *rank) {
		if id := r.uniqueID(); r.Index == 0 {
			ctx, cancel := context.WithTimeout(r.Context(), 2*time.Second)
			defer cancel()
			_, err := r.lib.Create(ctx, r.Mem.Hooks, id, 0, worldSize)
			assert.ErrorIs(r, err, context.DeadlineExceeded)
		}
		r.Barrier()
		r.gather(r.create(), r.Alloc(chunk), r.Alloc(worldSize*chunk), "the next communicator")
	})
}
