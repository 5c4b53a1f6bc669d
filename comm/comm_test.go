package comm_test

import (
	"context"
	"errors"
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/hooks"
)

const size = 20 * device.MiB // a segment to itself

var errEngine = errors.New("engine failure")

// engine is rank 1 of 2. Its operations hang on the stream until finish, or a revoke.
type engine struct {
	comm.Engine // it has no children
	launches    int
	registerErr error
	launch      func() error
	finish      func()
	lost        atomic.Bool
	ended       string
}

func (*engine) Rank() int                                     { return 1 }
func (*engine) Size() int                                     { return 2 }
func (*engine) ID() string                                    { return "" }
func (*engine) CanReduce(comm.DataType, comm.Reduction) error { return nil }
func (*engine) Owned() bool                                   { return true }
func (*engine) Settle() error                                 { return nil }
func (*engine) Deregister(hooks.Handle) error                 { return nil }
func (e *engine) Revoke() error                               { e.finish(); return nil }
func (e *engine) Abort() error                                { e.ended = "aborted"; return nil }
func (e *engine) Close() error                                { e.ended = "closed"; return nil }

func (e *engine) Register(alloc.Segment) (hooks.Handle, error) { return 1, e.registerErr }

func (e *engine) Err() error {
	if e.lost.Load() {
		return errEngine
	}
	return nil
}

func (e *engine) Launch(_ context.Context, op comm.Launch) error {
	e.launches++
	if e.launch != nil {
		return e.launch()
	}
	e.finish = op.Stream.(*sim.Stream).Hold()
	return nil
}

type rig struct {
	*segalloc.Memory
	t      *testing.T
	engine *engine
	comm   *comm.Comm
}

func newRig(t *testing.T) *rig {
	m, err := segalloc.Open(segalloc.Sim, 0)
	require.NoError(t, err)
	r := &rig{Memory: m, t: t, engine: &engine{finish: func() {}}}
	r.comm, err = comm.Attach(t.Context(), m.Hooks, "test", r.engine)
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, r.comm.Abort(context.Background()))
		assert.NoError(t, m.Allocator.Close())
		assert.Zero(t, m.Device().(*sim.Device).Usage())
	})
	return r
}

func (r *rig) block() alloc.Block {
	b, err := r.Alloc(size, nil)
	require.NoError(r.t, err)
	return b
}

func (r *rig) reduce(b alloc.Block) *comm.Work {
	w, err := r.comm.AllReduce(r.t.Context(), b, b, comm.Float32, comm.Sum, nil)
	require.NoError(r.t, err)
	return w
}

func (r *rig) slice(b alloc.Block, offset, n device.Size) alloc.Block {
	part, err := b.Slice(offset, n)
	require.NoError(r.t, err)
	return part
}

func TestBadArgumentsAreRefusedAndHarmless(t *testing.T) {
	r, other, ctx := newRig(t), newRig(t), t.Context()
	b, freed := r.block(), r.block()
	require.NoError(t, r.Free(freed))
	cancelled, cancel := context.WithCancel(ctx)
	cancel()
	gather := func(send, recv alloc.Block) error {
		_, err := r.comm.AllGather(ctx, send, recv, nil)
		return err
	}
	reduce := func(ctx context.Context, send, recv alloc.Block, dt comm.DataType, op comm.Reduction, s *alloc.Stream) error {
		_, err := r.comm.AllReduce(ctx, send, recv, dt, op, s)
		return err
	}
	odd, shifted := r.slice(b, 0, 6), r.slice(b, 2, 4)
	for name, c := range map[string]struct{ got, want error }{
		"receive buffer too small":    {gather(b, b), alloc.ErrInvalid},
		"in place at the wrong rank":  {gather(r.slice(b, 0, size/2), b), alloc.ErrInvalid},
		"freed block":                 {gather(r.slice(b, 0, size/2), freed), alloc.ErrFreed},
		"another allocator's block":   {gather(r.slice(b, 0, size/2), other.block()), alloc.ErrForeign},
		"part of an element":          {reduce(ctx, odd, odd, comm.Int32, comm.Sum, nil), alloc.ErrInvalid},
		"misaligned":                  {reduce(ctx, shifted, shifted, comm.Int32, comm.Sum, nil), alloc.ErrInvalid},
		"partial overlap":             {reduce(ctx, r.slice(b, 0, 8), r.slice(b, 4, 8), comm.Int32, comm.Sum, nil), alloc.ErrInvalid},
		"unknown type":                {reduce(ctx, b, b, 99, comm.Sum, nil), alloc.ErrInvalid},
		"unknown reduction":           {reduce(ctx, b, b, comm.Int8, 99, nil), alloc.ErrInvalid},
		"another allocator's stream":  {reduce(ctx, b, b, comm.Int8, comm.Sum, other.DefaultStream()), alloc.ErrForeign},
		"cancelled before it started": {reduce(cancelled, b, b, comm.Int8, comm.Sum, nil), context.Canceled},
		"nothing to send":             {gather(alloc.Block{}, alloc.Block{}), nil},
	} {
		assert.ErrorIs(t, c.got, c.want, name)
	}
	assert.Zero(t, r.engine.launches)
	assert.NoError(t, r.comm.Err())
	assert.NoError(t, gather(r.slice(b, size/2, size/2), b))
	assert.Equal(t, 1, r.engine.launches)
}

func TestBlocksAreNotReusedUntilTheWorkEnds(t *testing.T) {
	r := newRig(t)
	b := r.block()
	work := r.reduce(b)
	require.NoError(t, r.Free(b))
	assert.NotEqual(t, b.Ptr(), r.block().Ptr())
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	assert.ErrorIs(t, work.Wait(ctx), context.DeadlineExceeded)

	r.engine.finish()
	assert.Equal(t, b.Ptr(), r.block().Ptr(), "nobody has to wait for the work")
	assert.NoError(t, work.Wait(t.Context()))
	assert.NoError(t, r.comm.Close(t.Context()))
	assert.Equal(t, "closed", r.engine.ended)
}

func TestAbortFailsUnfinishedWorkOnly(t *testing.T) {
	r := newRig(t)
	good, bad := r.block(), r.block()
	finished := r.reduce(good)
	finishFirst := r.engine.finish
	hung := r.reduce(bad)
	finishFirst()
	require.NoError(t, r.comm.Abort(t.Context()))

	assert.NoError(t, finished.Wait(t.Context()))
	assert.ErrorIs(t, hung.Wait(t.Context()), comm.ErrAborted, "though its stream ended without an error")
	require.NoError(t, errors.Join(r.Free(good), r.Free(bad)))
	for _, want := range []int{1, 3} {
		segments, err := r.SegmentsOf(r.block()) // With the group gone, the second block may be in pages.
		require.NoError(t, err)
		assert.EqualValues(t, want, segments[0].ID, "the failed work's segment, 2, is not used again")
	}
	_, err := r.comm.AllGather(t.Context(), alloc.Block{}, alloc.Block{}, nil)
	assert.ErrorIs(t, err, comm.ErrAborted)
}

func TestALaunchThatARevokeReleasesHasFailed(t *testing.T) {
	r := newRig(t)
	blocked, revoked := make(chan struct{}), make(chan struct{})
	r.engine.launch = func() error { close(blocked); <-revoked; return nil }
	r.engine.finish = func() { close(revoked) }
	aborted := make(chan error)
	go func() { <-blocked; aborted <- r.comm.Abort(context.Background()) }()
	b := r.block()
	_, err := r.comm.AllReduce(t.Context(), b, b, comm.Int8, comm.Max, nil)
	assert.ErrorIs(t, err, comm.ErrAborted)
	assert.NoError(t, <-aborted)
}

func TestAFailedLaunchFailsTheCommunicator(t *testing.T) {
	r := newRig(t)
	r.engine.launch = func() error { return errEngine }
	b := r.block()
	for range 2 {
		_, err := r.comm.AllReduce(t.Context(), b, b, comm.Int8, comm.Max, nil)
		assert.ErrorIs(t, err, errEngine)
	}
	assert.Equal(t, 1, r.engine.launches)
	assert.ErrorIs(t, r.comm.Close(t.Context()), errEngine)
	assert.Equal(t, "aborted", r.engine.ended)
}

func TestALostPeerEndsAWait(t *testing.T) {
	r := newRig(t)
	work := r.reduce(r.block())
	r.engine.lost.Store(true)
	assert.ErrorIs(t, work.Wait(t.Context()), errEngine)
	assert.ErrorIs(t, r.comm.Close(t.Context()), errEngine)
	assert.Equal(t, "aborted", r.engine.ended)
}

func TestAFailedSeedingEndsTheEngine(t *testing.T) {
	r := newRig(t)
	r.block()
	e := &engine{registerErr: errEngine, finish: func() {}}
	_, err := comm.Attach(t.Context(), r.Hooks, "second", e)
	assert.ErrorIs(t, err, errEngine)
	assert.Equal(t, "aborted", e.ended)
	var failed *comm.AttachError
	require.ErrorAs(t, err, &failed)
	<-failed.Done
	assert.Equal(t, []string{"test"}, r.Snapshot().Segments[0].Registered)
}

func TestGuard(t *testing.T) {
	r := newRig(t)
	g, err := r.comm.Lock(t.Context())
	require.NoError(t, err)
	b := r.block()
	assert.Empty(t, r.comm.Segments())
	require.NoError(t, g.Use(nil, b))
	assert.Len(t, r.comm.Segments(), 1)

	finish := r.DefaultStream().Raw().(*sim.Stream).Hold()
	work, err := g.Unlock()
	require.NoError(t, err)
	done, err := work.Done()
	assert.False(t, done)
	assert.NoError(t, err)
	finish()
	assert.NoError(t, work.Wait(t.Context()))

	_, err = g.Unlock()
	assert.ErrorIs(t, err, alloc.ErrInvalid)
	assert.ErrorIs(t, g.Use(nil, b), alloc.ErrInvalid)
}

func TestClosingTheHooksAbortsAfterALostPeer(t *testing.T) {
	r := newRig(t)
	r.engine.lost.Store(true)
	assert.ErrorIs(t, r.Hooks.Close(t.Context()), errEngine)
	assert.Equal(t, "aborted", r.engine.ended)
}

func TestAFailureDuringCloseTurnsItIntoAnAbort(t *testing.T) {
	r := newRig(t)
	closed := make(chan error)
	r.engine.launch = func() error {
		go func() { closed <- r.comm.Close(context.Background()) }()
		for r.comm.Err() == nil {
			runtime.Gosched()
		}
		return errEngine
	}
	b := r.block()
	_, err := r.comm.AllReduce(t.Context(), b, b, comm.Int8, comm.Max, nil)
	assert.ErrorIs(t, err, errEngine)
	assert.ErrorIs(t, <-closed, errEngine)
	assert.Equal(t, "aborted", r.engine.ended)
}

func TestFailedWorkKeepsItsSegmentRegisteredUntilTheRevoke(t *testing.T) {
	r := newRig(t)
	b := r.block()
	r.reduce(b)
	finish, revoked := r.engine.finish, make(chan struct{})
	r.engine.finish = func() { <-revoked }
	r.engine.lost.Store(true)
	finish()
	require.NoError(t, r.Free(b))
	r.block() // would release b's segment first
	assert.Zero(t, r.Hooks.Stats().Deregistrations)
	close(revoked)
	require.NoError(t, r.comm.Abort(t.Context()))
	require.NoError(t, r.EmptyCache())
	assert.Equal(t, size, r.Stats().ReservedBytes.All.Current)
}

func TestPauseWaitsForACollective(t *testing.T) {
	r := newRig(t)
	b, p := r.block(), r.DefaultPool()
	work := r.reduce(b)
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	assert.ErrorIs(t, p.Pause(ctx, alloc.KeepContents), context.DeadlineExceeded)
	assert.Len(t, r.comm.Segments(), 1)
	r.engine.finish()
	require.NoError(t, errors.Join(p.Pause(t.Context(), alloc.KeepContents), work.Wait(t.Context())))
	assert.Empty(t, r.comm.Segments())
	_, err := r.comm.AllReduce(t.Context(), b, b, comm.Int8, comm.Sum, nil)
	assert.ErrorIs(t, err, alloc.ErrPaused)
	require.NoError(t, errors.Join(p.Resume(t.Context()), r.comm.Err()))
	r.reduce(b)
}

func TestNilArgumentsAreErrors(t *testing.T) {
	ctx := t.Context()
	for _, h := range []*hooks.Hooks{nil, hooks.New(nil)} {
		assert.ErrorIs(t, second(comm.Attach(ctx, h, "c", quietEngine())), alloc.ErrInvalid)
	}
	assert.ErrorIs(t, second(comm.Together(ctx, comm.Call{})), alloc.ErrInvalid)
	assert.ErrorIs(t, second(comm.Run(ctx, nil)), alloc.ErrInvalid)
}

func TestUseRegistersAPoolThatResumesDuringIt(t *testing.T) {
	s := newStage(t)
	a, b, dev := s.group(), s.block(8), s.Device().(*sim.Device)
	require.NoError(t, s.DefaultPool().Pause(t.Context(), alloc.KeepContents))
	g, err := a.Lock(t.Context())
	require.NoError(t, err)
	dev.Intercept(func(sim.Call) error { // as Use makes its event
		dev.Intercept(nil)
		return s.DefaultPool().Resume(t.Context())
	})
	assert.NoError(t, g.Use(nil, b))
	assert.Len(t, a.Segments(), 1)
	assert.NoError(t, second(g.Unlock()))
}

func TestALaunchThatWaitsForAnotherGroupHoldsItsBlocksAlready(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newStage(t)
		a, other, b := s.group(), s.group(), s.block(size)
		proceed, launched := make(chan struct{}), make(chan error, 1)
		other.fakeEngine.once("launch", func() error { <-proceed; return nil })
		go func() { assert.NoError(t, second(other.Batch(t.Context(), nil, comm.Op{Kind: comm.Barrier}))) }()
		synctest.Wait()
		go func() { launched <- second(a.Batch(t.Context(), nil, reduction(b))) }()
		synctest.Wait()
		require.NoError(t, s.Free(b))
		assert.Equal(t, size, s.Stats().ActiveBytes.All.Current)
		close(proceed)
		assert.NoError(t, <-launched)
		other.fakeEngine.finish()
	})
}
