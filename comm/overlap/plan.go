package overlap

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/device"
)

// Collective is one operation of a program that all ranks run.
type Collective struct {
	// Groups each run it among themselves. No rank is in two of them.
	Groups []Group
	// After holds the indices of the earlier collectives whose results it needs.
	After []int
}

// Plan is a list of collectives, cut into steps. Those of a step may run side by
// side, and a rank starts a step when its part of the one before has ended.
//
// A Plan never changes, and ranks that give the same list get the same one.
// The zero Plan is empty.
type Plan struct {
	groups [][]Group // by collective
	steps  [][]int
}

// NewPlan keeps the list's order and makes as few steps as that allows. A step is
// [Safe], holds no collective together with one that it needs, and uses no group
// twice, since a group has one stream. An error wraps alloc.ErrInvalid.
func NewPlan(collectives ...Collective) (*Plan, error) {
	p := &Plan{}
	var last *step
	for i, c := range collectives {
		groups, err := c.check(i)
		if err != nil {
			return nil, fmt.Errorf("overlap: %w: collective %d: %w", device.ErrInvalid, i, err)
		}
		// Any part of a good step is good, so filling each in turn makes the fewest.
		if last == nil || !last.admit(groups, c.After) {
			last = &step{first: i, linked: forest{}, alone: map[int]bool{}}
			last.admit(groups, c.After)
			p.steps = append(p.steps, nil)
		}
		p.groups = append(p.groups, groups)
		p.steps[len(p.steps)-1] = append(p.steps[len(p.steps)-1], i)
	}
	return p, nil
}

// check returns sorted copies of the groups of the collective at index.
func (c Collective) check(index int) ([]Group, error) {
	if len(c.Groups) == 0 {
		return nil, errors.New("it has no groups")
	}
	for _, needed := range c.After {
		if needed < 0 || needed >= index {
			return nil, fmt.Errorf("it comes after %d, which is not an earlier collective", needed)
		}
	}
	var groups []Group
	seen := map[int]bool{}
	for i, g := range c.Groups {
		if len(g) == 0 {
			return nil, fmt.Errorf("group %d is empty", i)
		}
		for _, rank := range g {
			if rank < 0 {
				return nil, fmt.Errorf("rank %d is negative", rank)
			}
			if seen[rank] {
				return nil, fmt.Errorf("rank %d is listed twice", rank)
			}
			seen[rank] = true
		}
		groups = append(groups, g.set())
	}
	return groups, nil
}

// step is the one being filled.
type step struct {
	first  int // the index of its first collective
	linked forest
	alone  map[int]bool // the groups of one rank, which close no cycle when they repeat
}

// admit adds a collective if it fits. After a refusal the step takes no more.
func (s *step) admit(groups []Group, after []int) bool {
	if len(after) > 0 && slices.Max(after) >= s.first {
		return false
	}
	for _, g := range groups {
		if len(g) == 1 {
			if s.alone[g[0]] {
				return false
			}
			s.alone[g[0]] = true
		}
		if !s.linked.join(g) {
			return false
		}
	}
	return true
}

// Len returns the number of collectives.
func (p *Plan) Len() int { return len(p.groups) }

// Steps returns the indices of each step's collectives. Read in order, they count from 0.
func (p *Plan) Steps() [][]int { return cloneAll(p.steps) }

// Groups returns those of collective i, each with its ranks in rising order.
// It returns nil if there is no such collective.
func (p *Plan) Groups(i int) []Group {
	if i < 0 || i >= p.Len() {
		return nil
	}
	return cloneAll(p.groups[i])
}

// String gives a line to each step, as in "step 0: #0 [[0 1] [2 3]], #1 [[1 2]]".
func (p *Plan) String() string {
	if p.Len() == 0 {
		return "no steps"
	}
	lines := make([]string, len(p.steps))
	for n, indices := range p.steps {
		parts := make([]string, len(indices))
		for k, i := range indices {
			parts[k] = fmt.Sprintf("#%d %v", i, p.groups[i])
		}
		lines[n] = fmt.Sprintf("step %d: %s", n, strings.Join(parts, ", "))
	}
	return strings.Join(lines, "\n")
}

func cloneAll[S ~[]int](lists []S) (clones []S) {
	for _, list := range lists {
		clones = append(clones, slices.Clone(list))
	}
	return clones
}
