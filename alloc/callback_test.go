package alloc_test

import (
	"context"
	"errors"
	"log/slog"
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// panickingHandler is a log handler that calls bug for each line.
type panickingHandler struct {
	bug func()
}

func (panickingHandler) Enabled(context.Context, slog.Level) bool { return true }

func (h panickingHandler) WithAttrs([]slog.Attr) slog.Handler { return h }
func (h panickingHandler) WithGroup(string) slog.Handler      { return h }

func (h panickingHandler) Handle(context.Context, slog.Record) error {
	h.bug()
	return nil
}

// useEverything makes calls that reach every callback. It recovers from each panic, as net/http does, and returns their number.
func (r *rig) useEverything(bug func()) (panics int) {
	try := func(f func()) {
		defer func() {
			if recover() != nil {
				panics++
			}
		}()
		f()
	}
	p, s := r.mustPool("p"), r.stream()
	hold := alloc.NewHold("hold", bug)
	for _, pool := range []*alloc.Pool{r.DefaultPool(), p} {
		for _, size := range []device.Size{KiB, KiB, 40 * MiB, 40 * MiB, 60 * MiB, 200 * MiB} {
			var b alloc.Block
			try(func() { b, _ = pool.Alloc(size, nil) })
			if size == KiB {
				require.NoError(r.t, errors.Join(r.RecordStream(b, s), r.Hold(b, hold)))
			}
			try(func() { _ = r.Free(b) })
		}
	}
	hold.Release()
	try(func() { r.Snapshot() })
	try(func() { _ = p.Pause(r.t.Context(), alloc.KeepContents) })
	try(func() { _ = p.Resume(r.t.Context()) })
	try(func() { _ = p.Close() })
	try(func() { _ = s.Close() })
	try(func() { _ = r.EmptyCache() })
	return panics
}

// The first call to any callback panics, then in a new allocator the second, and so on until there are no more.
func TestAPanicInAnyCallbackLeavesTheAllocatorWhole(t *testing.T) {
	for nth := 1; ; nth++ {
		calls := 0
		bug := func() {
			calls++
			if calls == nth {
				panic("a bug in the program")
			}
		}
		r := newRig(t, alloc.WithLimit(100*MiB), shortWaits,
			alloc.WithLogger(slog.New(panickingHandler{bug})),
			alloc.WithOOMHandler(func(*alloc.OOMError) bool { bug(); return false }))
		r.Subscribe(func(trace.Event) { bug() })
		r.ObserveOOM(func(*alloc.OOMError, func() *snapshot.Snapshot) { bug() })
		if r.useEverything(bug) == 0 {
			require.Less(t, calls, nth, "a panic was swallowed")
			assert.Greater(t, nth, 50)
			calls = nth // The allocator is closed after the test, and no callback may panic then.
			return
		}
		require.NoError(t, audit(r.Allocator), "call %d", nth)
		require.Zero(t, r.Stats().Allocation.All.Current, "call %d", nth)
		require.NoError(t, errOf(r.Alloc(100*MiB, nil)), "call %d", nth)
		require.NoError(t, r.Close(), "call %d", nth)
	}
}

func TestASubscriberThatAllocatesGetsAnError(t *testing.T) {
	for _, action := range []trace.Action{trace.Alloc, trace.FreeRequested, trace.FreeCompleted, trace.SegmentAlloc, trace.SegmentFree, trace.OOM} {
		r := newRig(t, alloc.WithLimit(64*MiB))
		r.free(r.alloc(KiB)) // The subscriber's request would be a hit.
		var errs []error
		r.Subscribe(func(trace.Event) { errs = append(errs, errOf(r.Alloc(KiB, nil))) }, action)
		r.free(r.alloc(30 * MiB))
		_ = r.oom(128 * MiB)
		require.NoError(t, r.EmptyCache())
		require.NotEmpty(t, errs, action)
		for _, err := range errs {
			assert.ErrorIs(t, err, alloc.ErrInvalid, action)
		}
	}
}

func TestOtherGoroutinesAllocateWhileASubscriberRuns(t *testing.T) {
	r := newRig(t)
	called := false
	r.Subscribe(func(e trace.Event) {
		if e.Size == KiB {
			called = true
			assert.NoError(t, <-inBackground(func() error { return errOf(r.Alloc(2*KiB, nil)) }))
		}
	}, trace.Alloc)
	r.alloc(KiB)
	assert.True(t, called)
}

// Each goroutine's handler makes room that another goroutine may take first.
func TestTheHandlerIsAskedAgainWhenOthersTakeTheRoom(t *testing.T) {
	cache := make(chan alloc.Block, 64)
	var r *rig
	r = newRig(t, alloc.WithLimit(256*MiB), alloc.WithOOMHandler(func(*alloc.OOMError) bool { return r.Free(<-cache) == nil }))
	r.dev.Intercept(func(sim.Call) error { runtime.Gosched(); return nil })
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() {
			for range 500 {
				b, err := r.Alloc(16*MiB, nil)
				if !assert.NoError(t, err) {
					return
				}
				cache <- b
			}
		})
	}
	wg.Wait()
}

func TestAHandlerThatLosesEveryRaceIsAskedAgain(t *testing.T) {
	var r *rig
	var held alloc.Block
	calls := 0
	r = newRig(t, alloc.WithLimit(16*MiB), alloc.WithOOMHandler(func(*alloc.OOMError) bool {
		calls++
		r.free(held)
		if calls < 20 {
			held = r.alloc(16 * MiB) // This stands for another goroutine.
		}
		return true
	}))
	held = r.alloc(16 * MiB)
	r.alloc(16 * MiB)
	assert.Equal(t, 20, calls)
}

func TestOneSubscribersPanicCostsAnotherNoEvent(t *testing.T) {
	r := newRig(t)
	p := r.mustPool("p")
	blocks := []alloc.Block{r.mustAllocIn(p, 40*MiB, nil), r.mustAllocIn(p, 40*MiB, nil)}
	require.NoError(t, p.Pause(t.Context(), alloc.DiscardContents))
	var got []trace.Action
	cancel := r.Subscribe(func(trace.Event) { panic("a bug in the program") })
	r.Subscribe(func(e trace.Event) { got = append(got, e.Action) })

	assert.Panics(t, func() { _ = p.Resume(t.Context()) })
	assert.Panics(t, func() { _ = r.Free(blocks[0]) })
	assert.Equal(t, []trace.Action{trace.SegmentAlloc, trace.SegmentAlloc, trace.FreeRequested, trace.FreeCompleted}, got)
	cancel()
}

func TestAPanicInAHoldsPollCallsThePauseOff(t *testing.T) {
	r := newRig(t)
	p := r.mustPool("p")
	hold := alloc.NewHold("hold", func() { panic("a bug in the program") })
	require.NoError(t, r.Hold(r.mustAllocIn(p, KiB, nil), hold))
	assert.Panics(t, func() { _ = p.Pause(t.Context(), alloc.DiscardContents) })
	assert.False(t, p.Paused())
	hold.Release()
}
