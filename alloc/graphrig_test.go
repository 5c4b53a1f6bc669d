package alloc_test

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/lease"
	"github.com/segalloc/segalloc/internal/poll"
)

// Helpers for the tests of graphs, pause, pinned memory and lockstep.

// whole is a request that takes a segment to itself.
const whole = 20 * MiB

// endless makes any wait that only saves memory hang the test.
var endless = alloc.WithPatience(time.Hour)

// newHostRig is a rig with real contents. It has no simulated device.
func newHostRig(t testing.TB, options ...alloc.Option) *rig {
	dev, err := host.Open(host.Config{})
	require.NoError(t, err)
	a, err := alloc.New(dev, options...)
	require.NoError(t, err)
	t.Cleanup(func() {
		if err := a.Close(); !errors.Is(err, alloc.ErrLeak) || errors.Is(err, alloc.ErrCorrupt) {
			assert.NoError(t, err)
		}
		free, err := dev.Available()
		assert.Equal(t, dev.Info().Capacity, free)
		assert.NoError(t, errors.Join(err, dev.Close()))
	})
	return &rig{Allocator: a, t: t}
}

func (r *rig) mustPool(name string, options ...alloc.PoolOption) *alloc.Pool {
	p, err := r.NewPool(name, options...)
	require.NoError(r.t, err)
	return p
}

func (r *rig) mustAllocIn(p *alloc.Pool, size device.Size, s *alloc.Stream) alloc.Block {
	r.t.Helper()
	b, err := p.Alloc(size, s)
	require.NoError(r.t, err)
	require.NoError(r.t, audit(r.Allocator))
	return b
}

func (r *rig) mustCapture(s *alloc.Stream, p *alloc.Pool, record func(*alloc.Graph)) *alloc.Graph {
	r.t.Helper()
	g, err := r.Capture(s, p, func(g *alloc.Graph) error { record(g); return nil })
	require.NoError(r.t, err)
	return g
}

// useScratch allocates, fills and frees a block, as a captured step does.
func (r *rig) useScratch(size device.Size, s *alloc.Stream) alloc.Block {
	r.t.Helper()
	b := r.allocOn(size, s)
	require.NoError(r.t, s.Fill(b, 1))
	r.free(b)
	return b
}

// orderAfter orders later work on s after the work on other so far.
func (r *rig) orderAfter(s, other *alloc.Stream) {
	e, err := r.Device().NewEvent()
	require.NoError(r.t, err)
	require.NoError(r.t, errors.Join(e.Record(other.Raw()), s.Raw().Wait(e), e.Close()))
}

// stallStream enqueues, on a stream of the host back end, work that runs until release is called.
func (r *rig) stallStream(s *alloc.Stream) (release func()) {
	gate := make(chan struct{})
	release = sync.OnceFunc(func() { close(gate) })
	r.t.Cleanup(release)
	require.NoError(r.t, s.Raw().(*host.Stream).Launch(func() error { <-gate; return nil }))
	return release
}

// holdsOnly reports whether every byte of b is value, once s has finished.
func (r *rig) holdsOnly(s *alloc.Stream, b alloc.Block, value byte) bool {
	got := make([]byte, b.Size())
	return assert.NoError(r.t, s.Download(context.Background(), got, b)) && bytes.Count(got, []byte{value}) == len(got)
}

func (r *rig) isMapped(b alloc.Block) bool { return r.dev.Mapped(b.Ptr(), b.Size()) }

// failEvery makes every driver call of the given kinds fail.
func (r *rig) failEvery(ops ...sim.Op) {
	r.dev.Intercept(func(c sim.Call) error {
		if slices.Contains(ops, c.Op) {
			return errInjected
		}
		return nil
	})
}

// stallAt blocks the next driver call of a kind, until release is called.
func (r *rig) stallAt(op sim.Op) (reached <-chan struct{}, release func()) {
	arrived, gate := make(chan struct{}), make(chan struct{})
	release = sync.OnceFunc(func() { close(gate) })
	r.t.Cleanup(release)
	r.onCall(op, 1, func() error { close(arrived); <-gate; return nil })
	return arrived, release
}

func inBackground(f func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- f() }()
	return result
}

func waitUntil(t testing.TB, condition func() bool) {
	t.Helper()
	require.NoError(t, poll.For(time.Minute, func() (bool, error) { return condition(), nil }))
}

// idleWatcher takes no lease. Its watch stands for a communicator that remembers addresses.
type idleWatcher struct{}

func (idleWatcher) Offer(*lease.Lease)         {}
func (idleWatcher) Flush()                     {}
func (idleWatcher) Recall(*lease.Lease)        {}
func (idleWatcher) Needs(*lease.Lease) bool    { return false }
func (idleWatcher) Ready(context.Context) bool { return true }

func (r *rig) mustWatch() *alloc.Watch {
	w, err := friend.Of(r.Allocator).Watch("comm", idleWatcher{}, lease.AllPools, false)
	require.NoError(r.t, err)
	return w
}
