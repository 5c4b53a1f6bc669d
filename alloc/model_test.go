package alloc_test

import (
	"cmp"
	"errors"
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
	"github.com/segalloc/segalloc/trace"
)

func randomSize(random *rand.Rand) device.Size {
	return 1 + device.Size(random.Int64N(int64(1)<<(8+random.IntN(19))))
}

// modelBlock is a block, and the unfinished work that touches it.
type modelBlock struct {
	alloc.Block
	stream *alloc.Stream
	memory []extent
	work   []*modelWork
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

	mapped                                  map[device.Ptr]extent // by the address of the segment
	lastMapped                              int
	allocations, aliases, spanning, retaken int // how many there have been
}

func overlap(b alloc.Block, p device.Ptr, n device.Size) bool {
	return b.Ptr() < p.Add(n) && p < b.Ptr().Add(b.Size())
}

func (m *model) pickStream() *alloc.Stream { return m.streams[m.random.IntN(len(m.streams))] }

// extent is some bytes of a physical allocation.
type extent struct {
	allocation   int
	offset, size device.Size
}

func (x extent) overlaps(y extent) bool {
	return x.allocation == y.allocation && x.offset < y.offset+y.size && y.offset < x.offset+x.size
}

// sharesMemory reports whether two blocks have a byte in common, at whatever addresses.
func (b *modelBlock) sharesMemory(other *modelBlock) bool {
	return slices.ContainsFunc(b.memory, func(x extent) bool { return slices.ContainsFunc(other.memory, x.overlaps) })
}

func (m *model) allocate() {
	s := m.pickStream()
	b, err := m.Alloc(randomSize(m.random), s)
	if err != nil {
		require.ErrorIs(m.t, err, alloc.ErrOutOfMemory)
		return
	}
	m.admit(&modelBlock{Block: b, stream: s})
}

// resize takes a block that has no unfinished work, since a move would wait for that.
func (m *model) resize(i int) {
	old := m.live[i]
	b, err := m.Resize(old.Block, randomSize(m.random))
	for i, g := range gauges(new(m.Stats())) { // The old block and the new may both have counted.
		m.peaks[i] = g.Peak
	}
	if err != nil {
		require.True(m.t, errors.Is(err, alloc.ErrOutOfMemory) || errors.Is(err, alloc.ErrBusy), err)
		return
	}
	require.ErrorIs(m.t, m.Free(old.Block), alloc.ErrFreed)
	m.live = slices.Delete(m.live, i, i+1)
	m.admit(&modelBlock{Block: b, stream: old.stream})
}

// retake frees a block that has no unfinished work, and takes a part of it again by address.
func (m *model) retake(i int) {
	old := m.live[i]
	_, whole := m.SegmentOf(old.Block)
	require.NoError(m.t, m.Free(old.Block))
	m.live = slices.Delete(m.live, i, i+1)
	skipped := device.Size(m.random.Int64N(int64(old.Size()))) / 4 &^ 511
	b, err := m.DefaultPool().AllocAt(old.Ptr().Add(skipped), old.Size()-skipped, old.stream)
	if err != nil { // The block was in pages, has become a small one, or waits for later work on a stream that was recorded for it.
		require.True(m.t, errors.Is(err, alloc.ErrInvalid) || errors.Is(err, alloc.ErrBusy), err)
		return
	}
	require.NoError(m.t, whole)
	require.Equal(m.t, old.Ptr().Add(skipped), b.Ptr())
	m.admit(&modelBlock{Block: b, stream: old.stream})
	m.retaken++
}

// admit checks that nothing else needs the memory of a new block.
func (m *model) admit(b *modelBlock) {
	require.True(m.t, m.dev.Mapped(b.Ptr(), b.Size()), "%v is not mapped", b)
	segments, err := m.SegmentsOf(b.Block)
	require.NoError(m.t, err)
	for _, seg := range segments {
		from, to := max(seg.Addr, b.Ptr()), min(seg.Addr.Add(seg.Size), b.Ptr().Add(b.Size()))
		b.memory = append(b.memory, extent{m.mapped[seg.Addr].allocation, device.Size(from - seg.Addr), device.Size(to - from)})
	}
	for _, other := range m.live {
		require.False(m.t, b.sharesMemory(other), "%v overlaps the live %v", b, other)
	}
	for _, other := range m.freed {
		for _, w := range other.work {
			if !w.done && w.stream != b.stream && b.sharesMemory(other) {
				m.t.Fatalf("%v reuses %v while stream %d works on it", b, other, w.stream.ID())
			}
		}
	}
	m.live = append(m.live, b)
	m.spanning += min(len(segments)-1, 1)
}

// onSegment gives a new segment the physical allocation that the driver's last call has mapped.
func (m *model) onSegment(e trace.Event) {
	m.mapped[e.Addr] = extent{allocation: m.lastMapped, size: e.Size}
}

func (m *model) onCall(c sim.Call) error {
	switch c.Op {
	case sim.OpMap:
		m.allocations++
		m.lastMapped = m.allocations
	case sim.OpAlias:
		m.aliases++
		m.lastMapped = m.mapped[c.Source].allocation
	case sim.OpUnmap:
		for _, b := range slices.Concat(m.live, m.freed) {
			if overlap(b.Block, c.Ptr, m.mapped[c.Ptr].size) {
				m.t.Errorf("%v is unmapped while in use", b.Block)
			}
		}
	default:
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
	case n < 45:
		if i := m.random.IntN(len(m.live)); m.live[i].quiet() && m.live[i].stream != nil {
			m.resize(i)
		}
	case n < 49:
		if i := m.random.IntN(len(m.live)); m.live[i].quiet() && m.live[i].stream != nil {
			m.retake(i)
		}
	case n < 79:
		i := m.random.IntN(len(m.live))
		b := m.live[i]
		require.NoError(m.t, m.Free(b.Block))
		require.ErrorIs(m.t, m.Free(b.Block), alloc.ErrFreed)
		if m.live = slices.Delete(m.live, i, i+1); !b.quiet() {
			m.freed = append(m.freed, b)
		}
	case n < 89:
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
		for _, b := range m.live {
			if b.stream == m.streams[i] {
				b.stream = nil // Another stream may take its segment over, and the model cannot tell which.
			}
		}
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
		// Fragments can peak inside a call, between two frees that it completes. So can segments, while a miss remaps pages.
		insideACall := i/3 == 2 || i/3 == 7 || m.aliases > 0 && (i/3 == 3 || i/3 == 8)
		if g.Allocated-g.Freed != g.Current || g.Peak < m.peaks[i] || g.Peak > m.peaks[i] && !insideACall {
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
				m.mapped = map[device.Ptr]extent{}
				r.Subscribe(m.onSegment, trace.SegmentAlloc)
				r.dev.Intercept(m.onCall)
				for range 1000 {
					m.step()
					m.check(limit)
				}
				require.Positive(t, m.retaken)
				paged := r.Policy() != alloc.Torch
				require.Equal(t, paged, m.aliases > 0 && m.spanning > 0, "%d aliases, %d blocks that span", m.aliases, m.spanning)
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
