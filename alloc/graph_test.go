package alloc_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/internal/failure"
	"github.com/segalloc/segalloc/internal/friend"
)

func TestGraphMemoryStaysWhileAnyGraphLives(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRig(t, policy, alloc.WithLimit(3*whole))
		s := r.stream()
		var scratch alloc.Block
		first := r.mustCapture(s, nil, func(*alloc.Graph) { scratch = r.useScratch(whole, s) })
		p := first.Pool()
		second := r.mustCapture(s, p, func(*alloc.Graph) {
			assert.Equal(t, scratch.Ptr(), r.useScratch(whole, s).Ptr(), "graphs share what they free")
		})
		require.NoError(t, s.Close())
		for _, g := range []*alloc.Graph{first, second} {
			require.NoError(t, errors.Join(r.EmptyCache(), p.EmptyCache()))
			assert.ErrorIs(t, errOf(r.Alloc(3*whole, nil)), alloc.ErrOutOfMemory)
			b := r.alloc(whole)
			assert.NotEqual(t, scratch.Ptr(), b.Ptr())
			r.free(b)
			require.NoError(t, errors.Join(second.Launch(nil), g.Close(), g.Close()))
			assert.ErrorIs(t, g.Launch(nil), alloc.ErrClosed)
		}
		assert.False(t, r.isMapped(scratch))
		assert.Len(t, r.Pools(), 1)
		assert.ErrorIs(t, errOf(r.AnnounceCapture(r.stream(), p)), alloc.ErrClosed)
	})
}

func TestGraphKeepsBlocksFromElsewhere(t *testing.T) {
	for name, use := range map[string]func(r *rig, s *alloc.Stream) (b alloc.Block, inCapture func()){
		"used on its own stream": func(r *rig, s *alloc.Stream) (alloc.Block, func()) {
			b := r.allocOn(whole, s)
			return b, func() { require.NoError(r.t, s.Fill(b, 1)) }
		},
		"used on another": func(r *rig, s *alloc.Stream) (alloc.Block, func()) {
			b := r.alloc(whole)
			return b, func() { require.NoError(r.t, r.RecordStream(b, s)) }
		},
		"freed in the capture": func(r *rig, s *alloc.Stream) (alloc.Block, func()) {
			b := r.allocOn(whole, s)
			return b, func() { r.free(b) }
		},
		"taken from a named pool in the capture": func(r *rig, s *alloc.Stream) (alloc.Block, func()) {
			p := r.mustPool("p", alloc.PoolPolicy(alloc.Lean))
			b := r.mustAllocIn(p, whole, s)
			r.free(b)
			return b, func() { r.mustAllocIn(p, whole, s) }
		},
		"pinned host memory": func(r *rig, s *alloc.Stream) (alloc.Block, func()) {
			b := r.mustAllocIn(r.HostPool(), whole, nil)
			return b, func() { require.NoError(r.t, s.Copy(r.allocOn(whole, s), b)) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, torch)
			s := r.stream()
			b, inCapture := use(r, s)
			g := r.mustCapture(s, nil, func(*alloc.Graph) { inCapture() })
			_, live, _ := r.Lookup(b.Ptr())
			r.free(live)
			require.NoError(t, r.EmptyCache())
			assert.True(t, r.isMapped(b))
			require.NoError(t, errors.Join(g.Launch(s), g.Close(), r.EmptyCache()))
			assert.False(t, r.isMapped(b))
		})
	}
}

func TestGraphCloseWaitsForItsLaunches(t *testing.T) {
	r := newRig(t, shortWaits)
	s, elsewhere := r.stream(), r.stream()
	var scratch, output alloc.Block
	g := r.mustCapture(s, nil, func(*alloc.Graph) { output, scratch = r.allocOn(MiB, s), r.useScratch(whole, s) })
	release := r.hold(elsewhere)
	require.NoError(t, g.Launch(elsewhere))
	assert.True(t, friend.Of(g).Busy())
	assert.ErrorIs(t, g.Close(), alloc.ErrBusy)
	assert.True(t, friend.Of(g).Destroyed())
	assert.False(t, g.Closed())
	require.NoError(t, r.EmptyCache())
	assert.True(t, r.isMapped(scratch))

	release()
	r.failEvery(sim.OpQuery)
	assert.True(t, friend.Of(g).Busy(), "for all that is known")
	r.failEvery(sim.OpCloseGraph)
	assert.ErrorIs(t, g.Close(), errInjected)
	r.dev.Intercept(nil)
	require.NoError(t, g.Close())
	assert.False(t, r.isMapped(scratch))
	require.NoError(t, s.Fill(output, 1), "live blocks outlast the graph")
	r.free(output)
	require.NoError(t, r.EmptyCache())
	assert.Len(t, r.Pools(), 1)
}

func TestGraphsThatShareAPoolDoNotRunAtTheSameTime(t *testing.T) {
	r := newRig(t)
	s, other := r.stream(), r.stream()
	record := func(*alloc.Graph) { r.useScratch(whole, s) }
	first := r.mustCapture(s, nil, record)
	sharing, apart := r.mustCapture(s, first.Pool(), record), r.mustCapture(s, nil, record)
	release := r.hold(s)
	require.NoError(t, errors.Join(first.Launch(s), apart.Launch(other)))
	assert.False(t, friend.Of(apart).Busy())
	require.NoError(t, sharing.Launch(other))
	assert.True(t, friend.Of(sharing).Busy())
	release()
	assert.NoError(t, errors.Join(sharing.Close(), first.Close(), apart.Close()))
}

func TestANamedPoolOutlivesItsGraphs(t *testing.T) {
	r := newRig(t, torch)
	s, p := r.stream(), r.mustPool("p")
	var scratch alloc.Block
	require.NoError(t, r.mustCapture(s, p, func(*alloc.Graph) { scratch = r.useScratch(whole, s) }).Close())
	assert.Equal(t, scratch.Ptr(), r.mustAllocIn(p, whole, s).Ptr())
}

// endedGroup is a communicator that has ended, with or without a failure.
type endedGroup struct{ failure failure.Record }

func (endedGroup) Err() error                { return errInjected }
func (endedGroup) Launched(*alloc.Stream)    {}
func (g endedGroup) Failure() failure.Record { return g.failure }

func TestMemoryOfAFailedGraphIsNotReused(t *testing.T) {
	for name, c := range map[string]struct {
		failures []failure.Record
		reused   bool
	}{
		"closed":                 {[]failure.Record{nil}, true},
		"failed":                 {[]failure.Record{newFailure(failure.MayWrite)}, false},
		"failed, and stopped":    {[]failure.Record{newFailure(failure.Stopped)}, true},
		"closed, and two failed": {[]failure.Record{nil, newFailure(failure.MayWrite), newFailure(failure.Unknown)}, false},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, torch)
			s, p, w := r.stream(), r.mustPool("p"), r.mustWatch()
			outside := r.allocOn(whole, s)
			var freed, live, untouched alloc.Block
			g := r.mustCapture(s, p, func(*alloc.Graph) {
				freed, live, untouched = r.allocOn(whole, s), r.allocOn(KiB, s), r.allocOn(2*whole, s)
				require.NoError(t, errors.Join(r.RecordStream(outside, s), w.Captured(freed), w.Captured(live)))
				r.free(freed, untouched)
			})
			for _, f := range c.failures {
				friend.Of(g).AddGroup(endedGroup{f})
			}
			assert.ErrorIs(t, g.Launch(s), errInjected)
			require.NoError(t, errors.Join(g.Close(), audit(r.Allocator)))
			r.free(outside, live)
			assert.Equal(t, untouched.Ptr(), r.mustAllocIn(p, 2*whole, s).Ptr())
			again := []alloc.Block{r.allocOn(whole, s), r.mustAllocIn(p, whole, s), r.mustAllocIn(p, KiB, s)}
			for i, old := range []alloc.Block{outside, freed, live} {
				assert.Equal(t, c.reused, old.Ptr() == again[i].Ptr(), i)
			}
			r.free(again...)
			require.NoError(t, errors.Join(r.EmptyCache(), p.EmptyCache()))
			assert.Equal(t, 2*whole, r.reserved())
		})
	}
}

func TestCloseWaitsForAddressesThatAreBeingGivenBack(t *testing.T) {
	r := newRig(t, shortWaits)
	w, b := r.mustWatch(), r.alloc(whole)
	require.NoError(t, errors.Join(w.Captured(b), r.Free(b), r.EmptyCache()))
	assert.Equal(t, 1, r.dev.Usage().Mappings)
	assert.Zero(t, r.dev.Usage().Bytes)
	reached, release := r.stallAt(sim.OpUnmap)
	gone := inBackground(func() error { w.MarkDestroyed(); return nil })
	<-reached
	assert.ErrorIs(t, r.Close(), alloc.ErrBusy)
	release()
	<-gone
}

func TestCloseWaitsForACopyThatHasCheckedItsBlocks(t *testing.T) {
	r := newRig(t, shortWaits)
	b := r.alloc(whole)
	reached, release := r.stallAt(sim.OpCopy)
	filled := inBackground(func() error { return r.DefaultStream().Fill(b, 1) })
	<-reached
	assert.ErrorIs(t, r.Close(), alloc.ErrBusy)
	release()
	assert.NoError(t, <-filled)
}
