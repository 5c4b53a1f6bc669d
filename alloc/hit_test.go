package alloc_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/trace"
)

func pair(t testing.TB, a *alloc.Allocator, size device.Size, s *alloc.Stream) {
	b, err := a.Alloc(size, s)
	if err == nil {
		err = a.Free(b)
	}
	if err != nil {
		t.Error(err)
	}
}

func TestAHitMakesNoGarbageAndNoDriverCall(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRig(t, policy)
		side := r.stream()
		r.allocOn(2*MiB, side)
		r.alloc(KiB)
		hits := func() {
			for range 100 {
				pair(t, r.Allocator, 5*KiB, nil)
				pair(t, r.Allocator, 3*MiB, side)
			}
		}
		r.dev.Intercept(func(c sim.Call) error { t.Errorf("a hit called %s", c.Op); return nil })
		assert.Zero(t, testing.AllocsPerRun(100, hits))

		r.RecordHistory(8)
		r.Subscribe(func(trace.Event) {})
		assert.Zero(t, testing.AllocsPerRun(100, hits), "with events on")
	})
}

func TestFreesThatAGraphHoldsAreNoBacklog(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	inputs := []alloc.Block{r.allocOn(40*MiB, s), r.allocOn(40*MiB, s)}
	r.mustCapture(s, nil, func(*alloc.Graph) { r.free(inputs...) })
	assert.Zero(t, testing.AllocsPerRun(100, func() { pair(t, r.Allocator, 20*MiB, s) }))
}

func TestBookkeepingIsAtMost128BytesABlock(t *testing.T) {
	const blocks = 100_000
	r := newRig(t)
	before := heapInUse()
	for range blocks {
		_, err := r.Alloc(4*KiB, nil)
		require.NoError(t, err)
	}
	assert.LessOrEqual(t, heapInUse()-before, int64(128*blocks))
}

func BenchmarkPair(b *testing.B) {
	r := newRig(b)
	b.ReportAllocs()
	for b.Loop() {
		pair(b, r.Allocator, 4*KiB, nil)
	}
}

func BenchmarkPairRecorded(b *testing.B) {
	for _, conf := range []string{"history:10000", "stacks:True", "history:10000,stacks:True"} {
		b.Run(conf, func(b *testing.B) {
			r := newRig(b, alloc.WithConf(conf))
			b.ReportAllocs()
			for b.Loop() {
				pair(b, r.Allocator, 4*KiB, nil)
			}
		})
	}
}

func BenchmarkPairOnAStreamEach(b *testing.B) {
	r := newRig(b)
	b.ReportAllocs()
	b.RunParallel(func(pb *testing.PB) {
		s := r.stream()
		for pb.Next() {
			pair(b, r.Allocator, 4*KiB, s)
		}
	})
}

func BenchmarkPairRoundStreams(b *testing.B) {
	for _, count := range []int{2, 16} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			r := newRig(b)
			streams := make([]*alloc.Stream, count)
			for i := range streams {
				streams[i] = r.stream()
				r.allocOn(KiB, streams[i])
			}
			for i := 0; b.Loop(); i++ {
				pair(b, r.Allocator, 4*KiB, streams[i%count])
			}
		})
	}
}

func TestHitsBesideAllThatLocksEveryHeap(t *testing.T) {
	const workers, rounds, deepest = 3, 400, 6
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRigOf(t, device.GiB, policy, alloc.WithHistory(300))
		var all sync.WaitGroup
		var finished atomic.Int32
		for worker := range uint64(workers) {
			streams := []*alloc.Stream{nil, r.stream(), r.stream()}
			all.Go(func() {
				defer finished.Add(1)
				random := rand.New(rand.NewPCG(worker, 3))
				for i := range rounds {
					r.climb(r.DefaultPool(), streams[random.IntN(len(streams))], deepest)
					if i%40 == 0 {
						p, s := r.namedPool(fmt.Sprint(worker, "/", i)), r.stream()
						r.climb(p, s, deepest)
						assert.NoError(t, errors.Join(s.Close(), p.Close()))
						assert.EqualValues(t, deepest, p.Stats().Allocation.All.Peak)
					}
				}
			})
		}
		chores := []func(){
			r.ResetAccumulatedStats,
			func() { r.RecordHistory(0) },
			func() { r.RecordHistory(300) },
			func() { defer r.Subscribe(func(trace.Event) {})(); runtime.Gosched() },
			func() { assert.NoError(t, r.Configure("max_split_size_mb:64")) },
			func() { assert.NoError(t, r.Configure("")) },
			func() { assert.ErrorIs(t, errOf(r.Alloc(2*device.GiB, nil)), alloc.ErrOutOfMemory) },
			func() { assert.NoError(t, audit(r.Allocator)) },
			func() { assert.LessOrEqual(t, r.Stats().Allocation.All.Peak, int64(workers*deepest)) },
			func() { assertBlocksTakeTurns(t, r.Snapshot().Traces[0].Events) },
		}
		for i := 0; finished.Load() < workers; i++ {
			chores[i%len(chores)]()
			runtime.Gosched()
		}
		all.Wait()
	})
}

// assertBlocksTakeTurns checks that each address is allocated, freed and completed, in that order.
func assertBlocksTakeTurns(t *testing.T, events []trace.Event) {
	next := map[device.Ptr]trace.Action{}
	for _, e := range events {
		if e.Action > trace.FreeCompleted {
			continue
		}
		if want, known := next[e.Addr]; known {
			assert.Equal(t, want, e.Action)
		}
		next[e.Addr] = e.Action%trace.FreeCompleted + 1
	}
}
