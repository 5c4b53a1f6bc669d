package comm_test

import (
	"context"
	"errors"
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/internal/inprocess"
	"github.com/segalloc/segalloc/comm/local"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/poll"
)

func TestAStreamReportsFailedWorkUntilTheProgramHasDealtWithIt(t *testing.T) {
	waits := map[string]func(*comm.Comm, alloc.Block) error{
		"Before": func(c *comm.Comm, b alloc.Block) error {
			work, err := c.Batch(t.Context(), nil, reduction(b))
			return errors.Join(err, work.Before(nil))
		},
		"Inline": func(c *comm.Comm, b alloc.Block) error { return second(c.Batch(t.Context(), nil, reduction(b))) },
	}
	var devices segalloc.Devices
	remedies := map[string]func(comm.Ranks, *alloc.Stream){
		"ClearFailure": func(_ comm.Ranks, s *alloc.Stream) { s.ClearFailure() },
		"Abort":        func(g comm.Ranks, _ *alloc.Stream) { _ = g[0].Abort(t.Context()) },
		"Close":        func(g comm.Ranks, _ *alloc.Stream) { _ = g[0].Close(t.Context()) },
		"a new group": func(_ comm.Ranks, _ *alloc.Stream) {
			require.NoError(t, second(local.New(t.Context(), devices.Hooks())))
		},
		"Regroup": func(g comm.Ranks, _ *alloc.Stream) {
			require.NoError(t, g.Each(t.Context(), func(ctx context.Context, c *comm.Comm) error { return second(c.Regroup(ctx)) }))
		},
	}
	for how, wait := range waits {
		for remedy, dealWith := range remedies {
			t.Run(how+"/"+remedy, func(t *testing.T) {
				w := newWorld(t, 2)
				devices = w.Devices
				g := w.groupWith([]int{0, 1}, map[string]comm.Option{"Inline": comm.Inline()}[how])
				s, b := w.Devices[0].DefaultStream(), w.block(0, 8)
				require.NoError(t, wait(g[0], b))
				// The program has not been given an error yet, so its own abort, as from a signal handler, deals with nothing.
				require.NoError(t, errors.Join(g[1].Abort(t.Context()), g[0].Abort(t.Context())))
				for range 2 {
					assert.ErrorIs(t, s.Download(t.Context(), make([]byte, 8), b), comm.ErrAborted)
					assert.ErrorIs(t, s.Synchronize(t.Context()), comm.ErrAborted)
				}
				dealWith(g, s)
				assert.NoError(t, s.Synchronize(t.Context()))
			})
		}
	}
}

func TestAStreamReportsTheApplicationsOwnCallsButNotWorkThatEndedWell(t *testing.T) {
	s := newStage(t)
	a, good, own := s.group(), s.stream(), s.stream()
	w := a.start()
	require.NoError(t, w.Before(good))
	a.fakeEngine.finish()
	require.NoError(t, good.Synchronize(t.Context()))

	g, err := a.Lock(t.Context())
	require.NoError(t, errors.Join(err, g.Use(own, s.block(8))))
	a.Fail(errEngine)
	assert.ErrorIs(t, second(g.Unlock()), errEngine)
	assert.ErrorIs(t, own.Synchronize(t.Context()), errEngine)
	assert.NoError(t, good.Synchronize(t.Context()))
}

func TestAGroupThatSendsWhatFailedWorkLeftFailsToo(t *testing.T) {
	for _, failsFirst := range []bool{false, true} {
		s := newStage(t)
		tensor, data, bystander := s.group(), s.group(), s.group()
		require.NoError(t, tensor.start().Before(nil))
		if failsFirst {
			tensor.Fail(errEngine)
			<-tensor.Done()
		}
		w, err := data.try(nil)
		if !failsFirst {
			require.NoError(t, err)
			tensor.Fail(errEngine)
			data.fakeEngine.finish()
			err = w.Wait(t.Context())
		}
		assert.ErrorIs(t, err, errEngine)
		assert.ErrorContains(t, err, "it has waited for work that has failed")
		assert.Equal(t, failsFirst, data.Sequence().Collective == 0, "nothing is sent once the failure is known")

		require.Error(t, tensor.Err())
		bystander.run(s.block(8)) // The program knows now, and may use other groups to recover.
	}
}

// leasing is a link whose lease the test gives.
type leasing struct {
	comm.Link
	leased atomic.Bool
}

func (l *leasing) Leased([]int) (bool, error) { return l.leased.Load(), nil }

func TestAcrossMachinesWorkSucceedsOnlyUnderALease(t *testing.T) {
	for _, aborted := range []bool{false, true} {
		s, links := newStage(t), inprocess.Links(2)
		link := &leasing{Link: links[0]}
		a := s.group(comm.WithLink(link))
		w := a.start()
		a.fakeEngine.finish()
		assert.False(t, done(t, w), "a peer's notice may be on its way")
		if aborted {
			links[1].Announce(t.Context(), a.ID(), a.Members(), comm.PeerError{Member: 1, Fault: true})
		}
		link.leased.Store(true)
		assert.Equal(t, aborted, errors.Is(w.Wait(t.Context()), comm.ErrAborted))
	}
}

func TestBlocksOfFailedWorkComeBackWhenThePeersHaveStopped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newStage(t)
		var stopped atomic.Bool
		a, b, _ := s.group(withFeatures(comm.Features{PeersStopped: stopped.Load})), s.block(device.MiB), s.block(device.MiB)
		require.NoError(t, second(a.Batch(t.Context(), nil, reduction(b))))
		require.NoError(t, errors.Join(a.Abort(t.Context()), s.Free(b), s.SetLimit(2*device.MiB)))
		assert.ErrorContains(t, second(s.Alloc(device.MiB, nil)), "1 MiB is in blocks of failed work")
		stopped.Store(true)
		assert.Equal(t, b.Ptr(), s.block(device.MiB).Ptr())
	})
}

// NCCL's exchange before an NVLS operation never looks at the abort flag.
func TestALaunchThatIgnoresTheRevokeHoldsUpNoOtherGroup(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newStage(t)
		stuck, other := s.group(comm.WithTimeout(timeout)), s.group(comm.WithTimeout(3*timeout))
		release, returned := make(chan struct{}), make(chan error, 1)
		stuck.fakeEngine.once("launch", func() error { <-release; return nil })
		b := s.block(8)
		go func() { returned <- second(stuck.Batch(t.Context(), nil, reduction(b))) }()
		synctest.Wait()
		for range 2 {
			w := other.start()
			other.fakeEngine.finish()
			assert.NoError(t, outcome(w))
		}
		assert.Empty(t, returned)
		close(release)
		assert.ErrorIs(t, <-returned, comm.ErrTimeout)
	})
}

// The block, the stream, the graph and the device's recorder all outlive the group.
func TestAGroupThatHasEndedCanBeCollected(t *testing.T) {
	for name, end := range map[string]func(comm.Ranks, context.Context) error{"closed": comm.Ranks.Close, "aborted": comm.Ranks.Abort} {
		w := newWorld(t, 2)
		m, weights := w.Devices[0], w.block(0, 8)
		s, err := m.NewStream()
		require.NoError(t, err)
		var graph *alloc.Graph
		ended := func() weak.Pointer[comm.Comm] {
			g, err := local.New(t.Context(), w.Hooks())
			require.NoError(t, err)
			graph, err = m.Capture(s, nil, func(*alloc.Graph) error { return second(g[0].Batch(t.Context(), s, reduction(weights))) })
			require.NoError(t, errors.Join(err, graph.Close()))
			work, err := g[0].Batch(t.Context(), s, reduction(weights))
			require.NoError(t, errors.Join(err, work.Before(s)))
			if name == "closed" {
				require.NoError(t, second(g[1].Batch(t.Context(), nil, reduction(w.block(1, 8)))))
			}
			require.NoError(t, end(g, t.Context()))
			return weak.Make(g[0])
		}()
		assert.NoError(t, poll.For(10*time.Second, func() (bool, error) {
			runtime.GC()
			return ended.Value() == nil, nil
		}), name)
		runtime.KeepAlive(graph)
	}
}
