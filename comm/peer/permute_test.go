//go:build linux

package peer_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/peer"
	"github.com/segalloc/segalloc/device"
)

func somePairs(random *rand.Rand, ranks int) (pairs []comm.Pair) {
	for from, to := range random.Perm(ranks) {
		if random.IntN(5) > 0 {
			pairs = append(pairs, pair(from, to))
		}
	}
	return pairs
}

func TestPermutesMixCopiesAndTheCommunicator(t *testing.T) {
	w, random := newWorld(t, "a1X b1X a2X b1X a1X c1").mapped(), rand.New(rand.NewPCG(1, 2))
	w.checkPermute()
	for range 100 {
		w.checkPermute(somePairs(random, len(w))...)
	}
}

// Each rank passes on what it last got, so one wrong order anywhere shows at the end.
func TestMixedPermutesQueueUp(t *testing.T) {
	const steps = 61
	w := newWorld(t, "a1 a2 b1 b1 c1").mapped()
	w.each(func(r *rank) {
		assert.NoError(t, r.stream.Fill(r.send, byte(r.index)))
		for range steps {
			work, err := r.permute(ring(len(w), 1)...)
			if !assert.NoError(t, err) || !assert.NoError(t, errors.Join(work.Before(r.stream), r.stream.Copy(r.send, r.recv))) {
				return
			}
		}
		assert.True(t, r.holds(r.recv, byte((r.index+len(w)-steps%len(w))%len(w))))
	})
}

func TestRecvCanBeASlice(t *testing.T) {
	w := newWorld(t, "a1 a2").mapped()
	w.each(func(r *rank) {
		assert.NoError(t, errors.Join(r.stream.Fill(r.send, byte(1+r.index)), r.stream.Fill(r.recv, 9)))
		for _, n := range []device.Size{0, 3} {
			send, _ := r.send.Slice(7, n)
			recv, _ := r.recv.Slice(device.Size(1+r.index), n)
			work, err := r.buffer.Permute(t.Context(), send, recv, swap, r.stream)
			assert.NoError(t, errors.Join(err, work.Wait(t.Context())))
		}
		got := make([]byte, 6)
		assert.NoError(t, r.stream.Download(t.Context(), got, r.recv))
		assert.Equal(t, [][]byte{{9, 2, 2, 2, 9, 9}, {9, 9, 1, 1, 1, 9}}[r.index], got)
	})
}

func TestAPairWaitsForNoOtherRank(t *testing.T) {
	w, pairs := newWorld(t, "a1 a2 a3 a4").mapped(), []comm.Pair{pair(0, 1), pair(2, 3)}
	for _, part := range []world{w[:2], w[2:]} {
		part.each(func(r *rank) {
			work, err := r.permute(pairs...)
			assert.NoError(t, errors.Join(err, work.Wait(t.Context())))
		})
	}
}

func TestSendIsNotReusedUntilItHasBeenCopied(t *testing.T) {
	w := newWorld(t, "a1 a2").mapped()
	r := w[0]
	require.NoError(t, r.stream.Fill(r.send, 7))
	release := hold(t, w[1].stream.Raw())
	works := w.permute(pair(0, 1))
	require.NoError(t, r.Free(r.send))
	other := r.alloc(size)
	assert.NotEqual(t, r.send.Ptr(), other.Ptr())
	require.NoError(t, r.stream.Fill(other, 8))

	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	assert.ErrorIs(t, works[0].Wait(ctx), context.DeadlineExceeded)
	release()
	require.NoError(t, errors.Join(works[0].Wait(t.Context()), works[1].Wait(t.Context()), works[1].Before(nil)))
	assert.True(t, w[1].holds(w[1].recv, 7))
	require.NoError(t, r.EmptyCache())
	assert.Equal(t, r.send.Ptr(), r.alloc(size).Ptr())
}

func TestBadArgumentsChangeNothing(t *testing.T) {
	w := newWorld(t, "a1 a2").mapped()
	r, ctx := w[0], t.Context()
	freed := r.alloc(size)
	require.NoError(t, r.Free(freed))
	onHost, err := r.HostPool().Alloc(size, nil)
	require.NoError(t, err)
	ended, cancel := context.WithCancel(ctx)
	cancel()
	refuses := func(want error) func(*peer.Work, error) {
		return func(_ *peer.Work, err error) { t.Helper(); assert.ErrorIs(t, err, want) }
	}
	refuses(alloc.ErrInvalid)(r.permute(pair(0, 2)))
	refuses(alloc.ErrInvalid)(r.permute(pair(0, 1), pair(1, 1)))
	refuses(alloc.ErrInvalid)(r.buffer.Permute(ctx, r.recv, r.send, swap, nil))
	refuses(alloc.ErrInvalid)(r.buffer.Permute(ctx, r.recv, r.recv, swap, nil))
	refuses(alloc.ErrInvalid)(r.buffer.Permute(ctx, r.alloc(8), r.recv, swap, nil))
	refuses(alloc.ErrInvalid)(r.buffer.Permute(ctx, onHost, r.recv, swap, nil))
	refuses(alloc.ErrFreed)(r.buffer.Permute(ctx, freed, r.recv, swap, nil))
	refuses(alloc.ErrForeign)(r.buffer.Permute(ctx, r.send, r.recv, swap, w[1].stream))
	refuses(context.Canceled)(r.buffer.Permute(ended, r.send, r.recv, swap, nil))

	work := w.permute(swap...)[0]
	graph, err := r.Capture(r.stream, nil, func(*alloc.Graph) error {
		refuses(alloc.ErrCapturing)(r.permute(swap...))
		refuses(alloc.ErrCapturing)(nil, work.Before(r.stream))
		return nil
	})
	require.NoError(t, errors.Join(err, graph.Close(), work.Wait(ctx), w[1].stream.Synchronize(ctx)))
	w.each(func(r *rank) {
		work, err := r.permute()
		assert.NoError(t, errors.Join(err, work.Wait(ctx)))
	})
	w.checkPermute(swap...)
}

func TestTheDetectorCostsOneSignalAndNoneWhenOff(t *testing.T) {
	w := newWorld(t, "a1 a1").mapped()
	signals := w[0].buffer.Signals()
	for _, c := range []struct {
		on   bool
		want int
	}{{false, 3}, {true, 4}, {false, 3}} {
		*signals = 0
		w[0].buffer.DetectStuck(c.on)
		w.checkPermute(swap...)
		assert.Equal(t, c.want, *signals)
	}
}

func TestASliceCanBeMappedAndIsTheLimit(t *testing.T) {
	w := newWorld(t, "a1 a2")
	whole := w[0].recv
	for _, r := range w {
		r.send, _ = r.send.Slice(0, 8)
		r.recv, _ = r.recv.Slice(8, 8)
	}
	w.mapped().checkPermute(swap...)
	for _, offset := range []device.Size{7, 9} {
		w[0].recv, _ = whole.Slice(offset, 8)
		_, err := w[0].permute()
		assert.ErrorContains(t, err, "not inside the buffer")
	}
}
