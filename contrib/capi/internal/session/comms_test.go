package session

import (
	"context"
	"errors"
	"reflect"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/hooks"
)

const handle nccl.Handle = 0xc0

// engine is a communicator of the application's.
type engine struct {
	comm.Engine
	register   func() error // may be nil
	registered atomic.Int32
	destroyed  atomic.Bool
	revoked    chan struct{}
	hooks      *hooks.Hooks // as given to adopt
}

func newEngine() *engine { return &engine{revoked: make(chan struct{})} }

func (e *engine) adopt(ctx context.Context, h *hooks.Hooks, _ nccl.Handle) (*comm.Comm, error) {
	e.hooks = h
	return comm.Attach(ctx, h, "fake", e)
}

func (*engine) Rank() int       { return 0 }
func (*engine) Size() int       { return 1 }
func (*engine) ID() string      { return "" }
func (*engine) Owned() bool     { return false }
func (*engine) Settle() error   { return nil }
func (*engine) Err() error      { return nil }
func (*engine) Close() error    { return nil }
func (e *engine) Revoke() error { close(e.revoked); return nil }
func (e *engine) Abort() error  { e.destroyed.Store(true); return nil }

func (e *engine) Register(alloc.Segment) (hooks.Handle, error) {
	if e.register != nil {
		if err := e.register(); err != nil {
			return 0, err
		}
	}
	return hooks.Handle(e.registered.Add(1)), nil
}

func (e *engine) Deregister(hooks.Handle) error {
	e.registered.Add(-1)
	return nil
}

func (r *rig) attach() *engine {
	e := newEngine()
	require.NoError(r.t, r.Attach(e.adopt, handle, r.Memory.Hooks))
	return e
}

// assertFinal checks an error after which the communicator is alive, and the application's.
func assertFinal(t *testing.T, err error, text string) {
	t.Helper()
	assert.ErrorContains(t, err, text)
	for _, kind := range []error{ErrUnfinished, alloc.ErrBusy, context.DeadlineExceeded, comm.ErrAborted} {
		assert.NotErrorIs(t, err, kind)
	}
}

func TestACollectiveIsRefusedInACaptureThatWasNotAnnounced(t *testing.T) {
	r := newRig(t, segalloc.Sim, "")
	made, err := r.sim().NewStream()
	require.NoError(t, err)
	stream := made.(*sim.Stream)
	p := r.alloc(whole, stream.ID())
	r.attach()
	require.NoError(t, r.Lock(handle))
	require.NoError(t, stream.BeginCapture())
	assert.ErrorContains(t, r.Use(handle, p, stream.ID()), "segalloc_capture_begin")
	graph, err := stream.EndCapture()
	require.NoError(t, err)
	require.NoError(t, graph.Close())
	assert.NoError(t, r.Use(handle, p, stream.ID()))
	require.NoError(t, r.Unlock(handle))
	require.NoError(t, r.Detach(handle))
}

func TestABlockThatSpansIsNotUsedAsIfItWereRegistered(t *testing.T) {
	r := newRig(t, segalloc.Sim, "")
	require.NoError(t, r.Free(r.alloc(whole, 0)))
	spanning := r.alloc(4*whole, 0) // The idle segment is too small for it, so the pool turns to pages.
	r.attach()
	require.NoError(t, r.Lock(handle))
	assert.ErrorIs(t, r.Use(handle, spanning, 0), alloc.ErrSpans)
	assert.NoError(t, r.Use(handle, r.alloc(4*whole, 0), 0))
	require.NoError(t, r.Unlock(handle))
	require.NoError(t, r.Detach(handle))
}

func TestACommunicatorsLife(t *testing.T) {
	eachBackend(t, "patience_ms:1", func(t *testing.T, r *rig) {
		s := r.newStream()
		early := r.alloc(whole, 0)
		e := r.attach()
		assert.EqualValues(t, 1, e.registered.Load())
		assert.ErrorContains(t, r.Attach(e.adopt, handle, r.Memory.Hooks), "attached already")
		assert.ErrorContains(t, r.Use(handle, early, s), "not locked")
		assert.ErrorContains(t, r.Unlock(handle), "not locked")

		require.NoError(t, r.Lock(handle))
		late := r.alloc(whole, 0)
		assert.ErrorIs(t, r.Use(handle, 1, s), alloc.ErrInvalid)
		require.NoError(t, r.Use(handle, late+5, s))
		assert.EqualValues(t, 2, e.registered.Load())
		release := r.hold(s)
		require.NoError(t, r.Unlock(handle))
		require.NoError(t, r.Free(late))
		assert.NotEqual(t, late, r.alloc(whole, 0), "the collective still has it")

		detached := start(func() error { return r.Detach(handle) })
		assertWaits(t, detached)
		release()
		require.NoError(t, <-detached)
		assert.Zero(t, e.registered.Load())
		assert.False(t, e.destroyed.Load())
		assert.ErrorContains(t, r.Lock(handle), "not attached")

		e = r.attach()
		require.NoError(t, r.Abort(handle))
		assert.Zero(t, e.registered.Load())
		assert.True(t, e.destroyed.Load())
	})
}

// Package nccl decides from the hooks whether to register where NVLS can hang.
func TestOnlyTheFlagAsksForAllPools(t *testing.T) {
	r := newRig(t, segalloc.Sim, "")
	wary, bold := newEngine(), newEngine()
	require.NoError(t, errors.Join(r.Attach(wary.adopt, 1, r.Memory.Hooks), r.Attach(bold.adopt, 2, r.Memory.Hooks.WithAllPools())))
	assert.Same(t, r.Memory.Hooks, wary.hooks)
	assert.True(t, reflect.DeepEqual(r.Memory.Hooks.WithAllPools(), bold.hooks))
	require.NoError(t, errors.Join(r.Detach(1), r.Detach(2)))
}

func TestTheLockExcludesUntilAnAbort(t *testing.T) {
	eachBackend(t, "", func(t *testing.T, r *rig) {
		e, p := r.attach(), r.alloc(1, 0)
		turns, enough := 0, make(chan struct{})
		var wg sync.WaitGroup
		for range 4 {
			wg.Go(func() {
				for r.Lock(handle) == nil {
					if turns++; turns == 200 {
						close(enough)
					}
					assert.False(t, e.destroyed.Load(), "destroyed under the lock")
					for _, err := range []error{r.Use(handle, p, 0), r.Unlock(handle)} {
						if err != nil {
							assert.ErrorIs(t, err, comm.ErrAborted)
						}
					}
				}
			})
		}
		<-enough
		assert.NoError(t, r.Abort(handle))
		wg.Wait()
		assert.True(t, e.destroyed.Load())
	})
}

func TestADetachThatAnAbortOvertakesSaysSo(t *testing.T) {
	eachBackend(t, "", func(t *testing.T, r *rig) {
		e := r.attach()
		require.NoError(t, r.Lock(handle))
		detached := start(func() error { return r.Detach(handle) })
		assertWaits(t, detached)
		aborted := start(func() error { return r.Abort(handle) })
		<-e.revoked
		assert.ErrorIs(t, r.Unlock(handle), comm.ErrAborted)
		assert.NoError(t, <-aborted)
		assert.ErrorContains(t, <-detached, "is gone")
		assert.True(t, e.destroyed.Load())
	})
}

// leaveToEnd has a detach run out, and then finish with nobody waiting.
func (r *rig) leaveToEnd() {
	require.NoError(r.t, r.Lock(handle))
	assert.ErrorIs(r.t, r.Lock(handle), context.DeadlineExceeded)
	assert.ErrorIs(r.t, r.Detach(handle), ErrUnfinished)
	require.NoError(r.t, r.Unlock(handle))
	<-r.comms.get(handle).done
}

func TestAfterADetachThatRanOut(t *testing.T) {
	for name, then := range map[string]func(*testing.T, *rig){
		"another succeeds":            func(t *testing.T, r *rig) { assert.NoError(t, r.Detach(handle)) },
		"an abort is too late":        func(t *testing.T, r *rig) { assert.ErrorIs(t, r.Abort(handle), alloc.ErrInvalid) },
		"its address can be attached": func(_ *testing.T, r *rig) { r.attach() },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, segalloc.Sim, hasty)
			e := r.attach()
			r.leaveToEnd()
			then(t, r)
			assert.False(t, e.destroyed.Load())
		})
	}
}

func TestAnEndJustAfterTheDeadlineIsASuccess(t *testing.T) {
	r := newRig(t, segalloc.Sim, hasty)
	r.attach()
	calls := 0
	assert.NoError(t, r.end(handle, r.comms.get(handle), func(c *comm.Comm, ctx context.Context) error {
		err := c.Close(ctx)
		if calls++; calls == 1 {
			return context.DeadlineExceeded
		}
		return err
	}))
}

func TestCloseWaitsForACommunicatorThatHoldsNoSegment(t *testing.T) {
	eachBackend(t, hasty, func(t *testing.T, r *rig) {
		e := r.attach()
		require.NoError(t, r.Lock(handle))
		assert.ErrorIs(t, r.close(), ErrUnfinished)
		require.True(t, r.isOpen())
		require.NoError(t, r.Unlock(handle))
		assert.NoError(t, r.close())
		assert.False(t, e.destroyed.Load())
	})
}

func TestAFailedCommunicator(t *testing.T) {
	eachBackend(t, "", func(t *testing.T, r *rig) {
		for _, abort := range []bool{false, true} {
			e := r.attach()
			require.NoError(t, r.Lock(handle))
			e.register = func() error { return errors.Join(errInjected, alloc.ErrOutOfMemory) }
			p := r.alloc(whole, 0)
			for _, err := range []error{r.Use(handle, p, 0), errors.Join(r.Unlock(handle), r.Lock(handle))} {
				assert.ErrorIs(t, err, comm.ErrAborted)
				assert.ErrorContains(t, err, "injected")
				assert.NotErrorIs(t, err, alloc.ErrOutOfMemory)
			}
			if abort {
				assert.NoError(t, r.Abort(handle))
			} else {
				assertFinal(t, r.Detach(handle), "injected")
			}
			assert.Equal(t, abort, e.destroyed.Load())
		}
	})
}

func TestAnAttachThatFails(t *testing.T) {
	eachBackend(t, hasty, func(t *testing.T, r *rig) {
		r.alloc(1, 0)
		e := newEngine()
		e.register = func() error { return errInjected }
		assertFinal(t, r.Attach(e.adopt, handle, r.Memory.Hooks), "injected")
		assert.ErrorContains(t, r.Detach(handle), "not attached")

		unready := func(context.Context, *hooks.Hooks, nccl.Handle) (*comm.Comm, error) {
			return nil, context.DeadlineExceeded
		}
		assertFinal(t, r.Attach(unready, handle, r.Memory.Hooks), "deadline")

		gate := make(chan struct{})
		e = newEngine()
		e.register = func() error { <-gate; return nil }
		assert.ErrorIs(t, r.Attach(e.adopt, handle, r.Memory.Hooks), ErrUnfinished)
		assert.ErrorContains(t, r.Lock(handle), "detach it")
		assert.ErrorIs(t, r.Detach(handle), ErrUnfinished)
		close(gate)
		assert.NoError(t, r.Detach(handle))
		assert.Zero(t, e.registered.Load())
		assert.False(t, e.destroyed.Load())
	})
}

func TestAPoolIsAddedAndRemoved(t *testing.T) {
	eachBackend(t, "", func(t *testing.T, r *rig) {
		p, s, e := r.pool("p"), r.newStream(), newEngine()
		assert.ErrorContains(t, r.AddPool(handle, p), "not attached")
		assert.ErrorContains(t, r.RemovePool(handle, p, time.Minute), "not attached")
		require.NoError(t, r.Attach(e.adopt, handle, r.Memory.Hooks.WithPools()))
		r.alloc(whole, 0)
		block, err := r.AllocIn(p, whole, 0)
		require.NoError(t, err)
		assert.Zero(t, e.registered.Load())
		require.NoError(t, r.AddPool(handle, p))
		assert.EqualValues(t, 1, e.registered.Load())

		require.NoError(t, errors.Join(r.Lock(handle), r.Use(handle, block, s)))
		release := r.hold(s)
		require.NoError(t, r.Unlock(handle))
		assert.ErrorIs(t, r.RemovePool(handle, p, 0), context.DeadlineExceeded)
		removed := start(func() error { return r.RemovePool(handle, p, time.Minute) })
		assertWaits(t, removed)
		assert.EqualValues(t, 1, e.registered.Load())
		release()
		require.NoError(t, <-removed)
		assert.Zero(t, e.registered.Load())
		require.NoError(t, r.Detach(handle))
	})
}

func TestAFailedRegistrationOfAPoolIsTheCommunicatorsEnd(t *testing.T) {
	r := newRig(t, segalloc.Sim, "")
	p, e := r.pool("p"), newEngine()
	e.register = func() error { return errInjected }
	require.NoError(t, r.Attach(e.adopt, handle, r.Memory.Hooks.WithPools()))
	_, err := r.AllocIn(p, whole, 0)
	require.NoError(t, err)
	assert.ErrorIs(t, r.AddPool(handle, p), comm.ErrAborted)
	assert.ErrorIs(t, r.RemovePool(handle, p, time.Minute), comm.ErrAborted)
	_ = r.Abort(handle) // it repeats the failure
	assert.True(t, e.destroyed.Load())
}
