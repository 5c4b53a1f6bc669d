package alloc_test

import (
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/trace"
)

// library hands out addresses that the device knows nothing of. It is for one goroutine.
type library struct {
	t                testing.TB
	next             device.Ptr
	mapped           map[device.Ptr]device.Size
	mapErr, unmapErr error
}

// newLibrary comes before the rig, whose Close must give everything back.
func newLibrary(t testing.TB, first device.Ptr) *library {
	l := &library{t: t, next: first, mapped: map[device.Ptr]device.Size{}}
	t.Cleanup(func() { assert.Empty(t, l.mapped) })
	return l
}

const libraryStart = 1 << 60

func (l *library) Map(size device.Size) (device.Ptr, error) {
	p := l.next
	if p == 0 || l.mapErr != nil {
		return 0, l.mapErr
	}
	l.mapped[p], l.next = size, p.Add(size)
	return p, nil
}

func (l *library) Unmap(p device.Ptr) error {
	assert.Contains(l.t, l.mapped, p)
	if l.unmapErr == nil {
		delete(l.mapped, p)
	}
	return l.unmapErr
}

func (l *library) bytes() (sum device.Size) {
	for _, size := range l.mapped {
		sum += size
	}
	return sum
}

func TestASourceSuppliesItsPoolAndNoOther(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		l, r := newLibrary(t, libraryStart), newRig(t, policy, alloc.WithLimit(device.GiB))
		p, random := r.mustPool("own", alloc.PoolSource(l)), rand.New(rand.NewPCG(3, 3))
		assert.True(t, friend.Of(r.Allocator).HasSource(p))
		assert.False(t, friend.Of(r.Allocator).HasSource(r.DefaultPool()))
		pools, streams, live := []*alloc.Pool{r.DefaultPool(), p}, []*alloc.Stream{nil, r.stream()}, make([]alloc.Block, 20)
		for range 500 {
			i := random.IntN(len(live))
			r.free(live[i])
			live[i] = r.mustAllocIn(pools[i%2], randomSize(random), streams[random.IntN(2)])
			require.Equal(t, i%2 == 1, live[i].Ptr() >= libraryStart)
			require.Equal(t, l.bytes(), p.Stats().ReservedBytes.All.Current)
			require.Equal(t, l.bytes()+r.dev.Usage().Bytes, r.reserved())
		}
	})
}

func TestASourcesSegmentsCountTowardsTheLimit(t *testing.T) {
	l, r := newLibrary(t, libraryStart), newRig(t, alloc.WithLimit(whole))
	b := r.mustAllocIn(r.mustPool("own", alloc.PoolSource(l)), whole, nil)
	_ = r.oom(whole)
	r.free(b)
	r.alloc(whole)
	assert.Empty(t, l.mapped)
}

func TestASourceThatFails(t *testing.T) {
	l, r := newLibrary(t, 0), newRig(t)
	p := r.mustPool("own", alloc.PoolSource(l))
	for _, c := range []struct {
		next         device.Ptr
		mapErr, want error
	}{
		{libraryStart, errInjected, errInjected},
		{libraryStart, alloc.ErrOutOfMemory, alloc.ErrOutOfMemory},
		{0, nil, alloc.ErrInvalid},
		{libraryStart + 256, nil, alloc.ErrInvalid},
	} {
		l.next, l.mapErr = c.next, c.mapErr
		_, err := p.Alloc(whole, nil)
		assert.ErrorIs(t, err, c.want)
		assert.Zero(t, r.reserved())
		assert.Empty(t, l.mapped)
	}

	l.next, l.unmapErr = libraryStart, errInjected
	r.free(r.mustAllocIn(p, whole, nil))
	assert.ErrorIs(t, p.EmptyCache(), errInjected)
	assert.Equal(t, whole, r.reserved())
	l.unmapErr = nil
	require.NoError(t, p.EmptyCache())
	assert.Zero(t, r.reserved())
}

func TestAlignedBlocksFitTheSegmentsOfASource(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		l, r := newLibrary(t, libraryStart+512), newRig(t, policy)
		p := r.mustPool("own", alloc.PoolSource(l))
		for _, size := range []device.Size{KiB, MiB, whole} {
			b, err := p.AllocAligned(size, 2*MiB, nil)
			require.NoError(t, err)
			assert.Zero(t, device.Size(b.Ptr())%(2*MiB))
			require.NoError(t, audit(r.Allocator))
		}
	})
}

func TestAPoolWithASourceCannotBePausedAndClosesLikeAnyOther(t *testing.T) {
	l, r := newLibrary(t, libraryStart), newRig(t)
	p := r.mustPool("own", alloc.PoolSource(l))
	idle, live := r.mustAllocIn(p, whole, nil), r.mustAllocIn(p, whole, nil)
	require.NoError(t, r.mustWatch().Captured(idle)) // The device would keep these addresses, and a source cannot.
	r.free(idle)
	assert.ErrorIs(t, p.Pause(t.Context(), alloc.KeepContents), errors.ErrUnsupported)
	require.NoError(t, p.Close())
	assert.Equal(t, map[device.Ptr]device.Size{live.Ptr(): whole}, l.mapped)
	r.free(live)
	require.NoError(t, r.EmptyCache())
	assert.Empty(t, l.mapped)
}

func TestResizeWhereTheDeviceRefusesToCopy(t *testing.T) {
	for _, conf := range []string{"policy:lean", "policy:tight", "policy:torch", "debug:True"} {
		t.Run(conf, func(t *testing.T) {
			l, r := newLibrary(t, libraryStart), newHostRig(t, alloc.WithConf(conf))
			p := r.mustPool("own", alloc.PoolSource(l))
			b := r.mustAllocIn(p, whole, nil)
			_, err := r.Resize(b, 2*whole)
			assert.ErrorIs(t, err, alloc.ErrInvalid)
			shrunk, err := r.Resize(b, 2*MiB)
			require.NoError(t, err)
			assert.Equal(t, b.Ptr(), shrunk.Ptr())
			assert.Equal(t, 2*MiB, p.Stats().RequestedBytes.All.Current)
			r.free(shrunk)
		})
	}
}

func TestResizeCopiesWhereTheDeviceCan(t *testing.T) {
	r := newHostRig(t)
	b := r.mustAllocIn(r.mustPool("own", alloc.PoolSource(r.Device())), whole, nil)
	require.NoError(t, r.DefaultStream().Fill(b, 7))
	b, err := r.Resize(b, 2*whole)
	require.NoError(t, err)
	seg, err := r.SegmentOf(b)
	require.NoError(t, err)
	assert.Equal(t, "own", seg.Pool)
	kept, err := b.Slice(0, whole)
	require.NoError(t, err)
	assert.True(t, r.holdsOnly(r.DefaultStream(), kept, 7))
}

func TestDebugModeLeavesASourcesMemoryAlone(t *testing.T) {
	l, r := newLibrary(t, libraryStart), newHostRig(t, alloc.WithConf("debug:True"))
	p := r.mustPool("own", alloc.PoolSource(l))
	r.free(r.mustAllocIn(p, KiB, nil))
	r.mustAllocIn(p, KiB, nil)
	require.NoError(t, r.Check())
	assert.ErrorIs(t, r.Close(), alloc.ErrLeak)
}

func TestAPoolIsShownByTheIDThatItWasGiven(t *testing.T) {
	r := newRig(t, alloc.WithHistory(10))
	want := []trace.PoolID{{7, 0}, {0, 2}}
	r.mustAllocIn(r.mustPool("given", alloc.PoolID(want[0])), KiB, nil)
	r.mustAllocIn(r.mustPool("zero", alloc.PoolID(trace.PoolID{})), KiB, nil)
	snap := r.Snapshot()
	require.Len(t, snap.Traces[0].Events, 4)
	for i, e := range snap.Traces[0].Events {
		assert.Equal(t, want[i/2], e.Recorded.PoolID)
		assert.Equal(t, want[i/2], snap.Segments[i/2].PoolID)
	}
}
