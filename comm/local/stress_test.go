package local

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
)

// stressed is one rank of the stress. Its own goroutine captures, replays and
// reduces, while others pause, copy through pinned memory, allocate and attach.
type stressed struct {
	rank
	t                 *testing.T
	seed              uint64
	weights, lockstep *alloc.Pool
	stops             []func() error
}

func (r *stressed) must(err error) {
	if err != nil {
		r.t.Error(err)
	}
}

func (r *stressed) stream() *alloc.Stream {
	s, err := r.NewStream()
	r.must(err)
	return s
}

func (r *stressed) pool(name string, options ...alloc.PoolOption) *alloc.Pool {
	p, err := r.NewPool(name, options...)
	r.must(err)
	return p
}

func (r *stressed) start(f func(*alloc.Stream, *rand.Rand) error) (turn func()) {
	s, random := r.stream(), rand.New(rand.NewPCG(r.seed, uint64(10*len(r.stops)+r.comm.Rank())))
	turn, stop := beside(func() error { return f(s, random) })
	r.stops = append(r.stops, stop)
	return turn
}

func unlessPaused(err error) error {
	if errors.Is(err, alloc.ErrPaused) {
		return nil
	}
	return err
}

// startNeighbours returns a function that gives each a turn.
func (r *stressed) startNeighbours(ctx context.Context) func() {
	kept, err := r.weights.Alloc(device.KiB, nil)
	r.must(errors.Join(err, r.DefaultStream().Fill(kept, 42)))
	turns := []func(){
		r.start(func(s *alloc.Stream, _ *rand.Rand) error {
			return errors.Join(r.weights.Pause(ctx, alloc.KeepContents), r.weights.Resume(ctx), expect(s, kept, 42))
		}),
		r.start(func(s *alloc.Stream, random *rand.Rand) error { return r.churn(r.DefaultPool(), s, random) }),
		r.start(func(s *alloc.Stream, random *rand.Rand) error {
			return unlessPaused(r.roundTrip(s, byte(random.Uint32())))
		}),
		r.start(func(s *alloc.Stream, _ *rand.Rand) error { return unlessPaused(r.computeGraph(s, kept)) }),
		r.start(func(*alloc.Stream, *rand.Rand) error {
			comms, err := New(ctx, []*hooks.Hooks{r.Hooks})
			if err != nil {
				return err
			}
			return comms[0].Abort(ctx)
		}),
	}
	return func() {
		for _, turn := range turns {
			turn()
		}
	}
}

// roundTrip sends a value to the pool that is being paused from pinned memory, which it frees at once.
func (r *stressed) roundTrip(s *alloc.Stream, value byte) error {
	b, err := r.weights.Alloc(64, s)
	if err != nil {
		return err
	}
	defer func() { r.must(r.Free(b)) }()
	staging, err := r.HostPool().Alloc(64, nil)
	r.must(err)
	data, err := r.Bytes(staging)
	r.must(err)
	copy(data, slices.Repeat([]byte{value}, 64))
	err = s.Copy(b, staging)
	if r.must(r.Free(staging)); err != nil {
		return err
	}
	return expect(s, b, value)
}

// computeGraph captures and replays a read of the pool that is being paused.
func (r *stressed) computeGraph(s *alloc.Stream, kept alloc.Block) error {
	var out alloc.Block
	defer func() { r.must(r.Free(out)) }()
	g, err := r.Capture(s, nil, func(*alloc.Graph) (err error) {
		if out, err = r.Alloc(kept.Size(), s); err != nil {
			return err
		}
		return s.Copy(out, kept)
	})
	if err != nil {
		return err
	}
	defer func() { r.must(g.Close()) }()
	if err := g.Launch(s); err != nil {
		return err
	}
	return expect(s, out, 42)
}

// run returns where the lockstep pool put each block.
func (r *stressed) run(ctx context.Context) (places []string) {
	r.weights, r.lockstep = r.pool("weights"), r.pool("lockstep", alloc.Lockstep())
	s, shared, neighbours := r.stream(), r.pool("graphs"), r.startNeighbours(ctx)
	calls := rand.New(rand.NewPCG(r.seed, 1000))
	var steps []step
	for range 40 {
		neighbours()
		b, err := r.lockstep.Alloc(1+device.Size(calls.IntN(3<<20)), s)
		r.must(err)
		seg, err := r.SegmentOf(b)
		r.must(err)
		places = append(places, fmt.Sprint(seg.Size, b.Ptr()-seg.Addr))
		value, in := byte(calls.IntN(100)), front(b, 64)

		if calls.IntN(2) == 0 {
			r.must(s.Fill(in, value))
			work, err := r.comm.AllReduce(ctx, in, in, comm.Uint8, comm.Sum, s)
			r.must(errors.Join(err, work.Before(s), expect(s, in, 2*value), r.Free(b)))
		} else {
			g, err := r.captureStep(ctx, s, shared, in, b.Size(), neighbours)
			r.must(err)
			if steps = append(steps, g); len(steps) > 3 {
				r.must(errors.Join(r.Free(steps[0].out), steps[0].Close()))
				steps = steps[1:]
			}
			r.must(steps[calls.IntN(len(steps))].replay(s, value))
		}
	}
	for _, stop := range r.stops {
		r.must(stop())
	}
	return places
}

func TestStressOfGraphsPausesAndPinnedMemory(t *testing.T) {
	for seed := range uint64(4) {
		var places [2][]string
		together(newRanks(t, segalloc.Host, 2), func(r rank) error {
			places[r.comm.Rank()] = (&stressed{rank: r, t: t, seed: seed}).run(t.Context())
			return nil
		})
		require.Equal(t, places[0], places[1])
	}
}
