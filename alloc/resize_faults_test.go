package alloc_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/internal/pagetest"
)

// The program cannot tell which stream has inherited the block's memory, so it could not order its work after a copy there.
func TestResizeCopiesABlockOfAClosedStreamOnTheDefaultStream(t *testing.T) {
	for name, heirIsNew := range map[string]bool{"heap adopted": true, "segment taken over": false} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			closed, heir := r.stream(), r.stream()
			if !heirIsNew {
				r.allocOn(4*MiB, heir)
			}
			b := r.allocOn(KiB, closed)
			require.NoError(t, closed.Close())
			require.Equal(t, b.Ptr().Add(KiB), r.allocOn(KiB, heir).Ptr())

			var copiedOn []device.StreamID
			r.dev.Intercept(func(c sim.Call) error {
				if c.Op == sim.OpCopy {
					copiedOn = append(copiedOn, c.Stream)
				}
				return nil
			})
			_, err := r.Resize(b, 8*KiB)
			require.NoError(t, err)
			assert.Equal(t, []device.StreamID{r.DefaultStream().ID()}, copiedOn)
		})
	}
}

func TestResizeAtTheLimitCopiesToAFreeBlock(t *testing.T) {
	r := newRig(t, alloc.WithLimit(64*MiB), shortWaits)
	neighbour, err := r.Resize(r.alloc(64*MiB), 36*MiB)
	require.NoError(t, err)
	b := r.alloc(4 * MiB)
	require.Equal(t, 64*MiB, r.reserved())

	grown, err := r.Resize(b, 16*MiB)
	require.NoError(t, err)
	assert.Equal(t, 16*MiB, grown.Size())
	assert.ErrorIs(t, r.Free(b), alloc.ErrFreed)
	assert.Zero(t, r.Stats().OOMs)
	r.free(grown, neighbour)
}

func TestABlockShrinksInPlaceIfThereIsNoMemoryToMoveIt(t *testing.T) {
	for _, size := range []device.Size{8 * MiB, KiB} {
		r := newRig(t, alloc.WithLimit(64*MiB), shortWaits)
		b := r.alloc(64 * MiB)
		shrunk, err := r.Resize(b, size)
		require.NoError(t, err)
		assert.Equal(t, b.Ptr(), shrunk.Ptr())
		assert.Equal(t, size, shrunk.Size())
		r.free(r.alloc(56*MiB), shrunk)
	}
}

func TestABlockThatShrinksDoesNotPinThePageThatItsSegmentBecame(t *testing.T) {
	r := newRig(t)
	b, err := r.Resize(r.alloc(1000*MiB), 1010*MiB)
	require.NoError(t, err)
	_, err = r.Resize(b, 2*MiB)
	require.NoError(t, err)
	require.NoError(t, r.EmptyCache())
	assert.Less(t, r.reserved(), 100*MiB)
}

// The old mapping of the moved block is neither in transit nor spare, for as long as the driver is making an alias of it.
func TestAMissDoesNotSpinOnAMovedPageThatAnotherStreamIsMapping(t *testing.T) {
	r := newRig(t, alloc.WithPatience(time.Millisecond))
	owner, other := r.stream(), r.stream()
	pagetest.Spanning(t, r.Allocator, r.DefaultPool(), other)
	pagetest.Fragment(t, r.Allocator, r.DefaultPool(), owner)
	done := make(chan struct{})
	r.onCall(sim.OpAlias, 1, func() error {
		go func() {
			defer close(done)
			b := r.allocOn(pagetest.Size, owner)
			r.allocOn(2*MiB, owner)
			moved, err := r.Resize(b, 2*pagetest.Size)
			assert.NoError(t, err)
			assert.NotEqual(t, b.Ptr(), moved.Ptr())
			r.allocOn(pagetest.Size, owner)
		}()
		select {
		case <-done:
		case <-time.After(5 * time.Second):
			t.Error("a miss is waiting for another stream's driver call")
		}
		return nil
	})
	r.allocOn(pagetest.Size, other)
	<-done
}
