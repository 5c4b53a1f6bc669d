package hooks_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/pagetest"
)

func (w *world) spanning() alloc.Block {
	return pagetest.Spanning(w.t, w.alloc, w.alloc.DefaultPool(), nil)
}

func (w *world) spans(b alloc.Block) bool {
	_, err := w.alloc.SegmentOf(b)
	return errors.Is(err, alloc.ErrSpans)
}

// aliased returns two live blocks. The second has pages that are also mapped in the hole below the first.
func (w *world) aliased() (first, second alloc.Block) {
	hole := w.spanning()
	first = w.block(pagetest.Size)
	w.free(hole)
	second = w.block(pagetest.Size + 32*MiB)
	require.Contains(w.t, w.script(), string(sim.OpAlias))
	return first, second
}

func TestALateTargetGetsEveryMappingOfEveryPage(t *testing.T) {
	w := newWorld(t)
	first, second := w.aliased()
	f := w.attach("f")
	require.NoError(t, f.Sync(t.Context()))
	assert.Len(t, f.Segments(), w.dev.Usage().Mappings)

	inOnePage, err := first.Slice(0, 8)
	require.NoError(t, err)
	assert.True(t, f.Covers(inOnePage))
	assert.False(t, f.Covers(first))
	assert.ErrorIs(t, friend.Of(f.Attachment).Captured(first), alloc.ErrSpans)

	w.free(first, second)
	require.NoError(t, w.alloc.EmptyCache())
	assert.Empty(t, f.Segments())
	assert.Zero(t, w.dev.Usage().Mappings)
}

func TestOnlyTheTakenPoolsStayWholeAndOnlyMeanwhile(t *testing.T) {
	w := newWorld(t)
	other, err := w.alloc.NewPool("other", alloc.ByInvitation())
	require.NoError(t, err)
	w.free(w.spanning())
	f := w.attach("f")
	w.script()
	for _, size := range []device.Size{pagetest.Size / 2, pagetest.Size, 3 * pagetest.Size} {
		b := w.block(size)
		assert.True(t, f.Covers(b), size)
		w.free(b)
	}
	assert.NotContains(t, w.script(), string(sim.OpAlias))

	w.free(pagetest.Spanning(t, w.alloc, other, nil))
	require.NoError(t, f.AddPool(t.Context(), other))
	b, err := other.Alloc(pagetest.Size, nil)
	require.NoError(t, err)
	assert.True(t, f.Covers(b))

	require.NoError(t, f.Close(t.Context()))
	assert.True(t, w.spans(w.block(6*pagetest.Size)))
}

func TestAPageStaysUntilAllItsMappingsAreDeregistered(t *testing.T) {
	w := newWorld(t, shortWaits)
	first, second := w.aliased()
	f := w.attach("f")
	require.NoError(t, f.Sync(t.Context()))
	// The lowest mapping is a spare one, whose page the second block has in use at another address.
	spare := slices.MinFunc(f.Segments(), func(x, y alloc.Segment) int { return int(x.Addr - y.Addr) })
	gate := make(chan struct{})
	resume := sync.OnceFunc(func() { close(gate) })
	defer resume()
	w.inject(func(call string) error {
		if call == fmt.Sprint("f deregister ", spare.ID) {
			<-gate
		}
		return nil
	})
	w.free(first, second)
	assert.ErrorIs(t, w.alloc.EmptyCache(), alloc.ErrBusy)
	assert.True(t, w.dev.Mapped(spare.Addr, spare.Size))
	assert.GreaterOrEqual(t, w.reserved(), spare.Size, "the page still counts")

	resume()
	require.NoError(t, f.Close(patient(t)))
	require.NoError(t, w.alloc.EmptyCache())
	assert.Zero(t, w.dev.Usage().Bytes+w.reserved())
}

func TestPagesThatACaptureHasSeenAreNotRemapped(t *testing.T) {
	w := newWorld(t)
	b := w.spanning()
	f := w.attach("f", func(f *fake) { f.adopted = true })
	inOnePage, err := b.Slice(0, 8)
	require.NoError(t, errors.Join(err, friend.Of(f.Attachment).Captured(inOnePage), f.Close(t.Context())))
	w.free(b)
	require.NoError(t, w.alloc.EmptyCache())
	assert.Zero(t, w.dev.Usage().Bytes, "the memory goes back")

	pagetest.Fragment(t, w.alloc, w.alloc.DefaultPool(), nil)
	assert.False(t, w.spans(w.block(2*pagetest.Size)))
	assert.False(t, w.dev.Mapped(b.Ptr(), 8), "an adopted communicator lives on")
	require.NoError(t, friend.Of(f.Attachment).MarkDestroyed())
	pagetest.Fragment(t, w.alloc, w.alloc.DefaultPool(), nil)
	assert.True(t, w.spans(w.block(4*pagetest.Size)))
}

func TestACaptureKeepsTheAddressesThatResizeHasLeftAsAnAlias(t *testing.T) {
	w := newWorld(t)
	old := w.block(100 * MiB)
	_, err := w.alloc.Resize(old, 200*MiB)
	require.NoError(t, err)
	require.True(t, w.dev.Mapped(old.Ptr(), 8), "the whole segment has become an alias")

	s, err := w.alloc.NewStream()
	require.NoError(t, err)
	var f *fake
	g, err := w.alloc.Capture(s, nil, func(*alloc.Graph) error {
		f = w.attach("f", func(f *fake) { f.adopted = true })
		return nil
	})
	require.NoError(t, err)
	require.NoError(t, errors.Join(g.Close(), f.Close(t.Context()), w.alloc.DefaultPool().Pause(t.Context(), alloc.KeepContents)))
	assert.Zero(t, w.dev.Usage().Bytes)
	kept := w.dev.Usage().Mappings
	require.NoError(t, errors.Join(friend.Of(f.Attachment).MarkDestroyed(), w.alloc.EmptyCache()))
	assert.Equal(t, kept-1, w.dev.Usage().Mappings, "the old addresses go only after the communicator")
}

func TestAttachWhileOthersPlaceBlocksInPages(t *testing.T) {
	for seed := range uint64(20) {
		w := newWorld(t)
		const workers, rounds = 3, 40
		attached := make(chan struct{})
		var f *fake
		var paging, running sync.WaitGroup
		paging.Add(workers)
		var streams []*alloc.Stream
		for range workers {
			s, err := w.alloc.NewStream()
			require.NoError(t, err)
			w.free(pagetest.Spanning(t, w.alloc, w.alloc.DefaultPool(), s))
			streams = append(streams, s)
		}
		for worker, s := range streams {
			running.Go(func() {
				random := rand.New(rand.NewPCG(seed, uint64(worker)))
				var live [4]alloc.Block
				replace := func() alloc.Block {
					i := random.IntN(len(live))
					assert.NoError(t, w.alloc.Free(live[i]))
					b, err := w.alloc.Alloc(device.Size(2+random.IntN(100))*MiB, s)
					assert.NoError(t, err)
					live[i] = b
					return b
				}
				for round := range rounds {
					if round == int(seed) {
						paging.Done()
					}
					replace()
				}
				<-attached
				for range rounds / 4 {
					assert.NoError(t, f.operate(t.Context(), replace()), "a new block lies in one registered segment")
				}
			})
		}
		paging.Wait()
		f = w.attach("f")
		close(attached)
		running.Wait()
		require.NoError(t, errors.Join(w.alloc.EmptyCache(), f.Sync(t.Context())))
		assert.Len(t, f.Segments(), w.dev.Usage().Mappings)
	}
}
