package alloc_test

import (
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/failure"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/pagetest"
)

type fakeFailure struct {
	peers   atomic.Uint32
	handled atomic.Bool
}

func newFailure(peers failure.Peers) *fakeFailure {
	f := new(fakeFailure)
	f.peers.Store(uint32(peers))
	return f
}

func (*fakeFailure) Report() error          { return errInjected }
func (f *fakeFailure) Handled() bool        { return f.handled.Load() }
func (f *fakeFailure) Peers() failure.Peers { return failure.Peers(f.peers.Load()) }
func (f *fakeFailure) stop()                { f.peers.Store(uint32(failure.Stopped)) }

// failOn has work fail on a block, and frees the block.
func (r *rig) failOn(t *testing.T, b alloc.Block, failures ...*fakeFailure) {
	for _, f := range failures {
		hold := alloc.NewHold("collective", nil)
		require.NoError(t, r.Hold(b, hold))
		friend.Of(hold).Fail(f)
	}
	r.free(b)
}

func TestTheBlockOfFailedWorkComesBackOnceAllPeersHaveStopped(t *testing.T) {
	for name, blocks := range map[string]func(*rig) (failed, neighbour alloc.Block){
		"whole segment": func(r *rig) (_, _ alloc.Block) { return r.alloc(MiB), r.alloc(MiB) },
		"pages": func(r *rig) (_, _ alloc.Block) {
			return pagetest.Spanning(t, r.Allocator, r.DefaultPool(), nil), r.alloc(pagetest.Size)
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			b, _ := blocks(r)
			require.NoError(t, r.EmptyCache())
			require.NoError(t, r.SetLimit(r.reserved()))
			first, second := newFailure(failure.MayWrite), newFailure(failure.MayWrite)
			r.failOn(t, b, first, second, first, first)
			for _, f := range []*fakeFailure{first, second} {
				_, err := r.Alloc(b.Size(), nil)
				var oom *alloc.OOMError
				require.ErrorAs(t, err, &oom)
				assert.Equal(t, b.Size(), oom.Tainted)
				assert.ErrorContains(t, err, "in blocks of failed work that a peer may still write to")
				f.stop()
			}
			assert.Equal(t, b.Ptr(), r.alloc(b.Size()).Ptr())
			assert.NoError(t, audit(r.Allocator))
		})
	}
}

func TestPagesWithOnlyTaintedBlocksAreReleasedWithoutThePeers(t *testing.T) {
	r := newRig(t)
	b, other := pagetest.Spanning(t, r.Allocator, r.DefaultPool(), nil), r.alloc(pagetest.Size)
	r.failOn(t, b, newFailure(failure.MayWrite))
	r.free(other)
	require.NoError(t, r.EmptyCache())
	assert.Zero(t, r.reserved())
}

func TestATaintedBlockFollowsItsSegmentToAnotherStream(t *testing.T) {
	r := newRig(t)
	s, f := r.stream(), newFailure(failure.MayWrite)
	b := r.allocOn(KiB, s)
	r.allocOn(KiB, s)
	r.alloc(2 * MiB) // So the default stream has a heap, and does not adopt the other.
	r.failOn(t, b, f)
	require.NoError(t, s.Close())
	r.alloc(KiB)
	require.NoError(t, audit(r.Allocator))
	f.stop()
	require.NoError(t, r.EmptyCache())
	assert.Equal(t, b.Ptr(), r.alloc(KiB).Ptr())
}

func TestAStreamReportsAFailureAmongManyThatItHasWaitedFor(t *testing.T) {
	r := newRig(t)
	s, f := r.DefaultStream(), newFailure(failure.Stopped)
	for i := range 1000 {
		hold := alloc.NewHold("collective", nil)
		friend.Of(hold).AwaitedBy(s)
		if i == 3 {
			friend.Of(hold).Fail(f)
		}
		hold.Release()
	}
	assert.ErrorIs(t, s.Synchronize(t.Context()), errInjected)
	assert.ErrorIs(t, s.Synchronize(t.Context()), errInjected)
	assert.NoError(t, r.stream().Synchronize(t.Context()))
	f.handled.Store(true)
	assert.NoError(t, s.Synchronize(t.Context()))
}
