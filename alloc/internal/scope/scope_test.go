package scope

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func neverFreed(int) bool { return false }

// The model is one list of blocks and owners, oldest first. Each scope's path is a prefix of the paths of those inside it.
func TestScopesAgreeWithAListOfOwners(t *testing.T) {
	type owned struct {
		block int
		path  string
	}
	random := rand.New(rand.NewPCG(1, 2))
	paths := []string{"r", "ra", "rb", "raa", "rab", "raaa"}
	scopes := map[string]*Scope[int]{"r": New(neverFreed)}
	for _, path := range paths[1:] {
		scopes[path] = scopes[path[:len(path)-1]].NewInner()
	}
	var model []owned
	for step := range 10_000 {
		path := paths[random.IntN(len(paths))]
		s := scopes[path]
		within := func(o owned) bool { return strings.HasPrefix(o.path, path) }
		switch n := random.IntN(10); {
		case n < 6 || len(model) == 0:
			s.Add(step, true)
			model = append(model, owned{step, path})
		case n < 9:
			o := &model[random.IntN(len(model))]
			require.Equal(t, within(*o), s.PassUp(o.block), "step %d", step)
			if within(*o) {
				o.path = path[:len(path)-1]
			}
		default:
			var want []int
			for _, o := range model {
				if within(o) {
					want = append(want, o.block)
				}
			}
			model = slices.DeleteFunc(model, within)
			got := s.TakeAll()
			require.True(t, slices.Equal(want, got), "step %d: want %v, got %v", step, want, got)
			kept := min(random.IntN(3), len(want))
			s.Return(got, kept)
			for _, block := range want[:kept] {
				model = append(model, owned{block, path})
			}
		}
	}
}

func TestALongLivedScopeForgetsFreedAndRepeatedBlocks(t *testing.T) {
	const live = -1
	outer := New(func(block int) bool { return block != live })
	inner := outer.NewInner()
	outer.Add(live, true)
	for block := range 1000 {
		inner.Add(block, true)
		inner.Add(live, false)
	}
	blocks := inner.TakeAll()
	assert.Less(t, len(blocks), 20)
	assert.Contains(t, blocks, live)
	assert.Equal(t, []int{live}, outer.TakeAll())
}

func TestAScopeThatIsUsedAgainMakesNoGarbage(t *testing.T) {
	s := New(neverFreed)
	assert.Zero(t, testing.AllocsPerRun(100, func() {
		for block := range 100 {
			s.Add(block, true)
		}
		s.Return(s.TakeAll(), 0)
	}))
}
