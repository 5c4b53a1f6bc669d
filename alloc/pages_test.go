package alloc_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/internal/pagetest"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// write fills a block with bytes that differ from place to place, and returns them.
func (r *rig) write(b alloc.Block, seed byte) []byte {
	data := make([]byte, b.Size())
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	require.NoError(r.t, r.DefaultStream().Upload(b, data))
	return data
}

func (r *rig) startsWith(b alloc.Block, want []byte) bool {
	got := make([]byte, len(want))
	require.NoError(r.t, r.DefaultStream().Download(context.Background(), got, b))
	return bytes.Equal(got, want)
}

func (r *rig) spans(b alloc.Block) bool {
	_, err := r.SegmentOf(b)
	return errors.Is(err, alloc.ErrSpans)
}

// countCalls counts the driver's calls from now on.
func (r *rig) countCalls() map[sim.Op]int {
	calls := map[sim.Op]int{}
	r.dev.Intercept(func(c sim.Call) error { calls[c.Op]++; return nil })
	return calls
}

// aliasHole leaves a hole whose pages are in use at the top of the range. It returns the block after the hole, and the one at the top.
func (r *rig) aliasHole(p *alloc.Pool) (pin, top alloc.Block) {
	hole := pagetest.Spanning(r.t, r.Allocator, p, nil)
	pin = r.allocFrom(p, 4*MiB)
	r.free(hole)
	return pin, r.allocFrom(p, 96*MiB)
}

func TestAPoolStaysWholeWhileItOnlyGrows(t *testing.T) {
	r := newRig(t)
	for range 20 {
		for _, size := range []device.Size{2304 * KiB, 6912 * KiB, 9 * MiB, 147 * MiB} {
			assert.False(t, r.spans(r.alloc(size)))
		}
	}
	assert.Zero(t, r.dev.Usage().Reservations)
}

func TestWhatKeepsAPoolWhole(t *testing.T) {
	for name, c := range map[string]struct {
		option alloc.Option
		pool   alloc.PoolOption
		pages  bool
	}{
		"nothing":              {pages: true},
		"not tight":            {option: alloc.WithPolicy(alloc.Tight), pages: true},
		"the option":           {option: noPages},
		"unless a pool asks":   {option: noPages, pool: alloc.PoolPages(true), pages: true},
		"the setting":          {option: alloc.WithConf("pages:False")},
		"the option of a pool": {pool: alloc.PoolPages(false)},
		"torch":                {option: torch},
		"lockstep":             {pool: alloc.Lockstep()},
		"no splitting":         {pool: alloc.NoSplit()},
	} {
		r := newRig(t, c.option)
		p := r.namedPool("p", c.pool)
		pagetest.Fragment(t, r.Allocator, p, nil)
		assert.Equal(t, c.pages, r.spans(r.allocFrom(p, pagetest.Size)), name)
	}
}

func TestIdlePagesAreMappedAgainAndCountOnce(t *testing.T) {
	r := newRig(t)
	mappings := map[device.Ptr]device.Size{}
	r.Subscribe(func(e trace.Event) {
		if mappings[e.Addr] = e.Size; e.Action == trace.SegmentFree {
			delete(mappings, e.Addr)
		}
	}, trace.SegmentAlloc, trace.SegmentFree)
	_, top := r.aliasHole(r.DefaultPool())

	assert.Equal(t, 100*MiB, r.reserved())
	assert.Equal(t, r.dev.Usage().Bytes, r.reserved())
	assert.Len(t, mappings, r.dev.Usage().Mappings)
	assert.EqualValues(t, len(mappings), r.Stats().Segment.All.Current)
	segments, err := r.SegmentsOf(top)
	require.NoError(t, err)
	for _, seg := range segments {
		assert.Equal(t, seg.Size, mappings[seg.Addr])
		found, b, _ := r.Lookup(seg.Addr.Add(seg.Size - 1))
		assert.Equal(t, []any{seg, top}, []any{found, b})
	}
	_, err = r.SegmentOf(top)
	assert.ErrorContains(t, err, "pages:False")
	within, _ := top.Slice(0, MiB)
	assert.False(t, r.spans(within))
}

func TestAWarmLoopInPagesMakesNoGarbageAndNoDriverCall(t *testing.T) {
	r := newRig(t)
	pin, top := r.aliasHole(r.DefaultPool())
	r.free(top)
	loop := func() {
		pair(t, r.Allocator, pagetest.Size, nil)
		pair(t, r.Allocator, top.Size(), nil)
	}
	calls := r.countCalls()
	assert.Zero(t, testing.AllocsPerRun(100, loop))
	assert.Empty(t, calls)
	r.free(pin)
}

func TestTheHistoryShowsEachPageOnce(t *testing.T) {
	r := newRig(t, alloc.WithHistory(1<<16))
	r.Subscribe(func(e trace.Event) {
		assert.NotContains(t, []trace.Action{trace.SegmentMap, trace.SegmentUnmap}, e.Action)
	})
	random, streams := rand.New(rand.NewPCG(1, 1)), []*alloc.Stream{nil, r.stream()}
	live := make([]alloc.Block, 12)
	for range 400 {
		i, size := random.IntN(len(live)), 2*MiB+device.Size(random.Int64N(int64(80*MiB)))
		var err error
		if random.IntN(4) == 0 {
			live[i], err = r.Resize(live[i], size)
		} else if err = r.Free(live[i]); err == nil {
			live[i], err = r.Alloc(size, streams[random.IntN(2)])
		}
		require.NoError(t, err)
	}
	shown := map[device.Ptr]device.Size{}
	var sum, peak device.Size
	for _, e := range r.Snapshot().Traces[0].Events {
		switch e.Action {
		case trace.SegmentAlloc, trace.SegmentMap:
			require.NotContains(t, shown, e.Addr)
			shown[e.Addr], sum = e.Size, sum+e.Size
		case trace.SegmentFree, trace.SegmentUnmap:
			require.Equal(t, e.Size, shown[e.Addr])
			delete(shown, e.Addr)
			sum -= e.Size
		default:
		}
		peak = max(peak, sum)
	}
	reserved := r.Stats().ReservedBytes.All
	assert.Equal(t, []device.Size{reserved.Current, reserved.Peak}, []device.Size{sum, peak})
}

func TestAPagePassesToAnotherStreamOnlyAfterItsWork(t *testing.T) {
	r := newRig(t, alloc.WithPatience(0))
	first, second := r.stream(), r.stream()
	pagetest.Fragment(t, r.Allocator, r.DefaultPool(), first)
	b := r.allocOn(pagetest.Size, first)
	finish := r.hold(first)
	r.free(b)
	r.allocOn(pagetest.Size, second)
	assert.Equal(t, 2*pagetest.Size, r.reserved())

	finish()
	calls := r.countCalls()
	r.allocOn(pagetest.Size, second)
	assert.Equal(t, 2*pagetest.Size, r.reserved())
	assert.Zero(t, calls[sim.OpSynchronize])
}

func TestNothingIsUnmappedUnderAHungStreamAndItsPagesStillServeIt(t *testing.T) {
	r := newRig(t, alloc.WithPatience(0))
	r.hold(r.DefaultStream())
	r.aliasHole(r.DefaultPool())
	r.free(r.alloc(40 * MiB))
	calls, before := r.countCalls(), r.reserved()
	r.alloc(40 * MiB)
	assert.Zero(t, calls[sim.OpUnmap])
	assert.Equal(t, before, r.reserved())
}

func TestEmptyCacheReleasesPagesWithTheirAliasesAndThenTheRange(t *testing.T) {
	r := newRig(t)
	pin, top := r.aliasHole(r.DefaultPool())
	r.free(top)
	require.NoError(t, r.EmptyCache())
	assert.Equal(t, 4*MiB, r.dev.Usage().Bytes)
	r.free(pin)
	require.NoError(t, r.EmptyCache())
	assert.Zero(t, r.dev.Usage().Mappings+r.dev.Usage().Reservations)
	assert.False(t, r.spans(r.alloc(pagetest.Size)), "the pool starts whole again")
}

func TestAFailedDriverCallLosesNothing(t *testing.T) {
	for _, op := range []sim.Op{sim.OpMap, sim.OpAlias, sim.OpUnmap, sim.OpRecord, sim.OpQuery} {
		for nth := 1; nth <= 3; nth++ {
			r := newRig(t, shortWaits)
			_, top := r.aliasHole(r.DefaultPool())
			r.alloc(8 * MiB)
			r.free(top)
			r.alloc(30 * MiB)
			r.onCall(op, nth, func() error { return errInjected })
			for _, size := range []device.Size{90 * MiB, 30 * MiB, 200 * MiB} {
				if _, err := r.Alloc(size, nil); err != nil {
					require.ErrorIs(t, err, errInjected)
				}
				require.NoError(t, audit(r.Allocator))
				require.Equal(t, r.dev.Usage().Bytes, r.reserved())
			}
		}
	}
}

func TestNearALimitOnlyAFullPoolFails(t *testing.T) {
	const limit = 300 * MiB
	for name, open := range map[string]func() (*rig, *alloc.Pool){
		"the allocator's": func() (*rig, *alloc.Pool) { r := newRig(t, alloc.WithLimit(limit)); return r, r.DefaultPool() },
		"the device's":    func() (*rig, *alloc.Pool) { r := newRigOf(t, limit); return r, r.DefaultPool() },
		"the pool's":      func() (*rig, *alloc.Pool) { r := newRig(t); return r, r.namedPool("p", alloc.PoolLimit(limit)) },
	} {
		r, p := open()
		r.aliasHole(p)
		r.allocFrom(p, 133*MiB+KiB)
		r.allocFrom(p, 66*MiB)
		calls := r.countCalls()
		oom := r.oomFrom(p, 80*MiB)
		assert.Equal(t, alloc.Full, oom.Reason, name)
		assert.Equal(t, oom.Reserved, oom.Allocated+oom.Cached, name)
		assert.Less(t, calls[sim.OpMap], 10, name)
	}
}

func TestTheDefaultPoolBorrowsPagesOfALentPool(t *testing.T) {
	r := newRig(t, alloc.WithLimit(pagetest.Size))
	lender := r.namedPool("lender", alloc.Lent())
	r.free(pagetest.Spanning(t, r.Allocator, lender, nil))
	r.allocFrom(lender, 3*MiB)
	require.NoError(t, r.DefaultPool().SetLimit(2*MiB))
	assert.True(t, r.spans(r.alloc(60*MiB)))
}

func TestPauseKeepsBlocksThatSpanAliasedPages(t *testing.T) {
	r := newHostRig(t)
	p := r.namedPool("p")
	pin, top := r.aliasHole(p)
	pinData, topData := r.write(pin, 1), r.write(top, 2)
	require.NoError(t, p.Pause(t.Context(), alloc.KeepContents))
	assert.Zero(t, r.reserved())
	assert.Equal(t, 100*MiB, r.Stats().PausedBytes)
	require.NoError(t, audit(r.Allocator))

	require.NoError(t, p.Resume(t.Context()))
	r.write(r.allocFrom(p, 60*MiB), 3)
	assert.True(t, r.startsWith(pin, pinData) && r.startsWith(top, topData))
}

func TestAGraphKeepsTheBlocksThatItUsesInPages(t *testing.T) {
	r := newHostRig(t)
	s := r.stream()
	_, top := r.aliasHole(r.DefaultPool())
	data := r.write(top, 1)
	require.NoError(t, r.DefaultStream().Synchronize(t.Context()))
	var result alloc.Block
	g, err := r.Capture(s, nil, func(*alloc.Graph) error {
		result = r.allocOn(top.Size(), s)
		return s.Copy(result, top)
	})
	require.NoError(t, err)
	assert.False(t, r.spans(result))
	r.free(top)
	r.write(r.alloc(150*MiB), 2)
	require.NoError(t, errors.Join(r.EmptyCache(), g.Launch(nil)))
	assert.True(t, r.startsWith(result, data))
}

func TestDebugModeFindsAnOverrunOfABlockThatSpans(t *testing.T) {
	r := newHostRig(t, alloc.WithDebug())
	pagetest.Fragment(t, r.Allocator, r.DefaultPool(), nil)
	require.NoError(t, r.EmptyCache())
	b := r.alloc(100 * MiB)
	for size := 101 * MiB; !r.spans(b); size += 20 * MiB {
		r.free(b)
		b = r.alloc(size)
	}
	require.NoError(t, r.DefaultStream().Raw().Fill(b.Ptr(), 7, b.Size()+1))
	require.ErrorIs(t, r.Check(), alloc.ErrCorrupt)
	_ = r.Free(b)
	_ = r.Check()
}

func TestPagesThatFailedWorkHasUsedServeNoOtherBlock(t *testing.T) {
	r := newRig(t)
	b := pagetest.Spanning(t, r.Allocator, r.DefaultPool(), nil)
	hold := alloc.NewHold("collective", nil)
	require.NoError(t, r.Hold(b, hold))
	r.free(b)
	hold.Taint()
	calls := r.countCalls()
	next := r.alloc(pagetest.Size)
	assert.False(t, overlap(next, b.Ptr(), b.Size()) && calls[sim.OpUnmap] == 0)
	assert.Zero(t, calls[sim.OpAlias])
	assert.Equal(t, pagetest.Size, r.reserved())
}

func TestASnapshotJoinsPagesAndShowsABlockWhole(t *testing.T) {
	r := newRig(t)
	pin, top := r.aliasHole(r.DefaultPool())
	segments := r.Snapshot().Segments
	require.Len(t, segments, 1)
	assert.True(t, segments[0].Expandable)
	assert.Equal(t, []snapshot.Block{
		{Addr: pin.Ptr(), Size: pin.Size(), Requested: pin.Size(), State: snapshot.Allocated},
		{Addr: top.Ptr(), Size: top.Size(), Requested: top.Size(), State: snapshot.Allocated},
	}, segments[0].Blocks)
}

func TestStreamsBeyondTheBoundOnRangesKeepWholeSegments(t *testing.T) {
	r := newRig(t)
	var blocks []alloc.Block
	for i := range device.Size(40) {
		s := r.stream()
		pair(t, r.Allocator, 40*MiB+i*20*MiB, s)
		blocks = append(blocks, r.allocOn(100*MiB+i*20*MiB, s))
	}
	assert.Equal(t, 32, r.dev.Usage().Reservations)
	assert.True(t, slices.ContainsFunc(blocks, r.spans))
	assert.False(t, r.spans(blocks[39]))
}

func TestASnapshotSaysThatPagesAreOff(t *testing.T) {
	r := newRig(t, noPages)
	assert.Equal(t, "pages:False", r.Snapshot().Settings)
	require.NoError(t, r.Configure("history:5"))
	assert.Equal(t, "history:5,pages:False", r.Snapshot().Settings)
}

func TestASnapshotPartwayThroughAPauseAddsUp(t *testing.T) {
	r := newRig(t)
	p := r.namedPool("p")
	b := pagetest.Spanning(t, r.Allocator, p, nil)
	var requested, backed device.Size
	r.onCall(sim.OpEvict, 2, func() error {
		for _, seg := range r.Snapshot().Segments {
			requested += min(seg.Blocks[0].Requested, seg.Size)
			if !seg.Paused {
				backed += seg.Size
			}
		}
		assert.Equal(t, r.reserved(), backed)
		return nil
	})
	require.NoError(t, p.Pause(t.Context(), alloc.DiscardContents))
	assert.Equal(t, b.Size(), requested)
}

func TestAPageThatCannotBeMappedAgainIsReplaced(t *testing.T) {
	r := newRig(t)
	r.failEvery(sim.OpAlias)
	r.aliasHole(r.DefaultPool())
	assert.Equal(t, 100*MiB, r.Stats().ReservedBytes.All.Peak)
}
