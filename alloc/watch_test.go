package alloc_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/lease"
)

// watcher claims every segment, and gives each back when asked.
type watcher struct {
	leases []*lease.Lease
	ready  func() bool
}

func (w *watcher) Offer(l *lease.Lease) {
	l.Claim()
	w.leases = append(w.leases, l)
}
func (*watcher) Flush()                       {}
func (*watcher) Recall(l *lease.Lease)        { go l.Release() }
func (*watcher) Needs(*lease.Lease) bool      { return false }
func (w *watcher) Ready(context.Context) bool { return w.ready == nil || w.ready() }

func (r *rig) watch(w *watcher) *watcher {
	_, err := friend.Of(r.Allocator).Watch("watcher", w, lease.AllPools, false)
	require.NoError(r.t, err)
	return w
}

func TestBusyWatchersNeedNotBeReadyAtOnce(t *testing.T) {
	r := newRig(t, torch, alloc.WithLimit(40*MiB))
	firstAsked := 0
	first := r.watch(&watcher{ready: func() bool { firstAsked++; return firstAsked == 1 }})
	secondAsked := 0
	second := r.watch(&watcher{ready: func() bool { secondAsked++; return secondAsked > 100 }})
	r.free(r.alloc(30 * MiB))
	r.alloc(40 * MiB)
	assert.EqualValues(t, 1, r.Stats().DeviceFrees)
	first.ready, second.ready = nil, nil
}

func TestLeanPassesOverAnAbandonedSegment(t *testing.T) {
	r := newRig(t, alloc.WithPatience(time.Minute))
	w := r.watch(new(watcher))
	side := r.stream()
	r.free(r.allocOn(100*MiB, side))
	w.leases[0].Abandon()
	for size := 20 * MiB; size <= 40*MiB; size += 2 * MiB {
		r.free(r.alloc(size))
	}
	assert.Equal(t, 140*MiB, r.Stats().ReservedBytes.All.Peak)
}

// onOffer is a watcher that claims nothing.
type onOffer struct {
	watcher
	f func()
}

func (w *onOffer) Offer(*lease.Lease) { w.f() }

// A communicator that finds a block covered registers what it has been offered, and launches.
func TestAnAddedPoolIsCoveredOnlyOnceItsSegmentsAreOffered(t *testing.T) {
	r := newRig(t)
	b, w := r.alloc(20*MiB), new(onOffer)
	watch, err := friend.Of(r.Allocator).Watch("watcher", w, lease.NoPools, false)
	require.NoError(t, err)
	var covered []bool
	w.f = func() { covered = append(covered, watch.Covers(b)) }
	require.NoError(t, watch.Add(r.DefaultPool()))
	assert.Equal(t, []bool{false}, covered)
	assert.True(t, watch.Covers(b))
}
