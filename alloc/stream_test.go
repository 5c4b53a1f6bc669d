package alloc_test

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/snapshot"
)

func TestABlockIsReusedOnItsOwnStreamOnly(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRig(t, policy, alloc.WithPatience(0))
		side := r.stream()
		r.hold(side)
		b := r.allocOn(KiB, side)
		require.NoError(t, r.RecordStream(b, side)) // its own, so ignored
		r.free(b)
		assert.NotEqual(t, b.Ptr(), r.alloc(KiB).Ptr())
		assert.Equal(t, b.Ptr(), r.allocOn(KiB, side).Ptr())
	})
}

func TestRecordStreamDelaysReuse(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRig(t, policy)
		one, two := r.stream(), r.stream()
		b := r.alloc(20 * MiB)
		require.NoError(t, r.RecordStream(b, one))
		require.NoError(t, two.Fill(b, 0)) // records too
		releaseOne, releaseTwo := r.hold(one), r.hold(two)
		r.free(b)
		r.hold(one) // work after the free does not count
		stats := r.Stats()
		assert.Zero(t, stats.AllocatedBytes.All.Current)
		assert.Equal(t, 20*MiB, stats.ActiveBytes.All.Current)
		assert.Equal(t, snapshot.PendingFree, r.Snapshot().Segments[0].Blocks[0].State)
		assert.ErrorIs(t, r.Free(b), alloc.ErrFreed)

		releaseOne()
		assert.NotEqual(t, b.Ptr(), r.alloc(20*MiB).Ptr())
		releaseTwo()
		assert.Equal(t, b.Ptr(), r.alloc(20*MiB).Ptr())
	})
}

func TestTorchCompletesFreesBeforeEverySearch(t *testing.T) {
	r := newRig(t, torch)
	b := r.alloc(KiB)
	require.NoError(t, r.RecordStream(b, r.stream()))
	r.free(b)
	assert.Equal(t, b.Ptr(), r.alloc(KiB).Ptr())
}

func TestAHungStreamGetsABoundedNumberOfEvents(t *testing.T) {
	r := newRig(t)
	side := r.stream()
	release := r.hold(side)
	for range 1000 {
		b, err := r.Alloc(MiB, nil)
		require.NoError(t, err)
		require.NoError(t, r.RecordStream(b, side))
		require.NoError(t, r.Free(b))
	}
	assert.Equal(t, 128, r.dev.Usage().Events)
	release()
	require.NoError(t, r.EmptyCache())
	assert.Zero(t, r.reserved())
}

func TestEmptyCacheReleasesWhatItCanAndNamesTheRest(t *testing.T) {
	r := newRig(t, torch, shortWaits)
	side := r.stream()
	release := r.hold(side)
	shared := r.alloc(12 * MiB)
	require.NoError(t, r.RecordStream(shared, side))
	r.free(r.allocOn(30*MiB, side), shared, r.alloc(40*MiB))
	r.alloc(KiB)

	err := r.EmptyCache()
	assert.ErrorIs(t, err, alloc.ErrBusy)
	assert.ErrorContains(t, err, "gave up waiting for stream 0x1")
	assert.Equal(t, 44*MiB, r.reserved())
	release()
	assert.NoError(t, r.EmptyCache())
	assert.Equal(t, 2*MiB, r.reserved())
}

// The segment is used and freed again while the release waits for an event that is too early to cover that.
func TestAnEventCoversOnlyEarlierFrees(t *testing.T) {
	r := newRig(t, torch)
	r.free(r.alloc(20 * MiB))
	r.onCall(sim.OpQuery, 1, func() error {
		b := r.alloc(20 * MiB)
		r.hold(r.DefaultStream())
		r.free(b)
		return nil
	})
	require.NoError(t, r.EmptyCache())
	assert.Equal(t, 20*MiB, r.reserved())
}

func TestClosingAStream(t *testing.T) {
	r := newRig(t, torch, shortWaits)
	side := r.stream()
	kept, visitor := r.allocOn(12*MiB, side), r.alloc(KiB)
	require.NoError(t, r.RecordStream(visitor, side))
	r.free(r.allocOn(30*MiB, side))

	release := r.hold(side)
	assert.ErrorIs(t, side.Close(), alloc.ErrBusy)
	assert.Equal(t, 1, r.dev.Usage().Streams)
	release()
	require.NoError(t, side.Close())
	assert.Equal(t, sim.Usage{Mappings: 3, Bytes: 44 * MiB}, r.dev.Usage(), "the stream and its events are gone")
	reused := r.alloc(30 * MiB)
	assert.Equal(t, "3+0 B", r.place(reused), "another stream gets its cache")

	r.free(kept, visitor, reused)
	require.NoError(t, r.EmptyCache())
	assert.Equal(t, 1, r.HeapCount())
	assert.Equal(t, alloc.Stat[int64]{Peak: 3, Allocated: 4, Freed: 4}, r.Stats().Allocation.All)
}

func TestAClosedStreamIsForgottenOnceItsLastSegmentIsTakenOver(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	b := r.allocOn(40*MiB, s)
	require.NoError(t, s.Close())
	r.free(b)
	assert.Equal(t, b.Ptr(), r.alloc(40*MiB).Ptr())
	assert.Equal(t, 1, r.HeapCount())
}

func TestAWrappedStreamOutlivesItsWrapper(t *testing.T) {
	r := newRig(t)
	raw, err := r.dev.NewStream()
	require.NoError(t, err)
	s, err := r.WrapStream(raw)
	require.NoError(t, err)
	again, err := r.WrapStream(raw)
	require.NoError(t, err)
	assert.Same(t, s, again)
	require.NoError(t, s.Close())
	assert.NoError(t, raw.Synchronize(t.Context()))
	assert.NoError(t, raw.Close())
}

func TestCloseLeavesBusyMemoryMappedAndCanBeRepeated(t *testing.T) {
	r := newRig(t, shortWaits)
	side := r.stream()
	b := r.alloc(20 * MiB)
	r.alloc(30 * MiB)
	require.NoError(t, r.RecordStream(b, side))
	release := r.hold(side)
	assert.ErrorIs(t, r.Close(), alloc.ErrBusy)
	assert.Equal(t, 20*MiB, r.dev.Usage().Bytes)
	release()
	assert.NoError(t, r.Close())
	assert.Zero(t, r.dev.Usage())
}

func TestACrashedStreamHoldsNothingUp(t *testing.T) {
	r := newRig(t)
	r.hold(r.DefaultStream())
	r.free(r.alloc(20 * MiB))
	mark := friend.Of(r.DefaultStream()).Mark()
	done, err := mark.Done()
	assert.False(t, done)
	require.NoError(t, err)

	r.onCall(sim.OpQuery, 1, func() error { return device.ErrFault })
	done, err = mark.Done()
	assert.True(t, done)
	assert.ErrorIs(t, err, device.ErrFault)
	assert.NoError(t, r.EmptyCache())
	assert.Zero(t, r.reserved())
}

func TestHolds(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRig(t, policy, shortWaits)
		var hold *alloc.Hold
		finished := false
		hold = alloc.NewHold("the copy engine", func() {
			if finished {
				hold.Release()
			}
		})
		b := r.alloc(20 * MiB)
		require.NoError(t, r.Hold(b, hold))
		r.free(b)
		assert.NotEqual(t, b.Ptr(), r.alloc(20*MiB).Ptr())
		assert.ErrorContains(t, r.EmptyCache(), `"the copy engine"`)
		finished = true
		assert.Equal(t, b.Ptr(), r.alloc(20*MiB).Ptr())
	})
}

func TestATaintedBlockIsNeverReusedAndDoesNotLeak(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRig(t, policy)
		tainted, neighbour := r.alloc(KiB), r.alloc(KiB)
		failed, later := alloc.NewHold("failed", nil), alloc.NewHold("later", nil)
		require.NoError(t, r.Hold(tainted, failed))
		failed.Taint()
		failed.Release() // too late
		require.NoError(t, r.Hold(tainted, later))
		later.Release()
		r.free(tainted)
		require.NoError(t, r.EmptyCache())
		next := r.alloc(KiB)
		assert.Equal(t, "1+2 KiB", r.place(next))

		r.free(neighbour, next)
		r.onCall(sim.OpRecord, 1, func() error { return errInjected })
		require.ErrorIs(t, r.EmptyCache(), errInjected)
		last := r.alloc(KiB)
		assert.Equal(t, "2+0 B", r.place(last), "not even while its segment waits to be released")
		r.free(last)
		require.NoError(t, r.EmptyCache())
		assert.Zero(t, r.reserved())
	})
}

func TestCloseKeepsTheStreamsWhileAHoldIsHeld(t *testing.T) {
	r := newRig(t, shortWaits)
	side, hold := r.stream(), alloc.NewHold("a launch", nil)
	require.NoError(t, r.Hold(r.allocOn(KiB, side), hold))
	assert.ErrorContains(t, r.Close(), `"a launch"`)

	release := r.hold(side) // the launch goes ahead
	done, err := friend.Of(side).Mark().Done()
	assert.False(t, done)
	assert.NoError(t, err)
	release()
	hold.Release()
}

// The driver blocks a record on a stream whose queue is full.
func TestABlockedRecordStopsNoOtherStream(t *testing.T) {
	r := newRig(t, alloc.WithPatience(time.Millisecond))
	full := r.stream()
	r.hold(full)
	mark := friend.Of(full).Mark()
	r.free(r.allocOn(40*MiB, full))
	unblock := make(chan struct{})
	defer close(unblock)
	r.onCall(sim.OpRecord, 1, func() error { <-unblock; return nil })

	r.alloc(40 * MiB)
	r.alloc(40 * MiB)
	done, err := mark.Done()
	assert.False(t, done)
	assert.NoError(t, err)
}

func TestAMarkNeverWaitsForLaterWork(t *testing.T) {
	r := newRig(t)
	s := r.DefaultStream()
	release := r.hold(s)
	var last fence.Point
	for range 200 {
		last = friend.Of(s).Mark()
	}
	r.hold(s)
	release()
	done, err := last.Done()
	assert.True(t, done)
	assert.NoError(t, err)
}

// freeUsed allocates and frees n blocks that another stream has used.
func (r *rig) freeUsed(n int, size device.Size, user *alloc.Stream) {
	for range n {
		b, err := r.Alloc(size, nil)
		require.NoError(r.t, errors.Join(err, r.RecordStream(b, user), r.Free(b)))
	}
}

func TestSmallFreesShareAnEventAndNoneCompletesEarly(t *testing.T) {
	r := newRig(t)
	user := r.stream()
	r.alloc(KiB)
	calls := map[sim.Op]int{}
	r.dev.Intercept(func(c sim.Call) error { calls[c.Op]++; return nil })
	r.freeUsed(256, 4*KiB, user)
	assert.Equal(t, 4, calls[sim.OpRecord], "one for each 256 KiB")
	assert.Zero(t, calls[sim.OpQuery])

	r.hold(user)
	r.freeUsed(30, 4*KiB, user)
	alloc.ReapNow(r.Allocator)
	assert.EqualValues(t, 1+30, r.Stats().Active.All.Current)
}

func TestALargeFreeDoesNotWaitForLaterWork(t *testing.T) {
	r := newRig(t)
	user := r.stream()
	r.freeUsed(1, MiB, user)
	r.hold(user)
	alloc.ReapNow(r.Allocator)
	assert.Zero(t, r.Stats().Active.All.Current)
}
