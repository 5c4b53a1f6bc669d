package alloc_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
)

func (r *rig) oom(size device.Size) *alloc.OOMError {
	r.t.Helper()
	_, err := r.Alloc(size, nil)
	require.ErrorIs(r.t, err, alloc.ErrOutOfMemory)
	var oom *alloc.OOMError
	require.ErrorAs(r.t, err, &oom)
	require.NoError(r.t, audit(r.Allocator))
	return oom
}

func TestOOMErrorGivesTheFigures(t *testing.T) {
	r := newRigOf(t, 200*MiB, torch, alloc.WithLimit(100*MiB))
	r.free(r.alloc(80 * MiB))
	b := r.alloc(30 * MiB)
	seg, err := r.SegmentOf(b)
	require.NoError(t, err)
	oom := r.oom(60 * MiB)
	assert.Equal(t, &alloc.OOMError{
		Device: r.dev.Info(), Pool: "default", Requested: 60 * MiB, Reason: alloc.Fragmented, Limit: 100 * MiB,
		Reserved: 80 * MiB, Allocated: 30 * MiB, Cached: 50 * MiB, DeviceFree: 120 * MiB,
		Pinning: []alloc.BlockInfo{{Ptr: b.Ptr(), Size: 30 * MiB, Segment: seg}},
	}, oom)
	assert.EqualError(t, oom, "out of memory on sim:0: cannot allocate 60 MiB under a limit of 100 MiB: fragmented "+
		"(block 0x10000000000 (30 MiB) pins a segment of 80 MiB); 30 MiB live, 50 MiB cached; the device has 120 MiB free of 200 MiB")
	assert.Equal(t, alloc.Counters{AllocRetries: 1, OOMs: 1, SyncAllStreams: 1, DeviceAllocs: 1}, r.Stats().Counters)

	require.NoError(t, r.SetLimit(0))
	r.alloc(60 * MiB)
}

func TestAHopelessRequestKeepsTheCache(t *testing.T) {
	r := newRig(t)
	r.free(r.alloc(30 * MiB))
	before := r.Snapshot()
	assert.Equal(t, 30*MiB, r.oom(1<<50).Reserved)
	assert.Equal(t, before, r.Snapshot())
}

func TestARequestThatDidNotFitIsNotThePeak(t *testing.T) {
	for _, policy := range []alloc.Policy{alloc.Lean, alloc.Tight} {
		r := newRigOf(t, device.GiB, alloc.WithPolicy(policy))
		held := r.alloc(100 * MiB)
		assert.Equal(t, 1000*MiB, r.oom(1000*MiB).Requested) // as a search for the largest batch does
		r.free(held)
		for size := 120 * MiB; size <= 200*MiB; size += 20 * MiB {
			r.free(r.alloc(size))
		}
		assert.Less(t, r.Stats().ReservedBytes.All.Peak, 220*MiB, policy)
	}
}

func TestIdleSegmentsOfEveryStreamAreReleasedBeforeFailing(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		for _, r := range []*rig{newRigOf(t, 100*MiB, policy), newRig(t, policy, alloc.WithLimit(100*MiB))} {
			r.free(r.allocOn(40*MiB, r.stream()), r.alloc(40*MiB), r.alloc(KiB))
			r.alloc(100 * MiB)
			stats := r.Stats()
			assert.Equal(t, 100*MiB, stats.ReservedBytes.All.Peak)
			assert.EqualValues(t, 1, stats.Reclaims)
		}
	})
}

func TestLeanMakesDoWithASmallerSegment(t *testing.T) {
	r := newRig(t, alloc.WithLimit(4*MiB))
	r.alloc(3 * MiB)
	assert.Equal(t, 4*MiB, r.reserved())
}

// PyTorch fails here: it waits for the free, and does not search again.
func TestAtAnyLimitAnIdleSegmentIsReleasedRatherThanPinned(t *testing.T) {
	for _, policy := range []alloc.Policy{alloc.Lean, alloc.Tight} {
		for _, poolLimit := range []bool{true, false} {
			r := newRigOf(t, device.GiB, alloc.WithPolicy(policy))
			r.free(r.alloc(device.GiB)) // below this high, nothing is reclaimed to save memory
			require.NoError(t, r.EmptyCache())
			p, others := r.mustPool("p"), 2*MiB
			if poolLimit {
				require.NoError(t, p.SetLimit(100*MiB))
			} else {
				others = device.GiB - 100*MiB
			}
			taken, err := r.dev.Map(others)
			require.NoError(t, err)

			r.free(r.mustAllocIn(p, 100*MiB, nil))
			first := r.mustAllocIn(p, 30*MiB, nil)
			r.mustAllocIn(p, 30*MiB, nil)
			r.free(first)
			assert.NoError(t, errOf(p.Alloc(60*MiB, nil)), "%v, pool limit: %v", policy, poolLimit)
			require.NoError(t, r.dev.Unmap(taken))
		}
	}
}

func TestAPendingFreeIsWaitedForAndThenFound(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRig(t, policy, alloc.WithLimit(20*MiB))
		side := r.stream()
		r.free(r.alloc(20 * MiB))
		b := r.alloc(19*MiB - 2*KiB)
		r.alloc(MiB + KiB) // keeps the segment from being released
		release := r.hold(side)
		require.NoError(t, r.RecordStream(b, side))
		r.free(b)
		r.onCall(sim.OpQuery, 10, func() error { release(); return nil })
		assert.Equal(t, b.Ptr(), r.alloc(b.Size()).Ptr())
	})
}

func TestTheWaitForAHungStreamEnds(t *testing.T) {
	r := newRig(t, alloc.WithLimit(20*MiB), shortWaits)
	side := r.stream()
	b := r.alloc(20 * MiB)
	r.hold(side)
	require.NoError(t, r.RecordStream(b, side))
	r.free(b)
	oom := r.oom(20 * MiB)
	assert.Equal(t, 20*MiB, oom.Pending)
	var busy *alloc.BusyError
	require.ErrorAs(t, oom, &busy)
	assert.Equal(t, []device.StreamID{side.ID()}, busy.Streams)
}

func TestOOMHandler(t *testing.T) {
	var r *rig
	var spare []alloc.Block
	calls := 0
	r = newRig(t, alloc.WithLimit(60*MiB), alloc.WithOOMHandler(func(*alloc.OOMError) bool {
		if calls++; len(spare) > 0 {
			r.free(spare[0])
			spare = spare[1:]
		}
		return true
	}))
	spare = []alloc.Block{r.alloc(20 * MiB), r.alloc(20 * MiB)}
	r.alloc(20 * MiB)
	r.alloc(40 * MiB)
	assert.Equal(t, 2, calls, "it is asked again for as long as it frees something")
	assert.Zero(t, r.Stats().OOMs)

	assert.Equal(t, 60*MiB, r.oom(20*MiB).Allocated)
	assert.Equal(t, 3, calls, "and not once it stops")
}

func TestADriverErrorIsNotOutOfMemory(t *testing.T) {
	r := newRig(t, alloc.WithLimit(20*MiB))
	r.onCall(sim.OpMap, 1, func() error { return errInjected })
	_, err := r.Alloc(20*MiB, nil)
	assert.ErrorIs(t, err, errInjected)
	assert.NotErrorIs(t, err, alloc.ErrOutOfMemory)
	r.alloc(20 * MiB) // the room set aside for it is back
}

func TestAFailedUnmapStaysCountedAndIsTriedAgain(t *testing.T) {
	r := newRig(t)
	r.free(r.alloc(20 * MiB))
	r.dev.Intercept(func(c sim.Call) error {
		if c.Op == sim.OpUnmap {
			return errInjected
		}
		return nil
	})
	assert.ErrorIs(t, r.EmptyCache(), errInjected)
	assert.Equal(t, 20*MiB, r.reserved())
	assert.True(t, r.Snapshot().Segments[0].Releasing)
	r.dev.Intercept(nil)
	assert.NoError(t, r.EmptyCache())
	assert.Zero(t, r.reserved())
}

func TestTheOOMHandlerMayRaiseTheLimit(t *testing.T) {
	var r *rig
	r = newRig(t, alloc.WithLimit(2*MiB), alloc.WithOOMHandler(func(e *alloc.OOMError) bool { return r.SetLimit(e.Requested) == nil }))
	assert.Equal(t, 20*MiB, r.alloc(20*MiB).Size())
}

func TestThereIsNoWaitThatCannotHelp(t *testing.T) {
	r := newRig(t, torch, alloc.WithLimit(60*MiB), alloc.WithTimeout(time.Hour))
	side := r.stream()
	r.hold(side)
	r.free(r.allocOn(12*MiB, side))
	r.alloc(40 * MiB)
	assert.NoError(t, r.oom(30*MiB).Cause)
}

func TestBusyNeighboursDoNotPutAFailureOff(t *testing.T) {
	r := newRig(t, torch, alloc.WithTimeout(time.Hour))
	other := r.stream()
	r.dev.Intercept(func(c sim.Call) error {
		if c.Op != sim.OpMap || c.Size != 20*MiB {
			return nil
		}
		r.free(r.allocOn(KiB, other))
		return device.ErrOutOfMemory
	})
	assert.NoError(t, r.oom(20*MiB).Cause)
}
