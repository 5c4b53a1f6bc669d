package alloc_test

import (
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/internal/friend"
)

// laggard is a device that finishes work only when the host waits for it.
type laggard struct {
	*rig
	mu    sync.Mutex
	queue []func() // oldest first
	polls int      // within the current call
}

func newLaggard(t *testing.T, options ...alloc.Option) *laggard {
	const waiting = 150 // more polls than a call makes unless it waits
	l := &laggard{rig: newRig(t, append(options, alloc.WithPatience(time.Minute))...)}
	t.Cleanup(func() { l.finishAllBut(0) })
	l.dev.Intercept(func(c sim.Call) error {
		l.mu.Lock()
		defer l.mu.Unlock()
		if c.Op == sim.OpQuery && len(l.queue) > 0 {
			if l.polls++; l.polls > waiting {
				l.queue[0]()
				l.queue = l.queue[1:]
			}
		}
		return nil
	})
	return l
}

func (l *laggard) work(s *alloc.Stream) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.queue = append(l.queue, s.Raw().(*sim.Stream).Hold())
}

func (l *laggard) finishAllBut(n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for ; len(l.queue) > n; l.queue = l.queue[1:] {
		l.queue[0]()
	}
}

func (l *laggard) get(size device.Size) alloc.Block {
	l.mu.Lock()
	l.polls = 0
	l.mu.Unlock()
	b, err := l.Alloc(size, nil)
	require.NoError(l.t, err)
	return b
}

func (l *laggard) put(blocks ...alloc.Block) {
	for _, b := range blocks {
		require.NoError(l.t, l.Free(b))
	}
}

// reduce stands for a collective on b.
func (l *laggard) reduce(b alloc.Block, s *alloc.Stream) {
	l.work(s)
	mark := friend.Of(s).Mark()
	var hold *alloc.Hold
	hold = alloc.NewHold("collective", func() {
		if done, _ := mark.Done(); done {
			hold.Release()
		}
	})
	require.NoError(l.t, l.Hold(b, hold))
}

func TestLeanOnADeviceThatIsAStepBehind(t *testing.T) {
	const layers, weight, steps = 10, 96 * MiB, 100
	for seed := range uint64(4) {
		pages := seed%2 == 0
		l, random := newLaggard(t, alloc.WithPages(pages)), rand.New(rand.NewPCG(seed/2, 3))
		side := l.stream()
		for range 3 * layers {
			l.get(weight)
		}
		reduced := map[alloc.Segment]bool{}
		for range steps {
			hidden := device.Size(128+random.IntN(897)) * 24 * KiB
			var saved [][]alloc.Block
			for range layers {
				saved = append(saved, []alloc.Block{l.get(hidden), l.get(3 * hidden), l.get(hidden), l.get(4 * hidden), l.get(4 * hidden)})
				l.work(l.DefaultStream())
			}
			l.put(l.get(32*hidden), l.get(64*hidden))
			var gradients []alloc.Block
			for _, activations := range slices.Backward(saved) {
				scratch, g := l.get(4*hidden), l.get(weight)
				l.reduce(g, side)
				segments, err := l.SegmentsOf(g)
				require.NoError(t, err)
				gradients, reduced[segments[0]] = append(gradients, g), true
				l.put(append(activations, scratch)...)
			}
			l.put(gradients...)
			l.finishAllBut(2 * layers)
		}
		require.NoError(t, audit(l.Allocator))
		stats := l.Stats()
		efficiency := float64(stats.AllocatedBytes.All.Peak) / float64(stats.ReservedBytes.All.Peak)
		if pages {
			// The efficiency varies between runs, from 89 to 93%.
			assert.Greater(t, efficiency, 0.87)
		} else {
			assert.Greater(t, efficiency, 0.8)
			assert.Less(t, len(reduced), 70, "segments that collectives had to set up")
		}
	}
}

// runAhead allocates 20 blocks of 64 MiB in turn, and frees each while work on another stream still uses it.
func (l *laggard) runAhead(other *alloc.Stream) {
	for range 20 {
		b := l.get(64 * MiB)
		l.work(other)
		require.NoError(l.t, l.RecordStream(b, other))
		l.put(b)
	}
}

func TestPendingFreesDoNotPileUp(t *testing.T) {
	for policy, blocks := range map[alloc.Policy]device.Size{alloc.Lean: 2, alloc.Tight: 2, alloc.Torch: 20} {
		l := newLaggard(t, alloc.WithPolicy(policy))
		side := l.stream()
		l.runAhead(side)
		assert.Equal(t, blocks*64*MiB, l.Stats().ReservedBytes.All.Peak, "%v: the newest is never waited for", policy)
	}
}

// The earlier peak leaves room in the budget, which the frees of a stream that needs little must not fill.
func TestPendingFreesDoNotPileUpToAnotherStreamsPeak(t *testing.T) {
	for _, policy := range []alloc.Policy{alloc.Lean, alloc.Tight} {
		l := newLaggard(t, alloc.WithPolicy(policy))
		side := l.stream()
		l.put(l.allocOn(8*device.GiB, side))
		require.NoError(t, l.EmptyCache())
		l.ResetPeakStats()
		l.runAhead(side)
		assert.Equal(t, 2*64*MiB, l.Stats().ReservedBytes.All.Peak, policy)
	}
}
