//go:build gpu

package nccl

import (
	"context"
	"encoding/binary"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
)

// leftover is what NCCL logs for each registration that it finds at teardown.
const leftover = "Cleanup buffer"

func TestGPUZeroCopy(t *testing.T) {
	for _, l := range []layout{threads, processes} {
		t.Run(string(l), func(t *testing.T) {
			job(t, l, func(r *rank) {
				r.lifeCycle((*comm.Comm).Close) // the first loads NCCL's kernels, which stay
				before := r.available()
				for _, end := range []func(*comm.Comm, context.Context) error{(*comm.Comm).Abort, (*comm.Comm).Close} {
					r.lifeCycle(end)
					assert.Equal(r, before, r.available(), "the device's free memory")
				}
				assert.NotContains(r, r.log(), leftover)
				assert.NotContains(r, r.log(), "failed to IPC register")
				stats := r.mem.Hooks.Stats()
				assert.Equal(r, stats.Registrations, stats.Deregistrations)
				r.note("NCCL %v, %d registrations, %d 'IPC reuse buffer' lines, %d bytes free before and %d after",
					r.lib.Version(), stats.Registrations, strings.Count(r.log(), "IPC reuse buffer"), before, r.available())
			})
		})
	}
}

func (r *rank) available() device.Size {
	r.barrier()
	defer r.barrier()
	free, err := r.mem.Device().Available()
	require.NoError(r, err)
	return free
}

func (r *rank) lifeCycle(end func(*comm.Comm, context.Context) error) {
	r.free(r.alloc(3 * chunk)) // so that early is in the middle of its segment
	send, early := r.alloc(chunk), r.alloc(worldSize*chunk)
	c := r.create()
	r.gather(c, send, early, "a segment made before the communicator")

	late := r.alloc(worldSize * chunk)
	r.gather(c, send, late, "a segment made after it")

	r.free(send, early, late)
	require.NoError(r, r.mem.EmptyCache())
	require.Empty(r, c.Segments())
	require.Zero(r, r.mem.Stats().ReservedBytes.All.Current)
	send, again := r.alloc(chunk), r.alloc(worldSize*chunk)
	r.gather(c, send, again, "a segment made after emptying the cache")

	r.barrier()
	require.Len(r, c.Segments(), 2)
	require.NoError(r, end(c, r.Context()))
	require.Empty(r, c.Segments())
	r.free(send, again)
	require.NoError(r, r.mem.EmptyCache())
}

// createRaw makes a communicator as an application would, without this package's help.
func (r *rank) createRaw() *engine {
	e, err := r.lib.newEngine(r.mem.Hooks)
	require.NoError(r, err)
	e.rank, e.size, e.owned = r.index, worldSize, true
	require.NoError(r, e.init(r.Context(), r.uniqueID()))
	return e
}

func (r *rank) rawGather(e *engine, send, recv alloc.Block) {
	require.NoError(r, e.call(r.Context(), "ncclAllGather", func() result {
		return e.api.allGather(send.Ptr(), recv.Ptr(), uintptr(send.Size()), int32(comm.Uint8), e.handle, r.stream.ID())
	}))
}

// The check for leftovers can fail: here is a registration that the hooks know nothing of.
func TestGPUPlantedLeakIsLogged(t *testing.T) {
	job(t, processes, func(r *rank) {
		app := r.createRaw()
		seg, err := r.mem.SegmentOf(r.alloc(chunk))
		require.NoError(r, err)
		handle, err := app.Register(seg)
		require.NoError(r, err)
		require.NotEqual(r, hooks.Handle(0), handle)
		require.NoError(r, app.Close())
		assert.Contains(r, r.log(), leftover)
	})
}

func TestGPUAdopt(t *testing.T) {
	job(t, processes, func(r *rank) {
		send, early := r.alloc(chunk), r.alloc(worldSize*chunk)
		app := r.createRaw()
		c, err := r.lib.Adopt(r.Context(), r.mem.Hooks, app.handle)
		require.NoError(r, err)
		assert.Equal(r, []int{r.index, worldSize}, []int{c.Rank(), c.Size()})
		r.gather(c, send, early, "a segment made before adopting")

		g, err := c.Lock(r.Context())
		require.NoError(r, err)
		late := r.alloc(worldSize * chunk)
		require.NoError(r, g.Use(r.stream, send, late))
		assert.Equal(r, r.shared, r.checkGather(send, late, func() { r.rawGather(app, send, late) }), "zero copy for a block allocated under the lock")
		work, err := g.Unlock()
		require.NoError(r, err)
		require.NoError(r, work.Wait(r.Context()))

		r.barrier()
		require.NoError(r, c.Close(r.Context()))
		r.barrier()
		assert.False(r, r.checkGather(send, late, func() { r.rawGather(app, send, late) }), "alive, with nothing registered")
		require.NoError(r, app.Close())
		assert.NotContains(r, r.log(), leftover)
	})
}

func reduces[T int8 | int32 | uint16 | int64 | float32 | float64](r *rank, c *comm.Comm, t comm.DataType, op comm.Reduction, ranks [worldSize][]T, want []T) {
	data, err := binary.Append(nil, binary.NativeEndian, ranks[r.index])
	require.NoError(r, err)
	b := r.alloc(device.Size(len(data)))
	require.NoError(r, r.stream.Upload(b, data))
	_, err = c.AllReduce(r.Context(), b, b, t, op, r.stream)
	require.NoError(r, err)
	require.NoError(r, r.stream.Download(r.Context(), data, b))
	got := make([]T, len(want))
	_, err = binary.Decode(data, binary.NativeEndian, got)
	require.NoError(r, err)
	assert.Equal(r, want, got, "type %d, reduction %d", t, op)
}

func TestGPUAllReduce(t *testing.T) {
	job(t, processes, func(r *rank) {
		c := r.create()
		reduces(r, c, comm.Float32, comm.Sum, [...][]float32{{1.5, -2}, {4, 0.25}}, []float32{5.5, -1.75})
		reduces(r, c, comm.Float64, comm.Average, [...][]float64{{1, 2}, {4, -2}}, []float64{2.5, 0})
		reduces(r, c, comm.Int32, comm.Max, [...][]int32{{-5, 7}, {3, -9}}, []int32{3, 7})
		reduces(r, c, comm.Int8, comm.Min, [...][]int8{{-5, 7}, {3, -9}}, []int8{-5, -9})
		reduces(r, c, comm.Int64, comm.Product, [...][]int64{{1 << 33, -2}, {3, 9}}, []int64{3 << 33, -18})
		reduces(r, c, comm.Float16, comm.Sum, [...][]uint16{{0x3c00}, {0x4000}}, []uint16{0x4200})  // 1 + 2
		reduces(r, c, comm.BFloat16, comm.Sum, [...][]uint16{{0x3f80}, {0x4000}}, []uint16{0x4040}) // 1 + 2
	})
}

func TestGPUCreateGivesUpOnAMissingRank(t *testing.T) {
	job(t, processes, func(r *rank) {
		if id := r.uniqueID(); r.index == 0 {
			ctx, cancel := context.WithTimeout(r.Context(), 2*time.Second)
			defer cancel()
			_, err := r.lib.Create(ctx, r.mem.Hooks, id, 0, worldSize)
			assert.ErrorIs(r, err, context.DeadlineExceeded)
		}
		r.barrier()
		r.gather(r.create(), r.alloc(chunk), r.alloc(worldSize*chunk), "the next communicator")
	})
}
