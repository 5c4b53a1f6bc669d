package comm_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/internal/friend"
)

// captureReduce captures a collective of c's on a block of p, which it frees.
func (r *rig) captureReduce(c *comm.Comm, p *alloc.Pool) (g *alloc.Graph, s *alloc.Stream, b alloc.Block) {
	s, err := r.NewStream()
	require.NoError(r.t, err)
	g, err = r.Capture(s, p, func(*alloc.Graph) error {
		if b, err = r.Alloc(size, s); err != nil {
			return err
		}
		work, err := c.AllReduce(r.t.Context(), b, b, comm.Float32, comm.Sum, s)
		if err != nil {
			return err
		}
		return errors.Join(work.Wait(r.t.Context()), r.Free(b))
	})
	require.NoError(r.t, err)
	return g, s, b
}

func quietEngine() *engine { return &engine{finish: func() {}, launch: func() error { return nil }} }

func TestCloseWaitsForLaunchesOfItsGraphs(t *testing.T) {
	r := newRig(t)
	e := adopted{quietEngine()}
	c, err := comm.Attach(t.Context(), r.Hooks, "adopted", e)
	require.NoError(t, err)
	g, s, _ := r.captureReduce(c, nil)
	finish := s.Raw().(*sim.Stream).Hold()
	require.NoError(t, g.Launch(s))
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	assert.ErrorIs(t, c.Close(ctx), context.DeadlineExceeded)
	assert.Len(t, c.Segments(), 1)
	assert.ErrorIs(t, g.Launch(s), alloc.ErrClosed)
	finish()
	<-c.Done()
	assert.True(t, friend.Of(g).Destroyed())
}

type adopted struct{ *engine }

func (adopted) Owned() bool { return false }

func TestBlocksOfACapturedCollectiveAreReusedOnlyIfItEndedWell(t *testing.T) {
	for name, c := range map[string]struct {
		end    func(*comm.Comm, *engine) error
		reused bool
	}{
		"closed":  {func(c *comm.Comm, _ *engine) error { return c.Close(context.Background()) }, true},
		"aborted": {func(c *comm.Comm, _ *engine) error { return c.Abort(context.Background()) }, false},
		"failed, then closed": {func(c *comm.Comm, e *engine) error {
			e.lost.Store(true)
			_ = c.Close(context.Background())
			return nil
		}, false},
	} {
		t.Run(name, func(t *testing.T) {
			r, e := newRig(t), quietEngine()
			communicator, err := comm.Attach(t.Context(), r.Hooks, "adopted", adopted{e})
			require.NoError(t, err)
			p, err := r.NewPool("p", alloc.Lockstep())
			require.NoError(t, err)
			g, s, old := r.captureReduce(communicator, p)
			require.NoError(t, errors.Join(g.Launch(s), c.end(communicator, e), g.Close()))
			b, err := p.Alloc(size, s)
			require.NoError(t, err)
			assert.Equal(t, c.reused, b.Ptr() == old.Ptr())
		})
	}
}

func TestAnEngineThatCannotBeCapturedStaysUsable(t *testing.T) {
	r := newRig(t)
	r.engine.launch = func() error { return errors.ErrUnsupported }
	s, err := r.NewStream()
	require.NoError(t, err)
	b := r.block()
	_, err = r.Capture(s, nil, func(*alloc.Graph) error {
		_, err := r.comm.AllReduce(t.Context(), b, b, comm.Int8, comm.Sum, s)
		return err
	})
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.NoError(t, r.comm.Err())
}

func TestACaptureRegistersAPoolThatResumesDuringIt(t *testing.T) {
	s := newStage(t)
	a, b, on, dev := s.group(), s.block(8), s.stream(), s.Device().(*sim.Device)
	require.NoError(t, s.DefaultPool().Pause(t.Context(), alloc.DiscardContents))
	registered := -1
	a.fakeEngine.once("launch", func() error { registered = len(a.Segments()); return nil })
	_, err := s.Capture(on, nil, func(*alloc.Graph) error {
		dev.Intercept(func(sim.Call) error { // as the barrier maps its scratch memory, under the lock
			dev.Intercept(nil)
			return s.DefaultPool().Resume(t.Context())
		})
		return second(a.Batch(t.Context(), on, comm.Op{Kind: comm.Barrier}, reduction(b)))
	})
	require.NoError(t, err)
	assert.Equal(t, 1, registered)
}
