package alloc_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/trace"
)

// lockstepRank makes the calls of a seed on a lockstep pool, and returns what became of them.
// A collective ends after up to lag looks at it. With a lag, the rank also uses other memory in between.
func lockstepRank(t *testing.T, policy alloc.Option, seed uint64, lag int) (log []string) {
	r := newRig(t, policy, alloc.WithLimit(4*device.GiB))
	calls, timing := rand.New(rand.NewPCG(seed, 0)), rand.New(rand.NewPCG(seed, uint64(lag)))
	p := r.mustPool("p", alloc.Lockstep(), alloc.PoolLimit(120*MiB))
	streams := []*alloc.Stream{r.DefaultStream(), r.stream()}
	ordinals, mapped := map[device.Ptr]int{}, 0
	r.Subscribe(func(e trace.Event) {
		if e.Pool == p.Name() && e.Action == trace.SegmentAlloc {
			mapped++
			ordinals[e.Addr] = mapped
		}
	}, trace.SegmentAlloc)

	var live []alloc.Block
	for range 200 {
		switch choice := calls.IntN(100); {
		case choice < 50:
			b, err := p.Alloc(1+device.Size(calls.Int64N(int64(KiB<<calls.IntN(15)))), streams[calls.IntN(2)])
			if err != nil {
				require.ErrorIs(t, err, alloc.ErrOutOfMemory)
			}
			seg, _ := r.SegmentOf(b)
			live, log = append(live, b), append(log, fmt.Sprint(ordinals[seg.Addr], " of ", seg.Size, " + ", b.Ptr()-seg.Addr))
		case choice < 97 && len(live) > 0:
			i, looks := calls.IntN(len(live)), timing.IntN(lag+1)
			var hold *alloc.Hold
			hold = alloc.NewHold("collective", func() {
				if looks--; looks <= 0 {
					hold.Release()
				}
			})
			switch calls.IntN(3) {
			case 0:
				require.NoError(t, r.Hold(live[i], hold))
			case 1:
				require.NoError(t, r.RecordStream(live[i], streams[calls.IntN(2)]))
			}
			if looks == 0 {
				hold.Release()
			}
			require.NoError(t, r.Free(live[i]))
			live = slices.Delete(live, i, i+1)
		case choice == 97:
			require.NoError(t, errors.Join(p.Pause(t.Context(), alloc.DiscardContents), p.Resume(t.Context())))
		case choice == 98:
			require.NoError(t, p.EmptyCache())
		}
		switch noise := timing.IntN(20); {
		case lag == 0:
		case noise < 2:
			r.free(r.allocOn(device.Size(1+timing.IntN(500))*MiB, streams[noise]))
		case noise == 2:
			require.NoError(t, r.EmptyCache())
		case noise == 3:
			require.ErrorIs(t, errOf(r.Alloc(4*device.GiB+1-p.Stats().ReservedBytes.All.Current, nil)), alloc.ErrOutOfMemory)
		}
	}
	return log
}

func TestLockstepRanksAgreeWhateverTheirTiming(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		for seed := range uint64(2) {
			want := lockstepRank(t, policy, seed, 0)
			for _, lag := range []int{1, 12} {
				require.Equal(t, want, lockstepRank(t, policy, seed, lag), "seed %d, lag %d", seed, lag)
			}
		}
	})
}

func TestEmptyingALockstepPoolSkipsNothingForACapture(t *testing.T) {
	for _, pending := range []bool{false, true} {
		r := newRig(t, shortWaits)
		p, own := r.mustPool("p", alloc.Lockstep()), r.DefaultStream()
		if pending {
			own = r.stream()
		}
		b := r.mustAllocIn(p, whole, own)
		require.NoError(t, r.RecordStream(b, nil))

		// Another goroutine's capture, on a stream made elsewhere, silences the default stream.
		raw, err := r.dev.NewStream()
		require.NoError(t, err)
		wrapped, err := r.WrapStream(raw)
		require.NoError(t, err)
		g, err := r.AnnounceCapture(wrapped, nil)
		require.NoError(t, err)

		r.free(b)
		assert.ErrorIs(t, p.EmptyCache(), alloc.ErrBusy, "a rank without the capture has released the segment")
		require.NoError(t, errors.Join(g.EndCapture(), p.EmptyCache(), g.Close(), wrapped.Close(), raw.Close()))
		assert.Zero(t, r.reserved())
	}
}

func TestLockstepFreesComeBackAtFixedPoints(t *testing.T) {
	r := newRig(t, shortWaits)
	p, s := r.mustPool("p", alloc.Lockstep(), alloc.PoolLimit(3*whole)), r.stream()
	take := func() alloc.Block { return r.mustAllocIn(p, whole, nil) }
	giveBack := func(b alloc.Block) { require.NoError(t, errors.Join(r.RecordStream(b, s), r.Free(b))) }

	first := take()
	giveBack(first)
	second := take()
	assert.NotEqual(t, first.Ptr(), second.Ptr(), "the newer half is left alone, though its work has ended")
	release := r.hold(s)
	giveBack(second)
	assert.Equal(t, first.Ptr(), take().Ptr())
	take()
	assert.ErrorIs(t, errOf(p.Alloc(whole, nil)), alloc.ErrBusy, "at the limit it waits for all")
	release()
	assert.Equal(t, second.Ptr(), take().Ptr())
}

func TestALockstepPoolAtTheAllocatorsLimitSaysThatItNeedsItsOwn(t *testing.T) {
	r := newRig(t, alloc.WithLimit(whole))
	p := r.mustPool("p", alloc.Lockstep())
	b := r.mustAllocIn(p, whole, nil)
	require.NoError(t, errors.Join(r.RecordStream(b, r.stream()), r.Free(b)))
	err := errOf(p.Alloc(whole, nil))
	assert.ErrorIs(t, err, alloc.ErrOutOfMemory)
	assert.ErrorContains(t, err, "PoolLimit")
}
