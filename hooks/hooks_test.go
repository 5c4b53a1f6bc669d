package hooks_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/poll"
)

func brief(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

func TestTheCallsOfALife(t *testing.T) {
	w := newWorld(t, alloc.WithPatience(time.Minute))
	first := w.block(20 * MiB)
	w.block(30 * MiB)
	assert.Equal(t, []string{"map", "map"}, w.script())

	a := w.attach("a")
	b := w.attach("b")
	assert.Equal(t, []string{"a register 1", "a register 2", "b register 1", "b register 2"}, w.script())

	third := w.block(40 * MiB)
	assert.Equal(t, []string{"map", "a register 3", "b register 3"}, w.script())
	assert.Equal(t, []string{"a", "b"}, w.alloc.Snapshot().Segments[2].Registered)

	w.free(third)
	w.free(w.block(40 * MiB))
	assert.Empty(t, w.script(), "a hit reaches nobody")

	require.NoError(t, b.Abort(t.Context()))
	assert.Equal(t, []string{"b revoke", "b deregister 1", "b deregister 2", "b deregister 3", "b abort"}, w.script())

	require.NoError(t, w.alloc.EmptyCache())
	assert.Equal(t, []string{"a deregister 3", "unmap"}, w.script())

	w.free(first)
	w.block(50 * MiB)
	assert.Equal(t, []string{"a deregister 1", "unmap", "available", "map", "a register 4"}, w.script())

	require.NoError(t, a.Close(t.Context()))
	assert.Equal(t, []string{"a deregister 2", "a deregister 4", "a close"}, w.script())

	w.block(60 * MiB)
	assert.NoError(t, a.Abort(t.Context()))
	assert.NoError(t, b.Close(t.Context()))
	assert.Equal(t, []string{"map"}, w.script())
	assert.ErrorIs(t, a.Sync(t.Context()), alloc.ErrClosed)
	assert.ErrorIs(t, b.Sync(t.Context()), hooks.ErrAborted)
	assert.Equal(t, hooks.Stats{Registrations: 7, Deregistrations: 7}, w.hooks.Stats())
}

func TestAllocatingUnderTheLock(t *testing.T) {
	w := newWorld(t, alloc.WithLimit(100*MiB))
	a := w.attach("a")
	g, err := a.Lock(t.Context())
	require.NoError(t, err)
	for size := 60 * MiB; size <= 100*MiB; size += 20 * MiB {
		w.free(w.block(size)) // at the limit, but these were never registered, so they can go
	}
	assert.Equal(t, []string{"map", "unmap", "available", "map", "unmap", "map"}, w.script())
	require.NoError(t, g.Sync())
	assert.Equal(t, []string{"a register 3"}, w.script())

	_, err = a.Lock(brief(t))
	assert.ErrorIs(t, err, context.DeadlineExceeded)
	require.NoError(t, w.alloc.SetLimit(0))
	w.block(110 * MiB)
	g.Unlock()
	assert.Equal(t, []string{"map", "a register 4"}, w.script())

	again, err := a.Lock(t.Context())
	require.NoError(t, err)
	g.Unlock() // stale, so it must not release the new hold
	assert.ErrorIs(t, g.Sync(), alloc.ErrInvalid)
	assert.NoError(t, again.Sync())
	again.Unlock()
}

func TestAFailedRegistrationFailsOnlyThatTarget(t *testing.T) {
	w := newWorld(t)
	old := w.block(20 * MiB)
	a, b := w.attach("a"), w.attach("b")
	var observed []error
	w.hooks.Observe(func(e hooks.Event) {
		if e.Target == "a" {
			observed = append(observed, e.Err)
		}
	})
	w.failAt("a register")
	block := w.block(30 * MiB)
	w.inject(nil)

	assert.NoError(t, b.operate(t.Context(), block))
	err := a.operate(t.Context(), old)
	assert.ErrorIs(t, err, errInjected)
	assert.EqualError(t, err, `a: cannot register segment 2 (0x10001400000, 30 MiB) with "a": injected fault`)
	assert.Equal(t, []error{errInjected}, observed)

	w.script()
	w.free(old, w.block(40*MiB))
	assert.Equal(t, []string{"map", "b register 3"}, w.script())
	require.NoError(t, w.alloc.EmptyCache(), "it still gives segments up")
	w.script()
	assert.ErrorIs(t, a.Close(t.Context()), errInjected)
	assert.Equal(t, []string{"a revoke", "a abort"}, w.script(), "its peers cannot be counted on")
}

func TestAFailedDeregistrationKeepsTheSegmentMapped(t *testing.T) {
	w := newWorld(t)
	a := w.attach("a")
	w.free(w.block(20 * MiB))
	w.failAt("a deregister")
	assert.ErrorContains(t, w.alloc.EmptyCache(), `stays mapped, since "a" could not let go`)
	assert.Equal(t, 20*MiB, w.reserved())
	assert.ErrorIs(t, a.Err(), errInjected)

	assert.ErrorIs(t, a.Abort(t.Context()), errInjected)
	assert.Zero(t, w.reserved(), "the abort took the registration with it")
}

func TestTeardownGoesOnPastErrors(t *testing.T) {
	w := newWorld(t)
	a := w.attach("a", func(f *fake) { f.adopted, f.excused = true, true })
	w.free(w.block(20*MiB), w.block(30*MiB))
	w.script()
	w.failAt("a deregister 1")
	assert.ErrorIs(t, a.Close(t.Context()), errInjected)
	assert.Equal(t, []string{"a deregister 1", "a deregister 2", "a deregister 1", "a close"}, w.script())

	assert.ErrorContains(t, w.alloc.EmptyCache(), `"a" could not let go`)
	assert.Equal(t, 20*MiB, w.reserved(), "the communicator lives on, and may still have it")
	w.block(20 * MiB)
	assert.Equal(t, []string{"unmap"}, w.script(), "it still serves allocations")
}

func TestAStuckTargetStopsNothingElse(t *testing.T) {
	for _, stuckIn := range []string{"register 3", "deregister 2", "operate"} {
		t.Run(stuckIn, func(t *testing.T) {
			w := newWorld(t, alloc.WithLimit(100*MiB), alloc.WithTimeout(300*time.Millisecond), alloc.WithPatience(5*time.Millisecond))
			stuck, healthy := w.attach("stuck"), w.attach("healthy")
			cached, other := w.block(40*MiB), w.block(20*MiB)
			w.hooks.SetGrace(time.Millisecond)
			reached, resume := w.stallAt("stuck " + stuckIn)
			switch stuckIn {
			case "operate":
				go func() { _ = stuck.operate(context.Background(), other) }()
			case "deregister 2":
				w.free(other)
				assert.ErrorContains(t, w.alloc.EmptyCache(), `gave up waiting for "stuck"`)
				assert.Equal(t, 60*MiB, w.reserved(), "still counted")
			default:
				w.block(device.KiB)
			}
			<-reached

			w.free(cached)
			_, err := w.alloc.Alloc(70*MiB, nil)
			assert.ErrorIs(t, err, alloc.ErrOutOfMemory)
			assert.ErrorContains(t, err, `gave up waiting for "stuck"`)
			again := w.block(40 * MiB)
			assert.Equal(t, cached.Ptr(), again.Ptr(), "what could not be released is still cached")
			fresh := w.block(30 * MiB)
			assert.NoError(t, healthy.operate(t.Context(), fresh))

			resume()
			assert.NoError(t, stuck.operate(t.Context(), fresh))
			w.free(again, fresh)
			w.block(70 * MiB)
		})
	}
}

func TestAbortFreesWhoeverIsBlocked(t *testing.T) {
	w := newWorld(t)
	a := w.attach("a")
	b := w.block(20 * MiB)
	reached, _ := w.stallAt("a operate")
	outcomes := make(chan error, 2)
	go func() { outcomes <- a.operate(context.Background(), b) }()
	<-reached
	go func() { outcomes <- a.operate(context.Background(), b) }()
	w.script()

	require.NoError(t, a.Abort(t.Context()))
	assert.Equal(t, []string{"a revoke", "a deregister 1", "a abort"}, w.script())
	assert.ErrorIs(t, errors.Join(<-outcomes, <-outcomes), hooks.ErrAborted)
}

func TestWithoutRevokeNothingIsDeregisteredUnderWork(t *testing.T) {
	for busy, want := range map[bool][]string{true: {"a abort"}, false: {"a deregister 1", "a abort"}} {
		w := newWorld(t)
		a := w.attach("a", func(f *fake) { f.noRevoke = true; f.busy.Store(busy) })
		w.free(w.block(20 * MiB))
		w.script()
		require.NoError(t, a.Abort(t.Context()))
		assert.Equal(t, want, w.script())
		assert.NoError(t, w.alloc.EmptyCache())
		assert.Zero(t, w.reserved())
	}
}

func TestAbortHasADeadline(t *testing.T) {
	w := newWorld(t, shortWaits)
	a := w.attach("a")
	w.free(w.block(20 * MiB))
	g, err := a.Lock(t.Context())
	require.NoError(t, err)
	err = a.Abort(context.Background())
	assert.ErrorIs(t, err, context.DeadlineExceeded)
	assert.ErrorContains(t, err, "a: still ending, with 1 segments registered: its lock is still held")
	assert.ErrorIs(t, g.Sync(), hooks.ErrAborted)
	assert.ErrorIs(t, w.alloc.EmptyCache(), alloc.ErrBusy)
	assert.False(t, poll.IsClosed(a.Done()))

	g.Unlock()
	<-a.Done()
	assert.Empty(t, a.Segments())
}

func TestCloseWaitsForWorkAndAbortsOnlyWhatItOwns(t *testing.T) {
	w := newWorld(t)
	w.block(20 * MiB)
	owned := w.attach("owned", func(f *fake) { f.busy.Store(true) })
	adopted := w.attach("adopted", func(f *fake) { f.adopted = true; f.busy.Store(true) })
	w.script()

	assert.ErrorIs(t, owned.Close(brief(t)), context.DeadlineExceeded)
	<-owned.Done()
	assert.Equal(t, []string{"owned revoke", "owned deregister 1", "owned abort"}, w.script())

	assert.ErrorIs(t, adopted.Close(brief(t)), context.DeadlineExceeded)
	assert.Empty(t, w.script())
	adopted.busy.Store(false)
	assert.NoError(t, adopted.Close(t.Context()))
	assert.Equal(t, []string{"adopted deregister 1", "adopted close"}, w.script())
}

// card has nothing but register and deregister.
type card struct{ registered int }

func (c *card) Register(alloc.Segment) (hooks.Handle, error) { c.registered++; return 1, nil }
func (c *card) Deregister(hooks.Handle) error                { c.registered--; return nil }

func TestAPlainTarget(t *testing.T) {
	w := newWorld(t)
	w.block(20 * MiB)
	c := new(card)
	at, err := w.hooks.Attach("card", c)
	require.NoError(t, err)
	require.NoError(t, at.Sync(t.Context()))
	assert.Equal(t, 1, c.registered)
	require.NoError(t, at.Abort(t.Context()))
	assert.Zero(t, c.registered)
}

func TestClosingTheAllocatorFirst(t *testing.T) {
	w := newWorld(t)
	w.attach("a")
	w.block(20 * MiB)
	w.script()
	require.NoError(t, w.alloc.Close())
	assert.Equal(t, []string{"a deregister 1", "unmap"}, w.script())
	_, err := w.hooks.Attach("late", new(card))
	assert.ErrorIs(t, err, alloc.ErrClosed)
	_, err = w.hooks.Attach("nil", nil)
	assert.ErrorIs(t, err, alloc.ErrInvalid)
}
