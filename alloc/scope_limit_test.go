package alloc_test

import (
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
)

func counts(blocks int64, bytes, peak device.Size) alloc.ScopeStats {
	return alloc.ScopeStats{Blocks: blocks, Bytes: bytes, PeakBytes: peak}
}

func TestAScopeCountsEachChangeAtOnce(t *testing.T) {
	for name, r := range map[string]*rig{"sim": newRig(t), "host": newHostRig(t), "debug": newHostRig(t, alloc.WithDebug())} {
		t.Run(name, func(t *testing.T) {
			step := r.NewScope("step")
			layer := step.NewScope("layer")
			expect := func(inStep, inLayer alloc.ScopeStats) {
				t.Helper()
				require.Equal(t, []alloc.ScopeStats{inStep, inLayer}, []alloc.ScopeStats{step.Stats(), layer.Stats()})
			}
			own, freed, kept, resized := r.scoped(step, 1), r.scoped(layer, 20), r.scoped(layer, 300), r.scoped(layer, 4000)
			expect(counts(4, 4321, 4321), counts(3, 4320, 4320))
			require.NoError(t, errors.Join(r.SetLabel(freed, "other"), r.RecordStream(freed, r.stream()), r.Free(freed)))
			expect(counts(3, 4301, 4321), counts(2, 4300, 4320))
			require.NoError(t, layer.Keep(kept))
			expect(counts(3, 4301, 4321), counts(1, 4000, 4320))
			resized = r.resize(resized, 3000)
			expect(counts(3, 3301, 4321), counts(1, 3000, 4320))
			layer.ResetPeak()
			require.NoError(t, errors.Join(layer.Add(orExit(resized.Slice(0, 1))), layer.Add(resized), step.Add(resized), layer.Add(own)))
			expect(counts(3, 3301, 4321), counts(2, 3001, 3001))
			require.NoError(t, layer.Free())
			expect(counts(1, 300, 4321), counts(0, 0, 3001))
			require.NoError(t, step.Keep(kept))
			expect(counts(0, 0, 4321), counts(0, 0, 3001))
			r.scoped(layer, 1)
			r.free(kept)
			_ = r.Close() // Debug mode reports the block.
			expect(counts(0, 0, 4321), counts(0, 0, 3001))
		})
	}
}

func TestEveryKindOfResizeLeavesABlockInItsScope(t *testing.T) {
	r := newRig(t)
	sc := r.NewScope("")
	b := r.scoped(sc, KiB)
	for _, size := range []device.Size{40 * MiB, 80 * MiB, 100 * MiB, 90 * MiB, KiB} {
		assert.ErrorIs(t, errOf(r.Resize(b, 1<<50)), alloc.ErrOutOfMemory)
		require.Equal(t, b.Size(), sc.Stats().Bytes)
		b = r.resize(b, size)
		require.Equal(t, size, sc.Stats().Bytes)
	}
	require.NoError(t, sc.SetLimit(MiB))
	assert.ErrorContains(t, errOf(r.Resize(b, MiB+1)), "in scope")
	b = r.resize(b, MiB)
	require.NoError(t, sc.Free())
	assert.ErrorIs(t, r.Free(b), alloc.ErrFreed)
}

func TestAScopeCountsABlockWhoseSegmentHasPassedToAnotherStream(t *testing.T) {
	r := newRig(t)
	sc, s := r.NewScope(""), r.stream()
	moved := orExit(sc.Alloc(KiB, s))
	r.scoped(sc, 2*MiB) // So the default stream has a heap, and does not adopt the other.
	require.NoError(t, s.Close())
	require.Equal(t, orExit(r.SegmentOf(moved)), orExit(r.SegmentOf(r.alloc(KiB))))
	r.free(moved)
	assert.Equal(t, counts(1, 2*MiB, 2*MiB+KiB), sc.Stats())
}

func TestTheLimitOfAScopeBindsTheScopesInsideIt(t *testing.T) {
	r := newRig(t, alloc.WithOOMHandler(func(*alloc.OOMError) bool { t.Error("the device is not short of memory"); return false }))
	step := r.NewScope("step")
	layer := step.NewScope("layer")
	require.NoError(t, errors.Join(step.SetLimit(10*MiB), layer.SetLimit(8*MiB)))
	assert.ErrorIs(t, step.SetLimit(-1), alloc.ErrInvalid)
	outer, outside := r.scoped(step, 4*MiB), r.alloc(7*MiB)

	calls := r.countCalls()
	_, err := layer.Alloc(7*MiB, nil)
	assert.ErrorIs(t, err, alloc.ErrOutOfMemory)
	assert.EqualError(t, err, `out of memory on sim:0: no room for 7 MiB in scope "step" under its limit of 10 MiB; 4 MiB live`)
	assert.Equal(t, err, layer.Add(orExit(outside.Slice(0, 1))))
	var oom *alloc.OOMError
	require.ErrorAs(t, errOf(layer.Alloc(math.MaxInt64, nil)), &oom)
	assert.Equal(t, "step/layer", oom.Scope)
	assert.Empty(t, calls)

	last := r.scoped(layer, 6*MiB)
	assert.ErrorIs(t, errOf(layer.Alloc(1, nil)), alloc.ErrOutOfMemory)
	require.NoError(t, step.SetLimit(MiB))
	assert.NoError(t, errors.Join(errOf(layer.Alloc(0, nil)), layer.Keep(last), layer.Add(outer)), "these add nothing to the step")
	require.NoError(t, errors.Join(step.SetLimit(0), step.Add(outside)))
	assert.Equal(t, counts(3, 17*MiB, 17*MiB), step.Stats())
}

func TestARequestThatLosesTheLastRoomOfAScopeLeavesNothing(t *testing.T) {
	r := newRig(t)
	sc, winner := r.NewScope(""), r.alloc(KiB)
	require.NoError(t, sc.SetLimit(20*MiB))
	r.onCall(sim.OpMap, 1, func() error { return sc.Add(winner) })
	assert.ErrorIs(t, errOf(sc.Alloc(20*MiB, nil)), alloc.ErrOutOfMemory)
	assert.Equal(t, counts(1, KiB, KiB), sc.Stats())
	assert.Equal(t, KiB, r.Stats().AllocatedBytes.All.Current)
}

func TestConcurrentRequestsFillAScopeExactly(t *testing.T) {
	const workers, room = 4, 500
	r := newRig(t)
	step := r.NewScope("step")
	require.NoError(t, step.SetLimit(room*KiB))
	var all sync.WaitGroup
	var served atomic.Int64
	for range workers {
		s, own := r.stream(), step.NewScope("worker")
		all.Go(func() {
			for i := 0; ; i++ {
				b, err := own.Alloc(KiB, s)
				switch {
				case err != nil:
					assert.ErrorIs(t, err, alloc.ErrOutOfMemory)
					return
				case i%3 == 0:
					assert.NoError(t, r.Free(b))
				default:
					served.Add(1)
					assert.NoError(t, own.Keep(b))
				}
			}
		})
	}
	all.Wait()
	assert.EqualValues(t, room, served.Load())
	assert.Equal(t, counts(room, room*KiB, room*KiB), step.Stats())
	assert.EqualValues(t, room, r.Stats().Allocation.All.Current)
}
