package pages

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
)

const start device.Ptr = 1 << 40

// scene is a table on a stream of its own. Its addresses and sizes are in units.
type scene struct {
	*Table[struct{}]
	t        *testing.T
	timeline *fence.Timeline
	rules    Rules[struct{}]
	moves    int
}

func newScene(t *testing.T, pageUnits device.Size) *scene {
	dev, err := sim.Open(sim.Config{})
	require.NoError(t, err)
	s := &scene{t: t, timeline: fence.NewTimeline(dev.DefaultStream())}
	s.Table = NewTable(start, 64*Unit, func(_, _ *Mapping[struct{}]) { s.moves++ })
	s.rules = Rules[struct{}]{PageSize: pageUnits * Unit, LastPage: pageUnits * Unit, Tables: []*Table[struct{}]{s.Table}}
	return s
}

func at(unit device.Size) device.Ptr { return start.Add(unit * Unit) }

func unitOf(p device.Ptr) device.Size { return device.Size(p-start) / Unit }

// place puts pages under a block, and returns the steps that this took.
func (s *scene) place(from, to device.Size) (steps []string) {
	claim := s.NewClaim(at(from), at(to))
	for {
		switch step := claim.Next(s.rules); step.Action {
		case Done:
			return steps
		case Await:
			steps = append(steps, fmt.Sprintf("await %d", unitOf(step.Mapping.Addr())))
			require.NoError(s.t, step.Since.Query())
		case Unmap:
			steps = append(steps, fmt.Sprintf("unmap %d", unitOf(step.Mapping.Addr())))
			step.Mapping.Leave()
			step.Mapping.Remove()
		case AwaitTransit:
			return append(steps, fmt.Sprintf("settle %d", unitOf(step.Mapping.Addr())))
		case Alias, Create:
			text := fmt.Sprintf("create %d+%d", unitOf(step.Addr), step.Size/Unit)
			if step.Action == Alias {
				text = fmt.Sprintf("alias %d at %d", unitOf(step.Mapping.Addr()), unitOf(step.Addr))
			}
			steps = append(steps, text)
			m := s.Begin(step)
			step.ReleaseSource()
			m.Arrive()
		}
	}
}

func (s *scene) free(from, to device.Size) { s.Release(at(from), at(to), s.timeline.Now()) }

func (s *scene) hit(from, to device.Size) bool { return s.Use(at(from), at(to)) }

func TestPagesUnderAHoleServeTheTopAndComeBackOnAHit(t *testing.T) {
	s := newScene(t, 4)
	assert.Equal(t, []string{"create 0+4", "create 4+4"}, s.place(0, 8))
	assert.Equal(t, []string{"create 8+4"}, s.place(8, 9))
	s.free(0, 8)
	assert.Equal(t, []string{"alias 4 at 12", "alias 0 at 16", "create 20+4"}, s.place(9, 21))
	assert.False(t, s.hit(0, 8), "the pages are in use at the top")

	s.free(9, 21)
	assert.True(t, s.hit(0, 8))
	assert.False(t, s.hit(9, 21))
	s.free(0, 8)
	assert.True(t, s.hit(9, 21))
	assert.Equal(t, 6, s.moves)
}

func TestABlockNeverHasOnePageTwice(t *testing.T) {
	s := newScene(t, 4)
	s.place(0, 4)
	s.free(0, 4)
	assert.Equal(t, []string{"alias 0 at 4"}, s.place(4, 8))
	s.free(4, 8)
	assert.False(t, s.hit(0, 8))
	assert.True(t, s.At(at(0)).Idle(), "a hit that fails counts nothing")
	assert.Equal(t, []string{"unmap 4", "create 4+4"}, s.place(0, 8))
}

func TestTheSizesOfNewPages(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*Rules[struct{}])
		want   []string
	}{
		"a page fills its slot":          {func(*Rules[struct{}]) {}, []string{"create 0+8", "create 8+8"}},
		"the last page can be smaller":   {func(r *Rules[struct{}]) { r.LastPage = 2 * Unit }, []string{"create 0+8", "create 8+4"}},
		"exact pages keep to the block":  {func(r *Rules[struct{}]) { r.Exact = true }, []string{"create 3+1", "create 4+4", "create 8+2", "create 10+1"}},
		"no page reaches past the range": {func(r *Rules[struct{}]) { r.PageSize, r.LastPage = 256*Unit, 256*Unit }, []string{"create 0+64"}},
	} {
		s := newScene(t, 8)
		c.change(&s.rules)
		assert.Equal(t, c.want, s.place(3, 11), name)
	}
}

func TestAPageIsSmallerBesideOneThatStays(t *testing.T) {
	s := newScene(t, 2)
	s.place(0, 2)
	s.rules.PageSize, s.rules.LastPage = 8*Unit, 8*Unit
	assert.Equal(t, []string{"create 2+2", "create 4+4", "create 8+8"}, s.place(2, 9))
}

func TestWhichIdlePagesAreMappedAgain(t *testing.T) {
	for name, c := range map[string]struct {
		pageSize, unused, to device.Size
		want                 string
	}{
		"one of the right size is":               {2, 0, 18, "alias 0 at 16"},
		"one of half the size is":                {4, 0, 20, "alias 0 at 16"},
		"a smaller one is not, inside the block": {8, 0, 24, "create 16+8"},
		"but is at its end":                      {8, 0, 17, "alias 0 at 16"},
		"a larger one is not":                    {1, 0, 18, "create 16+1"},
		"none is while new ones cost nothing":    {2, 2, 18, "create 16+2"},
	} {
		s := newScene(t, 2)
		s.place(0, 2)
		s.free(0, 2)
		s.rules.PageSize, s.rules.LastPage, s.rules.Growth = c.pageSize*Unit, c.pageSize*Unit, c.unused*Unit
		assert.Equal(t, c.want, s.place(16, c.to)[0], name)
	}
}

func TestAPagePassesToAnotherStreamOnlyOnceItsOwnHasFinished(t *testing.T) {
	first, second := newScene(t, 4), newScene(t, 4)
	first.rules.Tables = append(first.rules.Tables, second.Table)
	second.rules.Tables = first.rules.Tables
	first.place(0, 4)
	first.free(0, 4)
	assert.Equal(t, []string{"await 0", "alias 0 at 8"}, second.place(8, 12))
	second.free(8, 12)

	assert.False(t, first.hit(0, 4))
	assert.Equal(t, []string{"await 8"}, first.place(0, 4), "the page is still mapped there")
	first.free(0, 4)
	second.rules.Busy = map[*fence.Timeline]bool{first.timeline: true}
	assert.Equal(t, []string{"unmap 8", "create 8+4"}, second.place(8, 12))
}

func TestWithheldPagesAreNotMappedAgain(t *testing.T) {
	s := newScene(t, 4)
	s.place(0, 4)
	s.free(0, 4)
	s.Withheld = true
	assert.Equal(t, []string{"create 4+4"}, s.place(4, 8))
}

func TestAMappingInTransitIsWaitedFor(t *testing.T) {
	s := newScene(t, 4)
	m := s.Begin(s.NewClaim(at(0), at(1)).Next(s.rules))
	assert.False(t, s.hit(1, 2))
	assert.Equal(t, []string{"settle 0"}, s.place(1, 2))
	m.Arrive()
	assert.Empty(t, s.place(1, 2))
}

func TestGapsAndCosts(t *testing.T) {
	s := newScene(t, 4)
	s.place(2, 3)
	s.place(40, 48)
	s.free(40, 48)
	gap, size := s.LargestGap(at(0), at(64))
	assert.Equal(t, []device.Size{4, 36}, []device.Size{unitOf(gap), size / Unit})
	gap, size = s.LargestGap(at(42), at(64))
	assert.Equal(t, []device.Size{48, 16}, []device.Size{unitOf(gap), size / Unit})
	assert.Equal(t, 3*Unit, s.NotInUse(at(3), at(6)+1))
	assert.Equal(t, 8*Unit, s.NotInUse(at(40), at(48)))
}
