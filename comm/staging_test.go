package comm_test

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/overlap"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/pagetest"
)

// witness is a fake engine that keeps the last task that it was given.
type witness struct {
	*fakeEngine
	last comm.Task
}

func (w *witness) Launch(ctx context.Context, l comm.Launch) error {
	w.last = l.Tasks[len(l.Tasks)-1]
	return w.fakeEngine.Launch(ctx, l)
}

func (s stage) witnessVia(h *hooks.Hooks) (*comm.Comm, *witness) {
	w := &witness{fakeEngine: newFakeEngine(0, 2)}
	c, err := comm.Attach(s.t.Context(), h, "test", w)
	require.NoError(s.t, err)
	s.t.Cleanup(func() { assert.NoError(s.t, c.Abort(context.Background())) })
	return c, w
}

// spanningIn returns a new pool, and a block of it that spans pages.
func (s stage) spanningIn(options ...alloc.PoolOption) (*alloc.Pool, alloc.Block) {
	p, err := s.NewPool("paged", options...)
	require.NoError(s.t, err)
	return p, pagetest.Spanning(s.t, s.Allocator, p, nil)
}

// featured is an engine with other features than its own.
type featured struct {
	comm.Engine
	features comm.Features
}

func (e featured) Features() comm.Features { return e.features }

var withoutSpans = comm.WithEngineWrapper(func(_ *hooks.Hooks, _ string, e comm.Engine) comm.Engine { return featured{Engine: e} })

// fill leaves no room in a pool.
func fill(t *testing.T, p *alloc.Pool) {
	require.NoError(t, p.EmptyCache())
	require.NoError(t, p.SetLimit(p.Stats().ReservedBytes.All.Current))
}

// spanning returns n bytes that are each 1<<member, and that span pages. It must come before the groups.
func (w world) spanning(member, n int) alloc.Block {
	m := w.Devices[member]
	b := pagetest.Across(w.t, m.Allocator, pagetest.Spanning(w.t, m.Allocator, m.DefaultPool(), nil), device.Size(n))
	require.NoError(w.t, m.DefaultStream().Fill(b, 1<<member))
	return b
}

func TestWhereABlockIsStaged(t *testing.T) {
	for name, c := range map[string]struct {
		spoil func(*testing.T, *alloc.Pool)
		want  string
	}{
		"in its own pool":    {func(*testing.T, *alloc.Pool) {}, "paged"},
		"its pool is full":   {fill, alloc.DefaultPoolName},
		"its pool is closed": {func(t *testing.T, p *alloc.Pool) { require.NoError(t, p.Close()) }, alloc.DefaultPoolName},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStage(t)
			p, b := s.spanningIn()
			group, engine := s.witnessVia(s.Hooks)
			c.spoil(t, p)
			require.NoError(t, second(group.Batch(t.Context(), nil, reduction(b))))
			got := engine.last.Recv
			assert.Equal(t, c.want, got.Segment.Pool)
			assert.True(t, got.Registered)
			assert.GreaterOrEqual(t, got.Segment.Size, b.Size())
			assert.Contains(t, group.Segments(), got.Segment)
			assert.Equal(t, got, engine.last.Send, "it is still in place")
			assert.Equal(t, b.Size(), s.Stats().AllocatedBytes.All.Current, "the staging block has been freed")
		})
	}
}

func TestABlockOfAPoolThatIsNotTakenIsRegisteredOrStaged(t *testing.T) {
	s := newStage(t)
	p, b := s.spanningIn(alloc.ByInvitation())
	c, engine := s.witnessVia(s.Hooks)
	inOnePage, err := b.Slice(0, 8)
	require.NoError(t, errors.Join(err, second(c.Batch(t.Context(), nil, reduction(inOnePage)))))
	assert.Equal(t, b.Ptr(), engine.last.Recv.Ptr)
	assert.True(t, engine.last.Recv.Registered)
	assert.Equal(t, []alloc.Segment{engine.last.Recv.Segment}, c.Segments(), "the pool's other pages are not registered")

	require.NoError(t, second(c.Batch(t.Context(), nil, reduction(b))))
	assert.NotEqual(t, b.Ptr(), engine.last.Recv.Ptr)
	assert.Contains(t, c.Segments(), engine.last.Recv.Segment)
	next, err := p.Alloc(b.Size(), nil)
	require.NoError(t, err)
	assert.ErrorIs(t, second(s.SegmentOf(next)), alloc.ErrSpans, "the pool goes on paging")
}

func TestWithoutStagingMemoryNothingIsSent(t *testing.T) {
	s := newStage(t)
	p, b := s.spanningIn()
	c, engine := s.witnessVia(s.Hooks.WithPools(p))
	roomy, err := s.NewPool("roomy")
	require.NoError(t, err)
	small := pagetest.Across(t, s.Allocator, pagetest.Spanning(t, s.Allocator, roomy, nil), 64)
	s.block(8)
	other, _ := s.witnessVia(s.Hooks)
	fill(t, p)
	fill(t, s.DefaultPool())
	allocated := s.Stats().AllocatedBytes.All.Current
	calls := []comm.Call{{Comm: other, Ops: []comm.Op{reduction(small)}}, {Comm: c, Ops: []comm.Op{reduction(b)}}}
	both := overlap.Collective{Groups: []overlap.Group{{0, 1}}}
	plan, err := overlap.NewPlan(both, both)
	require.NoError(t, err)

	for _, err := range []error{
		second(c.Batch(t.Context(), nil, reduction(b))), second(comm.Together(t.Context(), calls...)), second(comm.Run(t.Context(), plan, calls...)),
	} {
		assert.ErrorIs(t, err, alloc.ErrOutOfMemory)
		assert.ErrorContains(t, err, "no memory to stage it in, so nothing was sent")
	}
	assert.Zero(t, c.Sequence())
	assert.Zero(t, other.Sequence())
	assert.NoError(t, errors.Join(c.Err(), other.Err()))
	assert.Zero(t, engine.last)
	assert.Equal(t, allocated, s.Stats().AllocatedBytes.All.Current)
}

func TestStagingMemoryIsReusedOnlyAfterWorkThatEndedWell(t *testing.T) {
	s := newStage(t)
	p, b := s.spanningIn()
	c, engine := s.witnessVia(s.Hooks)
	start := func() (*comm.Work, comm.Buffer) {
		w, err := c.Batch(t.Context(), nil, reduction(b))
		require.NoError(t, err)
		return w, engine.last.Recv
	}
	w, first := start()
	engine.finish()
	require.NoError(t, w.Wait(t.Context()))
	_, again := start()
	assert.Equal(t, first, again)
	w, meanwhile := start()
	assert.NotEqual(t, first.Ptr, meanwhile.Ptr)

	require.NoError(t, c.Abort(t.Context()))
	require.ErrorIs(t, w.Wait(t.Context()), comm.ErrAborted)
	assert.ErrorIs(t, second(c.Batch(t.Context(), nil, reduction(b))), comm.ErrAborted)
	c, engine = s.witnessVia(s.Hooks.WithPools(p))
	_, afterwards := start()
	assert.NotContains(t, []alloc.Segment{first.Segment, meanwhile.Segment}, afterwards.Segment, "a peer may still write to those")
}

func TestAPausedBlockIsNotStaged(t *testing.T) {
	s := newStage(t)
	p, b := s.spanningIn()
	c, engine := s.witnessVia(s.Hooks)
	require.NoError(t, p.Pause(t.Context(), alloc.DiscardContents))
	assert.ErrorIs(t, second(c.Batch(t.Context(), nil, reduction(b))), alloc.ErrPaused)
	assert.Zero(t, engine.last)
	assert.Zero(t, s.DefaultPool().Stats().ReservedBytes.All.Current)

	require.NoError(t, p.Resume(t.Context()))
	w, err := c.Batch(t.Context(), nil, reduction(b))
	require.NoError(t, err)
	engine.finish()
	assert.NoError(t, errors.Join(w.Wait(t.Context()), p.Pause(t.Context(), alloc.DiscardContents)))
}

func TestUseRefusesABlockThatSpansPagesUnlessTheGroupTakesSpans(t *testing.T) {
	s := newStage(t)
	p, b := s.spanningIn(alloc.ByInvitation())
	c, _ := s.witnessVia(s.Hooks)
	use := func() error {
		g, err := c.Lock(t.Context())
		require.NoError(t, err)
		return errors.Join(g.Use(nil, b), second(g.Unlock()))
	}
	assert.ErrorIs(t, use(), alloc.ErrSpans)
	require.NoError(t, c.AddPool(t.Context(), p))
	assert.ErrorIs(t, use(), alloc.ErrSpans)
	assert.NoError(t, c.Err())
}

// The streams are held while all is enqueued, so a copy that was out of order would read or leave other bytes.
func TestStagedWorkKeepsItsOrder(t *testing.T) {
	for name, option := range map[string]comm.Option{"own stream": nil, "inline": comm.Inline()} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 2)
			blocks := []alloc.Block{w.spanning(0, 64), w.block(1, 64)}
			first, next := w.groupWith([]int{0, 1}, option, withoutSpans), w.groupWith([]int{0, 1}, option, withoutSpans)
			both := overlap.Collective{Groups: []overlap.Group{{0, 1}}}
			plan, err := overlap.NewPlan(both, both)
			require.NoError(t, err)
			release := w.hold()
			for member, b := range blocks {
				require.NoError(t, w.Devices[member].DefaultStream().Fill(b, byte(10+member)))
				ops := []comm.Op{reduction(b)}
				works, err := comm.Run(t.Context(), plan, comm.Call{Comm: first[member], Ops: ops}, comm.Call{Comm: next[member], Ops: ops})
				require.NoError(t, err)
				require.NoError(t, works[1].Before(nil))
			}
			release()
			for member, b := range blocks {
				w.expect(member, b, 2*(10+11))
			}
		})
	}
}

func TestAGraphStagesAtEachLaunch(t *testing.T) {
	for name, inGraphPool := range map[string]bool{"in the graph's pool": true, "in the block's pool": false} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 2)
			blocks := []alloc.Block{w.spanning(0, 64), w.block(1, 64)}
			var graphs []*alloc.Graph
			for member, c := range w.groupWith([]int{0, 1}, withoutSpans) {
				m, op := w.Devices[member], reduction(blocks[member])
				s, err := m.NewStream()
				require.NoError(t, err)
				var pool *alloc.Pool
				if !inGraphPool {
					pool, err = m.NewPool("lockstep", alloc.Lockstep())
					require.NoError(t, err)
				}
				g, err := m.Capture(s, pool, func(*alloc.Graph) error {
					return errors.Join(second(c.Batch(t.Context(), s, op)), second(c.Batch(t.Context(), s, op)))
				})
				require.NoError(t, err)
				graphs = append(graphs, g)
			}
			assert.Equal(t, inGraphPool, graphs[0].Pool().Stats().ReservedBytes.All.Current > 0)
			for round := range byte(2) {
				for member, g := range graphs {
					m := w.Devices[member]
					require.NoError(t, errors.Join(m.EmptyCache(), m.DefaultStream().Fill(blocks[member], round+byte(member)), g.Launch(nil)))
				}
				for member, b := range blocks {
					w.expect(member, b, 2*(2*round+1))
				}
			}
		})
	}
}

func TestAGraphKeepsAStagedBlock(t *testing.T) {
	s := newStage(t)
	p, b := s.spanningIn()
	c, _ := s.witnessVia(s.Hooks)
	on := s.stream()
	g, err := s.Capture(on, nil, func(*alloc.Graph) error { return second(c.Batch(t.Context(), on, reduction(b))) })
	require.NoError(t, errors.Join(err, s.Free(b), p.EmptyCache()))
	assert.GreaterOrEqual(t, p.Stats().ReservedBytes.All.Current, b.Size())
	require.NoError(t, errors.Join(g.Close(), p.EmptyCache()))
	assert.Zero(t, p.Stats().ReservedBytes.All.Current)
}
