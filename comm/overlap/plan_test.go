package overlap_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm/overlap"
)

type list = []overlap.Collective

func on(g ...overlap.Group) overlap.Collective { return overlap.Collective{Groups: g} }

func ExampleNewPlan() {
	rows, columns := []overlap.Group{{0, 1}, {2, 3}}, []overlap.Group{{0, 2}, {1, 3}}
	plan, err := overlap.NewPlan(
		overlap.Collective{Groups: rows},
		overlap.Collective{Groups: []overlap.Group{{1, 2}}},
		overlap.Collective{Groups: columns},
	)
	if err != nil {
		panic(err)
	}
	fmt.Println(plan)
	// Output:
	// step 0: #0 [[0 1] [2 3]], #1 [[1 2]]
	// step 1: #2 [[0 2] [1 3]]
}

func TestSteps(t *testing.T) {
	type g = overlap.Group
	for name, c := range map[string]struct {
		list list
		want [][]int
	}{
		"nothing":           {},
		"the triangle":      {list{on(g{0, 1}), on(g{1, 2}), on(g{2, 0})}, [][]int{{0, 1}, {2}}},
		"the grid":          {list{on(g{0, 1}, g{2, 3}), on(g{0, 2}, g{1, 3})}, [][]int{{0}, {1}}},
		"one group twice":   {list{on(g{0, 1}), on(g{1, 0})}, [][]int{{0}, {1}}},
		"a lone rank twice": {list{on(g{0}), on(g{0, 1}), on(g{1}, g{0})}, [][]int{{0, 1}, {2}}},
		"a result is needed": {
			list{on(g{0, 1}), {Groups: groups{{2, 3}}, After: []int{0}}, {Groups: groups{{4, 5}}, After: []int{0}}},
			[][]int{{0}, {1, 2}},
		},
	} {
		p, err := overlap.NewPlan(c.list...)
		require.NoError(t, err, name)
		assert.Equal(t, c.want, p.Steps(), name)
		assert.Equal(t, len(c.list), p.Len(), name)
	}
}

func TestBadCollectives(t *testing.T) {
	good := groups{{0, 1}}
	for want, c := range map[string]overlap.Collective{
		"it has no groups":       {},
		"group 1 is empty":       {Groups: groups{{0}, {}}},
		"rank -1 is negative":    {Groups: groups{{0, -1}}},
		"rank 2 is listed twice": {Groups: groups{{2, 2}}},
		"rank 1 is listed twice": {Groups: groups{{0, 1}, {1, 2}}},
		"it comes after 1,":      {Groups: good, After: []int{0, 1}},
		"it comes after -1,":     {Groups: good, After: []int{-1}},
	} {
		p, err := overlap.NewPlan(on(good...), c)
		assert.Nil(t, p)
		assert.ErrorIs(t, err, alloc.ErrInvalid)
		assert.ErrorContains(t, err, "collective 1: "+want)
	}
}

func TestAPlanSharesNoMemory(t *testing.T) {
	given := groups{{3, 2}, {0}}
	p, err := overlap.NewPlan(on(given...))
	require.NoError(t, err)
	assert.Equal(t, groups{{3, 2}, {0}}, given)
	given[0][0], p.Groups(0)[0][0], p.Steps()[0][0] = 9, 9, 9
	assert.Equal(t, groups{{2, 3}, {0}}, p.Groups(0))
	assert.Equal(t, [][]int{{0}}, p.Steps())
	assert.Nil(t, p.Groups(-1))
	assert.Nil(t, p.Groups(1))
}

func TestTheZeroPlanIsEmpty(t *testing.T) {
	var p overlap.Plan
	assert.Zero(t, p.Len())
	assert.Empty(t, p.Steps())
	assert.Empty(t, p.Groups(0))
	assert.Equal(t, "no steps", p.String())
}

func randomList(r *rand.Rand) (l list) {
	ranks := 2 + r.IntN(7)
	for i := range 1 + r.IntN(9) {
		var c overlap.Collective
		for g := range slices.Chunk(r.Perm(ranks)[:1+r.IntN(min(ranks, 4))], 1+r.IntN(3)) {
			c.Groups = append(c.Groups, g)
		}
		for i > 0 && r.IntN(5) == 0 {
			c.After = append(c.After, r.IntN(i))
		}
		l = append(l, c)
	}
	return l
}

// mayShareAStep judges l[from:to] by the search of orders.
func mayShareAStep(l list, from, to int) bool {
	var all groups
	for _, c := range l[from:to] {
		if slices.ContainsFunc(c.After, func(i int) bool { return i >= from }) {
			return false
		}
		for _, g := range c.Groups {
			g = slices.Sorted(slices.Values(g))
			if slices.ContainsFunc(all, func(other overlap.Group) bool { return slices.Equal(g, other) }) {
				return false
			}
			all = append(all, g)
		}
	}
	return !canDeadlock(all)
}

func TestRandomPlansAreSafeAndShortest(t *testing.T) {
	for seed := range uint64(500) {
		r := rand.New(rand.NewPCG(seed, 0))
		l := randomList(r)
		p, err := overlap.NewPlan(l...)
		require.NoError(t, err)

		next := 0
		for _, step := range p.Steps() {
			require.True(t, mayShareAStep(l, next, next+len(step)), "seed %d: %v", seed, p)
			for _, i := range step {
				require.Equal(t, next, i, "seed %d", seed)
				next++
			}
		}
		require.Len(t, l, next, "seed %d", seed)

		fewest := make([]int, len(l)+1) // for each prefix, over every way to cut it
		for to := 1; to <= len(l); to++ {
			fewest[to] = to
			for from := to - 1; from >= 0 && mayShareAStep(l, from, to); from-- {
				fewest[to] = min(fewest[to], fewest[from]+1)
			}
		}
		require.Len(t, p.Steps(), fewest[len(l)], "seed %d: %v", seed, p)

		for _, c := range l {
			for _, g := range c.Groups {
				r.Shuffle(len(g), func(i, j int) { g[i], g[j] = g[j], g[i] })
			}
		}
		shuffled, err := overlap.NewPlan(l...)
		require.NoError(t, err)
		require.Equal(t, p, shuffled, "seed %d", seed)
	}
}
