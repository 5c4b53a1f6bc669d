//go:build gpu

package nccl

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/internal/gputest"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/pagetest"
	"github.com/segalloc/segalloc/internal/poll"
)

func (r *rank) newPool(name string) *alloc.Pool {
	p, err := r.Mem.NewPool(name)
	require.NoError(r, err)
	return p
}

func (r *rank) head(b alloc.Block, n device.Size) alloc.Block {
	part, err := b.Slice(0, n)
	require.NoError(r, err)
	return part
}

// churn has another goroutine map, use and release segments until stop. await returns after a whole round of that.
func (r *rank) churn() (await, stop func()) {
	s := r.newStream()
	var rounds atomic.Int64
	ctx, cancel := context.WithCancel(r.Context())
	done := make(chan error, 1)
	go func() {
		random := rand.New(rand.NewPCG(2, uint64(r.Index)))
		var err error
		for ; err == nil && ctx.Err() == nil; rounds.Add(1) {
			var b alloc.Block
			if b, err = r.Mem.Alloc(device.Size(1+random.IntN(64))*device.MiB, s); err == nil {
				err = errors.Join(s.Fill(b, 0xee), r.Mem.Free(b), r.Mem.EmptyCache())
			}
		}
		done <- err
	}()
	await = func() {
		until := rounds.Load() + 2
		require.NoError(r, poll.For(time.Minute, func() (bool, error) { return rounds.Load() >= until || len(done) > 0, nil }))
	}
	return await, func() {
		cancel()
		require.NoError(r, <-done)
	}
}

// sumThroughScratch enqueues out = the sum of the ranks' in, by way of blocks that it allocates and frees.
func (r *rank) sumThroughScratch(c *comm.Comm, out, in alloc.Block) error {
	scratch, sum := r.Alloc(in.Size()), r.Alloc(in.Size())
	defer r.Free(scratch, sum)
	if err := r.Stream.Copy(scratch, in); err != nil {
		return err
	}
	if _, err := c.AllReduce(r.Context(), scratch, sum, comm.Int32, comm.Sum, r.Stream); err != nil {
		return err
	}
	return r.Stream.Copy(out, sum)
}

func TestGPUGraphsShareAPool(t *testing.T) {
	const batches, row = 20, 3 * device.MiB
	for _, l := range []gputest.Layout{threads, processes} {
		t.Run(string(l), func(t *testing.T) {
			runPair(t, l, func(r *rank) {
				check, c, pool := r.newChecker(), r.create(), r.newPool("graphs")
				in, out := r.Alloc(batches*row), r.Alloc(batches*row)
				require.NoError(r, r.sumThroughScratch(c, out, in))
				require.Zero(r, check.failures())

				await, stop := r.churn()
				var graphs []*alloc.Graph
				// Upwards from the middle, so that captures map segments; then the rest, so that they share them.
				sizes := make([]device.Size, batches)
				for i := range sizes {
					sizes[i] = device.Size((i+batches-4)%batches+1) * row
					g, err := r.Mem.Capture(r.Stream, pool, func(*alloc.Graph) error {
						defer await()
						return r.sumThroughScratch(c, r.head(out, sizes[i]), r.head(in, sizes[i]))
					})
					require.NoError(r, err)
					graphs = append(graphs, g)
				}
				stats := pool.Stats()
				assert.Positive(r, stats.DeviceAllocs, "segments mapped inside captures")
				assert.Less(r, stats.ReservedBytes.All.Current, batches*(batches+1)*row/2, "under half of what separate pools would need")

				value := byte(0)
				for range 3 {
					for i, g := range graphs {
						// Ranks that are threads on one GPU share a context. A rank that runs far ahead blocks in the driver,
						// and so keeps its peer from the driver calls that it is waiting for. Nor may a graph be made while a collective waits.
						r.Barrier()
						value++
						require.NoError(r, r.Stream.Fill(in, value+byte(r.Index)))
						require.NoError(r, g.Launch(r.Stream))
						check.expect(r.head(out, sizes[i]), 2*value+1, 0)
					}
					assert.Zero(r, check.failures())
				}
				stop()

				err := pool.Pause(r.Context(), alloc.DiscardContents)
				assert.ErrorIs(r, err, alloc.ErrBusy)
				assert.False(r, pool.Paused())
				r.Note("%d graphs in %v and %d segments; %d segments released meanwhile; %v",
					len(graphs), stats.ReservedBytes.All.Current, stats.DeviceAllocs, r.Mem.Stats().DeviceFrees, err)

				r.Barrier()
				require.NoError(r, c.Abort(r.Context()), "with the graphs still alive")
				assert.ErrorIs(r, graphs[0].Launch(r.Stream), comm.ErrAborted)
				assert.NotContains(r, r.NCCLLog(), leftover)
				assert.Regexp(r, fmt.Sprintf("rank %d nRanks .* Abort START", r.Index), r.NCCLLog(), "it is freed, not abandoned")
			})
		})
	}
}

// Only rank 0's blocks span pages. NCCL would hang if they reached it as they are, beside rank 1's registered ones.
func TestGPUOneRankStagesItsBlocks(t *testing.T) {
	for _, l := range []gputest.Layout{threads, processes} {
		t.Run(string(l), func(t *testing.T) {
			runPair(t, l, func(r *rank) {
				var in, out alloc.Block
				if r.Index == 0 {
					in = pagetest.Spanning(r, r.Mem.Allocator, r.Mem.DefaultPool(), r.Stream)
					out = pagetest.Spanning(r, r.Mem.Allocator, r.Mem.DefaultPool(), r.Stream)
				}
				check, c := r.newChecker(), r.create()
				if r.Index == 1 {
					in, out = r.Alloc(pagetest.Size), r.Alloc(pagetest.Size)
				}
				sum := func(*alloc.Graph) error {
					w, err := c.AllReduce(r.Context(), in, out, comm.Int32, comm.Sum, r.Stream)
					if err != nil {
						return err
					}
					return w.Before(r.Stream)
				}
				require.NoError(r, errors.Join(r.Stream.Fill(in, byte(1+r.Index)), sum(nil)))
				check.expect(out, 3, 0)
				require.Zero(r, check.failures())

				r.Barrier() // Ranks in one context: the driver may make a graph only while no collective waits on the GPU.
				g, err := r.Mem.Capture(r.Stream, nil, sum)
				require.NoError(r, err)
				r.Barrier()
				require.NoError(r, errors.Join(r.Stream.Fill(in, byte(2+r.Index)), g.Launch(r.Stream)))
				check.expect(out, 5, 0)
				assert.Zero(r, check.failures())
				r.Barrier()
				require.NoError(r, errors.Join(g.Close(), c.Close(r.Context())))
			})
		})
	}
}

// The application captures in the strictest mode, and keeps its graph past the abort.
func TestGPUAnnouncedCapture(t *testing.T) {
	runPair(t, processes, func(r *rank) {
		const globalMode = 0
		begin := driverCall[func(device.StreamID, int32) int32](r, "cuStreamBeginCapture_v2")
		end := driverCall[func(device.StreamID, *uintptr) int32](r, "cuStreamEndCapture")
		instantiate := driverCall[func(*uintptr, uintptr, uint64) int32](r, "cuGraphInstantiateWithFlags")
		launch := driverCall[func(uintptr, device.StreamID) int32](r, "cuGraphLaunch")
		check, c := r.newChecker(), r.create()
		in, out := r.Alloc(chunk), r.Alloc(chunk)
		require.NoError(r, r.sumThroughScratch(c, out, in))
		await, stop := r.churn()

		runtime.LockOSThread() // such a capture must end on the thread that began it
		defer runtime.UnlockOSThread()
		g, err := r.Mem.AnnounceCapture(r.Stream, nil)
		require.NoError(r, err)
		var graph, exec uintptr
		r.onGPU(func() int32 { return begin(r.Stream.ID(), globalMode) })
		require.NoError(r, r.sumThroughScratch(c, out, in))
		await()
		r.onGPU(func() int32 { return end(r.Stream.ID(), &graph) })
		require.NoError(r, g.EndCapture())
		stop()

		r.onGPU(func() int32 { return instantiate(&exec, graph, 0) })
		require.NoError(r, r.Stream.Fill(in, 7+byte(r.Index)))
		r.onGPU(func() int32 { return launch(exec, r.Stream.ID()) })
		check.expect(out, 15, 0)
		assert.Zero(r, check.failures())

		r.Barrier()
		ctx, cancel := context.WithTimeout(r.Context(), 3*time.Second)
		defer cancel()
		assert.ErrorContains(r, c.Abort(ctx), g.String())
		r.onGPU(func() int32 { return driverCall[func(uintptr) int32](r, "cuGraphExecDestroy")(exec) })
		r.onGPU(func() int32 { return driverCall[func(uintptr) int32](r, "cuGraphDestroy")(graph) })
		require.NoError(r, g.Close())
		require.NoError(r, c.Abort(r.Context()))
		assert.NotContains(r, r.NCCLLog(), leftover)
	})
}

// Rank 0 launches a graph whose collective the peer never joins.
func TestGPUAbortOfAHungGraph(t *testing.T) {
	for _, register := range []string{"1", ""} {
		t.Run("NCCL_GRAPH_REGISTER_"+register, func(t *testing.T) {
			t.Setenv("NCCL_GRAPH_REGISTER", register)
			runPair(t, processes, func(r *rank) {
				var before device.Size
				for round, hang := range []bool{false, false, true, true, true} {
					c, in, out := r.create(), r.Alloc(chunk), r.Alloc(chunk)
					logged := len(r.NCCLLog())
					g, err := r.Mem.Capture(r.Stream, nil, func(*alloc.Graph) error { return r.sumThroughScratch(c, out, in) })
					require.NoError(r, err)
					require.NoError(r, errors.Join(g.Launch(r.Stream), r.Stream.Synchronize(r.Context())))
					assert.Equal(r, r.Shared, strings.Contains(r.NCCLLog()[logged:], "IPC register buffer"), "zero copy in a graph")
					r.Barrier()
					if hang && r.Index == 0 {
						require.NoError(r, g.Launch(r.Stream))
					}
					if hang {
						require.NoError(r, c.Abort(r.Context()))
					} else {
						require.NoError(r, c.Close(r.Context()))
					}
					r.Free(in, out)
					require.NoError(r, errors.Join(g.Close(), r.Mem.EmptyCache()))
					assert.Zero(r, r.Mem.Stats().ReservedBytes.All.Current)
					if after := r.available(); round > 0 {
						r.Note("hang %v: the GPU has %v less free", hang, before-after)
						assert.True(r, after == before || hang && register == "1", "%v is lost", before-after)
					}
					before = r.available()
				}
				if r.lib.CanRevoke() { // Otherwise the registrations under the hung graph are left to NCCL's abort.
					assert.NotContains(r, r.NCCLLog(), leftover)
				}
			})
		})
	}
}

func TestGPUPause(t *testing.T) {
	const size = device.GiB
	for _, l := range []gputest.Layout{threads, processes} {
		t.Run(string(l), func(t *testing.T) {
			runPair(t, l, func(r *rank) {
				check, c := r.newChecker(), r.create()
				weights, scratch := r.newPool("weights"), r.newPool("graphs")
				allocIn := func(size device.Size) alloc.Block {
					b, err := weights.Alloc(size, r.Stream)
					require.NoError(r, err)
					return b
				}
				model, send, recv, out := allocIn(size), allocIn(chunk), allocIn(worldSize*chunk), r.Alloc(size)
				r.gather(c, send, recv, "a pool before its pause") // so that the peer has mapped them too
				g, err := r.Mem.Capture(r.Stream, scratch, func(*alloc.Graph) error {
					between := r.Alloc(size)
					defer r.Free(between)
					return errors.Join(r.Stream.Copy(between, model), r.Stream.Copy(out, between))
				})
				require.NoError(r, err)
				require.NoError(r, g.Launch(r.Stream))

				for value := range byte(2) {
					held := weights.Stats().ReservedBytes.All.Current + scratch.Stats().ReservedBytes.All.Current
					before := r.available()
					check.expect(check.wrong, 0, 200*time.Millisecond) // the pause must wait for the fill behind this
					require.NoError(r, r.Stream.Fill(model, 40+value))
					require.NoError(r, weights.Pause(r.Context(), alloc.KeepContents))
					require.NoError(r, scratch.Pause(r.Context(), alloc.DiscardContents))
					gained := r.available() - before
					assert.GreaterOrEqual(r, gained, r.ranksOnThisGPU()*held-8*device.MiB, "less the page tables of the host copy")
					assert.ErrorIs(r, g.Launch(r.Stream), alloc.ErrPaused)
					assert.Len(r, c.Segments(), int(r.Mem.DefaultPool().Stats().Segment.All.Current))

					start := time.Now()
					require.NoError(r, errors.Join(weights.Resume(r.Context()), scratch.Resume(r.Context())))
					r.Note("pausing %v a rank freed %v on the GPU; resuming took %v", held, gained, time.Since(start).Round(time.Millisecond))
					require.NoError(r, g.Launch(r.Stream))
					check.expect(model, 40+value, 0)
					check.expect(out, 40+value, 0)
					assert.Zero(r, check.failures())
					r.gather(c, send, recv, "a pool after its pause")
				}
				r.Barrier()
			})
		})
	}
}

func (r *rank) ranksOnThisGPU() device.Size {
	if r.GPUs > 1 {
		return 1
	}
	return worldSize
}
