package alloc_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/trace"
)

func TestPauseGivesMemoryBackAndKeepsAddresses(t *testing.T) {
	for contents, kept := range map[alloc.Contents]device.Size{alloc.KeepContents: whole + 2*MiB, alloc.DiscardContents: 0} {
		r, ctx := newRig(t, torch), t.Context()
		s, p := r.DefaultStream(), r.mustPool("p")
		live, freedLater, idle := r.mustAllocIn(p, whole, nil), r.mustAllocIn(p, KiB, nil), r.mustAllocIn(p, 2*whole, nil)
		r.free(idle)
		var events []trace.Action
		r.Subscribe(func(e trace.Event) {
			if e.Addr == live.Ptr() {
				assert.True(t, r.isMapped(live))
				events = append(events, e.Action)
			}
		}, trace.SegmentAlloc, trace.SegmentFree)

		require.NoError(t, errors.Join(p.Pause(ctx, contents), p.Pause(ctx, contents), audit(r.Allocator)))
		assert.True(t, p.Paused())
		assert.Zero(t, r.dev.Usage().Bytes+r.reserved())
		assert.Equal(t, kept, r.dev.Usage().HostBytes)
		for _, err := range []error{errOf(p.Alloc(KiB, nil)), errOf(p.Alloc(KiB, r.stream())), s.Fill(live, 1), r.Hold(live, alloc.NewHold("hold", nil))} {
			assert.ErrorIs(t, err, alloc.ErrPaused)
		}
		r.free(freedLater)
		require.NoError(t, errors.Join(r.EmptyCache(), p.EmptyCache()))
		assert.ErrorIs(t, p.Close(), alloc.ErrPaused)
		assert.NotEqual(t, live.Ptr(), r.alloc(whole).Ptr())

		require.NoError(t, errors.Join(p.Resume(ctx), p.Resume(ctx), audit(r.Allocator), s.Fill(live, 1)))
		assert.False(t, p.Paused())
		assert.Equal(t, []trace.Action{trace.SegmentFree, trace.SegmentAlloc}, events)
		assert.Zero(t, r.dev.Usage().HostBytes)
		assert.Equal(t, 2, r.dev.Usage().Mappings, "the idle segments are gone")
		r.mustAllocIn(p, KiB, nil)
	}
}

func TestPauseKeepsContentsAndGraphs(t *testing.T) {
	for name, option := range map[string]alloc.Option{"plain": nil, "debug": alloc.WithDebug()} {
		t.Run(name, func(t *testing.T) {
			r, ctx := newHostRig(t, option), t.Context()
			s, weights := r.stream(), r.mustPool("weights")
			in, hole, other := r.mustAllocIn(weights, KiB, s), r.mustAllocIn(weights, KiB, s), r.mustAllocIn(weights, 3*KiB, s)
			r.free(hole)
			var out alloc.Block
			g := r.mustCapture(s, nil, func(*alloc.Graph) {
				r.useScratch(2*MiB, s) // its segment is idle, and must come back
				out = r.allocOn(KiB, s)
				require.NoError(t, s.Copy(out, in))
			})
			release := r.stallStream(s)
			require.NoError(t, errors.Join(s.Fill(in, 5), s.Fill(other, 6), r.Free(in)))
			paused := inBackground(func() error { return weights.Pause(ctx, alloc.KeepContents) })
			waitUntil(t, weights.Paused)
			release()
			require.NoError(t, <-paused)
			assert.ErrorIs(t, g.Launch(s), alloc.ErrPaused)
			require.NoError(t, errors.Join(g.Pool().Pause(ctx, alloc.DiscardContents), weights.Resume(ctx)))
			assert.ErrorIs(t, g.Launch(s), alloc.ErrPaused)
			require.NoError(t, errors.Join(g.Pool().Resume(ctx), g.Launch(s)))
			assert.True(t, r.holdsOnly(s, out, 5), "the graph reads a block that had been freed")
			assert.True(t, r.holdsOnly(s, other, 6))
			r.free(other)
		})
	}
}

func TestPauseWaitsForWorkInFlight(t *testing.T) {
	for name, c := range map[string]struct {
		start   func(*rig, *alloc.Pool, alloc.Block) (finish func())
		culprit string
	}{
		"any stream": {func(r *rig, _ *alloc.Pool, _ alloc.Block) func() { return r.hold(r.stream()) }, "stream 0x1"},
		"a collective on a freed block": {func(r *rig, _ *alloc.Pool, b alloc.Block) func() {
			hold := alloc.NewHold("all-reduce", nil)
			require.NoError(r.t, errors.Join(r.Hold(b, hold), r.Free(b)))
			return hold.Release
		}, "all-reduce"},
		"a copy on its way to the device": {func(r *rig, _ *alloc.Pool, b alloc.Block) func() {
			reached, release := r.stallAt(sim.OpCopy)
			filled := inBackground(func() error { return r.DefaultStream().Fill(b, 1) })
			<-reached
			return func() { release(); assert.NoError(r.t, <-filled) }
		}, "stream 0x0"},
		"a segment being mapped": {func(r *rig, p *alloc.Pool, _ alloc.Block) func() {
			reached, release := r.stallAt(sim.OpMap)
			allocated := inBackground(func() error { return errOf(p.Alloc(whole, nil)) })
			<-reached
			return func() { release(); assert.NoError(r.t, <-allocated) }
		}, "a driver call"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, torch, shortWaits)
			p := r.mustPool("p")
			b := r.mustAllocIn(p, whole, nil)
			finish := c.start(r, p, b)
			err := p.Pause(t.Context(), alloc.DiscardContents)
			assert.ErrorIs(t, err, alloc.ErrBusy)
			assert.ErrorContains(t, err, c.culprit)
			assert.False(t, p.Paused())
			assert.True(t, r.isMapped(b))
			finish()
			require.NoError(t, p.Pause(t.Context(), alloc.DiscardContents))
			assert.Zero(t, r.dev.Usage().Bytes)
		})
	}
}

func TestPauseRefusals(t *testing.T) {
	r, ctx := newRig(t, torch, alloc.WithLimit(whole)), t.Context()
	lent, closed, emptied := r.mustPool("lent", alloc.Lent()), r.mustPool("closed"), r.mustPool("emptied")
	r.free(r.mustAllocIn(lent, whole, nil))
	r.alloc(whole)
	require.NoError(t, errors.Join(closed.Close(), emptied.Pause(ctx, alloc.DiscardContents)))
	cancelled, cancel := context.WithCancel(ctx)
	cancel()
	for name, c := range map[string]struct{ got, want error }{
		"lent blocks":       {lent.Pause(ctx, alloc.KeepContents), alloc.ErrBusy},
		"closed":            {closed.Pause(ctx, alloc.KeepContents), alloc.ErrClosed},
		"contents are gone": {emptied.Pause(ctx, alloc.KeepContents), alloc.ErrPaused},
		"unknown contents":  {emptied.Pause(ctx, 9), alloc.ErrInvalid},
		"host memory":       {r.HostPool().Pause(ctx, alloc.KeepContents), errors.ErrUnsupported},
		"cancelled":         {emptied.Resume(cancelled), context.Canceled},
	} {
		assert.ErrorIs(t, c.got, c.want, name)
	}
	assert.False(t, lent.Paused())
}

func TestACancelledPauseSaysSo(t *testing.T) {
	r := newRig(t)
	p := r.mustPool("p")
	r.hold(r.DefaultStream())
	ctx, cancel := context.WithCancel(t.Context())
	paused := inBackground(func() error { return p.Pause(ctx, alloc.KeepContents) })
	waitUntil(t, p.Paused)
	cancel()
	assert.ErrorIs(t, <-paused, context.Canceled)
	assert.False(t, p.Paused())
}

// faultyDevice is a device with real contents whose calls pass through a hook, as the simulator's do.
type faultyDevice struct {
	*host.Device
	hook            func(sim.Op) error
	streams, chunks atomic.Int32
}

func (d *faultyDevice) via(op sim.Op, call func() error) error {
	if err := d.hook(op); err != nil {
		return err
	}
	return call()
}

func (d *faultyDevice) Unmap(p device.Ptr) error {
	return d.via(sim.OpUnmap, func() error { return d.Device.Unmap(p) })
}

func (d *faultyDevice) Evict(p device.Ptr) error {
	return d.via(sim.OpEvict, func() error { return d.Device.Evict(p) })
}

func (d *faultyDevice) Restore(p device.Ptr) error {
	return d.via(sim.OpRestore, func() error { return d.Device.Restore(p) })
}

func (d *faultyDevice) MapHost(size device.Size) (p device.Ptr, err error) {
	err = d.via(sim.OpMapHost, func() error { d.chunks.Add(1); p, err = d.Device.MapHost(size); return err })
	return p, err
}

func (d *faultyDevice) UnmapHost(p device.Ptr) error {
	return d.via(sim.OpUnmapHost, func() error { d.chunks.Add(-1); return d.Device.UnmapHost(p) })
}

func (d *faultyDevice) NewEvent() (e device.Event, err error) {
	err = d.via(sim.OpNewEvent, func() error { e, err = d.Device.NewEvent(); return err })
	return e, err
}

func (d *faultyDevice) NewStream() (s device.Stream, err error) {
	err = d.via(sim.OpNewStream, func() error { d.streams.Add(1); s, err = d.Device.NewStream(); return err })
	return faultyStream{s, d}, err
}

type faultyStream struct {
	device.Stream
	dev *faultyDevice
}

func (s faultyStream) Copy(dst, src device.Ptr, n device.Size) error {
	return s.dev.via(sim.OpCopy, func() error { return s.Stream.Copy(dst, src, n) })
}

func (s faultyStream) Synchronize(ctx context.Context) error {
	return s.dev.via(sim.OpSynchronize, func() error { return s.Stream.Synchronize(ctx) })
}

func (s faultyStream) Close() error {
	return s.dev.via(sim.OpCloseStream, func() error { s.dev.streams.Add(-1); return s.Stream.Close() })
}

// faultyCycle pauses and resumes a pool while the calls from the nth on fail, count of them.
// It reports whether there was an nth.
func faultyCycle(t *testing.T, nth, count int, pauseAgain bool) (reached bool) {
	plain, err := host.Open(host.Config{})
	require.NoError(t, err)
	defer func() { assert.NoError(t, plain.Close()) }()
	var calls atomic.Int64
	var healed atomic.Bool
	dev := &faultyDevice{Device: plain, hook: func(sim.Op) error {
		if n := int(calls.Add(1)) - nth; n >= 0 && n < count && !healed.Load() {
			return errInjected
		}
		return nil
	}}
	a, err := alloc.New(dev, torch, alloc.WithTimeout(5*time.Second))
	require.NoError(t, err)
	r, ctx, s := &rig{Allocator: a, t: t}, t.Context(), a.DefaultStream()
	p := r.mustPool("p", alloc.NoSplit())
	blocks := []alloc.Block{r.mustAllocIn(p, KiB, nil), r.mustAllocIn(p, KiB, nil)}
	r.free(r.mustAllocIn(p, KiB, nil))
	for i, b := range blocks {
		blocks[i], _ = b.Slice(0, 8)
		require.NoError(t, s.Fill(blocks[i], byte(i+1)))
	}
	failed := func(err error) bool {
		require.NoError(t, audit(a))
		if err != nil {
			require.ErrorIs(t, err, errInjected)
			healed.Store(true)
		}
		return err != nil
	}

	if failed(p.Pause(ctx, alloc.KeepContents)) && pauseAgain {
		require.NoError(t, p.Pause(ctx, alloc.KeepContents))
		require.Zero(t, r.reserved())
	}
	if failed(p.Resume(ctx)) {
		if count == 1 && p.Paused() {
			assert.Zero(t, r.reserved())
		}
		if pauseAgain {
			require.NoError(t, p.Pause(ctx, alloc.KeepContents))
			require.Zero(t, r.reserved())
		}
		require.NoError(t, p.Resume(ctx))
	}
	reached = int(calls.Load()) >= nth
	healed.Store(true)
	for i, b := range blocks {
		assert.True(t, r.holdsOnly(s, b, byte(i+1)))
	}
	assert.Zero(t, dev.chunks.Load()+dev.streams.Load(), "the host copy has been given back")
	require.NoError(t, a.Close())
	assert.Zero(t, r.reserved())
	return reached
}

func TestAFaultAtAnyCallOfPauseOrResumeLosesNothing(t *testing.T) {
	for _, count := range []int{1, 1 << 30} {
		for _, pauseAgain := range []bool{false, true} {
			nth := 1
			for more := true; more; nth++ {
				t.Run(fmt.Sprint(count, " from call ", nth, ", pause again ", pauseAgain), func(t *testing.T) {
					more = false
					more = faultyCycle(t, nth, count, pauseAgain)
				})
			}
			assert.Greater(t, nth, 15)
		}
	}
}

func failSynchronize(c sim.Call) error {
	if c.Op == sim.OpSynchronize {
		return errInjected
	}
	return nil
}

func TestAFailedPauseKeepsMemoryMappedUnderItsCopies(t *testing.T) {
	r := newRig(t, torch)
	p := r.mustPool("p")
	b := r.mustAllocIn(p, whole, nil)
	r.dev.Intercept(failSynchronize)
	require.ErrorIs(t, p.Pause(t.Context(), alloc.KeepContents), errInjected)
	r.dev.Intercept(nil)
	r.free(b)
	require.NoError(t, p.EmptyCache())
	assert.True(t, r.isMapped(b), "the copy is not known to have finished")
	assert.True(t, p.Paused())

	require.NoError(t, errors.Join(p.Resume(t.Context()), p.EmptyCache(), audit(r.Allocator)))
	assert.Zero(t, r.dev.Usage().Bytes+r.dev.Usage().HostBytes)
}

func TestAResumeDropsNoSegmentUnderAFailedOnesCopies(t *testing.T) {
	r := newRig(t, torch)
	p := r.mustPool("p")
	b := r.mustAllocIn(p, whole, nil)
	require.NoError(t, p.Pause(t.Context(), alloc.KeepContents))
	r.dev.Intercept(failSynchronize)
	require.ErrorIs(t, p.Resume(t.Context()), errInjected)
	r.free(b)
	require.ErrorIs(t, p.Resume(t.Context()), errInjected)
	assert.True(t, r.isMapped(b), "the copy is not known to have finished")

	r.dev.Intercept(nil)
	require.NoError(t, errors.Join(p.Resume(t.Context()), audit(r.Allocator)))
	assert.Zero(t, r.dev.Usage().Bytes+r.dev.Usage().HostBytes)
}

func TestPauseBoundsEachWaitAndNotTheirSum(t *testing.T) {
	dev := &deadlineDevice{Device: newRig(t).dev}
	a, err := alloc.New(dev)
	require.NoError(t, err)
	require.NoError(t, errOf(a.Alloc(KiB, nil)))
	require.NoError(t, a.DefaultPool().Pause(context.Background(), alloc.KeepContents))
	assert.False(t, dev.deadline.Before(dev.pinned.Add(a.Timeout())), "pinning a large host copy may take longer than any wait")
	require.NoError(t, a.Close())
}

// deadlineDevice notes when it pinned memory, and the deadline of the last wait on a stream that it made.
type deadlineDevice struct {
	*sim.Device
	pinned, deadline time.Time
}

func (d *deadlineDevice) MapHost(size device.Size) (device.Ptr, error) {
	d.pinned = time.Now()
	return d.Device.MapHost(size)
}

func (d *deadlineDevice) NewStream() (device.Stream, error) {
	s, err := d.Device.NewStream()
	return deadlineStream{s, d}, err
}

type deadlineStream struct {
	device.Stream
	dev *deadlineDevice
}

func (s deadlineStream) Synchronize(ctx context.Context) error {
	s.dev.deadline, _ = ctx.Deadline()
	return s.Stream.Synchronize(ctx)
}

func TestResumeWithoutRoomCanBeRetried(t *testing.T) {
	for name, r := range map[string]*rig{
		"at the limit": newRig(t, torch, alloc.WithLimit(2*whole)), "device full": newRigOf(t, 2*whole, torch),
	} {
		p := r.mustPool("p")
		r.mustAllocIn(p, whole, nil)
		r.mustAllocIn(p, whole, nil)
		require.NoError(t, p.Pause(t.Context(), alloc.KeepContents))
		squatter := r.alloc(whole)
		var oom *alloc.OOMError
		require.ErrorAs(t, p.Resume(t.Context()), &oom, name)
		assert.Equal(t, alloc.OtherPools, oom.Reason, name)
		assert.True(t, p.Paused())
		assert.Equal(t, whole, r.dev.Usage().Bytes)
		r.free(squatter)
		require.NoError(t, p.Resume(t.Context()), "it empties the cache first")
	}
}

func TestClosingWhatIsPaused(t *testing.T) {
	setUp := func(t *testing.T) (*rig, *alloc.Pool, alloc.Block) {
		r := newRig(t)
		p := r.mustPool("p")
		return r, p, r.mustAllocIn(p, whole, nil)
	}
	clean := func(t *testing.T, r *rig) {
		assert.Zero(t, r.dev.Usage().Mappings)
		assert.Zero(t, r.dev.Usage().HostBytes)
	}
	t.Run("the allocator", func(t *testing.T) {
		r, p, _ := setUp(t)
		require.NoError(t, p.Pause(t.Context(), alloc.KeepContents))
		r.failEvery(sim.OpRestore)
		require.NoError(t, r.Close())
		clean(t, r)
		assert.ErrorIs(t, p.Resume(t.Context()), alloc.ErrClosed)
		assert.ErrorIs(t, p.Pause(t.Context(), alloc.KeepContents), alloc.ErrClosed)
	})
	for _, op := range []sim.Op{sim.OpMapHost, sim.OpEvict, sim.OpRestore} {
		t.Run("the allocator, during "+string(op), func(t *testing.T) {
			r, p, _ := setUp(t)
			reached, release := r.stallAt(op)
			cycled := inBackground(func() error { return errors.Join(p.Pause(t.Context(), alloc.KeepContents), p.Resume(t.Context())) })
			<-reached
			closed := inBackground(r.Close)
			waitUntil(t, func() bool { return r.Stats().AllocatedBytes.All.Current == 0 })
			release()
			require.NoError(t, <-closed)
			<-cycled
			clean(t, r)
		})
	}
	t.Run("the pool, with a free pending", func(t *testing.T) {
		r, p, b := setUp(t)
		s := r.stream()
		require.NoError(t, errors.Join(r.RecordStream(b, s), p.Pause(t.Context(), alloc.KeepContents)))
		release := r.hold(s)
		r.free(b)
		r.onCall(sim.OpQuery, 5, func() error { release(); return nil })
		require.NoError(t, p.Close())
		clean(t, r)
		assert.Len(t, r.Pools(), 1)
	})
	t.Run("the last graph", func(t *testing.T) {
		r := newRig(t)
		s := r.stream()
		var out alloc.Block
		g := r.mustCapture(s, nil, func(*alloc.Graph) { out = r.allocOn(MiB, s) })
		require.NoError(t, errors.Join(g.Pool().Pause(t.Context(), alloc.KeepContents), r.Free(out), g.Close()))
		clean(t, r)
		assert.Len(t, r.Pools(), 1)
	})
}

func TestPausesAndResumesTakeTurns(t *testing.T) {
	r := newHostRig(t)
	p, s := r.mustPool("p"), r.DefaultStream()
	b := r.mustAllocIn(p, KiB, nil)
	require.NoError(t, s.Fill(b, 9))
	var wg sync.WaitGroup
	for range 3 {
		wg.Go(func() {
			for range 10 {
				assert.NoError(t, errors.Join(p.Pause(t.Context(), alloc.KeepContents), p.Resume(t.Context())))
			}
		})
	}
	wg.Wait()
	assert.True(t, r.holdsOnly(s, b, 9))
}

func TestCloseGivesBackAHostCopyThatAPoolCouldNot(t *testing.T) {
	r := newRig(t)
	p := r.mustPool("p")
	b := r.mustAllocIn(p, MiB, nil)
	require.NoError(t, errors.Join(p.Pause(t.Context(), alloc.KeepContents), r.Free(b)))
	r.failEvery(sim.OpUnmapHost)
	assert.ErrorIs(t, p.Close(), errInjected)
}

func TestAPauseWaitsForWorkFromBetweenTwoCaptures(t *testing.T) {
	r := newRig(t, shortWaits)
	p, first, second := r.mustPool("p"), r.stream(), r.stream()
	b := r.mustAllocIn(p, 4*MiB, second)
	outer, err := r.AnnounceCapture(first, nil)
	require.NoError(t, errors.Join(err, outer.ExpectAny()))
	r.hold(second) // This work really runs, and no event can be recorded behind it.
	inner, err := r.AnnounceCapture(second, nil)
	require.NoError(t, errors.Join(err, outer.EndCapture()))

	assert.ErrorIs(t, p.Pause(t.Context(), alloc.DiscardContents), alloc.ErrBusy)
	assert.True(t, r.isMapped(b))
	require.NoError(t, inner.EndCapture())
}

func TestAClosedPoolGoesAfterItsResume(t *testing.T) {
	r := newRig(t)
	p := r.mustPool("p")
	b := r.mustAllocIn(p, 4*MiB, nil)
	require.NoError(t, errors.Join(p.Close(), p.Pause(t.Context(), alloc.DiscardContents), r.Free(b), p.Resume(t.Context())))
	assert.Equal(t, []*alloc.Pool{r.DefaultPool()}, r.Pools())
}

// Each copy ends only after the next has begun, so the stream is never without one.
func TestAPauseDoesNotWaitForCopiesThatBeginAfterIt(t *testing.T) {
	r := newRig(t, alloc.WithTimeout(10*time.Second))
	p := r.mustPool("p")
	r.mustAllocIn(p, MiB, nil)
	b := r.alloc(KiB)
	begun := make(chan chan struct{})
	r.dev.Intercept(func(c sim.Call) error {
		if c.Op == sim.OpCopy {
			gate := make(chan struct{})
			begun <- gate
			<-gate
		}
		return nil
	})
	var copies sync.WaitGroup
	beginCopy := func() (gate chan struct{}) {
		copies.Go(func() { assert.NoError(t, r.DefaultStream().Download(t.Context(), make([]byte, KiB), b)) })
		return <-begun
	}

	gate := beginCopy()
	paused := inBackground(func() error { return p.Pause(t.Context(), alloc.DiscardContents) })
	for len(paused) == 0 {
		next := beginCopy()
		close(gate)
		gate = next
	}
	close(gate)
	copies.Wait()
	assert.NoError(t, <-paused)
}

func TestAResumeWaitsForTheOutcomeOfAMapThatHasItsRoom(t *testing.T) {
	for mapError, want := range map[error]error{errInjected: nil, nil: alloc.ErrOutOfMemory} {
		r := newRig(t, alloc.WithLimit(3*whole), alloc.WithPolicy(alloc.Torch))
		p := r.mustPool("p")
		r.mustAllocIn(p, 2*whole, nil)
		require.NoError(t, p.Pause(t.Context(), alloc.DiscardContents))
		reached, gate := make(chan struct{}), make(chan struct{})
		r.onCall(sim.OpMap, 1, func() error { close(reached); <-gate; return mapError })
		allocated := inBackground(func() error { return errOf(r.Alloc(2*whole, nil)) })
		<-reached

		time.AfterFunc(50*time.Millisecond, func() { close(gate) })
		assert.ErrorIs(t, p.Resume(t.Context()), want)
		assert.ErrorIs(t, <-allocated, mapError)
	}
}
