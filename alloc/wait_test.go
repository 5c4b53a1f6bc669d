package alloc_test

import (
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
)

func TestSynchronizeWaitsForStreamsThatTheAllocatorDoesNotKnow(t *testing.T) {
	r := newRig(t)
	unknown, err := r.dev.NewStream()
	require.NoError(t, err)
	release := unknown.(*sim.Stream).Hold()
	reached, resume := r.stallAt(sim.OpSynchronizeAll)
	result := inBackground(r.Synchronize)
	<-reached
	resume()
	assert.Empty(t, result)
	release()
	require.NoError(t, <-result)
	require.NoError(t, unknown.Close())

	r.failEvery(sim.OpSynchronizeAll)
	assert.ErrorIs(t, r.Synchronize(), errInjected)
}

func TestSynchronizeTakesOneThreadOnADeviceThatHangs(t *testing.T) {
	r := newRig(t, shortWaits)
	var waits atomic.Int32
	r.dev.Intercept(func(c sim.Call) error {
		if c.Op == sim.OpSynchronizeAll {
			waits.Add(1)
		}
		return nil
	})
	release := r.hold(r.stream())
	for range 3 {
		assert.ErrorIs(t, r.Synchronize(), alloc.ErrBusy)
	}
	assert.LessOrEqual(t, waits.Load(), int32(1))
	release()
	waitUntil(t, func() bool { return r.Synchronize() == nil })
}

func TestSynchronizeOnTheHostWaitsForEveryStream(t *testing.T) {
	r := newHostRig(t, shortWaits)
	s := r.stream()
	release := r.stallStream(s)
	var busy *alloc.BusyError
	require.ErrorAs(t, r.Synchronize(), &busy)
	assert.Contains(t, busy.Streams, s.ID())
	release()
	waitUntil(t, func() bool { return r.Synchronize() == nil })
}

func TestSynchronizeRefusesACaptureAndAClosedAllocator(t *testing.T) {
	for name, r := range map[string]*rig{"sim": newRig(t), "host": newHostRig(t)} {
		r.mustCapture(r.stream(), nil, func(*alloc.Graph) { assert.ErrorIs(t, r.Synchronize(), alloc.ErrCapturing, name) })
		assert.NoError(t, r.Synchronize(), name)
		require.NoError(t, r.Close())
		assert.ErrorIs(t, r.Synchronize(), alloc.ErrClosed, name)
	}
}

func TestAPromptFreeComesBackAsSoonAsItsWorkHasEnded(t *testing.T) {
	for name, option := range map[string]alloc.Option{"option": alloc.WithPromptFrees(), "key": alloc.WithConf("prompt_frees:True"), "off": alloc.WithDefaults()} {
		for _, alignment := range []device.Size{512, 4 * KiB} {
			r := newRig(t, option)
			next := func() device.Ptr {
				b, err := r.AllocAligned(KiB, alignment, nil)
				require.NoError(t, err)
				return b.Ptr()
			}
			b, side := r.alloc(KiB), r.stream()
			release := r.hold(side)
			require.NoError(t, r.RecordStream(b, side))
			r.free(b)
			r.hold(side) // The free does not wait for later work.
			assert.NotEqual(t, b.Ptr(), next(), name)
			release()
			assert.Equal(t, name != "off", b.Ptr() == next(), "%s, aligned to %d", name, alignment)
		}
	}
}

func TestPromptFreesLeaveALockstepPoolAlone(t *testing.T) {
	r := newRig(t, alloc.WithPromptFrees())
	p := r.mustPool("p", alloc.Lockstep())
	b := r.mustAllocIn(p, KiB, nil)
	r.freeUnder(b)()
	assert.NotEqual(t, b.Ptr(), r.mustAllocIn(p, KiB, nil).Ptr())
}
