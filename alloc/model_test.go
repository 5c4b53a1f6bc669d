package alloc_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/snapshot"
)

func randomSize(random *rand.Rand) device.Size {
	return 1 + device.Size(random.Int64N(int64(1)<<(8+random.IntN(19))))
}

// modelBlock is a block, and the unfinished work that touches it.
type modelBlock struct {
	alloc.Block
	work []*modelWork
}

type modelWork struct {
	stream  *alloc.Stream
	release func()
	done    bool
}

// model drives an allocator with random calls, and knows which memory is whose.
type model struct {
	*rig
	random  *rand.Rand
	streams []*alloc.Stream
	live    []*modelBlock
	freed   []*modelBlock // whose work has not finished
	running []*modelWork  // oldest first
	peaks   [27]int64
}

func overlap(b alloc.Block, p device.Ptr, n device.Size) bool {
	return b.Ptr() < p.Add(n) && p < b.Ptr().Add(b.Size())
}

func (m *model) pickStream() *alloc.Stream { return m.streams[m.random.IntN(len(m.streams))] }

func (m *model) allocate() {
	s := m.pickStream()
	b, err := m.Alloc(randomSize(m.random), s)
	if err != nil {
		require.ErrorIs(m.t, err, alloc.ErrOutOfMemory)
		return
	}
	require.True(m.t, m.dev.Mapped(b.Ptr(), b.Size()), "%v is not inside one segment", b)
	for _, other := range m.live {
		if overlap(other.Block, b.Ptr(), b.Size()) {
			m.t.Fatalf("%v overlaps the live %v", b, other.Block)
		}
	}
	for _, other := range m.freed {
		for _, w := range other.work {
			if !w.done && w.stream != s && overlap(other.Block, b.Ptr(), b.Size()) {
				m.t.Fatalf("%v reuses %v while stream %d works on it", b, other.Block, w.stream.ID())
			}
		}
	}
	m.live = append(m.live, &modelBlock{Block: b})
}

func (m *model) checkUnmap(c sim.Call) error {
	if c.Op != sim.OpUnmap {
		return nil
	}
	segments := m.Snapshot().Segments
	seg := segments[slices.IndexFunc(segments, func(s snapshot.Segment) bool { return s.Addr == c.Ptr })]
	for _, b := range slices.Concat(m.live, m.freed) {
		if overlap(b.Block, seg.Addr, seg.Size) {
			m.t.Errorf("%v is unmapped while in use", b.Block)
		}
	}
	return nil
}

func (m *model) finishOldest() {
	w := m.running[0]
	w.release()
	w.done, m.running = true, m.running[1:]
	m.freed = slices.DeleteFunc(m.freed, (*modelBlock).quiet)
}

func (b *modelBlock) quiet() bool {
	return !slices.ContainsFunc(b.work, func(w *modelWork) bool { return !w.done })
}

func (m *model) step() {
	switch n := m.random.IntN(100); {
	case n < 40 || len(m.live) == 0:
		m.allocate()
	case n < 76:
		i := m.random.IntN(len(m.live))
		b := m.live[i]
		require.NoError(m.t, m.Free(b.Block))
		require.ErrorIs(m.t, m.Free(b.Block), alloc.ErrFreed)
		if m.live = slices.Delete(m.live, i, i+1); !b.quiet() {
			m.freed = append(m.freed, b)
		}
	case n < 87:
		b, s := m.live[m.random.IntN(len(m.live))], m.pickStream()
		require.NoError(m.t, m.RecordStream(b.Block, s))
		w := &modelWork{stream: s, release: m.hold(s)}
		b.work, m.running = append(b.work, w), append(m.running, w)
	case n < 98:
		for range min(1+m.random.IntN(2), len(m.running)) {
			m.finishOldest()
		}
	case n < 99:
		if err := m.EmptyCache(); err != nil {
			require.ErrorIs(m.t, err, alloc.ErrBusy)
			require.NotEmpty(m.t, m.running)
		}
	default:
		for len(m.running) > 0 {
			m.finishOldest()
		}
		i := 1 + m.random.IntN(len(m.streams)-1)
		require.NoError(m.t, m.streams[i].Close())
		m.streams[i] = m.stream()
	}
}

func (m *model) check(limit device.Size) {
	require.False(m.t, m.t.Failed())
	require.NoError(m.t, audit(m.Allocator))
	stats := m.Stats()
	require.EqualValues(m.t, len(m.live), stats.Allocation.All.Current)
	require.Equal(m.t, m.dev.Usage().Bytes, stats.ReservedBytes.All.Current)
	require.LessOrEqual(m.t, stats.ReservedBytes.All.Peak, cmp.Or(limit, m.dev.Info().Capacity))
	for i, g := range gauges(&stats) {
		m.peaks[i] = max(m.peaks[i], g.Current)
		// Fragments can peak inside a call, between two frees that it completes.
		fragments := i/3 == 2 || i/3 == 7
		if g.Allocated-g.Freed != g.Current || g.Peak < m.peaks[i] || g.Peak > m.peaks[i] && !fragments {
			m.t.Fatalf("gauge %d is %+v, and its highest value was %d", i, g, m.peaks[i])
		}
	}
}

func TestAgainstAModel(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		for seed := range uint64(6) {
			t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
				limit := device.Size(seed%2) * 160 * MiB
				r := newRig(t, policy, alloc.WithLimit(limit), alloc.WithPatience(0), alloc.WithTimeout(time.Millisecond))
				m := &model{rig: r, random: rand.New(rand.NewPCG(seed, 1)), streams: []*alloc.Stream{r.DefaultStream(), r.stream(), r.stream()}}
				r.dev.Intercept(m.checkUnmap)
				for range 1000 {
					m.step()
					m.check(limit)
				}
			})
		}
	})
}

// The host's addresses mostly fall as segments are made, and the simulator's rise.
func TestPlacementDoesNotDependOnAddresses(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		dev, err := host.Open(host.Config{})
		require.NoError(t, err)
		defer func() { require.NoError(t, dev.Close()) }()
		onHost, err := alloc.New(dev, policy)
		require.NoError(t, err)
		places := func(r *rig) (all []string) {
			random := rand.New(rand.NewPCG(7, 7))
			streams := []*alloc.Stream{nil, r.stream()}
			live := make([]alloc.Block, 50)
			for range 2000 {
				i := random.IntN(len(live))
				require.NoError(t, r.Free(live[i]))
				live[i], err = r.Alloc(randomSize(random).RoundUp(256*KiB), streams[random.IntN(2)])
				require.NoError(t, err)
				all = append(all, r.place(live[i]))
			}
			return all
		}
		require.Equal(t, places(newRig(t, policy)), places(&rig{Allocator: onHost, t: t}))
	})
}
