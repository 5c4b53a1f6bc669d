package hooks_test

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
)

func TestPauseIsAFreeAndResumeAnAlloc(t *testing.T) {
	w := newWorld(t)
	a := w.attach("a")
	b, p := w.block(20*MiB), w.alloc.DefaultPool()
	w.script()
	require.NoError(t, p.Pause(t.Context(), alloc.KeepContents))
	assert.Equal(t, []string{"new-stream", "map-host", "copy", "synchronize", "a deregister 1", "evict"}, w.script())
	late := w.attach("late")
	assert.Empty(t, w.script())
	require.NoError(t, p.Resume(t.Context()))
	calls := w.script()
	require.Len(t, calls, 7)
	assert.Equal(t, []string{"restore", "copy", "synchronize"}, calls[:3])
	assert.ElementsMatch(t, []string{"a register 1", "late register 1"}, calls[3:5])
	assert.Equal(t, []string{"close-stream", "unmap-host"}, calls[5:])
	assert.NoError(t, errors.Join(a.operate(t.Context(), b), late.operate(t.Context(), b)))
}

func TestPauseNamesAStuckCommunicator(t *testing.T) {
	w := newWorld(t, shortWaits)
	stuck, fine := w.attach("stuck"), w.attach("fine")
	b, p := w.block(20*MiB), w.alloc.DefaultPool()
	g, err := stuck.Lock(t.Context())
	require.NoError(t, err)
	err = p.Pause(t.Context(), alloc.KeepContents)
	assert.ErrorIs(t, err, alloc.ErrBusy)
	assert.ErrorContains(t, err, `"stuck"`)
	assert.False(t, p.Paused())
	assert.Zero(t, w.hooks.Stats().Deregistrations)
	assert.NoError(t, fine.operate(t.Context(), b))
	g.Unlock()
	assert.NoError(t, p.Pause(patient(t), alloc.KeepContents))
}

func TestADeregistrationThatHangsLeavesAPauseHalfWay(t *testing.T) {
	w := newWorld(t, shortWaits)
	stuck := w.attach("stuck")
	b, p := w.block(20*MiB), w.alloc.DefaultPool()
	reached, _ := w.stallAt("stuck deregister")
	ctx, cancel := context.WithCancel(patient(t))
	go func() { <-reached; cancel() }()
	assert.ErrorContains(t, p.Pause(ctx, alloc.KeepContents), `"stuck"`)
	assert.ErrorContains(t, p.Resume(t.Context()), `"stuck"`)
	assert.True(t, p.Paused())
	assert.Equal(t, b.Size(), w.reserved())
	require.NoError(t, errors.Join(stuck.Abort(patient(t)), p.Resume(patient(t))))
	assert.True(t, w.dev.Mapped(b.Ptr(), b.Size()))
}

func TestResumeTakesBackWhatCouldNotBeDeregistered(t *testing.T) {
	w := newWorld(t)
	broken, fine := w.attach("broken"), w.attach("fine")
	b, p := w.block(20*MiB), w.alloc.DefaultPool()
	w.failAt("broken deregister")
	assert.ErrorContains(t, p.Pause(t.Context(), alloc.KeepContents), `"broken"`)
	require.NoError(t, errors.Join(p.Resume(t.Context()), fine.operate(t.Context(), b)))
	assert.ErrorContains(t, p.Pause(t.Context(), alloc.KeepContents), `"broken"`)
	assert.False(t, p.Paused(), "this time it is known beforehand")
	w.inject(nil)
	require.NoError(t, broken.Abort(t.Context()))
	assert.True(t, w.dev.Mapped(b.Ptr(), b.Size()))
	assert.NoError(t, p.Pause(t.Context(), alloc.KeepContents))
}

func TestAFaultAtAnyCallLeavesRegistrationsRight(t *testing.T) {
	for nth, reached := 1, true; reached; nth++ {
		w := newWorld(t, alloc.WithPolicy(alloc.Torch))
		f, p := w.attach("f"), w.alloc.DefaultPool()
		blocks := []alloc.Block{w.block(20 * MiB), w.block(20 * MiB)}
		w.free(w.block(20 * MiB))
		left := nth
		w.inject(func(call string) error {
			w.mu.Lock()
			defer w.mu.Unlock()
			if call[:2] != "f " {
				if left--; left == 0 {
					return errInjected
				}
			}
			return nil
		})
		_ = p.Pause(t.Context(), alloc.KeepContents)
		if p.Resume(t.Context()) != nil {
			require.NoError(t, p.Resume(t.Context()), nth)
		}
		w.inject(nil)
		for _, b := range blocks {
			require.NoError(t, f.operate(t.Context(), b), nth)
		}
		assert.Zero(t, w.dev.Usage().HostBytes, nth)
		w.mu.Lock()
		reached = left <= 0
		w.mu.Unlock()
	}
}
