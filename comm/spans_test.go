package comm_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/local"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/pagetest"
)

func withFeatures(f comm.Features) comm.Option {
	return comm.WithEngineWrapper(func(_ *hooks.Hooks, _ string, e comm.Engine) comm.Engine { return featured{e, f} })
}

func withSpans(longest int) comm.Option {
	return withFeatures(comm.Features{LongestSpan: longest, RegisterSpan: func([]alloc.Segment) (hooks.Handle, error) { return 2, nil }})
}

// run sees an operation through.
func (a actor) run(b alloc.Block) {
	t := a.stage.t
	w, err := a.Batch(t.Context(), nil, reduction(b))
	require.NoError(t, err)
	a.fakeEngine.finish()
	require.NoError(t, w.Wait(t.Context()))
}

// Local ranks fail an operation whose memory is not in one registration from its launch to its end.
func TestSpansHoldWhilePagesComeAndGo(t *testing.T) {
	for seed := range uint64(3) {
		w := newWorld(t, 2)
		g, err := local.New(t.Context(), []*hooks.Hooks{w.Devices[0].Hooks, w.Devices[1].Hooks.WithPools()})
		require.NoError(t, err)
		require.NoError(t, g.Each(t.Context(), func(ctx context.Context, c *comm.Comm) error {
			a, random := c.Allocator(), rand.New(rand.NewPCG(seed, uint64(c.Rank())))
			pagetest.Fragment(t, a, a.DefaultPool(), nil)
			var live [4]alloc.Block
			for round := range 60 {
				slot, size := &live[random.IntN(len(live))], device.Size(2+random.IntN(30))*device.MiB
				require.NoError(t, a.Free(*slot))
				var err error
				*slot, err = a.Alloc(size, nil)
				require.NoError(t, err)
				b := pagetest.Across(t, a, *slot, 64)
				require.NoError(t, a.DefaultStream().Fill(b, 1<<c.Rank()))
				work, err := c.Batch(ctx, nil, reduction(b))
				require.NoError(t, err)
				switch {
				case round == 40:
					require.NoError(t, c.AddPool(ctx, a.DefaultPool()))
				case random.IntN(4) == 0:
					require.NoError(t, a.EmptyCache())
				}
				require.NoError(t, work.Before(nil))
				w.expect(c.Rank(), b, 3)
			}
			return nil
		}))
		require.NoError(t, g.Close(t.Context()))
	}
}

func TestOnlyABlockWithTooManyPagesForASpanIsStaged(t *testing.T) {
	s := newStage(t)
	a := s.group(withSpans(2))
	b := pagetest.Spanning(t, s.Allocator, s.DefaultPool(), nil)
	peak := s.Stats().AllocatedBytes.All.Peak
	a.run(pagetest.Across(t, s.Allocator, b, 64))
	assert.Equal(t, peak, s.Stats().AllocatedBytes.All.Peak)
	a.run(b)
	assert.Equal(t, 2*b.Size(), s.Stats().AllocatedBytes.All.Peak)
}

func TestAGraphKeepsAllThePagesOfItsSpan(t *testing.T) {
	s := newStage(t)
	a, on := s.group(withSpans(100)), s.stream()
	wide := pagetest.Spanning(t, s.Allocator, s.DefaultPool(), nil)
	a.run(wide)
	require.NoError(t, s.Free(wide))
	small := s.block(20 * device.MiB)
	g, err := s.Capture(on, nil, func(*alloc.Graph) error { return second(a.Batch(t.Context(), on, reduction(small))) })
	require.NoError(t, errors.Join(err, s.Free(small), s.EmptyCache()))
	assert.Equal(t, wide.Size(), s.Stats().ReservedBytes.All.Current)
	require.NoError(t, errors.Join(g.Close(), s.EmptyCache()))
	assert.Zero(t, s.Stats().ReservedBytes.All.Current)
}

func TestADeregistrationThatBlocksALaunchTimesOutAndHoldsUpNoOtherGroup(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newStage(t)
		b := pagetest.Spanning(t, s.Allocator, s.DefaultPool(), nil)
		a, other := s.group(withSpans(100), comm.WithTimeout(timeout)), s.group(comm.WithTimeout(timeout/10))
		a.run(pagetest.Across(t, s.Allocator, b, 64))
		a.fakeEngine.once("deregister", a.fakeEngine.hang)
		blocked := make(chan error, 1)
		go func() { blocked <- second(a.Batch(t.Context(), nil, reduction(b))) }() // Its span replaces the first.
		synctest.Wait()
		other.run(b)
		assert.ErrorIs(t, <-blocked, comm.ErrTimeout)
	})
}

func TestLocalRanksFailAMixedOperation(t *testing.T) {
	for name, ops := range map[string]func(rank int, b alloc.Block) comm.Op{
		"collective": func(_ int, b alloc.Block) comm.Op { return reduction(b) },
		"send": func(rank int, b alloc.Block) comm.Op {
			return []comm.Op{{Kind: comm.Send, Send: b, Peer: 1}, {Kind: comm.Recv, Recv: b}}[rank]
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 2)
			g := w.groupWith([]int{0, 1}, comm.WithEngineWrapper(func(_ *hooks.Hooks, _ string, e comm.Engine) comm.Engine {
				return featured{e, comm.Features{Registration: []comm.Registration{comm.RegisterAll, comm.RegisterNothing}[e.Rank()]}}
			}))
			assert.ErrorContains(t, g.Each(t.Context(), func(ctx context.Context, c *comm.Comm) error {
				work, err := c.Batch(ctx, nil, ops(c.Rank(), w.block(c.Rank(), 8)))
				if err != nil {
					return err
				}
				return work.Wait(ctx)
			}), local.ErrMixed.Error())
		})
	}
}

func TestWindows(t *testing.T) {
	w := newWorld(t, 2)
	g, pools, blocks := w.groupWith([]int{0, 1}), [2]*alloc.Pool{}, [2][]alloc.Block{}
	grow := func(rank int, size device.Size) {
		b, err := pools[rank].Alloc(size, nil)
		require.NoError(t, err)
		blocks[rank] = append(blocks[rank], b)
	}
	register := func() error {
		return g.Each(t.Context(), func(_ context.Context, c *comm.Comm) error {
			made, err := c.RegisterWindows(t.Context(), pools[c.Rank()])
			assert.Equal(t, err == nil, made)
			return err
		})
	}
	reduce := func(first, other int) error {
		works, err := comm.Together(t.Context(),
			comm.Call{Comm: g[0], Ops: []comm.Op{reduction(blocks[0][first])}}, comm.Call{Comm: g[1], Ops: []comm.Op{reduction(blocks[1][other])}})
		if err != nil {
			return err
		}
		return errors.Join(works[0].Wait(t.Context()), works[1].Wait(t.Context()))
	}
	for rank, m := range w.Devices {
		var err error
		pools[rank], err = m.NewPool("lockstep", alloc.Lockstep(), alloc.ByInvitation())
		require.NoError(t, err)
		grow(rank, 8)
		grow(rank, 8)
	}
	assert.ErrorIs(t, second(g[0].RegisterWindows(t.Context(), w.Devices[0].DefaultPool())), alloc.ErrInvalid)
	require.NoError(t, reduce(0, 1), "without windows, any blocks pair")

	grow(0, 4*device.MiB)
	assert.ErrorContains(t, register(), "has other segments than rank")
	grow(1, 4*device.MiB)
	require.NoError(t, errors.Join(register(), register(), reduce(1, 1)))
	assert.ErrorContains(t, reduce(0, 1), "window 1 at offset 512")
}
