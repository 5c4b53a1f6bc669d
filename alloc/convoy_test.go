package alloc

import (
	"context"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
)

// longHold is enough to make a sync.Mutex serve its waiters in order.
const longHold = 2 * time.Millisecond

func newOnSim(t *testing.T, options ...Option) *Allocator {
	dev, err := sim.Open(sim.Config{Capacity: 64 * device.GiB})
	require.NoError(t, err)
	a, err := New(dev, options...)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, a.Close()) })
	return a
}

// holdEveryLock stands for a miss that looks at thousands of heaps.
func holdEveryLock(a *Allocator, turns *atomic.Int64) {
	a.lockAll()
	defer a.unlockAll()
	turns.Add(1)
	time.Sleep(longHold)
}

// awaitQueued returns once so many goroutines that the test has started wait for a mutex.
func awaitQueued(t *testing.T, want int) {
	buffer := make([]byte, 4<<20)
	require.Eventually(t, func() bool {
		queued := 0
		for stack := range strings.SplitSeq(string(buffer[:runtime.Stack(buffer, true)]), "\n\n") {
			if strings.Contains(stack, "[sync.Mutex.Lock") && strings.Contains(stack, t.Name()) {
				queued++
			}
		}
		return queued == want
	}, time.Minute, time.Millisecond)
}

func TestABriefHoldDoesNotQueueBehindAllTheLongOnes(t *testing.T) {
	const long = 40
	a := newOnSim(t)
	var wg sync.WaitGroup
	var turns atomic.Int64
	a.mu.Lock()
	for range long {
		wg.Go(func() { holdEveryLock(a, &turns) })
	}
	awaitQueued(t, long)
	wg.Go(func() {
		a.DefaultPool().count(func(*Counters) { assert.Less(t, turns.Load(), int64(long/2)) })
	})
	awaitQueued(t, long+1)
	a.mu.Unlock()
	wg.Wait()
}

// miser claims every segment, and is never ready to give one back.
type miser struct{ leases []*Lease }

func (w *miser) Offer(l *Lease) {
	l.Claim()
	w.leases = append(w.leases, l)
}
func (*miser) Flush()                     {}
func (*miser) Recall(*Lease)              {}
func (*miser) Ready(context.Context) bool { return false }

func TestAWalkOverSegmentsDoesNotQueueForEach(t *testing.T) {
	const segments, size = 500, 12 * device.MiB
	a, w := newOnSim(t, WithPolicy(Torch), WithLimit(segments*size), WithTimeout(time.Nanosecond)), new(miser)
	_, err := a.Watch("miser", w, AllPools)
	require.NoError(t, err)
	blocks := make([]Block, segments)
	for i := range blocks {
		blocks[i], err = a.Alloc(size, nil)
		require.NoError(t, err)
	}
	for _, b := range blocks {
		require.NoError(t, a.Free(b))
	}

	var wg sync.WaitGroup
	var turns atomic.Int64
	ctx, stop := context.WithCancel(t.Context())
	for range 3 {
		wg.Go(func() {
			for ctx.Err() == nil {
				holdEveryLock(a, &turns)
			}
		})
	}
	require.Eventually(t, func() bool { return turns.Load() > 3 }, time.Minute, time.Millisecond)
	_, err = a.Alloc(2*size, nil)
	stop()
	wg.Wait()
	assert.ErrorContains(t, err, "miser")
	assert.Less(t, turns.Load(), int64(segments))
	for _, l := range w.leases {
		l.Release()
	}
	require.NoError(t, a.change(func() error { a.config.timeout = DefaultTimeout; return nil }))
}
