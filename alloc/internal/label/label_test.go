package label

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/trace"
)

func TestALabelCountsItsLiveBlocks(t *testing.T) {
	var table Table
	first := table.Attach(table.Intern("a").Meta(nil), 100)
	second := table.Attach(table.Intern("a").Meta(nil), 20)
	table.Attach(table.Intern("b").Meta(nil), 3)
	assert.Same(t, first, second, "blocks without stacks share a Meta")
	first.Detach(100)
	table.Attach(second, 5)
	assert.Equal(t, map[string]Stats{"a": {2, 25, 120}, "b": {1, 3, 3}}, table.Stats())
	table.ResetPeaks()
	assert.Equal(t, Stats{2, 25, 25}, table.Stats()["a"])
}

func TestABlockWithoutALabelIsNotCounted(t *testing.T) {
	var table Table
	none := table.Intern("").Meta(nil)
	require.Nil(t, none)
	assert.Empty(t, none.Name())
	stack := trace.NewStack(trace.Frame{Function: "f"})
	m := table.Attach(table.Intern("").Meta(stack), 100)
	m.Detach(100)
	assert.Same(t, stack, m.Stack())
	assert.Empty(t, table.Stats())
}

func TestRelabellingABlockKeepsItsStackAndLeavesOtherBlocksAlone(t *testing.T) {
	var table Table
	a, b := table.Intern("a"), table.Intern("b")
	stack := trace.NewStack(trace.Frame{Function: "f"})
	assert.Equal(t, &Meta{Label: b, AllocatedAt: stack}, a.Meta(stack).Relabel(b))
	assert.Equal(t, "b", a.Meta(nil).Relabel(b).Name())
	assert.Equal(t, "a", a.Meta(nil).Name())
}

func TestALabelWithoutBlocksIsForgottenAndGetsASuccessor(t *testing.T) {
	var table Table
	unused, used := table.Intern("unused"), table.Intern("used")
	table.Attach(used.Meta(nil), 1)
	for step := range 3 * labelsKept {
		table.Intern(strconv.Itoa(step))
	}
	assert.LessOrEqual(t, len(table.Stats()), labelsKept)
	assert.False(t, used.Forgotten())
	require.True(t, unused.Forgotten())

	m := table.Attach(unused.Meta(nil), 7)
	assert.Equal(t, Stats{1, 7, 7}, table.Stats()["unused"])
	m.Detach(7)
	assert.Equal(t, Stats{0, 0, 7}, table.Stats()["unused"])
}
