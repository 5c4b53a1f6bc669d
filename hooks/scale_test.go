package hooks_test

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/hooks"
)

const (
	manySegments = 10_000
	ownSegment   = 10 * MiB // a size that has a segment to itself
)

// The grace and the patience are longer than the test may run, so any wait for the target fails it.
func TestABlockedSeedStopsNoAllocation(t *testing.T) {
	const manySegments = 600
	for name, seed := range map[string]func(*world) *fake{
		"Attach": func(w *world) *fake { return w.attach("a") },
		"AddPool": func(w *world) *fake {
			f := w.attachVia(w.hooks.WithPools(), "a")
			assert.NoError(w.t, f.AddPool(patient(w.t), w.alloc.DefaultPool()))
			return f
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, alloc.WithPatience(time.Hour), alloc.WithPolicy(alloc.Tight))
			w.hooks.SetGrace(time.Hour)
			blocks := make([]alloc.Block, manySegments)
			for i := range blocks {
				blocks[i] = w.block(ownSegment)
			}
			const middle = manySegments / 2
			reached, resume := w.stallAt(fmt.Sprint("a register ", middle))
			seeded := make(chan *fake)
			go func() { seeded <- seed(w) }()
			<-reached

			w.free(blocks[0])
			w.block(ownSegment) // a hit, in a segment that is registered
			w.block(ownSegment) // a miss
			w.free(blocks[manySegments-10:]...)
			require.NoError(t, w.alloc.EmptyCache())
			w.free(blocks[1:200]...)
			w.free(blocks[middle+1])
			w.block(4 * device.GiB) // a reclaim, which gets only the segment that is not registered
			stats := w.alloc.Stats()
			assert.EqualValues(t, manySegments+2, stats.DeviceAllocs)
			assert.EqualValues(t, 11, stats.DeviceFrees)
			assert.EqualValues(t, middle-1, w.hooks.Stats().Registrations)

			resume()
			f := <-seeded
			require.NoError(t, f.Sync(patient(t)))
			assert.Equal(t, hooks.Stats{Registrations: manySegments + 2 - 11}, w.hooks.Stats()) // the fake refuses one twice
			for _, seg := range w.alloc.Snapshot().Segments {
				require.Len(t, seg.Registered, 1, "segment %d", seg.ID)
			}
		})
	}
}

func TestAllocationsWaitAgainAfterASeed(t *testing.T) {
	w := newWorld(t)
	w.block(20 * MiB)
	f := w.attachVia(w.hooks.WithPools(), "a")
	require.NoError(t, f.AddPool(t.Context(), w.alloc.DefaultPool()))
	w.block(20 * MiB)
	assert.Equal(t, []string{"map", "a register 1", "map", "a register 2"}, w.script())
}

// registrar is a target that does nothing, perhaps slowly.
type registrar struct{ delay time.Duration }

func (r registrar) Register(alloc.Segment) (hooks.Handle, error) {
	time.Sleep(r.delay)
	return 0, nil
}

func (registrar) Deregister(hooks.Handle) error { return nil }

// crowded is an allocator with many segments, without the checks of a world.
type crowded struct {
	*hooks.Hooks
	b      *testing.B
	blocks []alloc.Block
}

func newCrowded(b *testing.B) *crowded {
	dev, err := sim.Open(sim.Config{Capacity: 4096 * device.GiB})
	require.NoError(b, err)
	a, err := alloc.New(dev, alloc.WithPolicy(alloc.Torch))
	require.NoError(b, err)
	c := &crowded{Hooks: hooks.New(a), b: b, blocks: make([]alloc.Block, manySegments)}
	for i := range c.blocks {
		c.blocks[i], err = a.Alloc(ownSegment, nil)
		require.NoError(b, err)
	}
	return c
}

func (c *crowded) attach(count int) (last *hooks.Attachment) {
	for range count {
		var err error
		last, err = c.Attach("target", registrar{})
		require.NoError(c.b, err)
		require.NoError(c.b, last.Sync(c.b.Context()))
	}
	return last
}

// bystander makes a hit and a miss every so often while work runs, and returns the longest of each.
func (c *crowded) bystander(work func()) (hit, miss time.Duration) {
	a := c.Allocator()
	s, err := a.NewStream()
	require.NoError(c.b, err)
	timed := func(size device.Size, worst *time.Duration) alloc.Block {
		start := time.Now()
		block, err := a.Alloc(size, s)
		*worst = max(*worst, time.Since(start))
		assert.NoError(c.b, err)
		return block
	}
	timed(device.KiB, new(time.Duration)) // keeps a segment for the hits
	var done atomic.Bool
	var wg sync.WaitGroup
	wg.Go(func() {
		for ; !done.Load(); time.Sleep(100 * time.Microsecond) {
			assert.NoError(c.b, a.Free(timed(device.KiB, &hit)))
			timed(ownSegment, &miss)
		}
	})
	work()
	done.Store(true)
	wg.Wait()
	return hit, miss
}

// BenchmarkBystander shows what work on 10,000 segments does to another goroutine's allocations.
func BenchmarkBystander(b *testing.B) {
	for _, attached := range []int{1, 64} {
		for _, work := range []struct {
			name    string
			prepare func(*crowded) func()
		}{
			{"attach", func(c *crowded) func() {
				c.attach(attached - 1)
				return func() { c.attach(1) }
			}},
			{"attach-slowly", func(c *crowded) func() {
				c.attach(attached - 1)
				return func() {
					at, err := c.Attach("slow", registrar{time.Millisecond})
					require.NoError(c.b, err)
					require.NoError(c.b, at.Abort(c.b.Context()))
				}
			}},
			{"abort", func(c *crowded) func() {
				at := c.attach(attached)
				return func() { require.NoError(c.b, at.Abort(c.b.Context())) }
			}},
			{"empty", func(c *crowded) func() {
				c.attach(attached)
				for _, block := range c.blocks {
					require.NoError(c.b, c.Allocator().Free(block))
				}
				return func() { require.NoError(c.b, c.Allocator().EmptyCache()) }
			}},
		} {
			b.Run(fmt.Sprintf("during=%s/targets=%d", work.name, attached), func(b *testing.B) {
				var spent, hits, misses time.Duration
				for b.Loop() {
					c := newCrowded(b)
					run := work.prepare(c)
					start := time.Now()
					hit, miss := c.bystander(run)
					spent, hits, misses = spent+time.Since(start), hits+hit, misses+miss
					require.NoError(b, c.Close(b.Context()))
					require.NoError(b, c.Allocator().Close())
				}
				b.ReportMetric(float64(spent)/float64(b.N), "ns/op")
				b.ReportMetric(float64(hits)/float64(b.N), "worst-hit-ns")
				b.ReportMetric(float64(misses)/float64(b.N), "worst-miss-ns")
			})
		}
	}
}
