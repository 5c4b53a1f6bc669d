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
func (*fakeFailure) Cause() error           { return errInjected }
func (*fakeFailure) Reported() bool         { return false }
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
		friend.Of(hold).AwaitedBy(s, nil, uint64(i))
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

// Two ranks make the same calls. One learns that the peers have stopped just before EmptyCache, and the other just after.
func TestInALockstepPoolATaintedBlockComesBackOnlyAtTheLimit(t *testing.T) {
	for _, early := range []bool{true, false} {
		r, f := newRig(t), newFailure(failure.MayWrite)
		p, err := r.NewPool("lockstep", alloc.Lockstep())
		require.NoError(t, err)
		failed, neighbour := r.mustAllocIn(p, MiB/2, nil), r.mustAllocIn(p, MiB, nil)
		r.failOn(t, failed, f)
		if early {
			f.stop()
		}
		require.NoError(t, p.EmptyCache())
		f.stop()
		assert.Equal(t, neighbour.Ptr().Add(MiB), r.mustAllocIn(p, MiB/2, nil).Ptr())
		require.NoError(t, r.SetLimit(r.reserved()))
		assert.Equal(t, failed.Ptr(), r.mustAllocIn(p, MiB/2, nil).Ptr())
	}
}

// The gradients of a step are freed while their collectives run. Those end in turn, each when the allocator has asked after it a few times.
func TestARequestWaitsForTheWorkThatItsStreamHasWaitedFor(t *testing.T) {
	for name, awaited := range map[string]bool{"awaited": true, "running beside the stream": false} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.free(r.alloc(KiB)) // It would serve the last request without a miss.
			var gradients []alloc.Block
			ended := 0
			for i := range 4 {
				asked := 0
				var hold *alloc.Hold
				hold = alloc.NewHold("collective", func() {
					if asked++; asked > 3*(i+1) {
						ended++
						hold.Release()
					}
				})
				gradients = append(gradients, r.alloc(40*MiB))
				require.NoError(t, r.Hold(gradients[i], hold))
				t.Cleanup(hold.Release)
				if awaited {
					friend.Of(hold).Precede(r.DefaultStream())
				}
			}
			r.free(gradients...)
			r.alloc(KiB)
			assert.Equal(t, map[bool]int{true: 3, false: 0}[awaited], ended, "the newest is never waited for")
		})
	}
}
