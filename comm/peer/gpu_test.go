//go:build gpu && linux

package peer_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/internal/gputest"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/comm/peer"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
)

const gpuTimeout = 10 * time.Second

var queues = map[string][]string{"many queues": nil, "one queue": {"CUDA_DEVICE_MAX_CONNECTIONS=1"}}

var loadNCCL = sync.OnceValues(func() (*nccl.Library, error) { return nccl.Load("") })

func joinNCCL(g *gputest.Rank) *comm.Comm {
	lib, err := loadNCCL()
	require.NoError(g, err)
	var id nccl.UniqueID
	if g.Index == 0 {
		id, err = lib.NewUniqueID()
		require.NoError(g, err)
	}
	c, err := lib.Create(g.Context(), g.Mem.Hooks, nccl.UniqueID(g.Exchange(id[:])[0]), g.Index, g.Size, comm.WithTimeout(gpuTimeout))
	require.NoError(g, err)
	return c
}

func mapOnGPU(g *gputest.Rank, n device.Size, options ...peer.Option) *rank {
	c := joinNCCL(g)
	r := &rank{Allocator: g.Mem.Allocator, t: g.T, index: g.Index, comm: c, stream: g.Stream, send: g.Alloc(n), recv: g.Alloc(n)}
	var err error
	r.buffer, err = peer.Map(g.Context(), c, r.recv, options...)
	require.NoError(g, err)
	return r
}

func (r *rank) leave() {
	require.NoError(r.t, r.buffer.Close(r.t.Context()))
	require.NoError(r.t, r.comm.Close(r.t.Context()))
}

// newCounter returns one at 0 that is raised for good when the test ends.
func newCounter(t *testing.T, s device.Stream) (device.Ptr, *atomic.Uint64) {
	dev := s.Device().(device.Sharer)
	p, err := dev.MapShared(s.Device().Info().Granularity)
	require.NoError(t, err)
	word, err := dev.HostBytes(p, 8)
	require.NoError(t, err)
	counter := (*atomic.Uint64)(unsafe.Pointer(&word[0]))
	counter.Store(0)
	t.Cleanup(func() { counter.Store(1 << 62) })
	return p, counter
}

func holdOnGPU(t *testing.T, s device.Stream) {
	p, _ := newCounter(t, s)
	require.NoError(t, s.(device.Signaler).Await(p, 1))
}

// soakOnGPU makes rank 1's stream slow. It leaves the GPU idle meanwhile, or it would slow the sender too.
func (r *rank) soakOnGPU() (corrupt, ahead int) {
	if r.index == 0 {
		return r.soak(func(int) {})
	}
	p, counter := newCounter(r.t, r.stream.Raw())
	enqueued := make(chan struct{}, rounds)
	var pacer sync.WaitGroup
	defer pacer.Wait()
	defer close(enqueued)
	pacer.Go(func() {
		for range enqueued {
			time.Sleep(500 * time.Microsecond)
			counter.Add(1)
		}
	})
	return r.soak(func(round int) {
		require.NoError(r.t, r.stream.Raw().(device.Signaler).Await(p, uint64(round+1)))
		enqueued <- struct{}{}
	})
}

func TestGPUASlowReceiverGetsEveryRound(t *testing.T) {
	for layout, route := range map[gputest.Layout]device.Route{gputest.Threads: device.Direct, gputest.Processes: device.ByDescriptor} {
		for name, env := range queues {
			t.Run(string(layout)+", "+name, func(t *testing.T) {
				t.Parallel()
				gputest.Job{Layout: layout, Env: env, Quiet: true, Timeout: 4 * gpuTimeout}.Run(t, func(g *gputest.Rank) {
					r := mapOnGPU(g, 256*device.KiB)
					require.Equal(g, route, r.buffer.Route(1-r.index))
					require.True(g, r.buffer.Copies(1-r.index))
					g.Barrier()
					corrupt, ahead := r.soakOnGPU()
					assert.Zero(g, corrupt)
					assert.Greater(g, ahead, lag, "the host runs ahead")
					g.Note("%d of %d rounds corrupt; the host was up to %d ahead", corrupt, rounds, ahead)

					r.buffer.SkipReady()
					if corrupt, _ = r.soakOnGPU(); r.index == 1 {
						g.Note("%d corrupt without the ready step", corrupt)
						// The streams of threads may share a hardware queue, which orders them by itself.
						assert.True(g, corrupt > 0 || layout == gputest.Threads)
					}
					g.Barrier()
					r.leave()
				})
			})
		}
	}
}

func TestGPUAKilledPeerIsAnErrorAndFreesTheStream(t *testing.T) {
	for name, env := range queues {
		for moment, hung := range map[string]bool{"before it is ready": true, "among copies": false} {
			t.Run(name+", "+moment, func(t *testing.T) {
				t.Parallel()
				job := gputest.Job{Layout: gputest.Processes, Env: env, Killed: []int{1}, Quiet: true, Timeout: 4 * gpuTimeout}
				job.Run(t, func(g *gputest.Rank) { outliveAPeer(g, hung) })
			})
		}
	}
}

func outliveAPeer(g *gputest.Rank, hung bool) {
	r := mapOnGPU(g, device.GiB)
	if hung && r.index == 1 {
		holdOnGPU(g.T, r.stream.Raw())
	}
	var work *peer.Work
	for range 100 {
		var err error
		work, err = r.permute(swap...)
		require.NoError(g, err)
	}
	require.NoError(g, work.Before(r.stream))
	brief, cancel := context.WithTimeout(g.Context(), 20*time.Millisecond)
	defer cancel()
	require.ErrorIs(g, r.stream.Synchronize(brief), context.DeadlineExceeded)
	if g.Barrier(); r.index == 1 {
		g.Post("killed", time.Now().AppendFormat(nil, time.RFC3339Nano))
		require.NoError(g, syscall.Kill(os.Getpid(), syscall.SIGKILL))
	}
	var died *comm.PeerError
	require.ErrorAs(g, work.Wait(g.Context()), &died)
	assert.Equal(g, comm.PeerError{Member: 1, Died: true, Fault: true}, *died)
	failed := time.Now()
	require.ErrorAs(g, r.stream.Synchronize(g.Context()), &died)
	killed, err := time.Parse(time.RFC3339Nano, string(g.Fetch("killed")))
	require.NoError(g, err)
	g.Note("the error came after %v, and the stream was free after %v", failed.Sub(killed), time.Since(killed))

	assert.ErrorAs(g, r.buffer.Close(g.Context()), &died)
	assert.NoError(g, r.comm.Abort(g.Context()))
	small := r.alloc(size)
	require.NoError(g, r.stream.Fill(small, 3))
	assert.True(g, r.holds(small, 3))
}

func TestGPUClosingGivesTheMemoryBack(t *testing.T) {
	for _, layout := range []gputest.Layout{gputest.Threads, gputest.Processes} {
		t.Run(string(layout), func(t *testing.T) {
			gputest.Job{Layout: layout, Quiet: true, Timeout: 4 * gpuTimeout}.Run(t, func(g *gputest.Rank) {
				r := mapOnGPU(g, device.GiB)
				available := func() device.Size {
					g.Barrier()
					defer g.Barrier()
					n, err := r.Device().Available()
					require.NoError(g, err)
					return n
				}
				require.NoError(g, errors.Join(r.Free(r.send), r.Free(r.recv), r.EmptyCache()))
				p, n, err := r.buffer.Memory(1 - r.index)
				require.NoError(g, errors.Join(err, r.stream.Raw().Fill(p, 1, n), r.stream.Synchronize(g.Context())))
				before := available()
				require.NoError(g, errors.Join(r.buffer.Close(g.Context()), r.EmptyCache()))
				assert.GreaterOrEqual(g, available(), before+device.GiB)
				require.NoError(g, r.comm.Close(g.Context()))
			})
		})
	}
}

func TestGPUBlocksThatSpanPagesAreMappedAndPermuted(t *testing.T) {
	for layout, route := range map[gputest.Layout]device.Route{gputest.Threads: device.Direct, gputest.Processes: device.ByDescriptor} {
		t.Run(string(layout), func(t *testing.T) {
			gputest.Job{Layout: layout, Quiet: true, Timeout: 4 * gpuTimeout}.Run(t, func(g *gputest.Rank) {
				r := &rank{Allocator: g.Mem.Allocator, t: g.T, index: g.Index, comm: joinNCCL(g), stream: g.Stream}
				r.takeSpanning(48 * device.MiB)
				var err error
				r.buffer, err = peer.Map(g.Context(), r.comm, r.recv)
				require.NoError(g, err)
				require.Equal(g, route, r.buffer.Route(1-r.index))
				r.swapNoise()
				r.leave()
			})
		})
	}
}

func TestGPUPermutesMixCopiesAndNCCL(t *testing.T) {
	gputest.Job{Layout: gputest.Processes, Size: 4, Quiet: true, Timeout: 4 * gpuTimeout}.Run(t, func(g *gputest.Rank) {
		r := mapOnGPU(g, device.MiB, peer.At(fmt.Sprint(g.Index/2), fmt.Sprint(g.Index)))
		require.Equal(g, []int{g.Index &^ 1, g.Index | 1}, r.buffer.Domain())
		for round := range 12 {
			pairs, want := ring(4, round%4), byte(0)
			if round >= 8 {
				pairs = pairs[1:]
			}
			for _, p := range pairs {
				if p.To == r.index {
					want = byte(1 + 4*round + p.From)
				}
			}
			require.NoError(g, r.stream.Fill(r.send, byte(1+4*round+r.index)))
			require.NoError(g, outcome(g.T)(r.permute(pairs...)))
			assert.True(g, r.holds(r.recv, want), "round %d", round)
		}
		r.leave()
	})
}

func TestGPUTheDetectorSaysWhereATransferIsStuck(t *testing.T) {
	keeper, err := segalloc.Open(segalloc.CUDA, 0) // of the context, between subtests
	require.NoError(t, err)
	defer func() { assert.NoError(t, keeper.Close()) }()
	eachJam(t, func(t *testing.T, j jam, first int) {
		var w world
		var all []*hooks.Hooks
		for i := range 2 {
			mem, err := segalloc.Open(segalloc.CUDA, 0)
			require.NoError(t, err)
			t.Cleanup(func() { assert.NoError(t, mem.Close()) })
			w, all = append(w, rankOn(t, i, mem.Allocator)), append(all, mem.Hooks)
		}
		w.join(t, all)
		t.Cleanup(w.end)
		j.check(t, w, first, func(s device.Stream) { holdOnGPU(t, s) })
	})
}

func (r *rank) swapByNCCL(send, recv alloc.Block) (*comm.Work, error) {
	other := 1 - r.index
	return r.comm.Batch(r.t.Context(), r.stream, comm.Op{Kind: comm.Send, Send: send, Peer: other}, comm.Op{Kind: comm.Recv, Recv: recv, Peer: other})
}

func TestGPUSpeedBesideNCCL(t *testing.T) {
	job := gputest.Job{Layout: gputest.Threads, Timeout: 4 * gpuTimeout}
	t.Run("NCCL uses the registrations", func(t *testing.T) {
		job.Run(t, func(g *gputest.Rank) {
			r := mapOnGPU(g, 16*device.MiB)
			for range 2 {
				work, err := r.swapByNCCL(r.send, r.recv)
				require.NoError(g, errors.Join(err, work.Wait(g.Context())))
			}
			assert.Regexp(g, fmt.Sprintf("IPC reuse buffer (%v|%v) ", r.send.Ptr(), r.recv.Ptr()), g.NCCLLog())
			r.leave()
		})
	})
	job.Quiet = true
	t.Run("times", func(t *testing.T) { job.Run(t, logSpeeds) })
}

// logSpeeds gives the best of several runs, in which the ranks swap their blocks.
func logSpeeds(g *gputest.Rank) {
	const runs, calls = 7, 20
	r, ctx := mapOnGPU(g, device.GiB), g.Context()
	type waiter interface{ Wait(context.Context) error }
	var value byte
	for _, n := range []device.Size{4 * device.KiB, device.MiB, 16 * device.MiB, 128 * device.MiB, device.GiB} {
		send, sendErr := r.send.Slice(0, n)
		recv, recvErr := r.recv.Slice(0, n)
		tail, tailErr := recv.Slice(n-4*device.KiB, 4*device.KiB)
		require.NoError(g, errors.Join(sendErr, recvErr, tailErr))
		measure := func(call func() (waiter, error)) float64 {
			value += 2
			require.NoError(g, errors.Join(r.stream.Fill(send, value+byte(r.index)), r.stream.Synchronize(ctx)))
			g.Barrier()
			best := time.Hour
			for range runs {
				var start time.Time
				for i := range calls + 1 {
					work, err := call()
					if require.NoError(g, err); i == 0 || i == calls { // the first lines the ranks up
						require.NoError(g, work.Wait(ctx))
					}
					if i == 0 {
						start = time.Now()
					}
				}
				best = min(best, time.Since(start)/calls)
			}
			g.Barrier()
			assert.True(g, r.holds(tail, value+byte(1-r.index)))
			return float64(best) / float64(time.Microsecond)
		}
		byCopy := func() (waiter, error) { return r.buffer.Permute(ctx, send, recv, swap, r.stream) }
		plain := measure(byCopy)
		r.buffer.DetectStuck(true)
		detecting := measure(byCopy)
		r.buffer.DetectStuck(false)
		byNCCL := measure(func() (waiter, error) { return r.swapByNCCL(send, recv) })
		if r.index == 0 {
			g.Note("%v: by copy %.1f us, with the detector %.1f us, NCCL %.1f us", n, plain, detecting, byNCCL)
		}
	}
	r.leave()
}
