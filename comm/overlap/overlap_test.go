package overlap_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/comm/overlap"
)

type groups = []overlap.Group

// xlaAdmits is XLA's rule: no two groups share two ranks.
func xlaAdmits(all groups) bool {
	for i, a := range all {
		for _, b := range all[:i] {
			if shared := slices.DeleteFunc(slices.Clone(a), func(rank int) bool { return !slices.Contains(b, rank) }); len(shared) > 1 {
				return false
			}
		}
	}
	return true
}

func TestKnownShapes(t *testing.T) {
	for name, c := range map[string]struct {
		groups            groups
		deadlocks, orders int
		xla               bool
	}{
		"the triangle":     {groups{{0, 1}, {1, 2}, {2, 0}}, 2, 8, true},
		"the 2x2 grid":     {groups{{0, 1}, {2, 3}, {0, 2}, {1, 3}}, 2, 16, true},
		"a star":           {groups{{0, 1}, {0, 2}, {0, 3}}, 0, 6, true},
		"a chain":          {groups{{0, 1}, {1, 2}}, 0, 2, true},
		"two equal groups": {groups{{0, 1}, {1, 0}}, 2, 4, false},
	} {
		t.Run(name, func(t *testing.T) {
			var deadlocks, all int
			for q := range orders(c.groups) {
				all++
				if q.deadlocks(c.groups) {
					deadlocks++
				}
			}
			assert.Equal(t, c.deadlocks, deadlocks)
			assert.Equal(t, c.orders, all)
			assert.Equal(t, c.xla, xlaAdmits(c.groups))
			assert.Equal(t, c.deadlocks == 0, overlap.Safe(c.groups...))
		})
	}
}

// Every multiset of up to 4 of the 31 groups over 5 ranks. Those over fewer ranks are among them.
func TestTheRuleAgreesWithASearchOfAllOrders(t *testing.T) {
	const ranks, most = 5, 4
	var cases, safe, missedByXLA int
	var extend func(chosen groups, from int)
	extend = func(chosen groups, from int) {
		cases++
		want := !canDeadlock(chosen)
		if overlap.Safe(chosen...) != want {
			t.Fatalf("%v: the search says that safe is %v", chosen, want)
		}
		if want {
			safe++
		} else if xlaAdmits(chosen) {
			missedByXLA++
		}
		for set := from; set < 1<<ranks && len(chosen) < most; set++ {
			var g overlap.Group
			for rank := range ranks {
				if set>>rank&1 == 1 {
					g = append(g, rank)
				}
			}
			extend(append(chosen, g), set)
		}
	}
	extend(nil, 1)
	assert.Equal(t, 1+31+496+5456+46376, cases)
	assert.Equal(t, 6417, safe)
	assert.Equal(t, 1505, missedByXLA)
}

func TestSafeTakesGroupsAsSets(t *testing.T) {
	twice := overlap.Group{1, 0, 1}
	assert.True(t, overlap.Safe(twice, nil, overlap.Group{1, 1 << 30}))
	assert.False(t, overlap.Safe(twice, overlap.Group{0, 1}))
	assert.Equal(t, overlap.Group{1, 0, 1}, twice)
}
