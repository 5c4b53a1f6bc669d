package alloc_test

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/internal/pagetest"
)

func (r *rig) resize(b alloc.Block, size device.Size) alloc.Block {
	r.t.Helper()
	resized, err := r.Resize(b, size)
	require.NoError(r.t, err)
	require.Equal(r.t, size, resized.Size())
	require.NoError(r.t, audit(r.Allocator))
	return resized
}

// countCopies counts the bytes that are copied from now on.
func (r *rig) countCopies() *device.Size {
	copied := new(device.Size)
	r.dev.Intercept(func(c sim.Call) error {
		if c.Op == sim.OpCopy {
			*copied += c.Size
		}
		return nil
	})
	return copied
}

func TestResizeKeepsTheContents(t *testing.T) {
	for _, conf := range []string{"policy:lean", "policy:tight", "policy:torch", "pages:False", "debug:True"} {
		r, random := newHostRig(t, alloc.WithConf(conf)), rand.New(rand.NewPCG(2, 2))
		blocks, contents := make([]alloc.Block, 3), make([][]byte, 3)
		for step := range 40 {
			i, size := random.IntN(len(blocks)), 1+device.Size(random.Int64N(int64(12*MiB>>random.IntN(4))))
			blocks[i] = r.resize(blocks[i], size)
			for j, b := range blocks {
				require.True(t, r.startsWith(b, contents[j][:min(len(contents[j]), int(b.Size()))]), "%s, step %d", conf, step)
			}
			contents[i] = r.write(blocks[i], byte(step))
		}
		r.free(blocks...)
	}
}

func TestAMovedBlockKeepsItsPagesAndTheBytesAtItsEnds(t *testing.T) {
	r := newHostRig(t)
	pagetest.Fragment(t, r.Allocator, r.DefaultPool(), nil)
	blocks := []alloc.Block{r.alloc(3*MiB + 512), r.alloc(30 * MiB), r.alloc(5 * MiB)}
	contents := [][]byte{r.write(blocks[0], 0), r.write(blocks[1], 1), r.write(blocks[2], 2)}
	old := blocks[1]
	blocks[1] = r.resize(old, 50*MiB)
	assert.NotEqual(t, old.Ptr(), blocks[1].Ptr())
	r.write(r.alloc(30*MiB), 3)
	for i, b := range blocks {
		assert.True(t, r.startsWith(b, contents[i]), i)
	}
}

// Other blocks come and stay between the steps, as they would beside a real cache.
func TestCachesGrowToNearlyTheWholeLimitWithNextToNoCopy(t *testing.T) {
	const limit = 4 * device.GiB
	for _, c := range []struct{ caches, first, step device.Size }{
		{1, 100 * MiB, 100 * MiB}, {1, 3 * device.GiB, 7*MiB + KiB}, {24, 2 * MiB, MiB + KiB},
	} {
		r := newRigOf(t, limit)
		copied, caches := r.countCopies(), make([]alloc.Block, c.caches)
		var err error
		for size := c.first; err == nil; size += c.step {
			for i := 0; i < len(caches) && err == nil; i++ {
				var grown alloc.Block
				if grown, err = r.Resize(caches[i], size); err == nil {
					caches[i] = grown
				}
			}
			_, _ = r.Alloc(3*MiB/2, nil)
		}
		require.ErrorIs(t, err, alloc.ErrOutOfMemory)
		require.NoError(t, audit(r.Allocator))
		assert.Greater(t, r.Stats().AllocatedBytes.All.Current, limit*96/100, "%+v", c)
		assert.Less(t, *copied, limit/20, "%+v", c)
		r.free(caches...)
	}
}

func TestShrinkingGivesPagesBackWithoutACopy(t *testing.T) {
	r := newRig(t)
	b := pagetest.Spanning(t, r.Allocator, r.DefaultPool(), nil)
	copied := r.countCopies()
	assert.Equal(t, b.Ptr(), r.resize(b, 7*MiB).Ptr())
	require.NoError(t, r.EmptyCache())
	assert.Equal(t, 8*MiB, r.reserved())
	assert.Zero(t, *copied)
}

func TestTheTailOfAShrunkBlockWaitsForOtherStreams(t *testing.T) {
	r := newRig(t, alloc.WithPatience(0))
	b, other := pagetest.Spanning(t, r.Allocator, r.DefaultPool(), nil), r.stream()
	require.NoError(t, r.RecordStream(b, other))
	r.hold(other)
	r.resize(b, 8*MiB)
	assert.False(t, overlap(r.alloc(20*MiB), b.Ptr(), b.Size()))
}

func TestAMoveWaitsForOtherStreams(t *testing.T) {
	r := newRig(t, shortWaits)
	b, other := r.alloc(64*MiB), r.stream()
	require.NoError(t, r.RecordStream(b, other))
	finish := r.hold(other)
	_, err := r.Resize(b, 128*MiB)
	require.ErrorIs(t, err, alloc.ErrBusy)
	finish()
	r.resize(b, 128*MiB)
	assert.Equal(t, 128*MiB, r.Stats().ReservedBytes.All.Peak)
}

func TestABlockThatIsExportedIsNotResized(t *testing.T) {
	r := newRig(t)
	b, export := r.alloc(64*MiB), alloc.NewExportHold("peer")
	require.NoError(t, r.Hold(b, export))
	for _, size := range []device.Size{KiB, 128 * MiB} {
		assert.ErrorIs(t, errOf(r.Resize(b, size)), alloc.ErrBusy)
	}
	export.Release()
	r.resize(b, 128*MiB)
}

func TestAResizedBlockIsWholeWhileATargetTakesItsPool(t *testing.T) {
	r := newRig(t)
	b := pagetest.Spanning(t, r.Allocator, r.DefaultPool(), nil)
	r.mustWatch()
	assert.False(t, r.spans(r.resize(b, 2*pagetest.Size)))
}

func TestResizeKeepsThePoolTheStreamAndTheLabel(t *testing.T) {
	for _, size := range []device.Size{KiB, 40 * MiB, 64 * MiB, 200 * MiB} {
		r := newRig(t)
		p, s := r.namedPool("p"), r.stream()
		b := r.mustAllocIn(p, 64*MiB, s)
		require.NoError(t, r.SetLabel(b, "cache"))
		resized := r.resize(b, size)
		require.ErrorIs(t, r.Free(b), alloc.ErrFreed)
		assert.Equal(t, size, r.Labels()["cache"].Bytes)
		assert.Equal(t, size, p.Stats().RequestedBytes.All.Current)
		for _, seg := range r.Snapshot().Segments {
			assert.Equal(t, s.ID(), seg.Stream)
		}
		assert.Equal(t, alloc.Block{}, r.resize(resized, 0))
		assert.Zero(t, r.Stats().Allocation.All.Current)
	}
}

func TestABlockOfAClosedStreamCanBeResized(t *testing.T) {
	r := newHostRig(t)
	s := r.stream()
	b := r.allocOn(4*MiB, s)
	data := r.write(b, 1)
	require.NoError(t, s.Close())
	assert.True(t, r.startsWith(r.resize(b, 9*MiB), data))
}

func TestAResizeThatFailsLeavesTheBlock(t *testing.T) {
	for _, op := range []sim.Op{sim.OpMap, sim.OpAlias, sim.OpCopy} {
		for _, inPages := range []bool{false, true} {
			r := newRig(t)
			if inPages {
				pagetest.Fragment(t, r.Allocator, r.DefaultPool(), nil)
				r.alloc(3 * MiB)
			}
			b := r.alloc(40 * MiB)
			r.alloc(3 * MiB)
			r.failEvery(op)
			resized, err := r.Resize(b, 300*MiB)
			if op == sim.OpCopy && !inPages { // The whole segment moves, so there is nothing to copy.
				require.NoError(t, err)
				b = resized
			} else {
				require.ErrorIs(t, err, errInjected)
			}
			assert.True(t, r.isMapped(b))
			r.free(b)
			require.NoError(t, r.EmptyCache())
			assert.Equal(t, r.dev.Usage().Bytes, r.reserved())
		}
	}
}

func TestWhatResizeRefuses(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	b, freed := r.allocOn(4*MiB, s), r.alloc(4*MiB)
	r.free(freed)
	slice, _ := b.Slice(0, MiB)
	refused := func(b alloc.Block, size device.Size) error {
		_, err := r.Resize(b, size)
		return err
	}
	assert.ErrorIs(t, refused(freed, MiB), alloc.ErrFreed)
	assert.ErrorIs(t, refused(slice, MiB), alloc.ErrInvalid)
	assert.ErrorIs(t, refused(b, -1), alloc.ErrInvalid)
	assert.ErrorIs(t, refused(b, 1<<62), alloc.ErrOutOfMemory)
	assert.ErrorIs(t, refused(b, device.TiB), alloc.ErrOutOfMemory)
	assert.ErrorIs(t, refused(r.allocFrom(r.HostPool(), MiB), 2*MiB), alloc.ErrInvalid)
	r.mustCapture(s, nil, func(*alloc.Graph) { assert.ErrorIs(t, refused(b, 8*MiB), alloc.ErrCapturing) })
	r.free(b)
}

// The tail that is cut off has no stack of its own, and its use on the other stream sends its free down the slow path.
func TestABlockThatAnotherStreamUsesShrinksWhileStacksAreRecorded(t *testing.T) {
	r := newRig(t, alloc.WithConf("stacks:True"))
	r.RecordHistory(16)
	b := r.alloc(30 * MiB)
	require.NoError(t, r.RecordStream(b, r.stream()))
	shrunk, err := r.Resize(b, 20*MiB)
	require.NoError(t, err)
	assert.Equal(t, b.Ptr(), shrunk.Ptr())
	r.free(shrunk)
}
