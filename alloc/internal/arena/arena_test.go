package arena

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
)

const MiB = device.MiB

type (
	testArena   = Arena[struct{}, struct{}]
	testBlock   = Block[struct{}, struct{}]
	testSegment = Segment[struct{}, struct{}]
)

// span is a range of addresses. The zero span stands for no block.
type span struct {
	addr device.Ptr
	size device.Size
}

func spanOf(b *testBlock) span {
	if b == nil {
		return span{}
	}
	return span{b.Addr(), b.Size()}
}

// modelSegment knows only which ranges of a segment are in use. The free blocks are the gaps between those.
type modelSegment struct {
	span
	segment  testSegment
	id       uint64
	pool     sizes.Pool
	withheld bool
	waste    device.Size
	used     []usedBlock // They are in the order of their addresses.
}

type usedBlock struct {
	span
	block     *testBlock
	longLived bool
}

func (s *modelSegment) gaps() (gaps []span) {
	at := s.addr
	addUpTo := func(end device.Ptr) {
		if end > at {
			gaps = append(gaps, span{at, device.Size(end - at)})
		}
	}
	for _, u := range s.used {
		addUpTo(u.addr)
		at = u.addr.Add(u.size)
	}
	addUpTo(s.addr.Add(s.size))
	return gaps
}

func (s *modelSegment) longLived() bool {
	return slices.ContainsFunc(s.used, func(u usedBlock) bool { return u.longLived })
}

// fragmentsSince returns how the segment's fragments differ from an earlier count.
func (s *modelSegment) fragmentsSince(before Fragments) Fragments {
	change := Fragments{-before.Blocks, -before.Bytes}
	if len(s.used) == 0 {
		return change
	}
	for _, gap := range s.gaps() {
		change.Blocks++
		change.Bytes += gap.size
	}
	return change
}

// model is an arena, and its segments in the order in which it got them.
type model struct {
	arena    testArena
	segments []*modelSegment
}

// fits returns every gap that could serve a request, in the order of first fit.
func (m *model) fits(pool sizes.Pool, size device.Size) (fits []fit) {
	for _, s := range m.segments {
		for _, gap := range s.gaps() {
			if s.pool == pool && !s.withheld && gap.size >= size {
				fits = append(fits, fit{gap, s})
			}
		}
	}
	return fits
}

type fit struct {
	span
	in *modelSegment
}

func firstOf(fits []fit) fit {
	if len(fits) == 0 {
		return fit{}
	}
	return fits[0]
}

// search asks the arena and the model for a block.
func (m *model) search(t *testing.T, random *rand.Rand, size device.Size) (*testBlock, fit) {
	pool := sizes.PoolOf(size)
	fits := m.fits(pool, size)
	if m.arena.UseFirstFit && pool == sizes.Large && random.IntN(3) > 0 {
		alone := MiB * device.Size(random.IntN(64))
		shared := alone + MiB*device.Size(random.IntN(64))
		fits = slices.DeleteFunc(fits, func(f fit) bool { return f.in.size > shared || f.in.size > alone && !f.in.longLived() })
		b := m.arena.FirstFit(size, alone, shared)
		require.Equal(t, firstOf(fits).span, spanOf(b), "first fit")
		return b, firstOf(fits)
	}
	slices.SortStableFunc(fits, func(x, y fit) int { return cmp.Or(cmp.Compare(x.size, y.size), cmp.Compare(y.in.id, x.in.id)) })
	b := m.arena.Smallest(pool, size)
	require.Equal(t, firstOf(fits).span, spanOf(b), "best fit")
	return b, firstOf(fits)
}

// allocate takes a block if one fits, and otherwise adds a segment with the given ID.
func (m *model) allocate(t *testing.T, random *rand.Rand, id uint64) {
	size := 256 * device.KiB * device.Size(1+random.IntN(1+random.IntN(40)))
	b, found := m.search(t, random, size)
	if b == nil {
		s := &modelSegment{id: id, pool: sizes.PoolOf(size)}
		s.addr = device.Ptr(random.Uint64N(1<<10)<<44 | id<<28) // The addresses are in no order.
		s.size = size * device.Size(1+random.IntN(8))
		m.arena.Add(&s.segment, id, s.addr, s.size, s.pool)
		m.segments = append(m.segments, s)
		return
	}
	s := found.in
	used := usedBlock{span: found.span, block: b, longLived: random.IntN(3) == 0}
	leastRest := []device.Size{sizes.Alignment, MiB}[random.IntN(2)]
	if found.size-size >= leastRest {
		used.size = size
	}
	if used.longLived && !s.longLived() {
		s.waste = max(s.size-2*size, 0)
	}
	before := s.fragmentsSince(Fragments{})
	s.used = append(s.used, used)
	slices.SortFunc(s.used, func(x, y usedBlock) int { return cmp.Compare(x.addr, y.addr) })
	require.Equal(t, s.fragmentsSince(before), m.arena.Take(b, size, leastRest))
	require.Equal(t, used.span, spanOf(b))
	if used.longLived {
		m.arena.MarkLongLived(b, 2*size)
	}
}

func (m *model) free(t *testing.T, s *modelSegment, i int) {
	b := s.used[i].block
	before := s.fragmentsSince(Fragments{})
	s.used = slices.Delete(s.used, i, i+1)
	require.Equal(t, s.fragmentsSince(before), m.arena.Coalesce(b))
}

func (m *model) drop(s *modelSegment) {
	m.segments = slices.DeleteFunc(m.segments, func(other *modelSegment) bool { return other == s })
}

func (m *model) check(t *testing.T) {
	var segments []*testSegment
	var waste device.Size
	for _, s := range m.segments {
		segments = append(segments, &s.segment)
		if s.longLived() {
			waste += s.waste
		}
		var free []span
		for b := range s.segment.Blocks() {
			if b.Free() {
				free = append(free, spanOf(b))
			}
		}
		require.Equal(t, s.gaps(), free)
		require.Equal(t, len(s.used), s.segment.InUse())
		require.Equal(t, s.withheld, s.segment.Withheld())
	}
	require.Equal(t, waste, m.arena.Waste())
	require.NoError(t, m.arena.Validate(segments))
}

// One arena uses best fit and the other first fit, and segments move between them. They fill and drain by turns.
func TestArenasAgreeWithAModelOfRangesInUse(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var models [2]model
	models[1].arena.UseFirstFit = true
	for step := range uint64(12_000) {
		which := random.IntN(2)
		m, other := &models[which], &models[1-which]
		filling := step/2000%2 == 0
		if len(m.segments) == 0 || filling == (random.IntN(4) > 0) {
			m.allocate(t, random, step)
			continue
		}
		switch s := m.segments[random.IntN(len(m.segments))]; {
		case random.IntN(50) == 0:
			m.arena.Withhold(&s.segment)
			s.withheld = true
		case random.IntN(10) == 0:
			m.arena.MoveTo(&other.arena, &s.segment)
			m.drop(s)
			other.segments = append(other.segments, s)
		case len(s.used) > 0:
			m.free(t, s, random.IntN(len(s.used)))
		default:
			m.arena.Remove(&s.segment)
			m.drop(s)
		}
		if step%50 == 0 {
			m.check(t)
		}
	}
}

func TestSplittingAndJoiningMakeNoGarbage(t *testing.T) {
	for _, firstFit := range []bool{false, true} {
		a := testArena{UseFirstFit: firstFit}
		a.Add(new(testSegment), 1, 1<<30, 64*MiB, sizes.Large)
		assert.Zero(t, testing.AllocsPerRun(100, func() {
			for range 1000 {
				b := a.Smallest(sizes.Large, 2*MiB)
				a.Take(b, 2*MiB, sizes.Alignment)
				a.Coalesce(b)
			}
		}))
	}
}
