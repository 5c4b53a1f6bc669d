package alloc_test

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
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
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// undo replays a trace backwards from the final segments, and forgives nothing.
func undo(snap *snapshot.Snapshot) error {
	type block struct {
		size  device.Size
		state snapshot.State
	}
	segments, blocks := map[device.Ptr]device.Size{}, map[device.Ptr]block{}
	for _, seg := range snap.Segments {
		if !seg.Paused {
			segments[seg.Addr] = seg.Size
		}
		for _, b := range seg.Blocks {
			if b.State != snapshot.Inactive {
				blocks[b.Addr] = block{b.Requested, b.State}
			}
		}
	}
	history := snap.Traces[0]
	for i, e := range slices.Backward(history.Events) {
		ok := e.Seq == history.Dropped+uint64(i+1)
		switch e.Action {
		case trace.Alloc:
			ok = ok && blocks[e.Addr] == block{e.Size, snapshot.Allocated}
			delete(blocks, e.Addr)
		case trace.FreeRequested:
			ok = ok && blocks[e.Addr] == block{e.Size, snapshot.PendingFree}
			blocks[e.Addr] = block{e.Size, snapshot.Allocated}
		case trace.FreeCompleted:
			ok = ok && blocks[e.Addr] == block{}
			blocks[e.Addr] = block{e.Size, snapshot.PendingFree}
		case trace.SegmentAlloc:
			ok = ok && segments[e.Addr] == e.Size
			delete(segments, e.Addr)
		case trace.SegmentFree:
			ok = ok && segments[e.Addr] == 0
			segments[e.Addr] = e.Size
		}
		if !ok {
			return fmt.Errorf("event %d of %d, %v with Seq %d, does not lead to what follows", i+1, len(history.Events), e, e.Seq)
		}
	}
	if history.Dropped == 0 && len(segments)+len(blocks) > 0 {
		return fmt.Errorf("%d segments and %d blocks come from nowhere", len(segments), len(blocks))
	}
	return nil
}

// witness checks each snapshot against its own statistics, and its trace against those of earlier ones.
type witness struct {
	mu      sync.Mutex
	earlier map[uint64]alloc.Stats // by the number of events until then
	seen    map[string]bool
}

func (w *witness) look(t *testing.T, a *alloc.Allocator) {
	w.mu.Lock()
	defer w.mu.Unlock()
	all, snap, err := a.Inspect()
	if t.Failed() || !assert.NoError(t, err) || !assert.NoError(t, undo(snap)) {
		return
	}
	line, stats := timeline.New(snap, 0), all[""]
	assert.Len(t, line.Notes, int(min(line.Dropped, 1)), "only dropped events are worth a note")
	now := line.Now()
	assert.Equal(t,
		[]device.Size{stats.ReservedBytes.All.Current, stats.AllocatedBytes.All.Current, stats.ActiveBytes.All.Current},
		[]device.Size{line.Reserved[now], line.Allocated[now], line.Active[now]})
	if line.Dropped == 0 {
		assert.Equal(t, stats.ReservedBytes.All.Peak, slices.Max(line.Reserved))
	}
	w.earlier[line.Dropped+uint64(len(line.Events))] = stats
	for events, then := range w.earlier {
		if events < line.Dropped {
			continue
		}
		m := timeline.Moment(events - line.Dropped)
		var requested device.Size
		for b := range line.Live(m) {
			requested += b.Requested
		}
		if line.Reserved[m] != then.ReservedBytes.All.Current || requested != then.RequestedBytes.All.Current {
			t.Errorf("after %d events, the trace has %v reserved and %v requested, and the statistics had %+v and %+v",
				events, line.Reserved[m], requested, then.ReservedBytes.All, then.RequestedBytes.All)
		}
	}
	for _, seg := range snap.Segments {
		for what, is := range map[string]bool{
			"paused": seg.Paused, "releasing": seg.Releasing, "graph": seg.PoolID[0] > 0, "pending": seg.Bytes(snapshot.PendingFree) > 0,
		} {
			w.seen[what] = w.seen[what] || is
		}
	}
}

func TestTheTraceAgreesWithTheSegmentsAtEveryMoment(t *testing.T) {
	seen := map[string]bool{}
	for seed := range uint64(12) {
		goroutines, history, faults := 1+seed%2*2, []int{1 << 20, 50}[seed/2%2], seed/4 > 0
		r := newRig(t, alloc.WithPolicy(alloc.Policy(seed%3)), alloc.WithLimit(4*whole), alloc.WithTimeout(10*time.Second), alloc.WithHistory(history))
		w := &witness{earlier: map[uint64]alloc.Stats{}, seen: seen}
		pools := []*alloc.Pool{r.DefaultPool(), r.mustPool("graphs"), r.mustPool("lockstep", alloc.Lockstep()), r.mustPool("lent", alloc.Lent())}
		var graph atomic.Pointer[alloc.Graph]
		var watch atomic.Pointer[alloc.Watch]
		watch.Store(r.mustWatch())
		var meddlers []*meddler
		for i := range goroutines {
			meddlers = append(meddlers, &meddler{rig: r, random: rand.New(rand.NewPCG(seed, i)), pools: pools, graph: &graph, watch: &watch, s: r.stream()})
		}
		var calls atomic.Uint64
		r.dev.Intercept(func(c sim.Call) error { // no lock is held around a driver call
			if runtime.Gosched(); c.Op == sim.OpUnmap || c.Op == sim.OpEvict || c.Op == sim.OpRestore {
				w.look(t, r.Allocator)
			}
			if faults && calls.Add(1)%11 == 0 {
				return errInjected
			}
			return nil
		})
		var wg sync.WaitGroup
		for _, m := range meddlers {
			wg.Go(func() {
				for i := range 150 / goroutines {
					if _ = m.step(); i == 100/goroutines { // refusals are part of it
						_ = pools[1+seed%3].Close()
					}
					w.look(t, r.Allocator)
				}
			})
		}
		wg.Wait()
		r.dev.Intercept(nil)
		require.NoError(t, r.Close())
		w.look(t, r.Allocator)
		require.False(t, t.Failed(), "seed %d", seed)
	}
	assert.Equal(t, map[string]bool{"paused": true, "releasing": true, "graph": true, "pending": true}, seen)
}

func TestTheTraceAgreesWithBorrowedBlocksAndDebugMode(t *testing.T) {
	dev, err := host.Open(host.Config{})
	require.NoError(t, err)
	a, err := alloc.New(dev, alloc.WithDebug(), alloc.WithHistory(1000), alloc.WithLimit(2*MiB))
	require.NoError(t, err)
	r, w := &rig{Allocator: a, t: t}, &witness{earlier: map[uint64]alloc.Stats{}, seen: map[string]bool{}}
	keeper, err := r.mustPool("lent", alloc.Lent()).Alloc(1, nil)
	require.NoError(t, err)
	random, live := rand.New(rand.NewPCG(1, 1)), make([]alloc.Block, 8)
	for range 60 {
		i := random.IntN(len(live))
		r.free(live[i])
		live[i] = r.alloc(1 + device.Size(random.IntN(100_000)))
		assert.Regexp(t, `^1\+`, r.place(live[i]))
		w.look(t, a)
	}
	r.free(append(live, keeper)...)
	require.NoError(t, a.Close())
	w.look(t, a)
	assert.True(t, w.seen["pending"], "the quarantine")
	require.NoError(t, dev.Close())
}

func TestSeqIsTheOrderOfTheHistoryAndAFailureEndsIt(t *testing.T) {
	r := newRig(t, alloc.WithHistory(500), alloc.WithLimit(64*MiB), alloc.WithOOMObserver(func(_ *alloc.OOMError, snap *snapshot.Snapshot) {
		events := snap.Traces[0].Events
		assert.Equal(t, trace.OOM, events[len(events)-1].Action)
		assert.NoError(t, undo(snap))
	}))
	r.ObserveOOM(func(_ *alloc.OOMError, take func() *snapshot.Snapshot) {
		assert.True(t, slices.ContainsFunc(take().Traces[0].Events, func(e trace.Event) bool { return e.Action == trace.OOM }))
	})
	var wg sync.WaitGroup
	for range 4 {
		s := r.stream()
		wg.Go(func() {
			for i := range 4000 {
				if pair(t, r.Allocator, KiB, s); i%100 == 0 {
					_, err := r.Alloc(device.GiB, s)
					assert.ErrorIs(t, err, alloc.ErrOutOfMemory)
				}
			}
		})
	}
	wg.Wait()
}
