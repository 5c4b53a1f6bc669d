package alloc

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
)

func TestClassesRiseWithSize(t *testing.T) {
	last := classOf(alignment)
	for size := 2 * alignment; size < maxRequest; size += max(size/64&^(alignment-1), alignment) {
		c := classOf(size)
		require.Contains(t, []class{last, last + 1}, c, "%d", size)
		last = c
	}
	assert.EqualValues(t, classCount-1, last)
}

// The set fills and drains by turns, so that classes become treaps, and lists again.
func TestFreeSetAgainstASearchOfAll(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	segments := make([]segment, 5)
	for i := range segments {
		segments[i].ID = snapshot.SegmentID(i)
	}
	size := func() device.Size {
		return []device.Size{alignment, 64 * device.MiB, 66 * device.MiB, 1 << 50}[random.IntN(4)] + alignment*device.Size(random.IntN(2)*random.IntN(100))
	}
	var set freeSet
	var in, out []*node
	var planted, listed int
	for step := range 8000 {
		if filling := step/1000%2 == 0; len(in) == 0 || (random.IntN(10) < 2) != filling {
			n := new(node)
			if last := len(out) - 1; last >= 0 {
				n, out = out[last], out[:last]
			}
			n.size, n.seg, n.ptr = size(), &segments[random.IntN(len(segments))], device.Ptr(step)
			set.insert(n)
			in = append(in, n)
		} else {
			i := random.IntN(len(in))
			if in[i].planted {
				planted++
			} else {
				listed++
			}
			set.remove(in[i])
			out, in = append(out, in[i]), slices.Delete(in, i, i+1)
		}
		var best *node
		wanted := size()
		for _, n := range in {
			if n.size >= wanted && (best == nil || n.before(best)) {
				best = n
			}
		}
		require.Same(t, best, set.bestFit(wanted), "step %d", step)
		if step%50 == 0 {
			found := map[*node]bool{}
			require.NoError(t, set.check(found))
			require.Len(t, found, len(in))
		}
	}
	assert.Greater(t, min(planted, listed), 500)
}

func depth(n *node) int {
	if n == nil {
		return 0
	}
	return 1 + max(depth(n.left), depth(n.right))
}

func TestEachKindOfLongWalkMakesATreap(t *testing.T) {
	const holes, size = 10_000, 64 * device.MiB
	for name, walk := range map[string]func(s *freeSet, last *node){
		"insert":  func(s *freeSet, last *node) { s.insert(&node{size: size, seg: last.seg, ptr: last.ptr + 1}) },
		"remove":  func(s *freeSet, last *node) { s.remove(last) },
		"bestFit": func(s *freeSet, _ *node) { s.bestFit(size + alignment) },
	} {
		var set freeSet
		nodes, seg := make([]node, holes), new(segment)
		for i := range slices.Backward(nodes) { // each goes in front, with no walk
			nodes[i] = node{size: size, seg: seg, ptr: device.Ptr(i) * device.Ptr(2*size)}
			set.insert(&nodes[i])
		}
		root := &set.roots[classOf(size)]
		require.Equal(t, holes, depth(*root))
		walk(&set, &nodes[holes-1])
		assert.Less(t, depth(*root), 50, name)
	}
}

func TestATreapThatEmptiesLeavesNoMarkOnItsNodes(t *testing.T) {
	var s freeSet
	seg, nodes := new(segment), make([]node, 2*longestWalk)
	for i := range nodes {
		nodes[i].seg, nodes[i].size, nodes[i].ptr = seg, alignment, device.Ptr(i*int(alignment))
		s.insert(&nodes[i])
	}
	require.True(t, nodes[0].planted)
	for i := range nodes {
		s.remove(&nodes[i])
		require.False(t, nodes[i].planted)
	}
}
