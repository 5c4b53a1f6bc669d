package local

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/friend"
)

// expect returns an error unless every byte of b is want, once s has finished.
func expect(s *alloc.Stream, b alloc.Block, want byte) error {
	got := make([]byte, b.Size())
	if err := s.Download(context.Background(), got, b); err != nil {
		return err
	}
	if bytes.Count(got, []byte{want}) != len(got) {
		return fmt.Errorf("%v begins with %d, and should be all %d", b, got[0], want)
	}
	return nil
}

func front(b alloc.Block, n device.Size) alloc.Block {
	b, _ = b.Slice(0, min(n, b.Size()))
	return b
}

// step is a graph that sums in over the ranks into out, by way of a block that it frees.
type step struct {
	*alloc.Graph
	in, out alloc.Block
}

func (r rank) captureStep(ctx context.Context, s *alloc.Stream, p *alloc.Pool, in alloc.Block, scratch device.Size, meanwhile func()) (step, error) {
	made := step{in: in}
	var err error
	made.Graph, err = r.Capture(s, p, func(*alloc.Graph) error {
		whole, err := r.Alloc(scratch, s)
		if err != nil {
			return err
		}
		meanwhile()
		sum := front(whole, in.Size())
		if _, err = r.comm.AllReduce(ctx, in, sum, comm.Uint8, comm.Sum, s); err != nil {
			return err
		}
		if made.out, err = r.Alloc(in.Size(), s); err != nil {
			return err
		}
		return errors.Join(s.Copy(made.out, sum), r.Free(whole))
	})
	return made, err
}

// replay is for two ranks that give the same value.
func (g step) replay(s *alloc.Stream, value byte) error {
	if err := errors.Join(s.Fill(g.in, value), g.Launch(s)); err != nil {
		return err
	}
	return expect(s, g.out, 2*value)
}

// churn allocates, writes, checks and frees a block of p on s, and now and then empties the cache.
func (r rank) churn(p *alloc.Pool, s *alloc.Stream, random *rand.Rand) error {
	b, err := p.Alloc(1+device.Size(random.Int64N(int64(device.KiB<<random.IntN(16)))), s)
	if err != nil {
		return err
	}
	value := byte(random.Uint32())
	if err = s.Fill(front(b, 256), value); err == nil {
		err = expect(s, front(b, 256), value)
	}
	if err = errors.Join(err, r.Free(b)); err == nil && random.IntN(4) == 0 {
		return r.EmptyCache()
	}
	return err
}

// beside runs f on another goroutine, once for each call of turn, which waits only for the run before.
func beside(f func() error) (turn func(), stop func() error) {
	turns, result := make(chan struct{}), make(chan error)
	go func() {
		var err error
		for range turns {
			err = errors.Join(err, f())
		}
		result <- err
	}()
	return func() { turns <- struct{}{} }, func() error { close(turns); return <-result }
}

func TestGraphsForTwentyBatchSizesShareAPool(t *testing.T) {
	const batches, row = 20, 64
	errs := together(newRanks(t, segalloc.Host, 2), func(r rank) (err error) {
		s, sErr := r.NewStream()
		other, otherErr := r.NewStream()
		input, err := r.Alloc(batches*row, s)
		if err = errors.Join(err, sErr, otherErr); err != nil {
			return err
		}
		random := rand.New(rand.NewPCG(1, uint64(r.comm.Rank())))
		turn, stop := beside(func() error { return r.churn(r.DefaultPool(), other, random) })
		defer func() { err = errors.Join(err, stop()) }()

		var steps []step
		var pool *alloc.Pool
		for batch := device.Size(batches); batch > 0; batch-- {
			g, err := r.captureStep(t.Context(), s, pool, front(input, batch*row), batch*device.MiB, func() { turn(); turn(); turn() })
			if err != nil {
				return err
			}
			steps, pool = append(steps, g), g.Pool()
		}
		assert.Less(t, pool.Stats().ReservedBytes.All.Peak, 3*batches*device.MiB, "apart, they would take 210 MiB")

		order := rand.New(rand.NewPCG(2, 0))
		for len(steps) > 0 {
			for range 3 {
				turn()
				if err := steps[order.IntN(len(steps))].replay(s, byte(order.IntN(100))); err != nil {
					return err
				}
			}
			if err := errors.Join(r.Free(steps[0].out), steps[0].Close()); err != nil {
				return err
			}
			steps = steps[1:]
		}
		assert.NoError(t, pool.EmptyCache())
		assert.Zero(t, pool.Stats().ReservedBytes.All.Current)
		return r.comm.Err()
	})
	require.NoError(t, errors.Join(errs...))
}

func TestAGraphCannotBeLaunchedOnceAPeerHasAborted(t *testing.T) {
	ranks, ctx := newRanks(t, segalloc.Host, 2), t.Context()
	s, err := ranks[0].NewStream()
	require.NoError(t, err)
	in, err := ranks[0].Alloc(8, s)
	require.NoError(t, err)
	g, err := ranks[0].captureStep(ctx, s, nil, in, 8, func() {})
	require.NoError(t, errors.Join(err, ranks[1].comm.Abort(ctx)))
	assert.ErrorIs(t, g.Launch(s), comm.ErrAborted)
	assert.NoError(t, g.Close())
}

func TestAbortFreesAReplayThatWaitsForItsPeer(t *testing.T) {
	r, ctx := newRanks(t, segalloc.Host, 2)[0], t.Context()
	s, err := r.NewStream()
	require.NoError(t, err)
	in, err := r.Alloc(8, s)
	require.NoError(t, err)
	g, err := r.captureStep(ctx, s, nil, in, 8, func() {})
	require.NoError(t, err)
	require.NoError(t, g.Launch(s))
	assert.True(t, friend.Of(g.Graph).Busy())
	assert.Equal(t, flight.Captured, r.comm.Dump().Ops[0].State)
	require.NoError(t, r.comm.Abort(ctx))
	assert.ErrorIs(t, s.Synchronize(ctx), comm.ErrAborted, "what the replay has left is no result")
	assert.ErrorIs(t, g.Launch(s), comm.ErrAborted)
	assert.NoError(t, g.Close())
}

func TestTwoCollectivesOfARankCannotMeetEachOther(t *testing.T) {
	r, ctx := newRanks(t, segalloc.Host, 2)[0], t.Context()
	s, err := r.NewStream()
	require.NoError(t, err)
	in, err := r.Alloc(8, s)
	require.NoError(t, err)
	g, err := r.captureStep(ctx, s, nil, in, 8, func() {})
	require.NoError(t, errors.Join(err, g.Launch(s)))
	assert.ErrorContains(t, finish(r.comm.AllReduce(ctx, in, in, comm.Uint8, comm.Sum, nil)), "two collectives of one group at once")
	assert.NoError(t, errors.Join(r.comm.Abort(ctx), g.Close()))
}
