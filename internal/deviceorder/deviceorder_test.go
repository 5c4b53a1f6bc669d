package deviceorder

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

type work string

func (work) HoldBack(device.Orderer, *alloc.Stream) error { return nil }

func launch(t *testing.T, g *Group, w work, step *Step) []Work {
	require.True(t, g.Enter(nil, nil))
	defer g.Exit()
	waitFor, _ := g.Admit(w, step)
	return slices.Clone(waitFor)
}

func TestAStepWaitsForAllOfTheOneBefore(t *testing.T) {
	var o Order
	a, b, step := o.Join(), o.Join(), new(Step)
	assert.Empty(t, launch(t, a, "first", nil))
	assert.Equal(t, []Work{work("first")}, launch(t, a, "row", step))
	assert.Equal(t, []Work{work("first")}, launch(t, b, "column", step))
	assert.Equal(t, []Work{work("row"), work("column")}, launch(t, b, "last", nil))
}

func TestAGroupCanLeaveInTheMiddleOfALaunch(t *testing.T) {
	var o Order
	stuck, other, closed := o.Join(), o.Join(), make(chan struct{})
	close(closed)
	launch(t, other, "before", nil)
	require.True(t, stuck.Enter(nil, nil))
	stuck.Admit(work("stuck"), nil)
	require.False(t, other.Enter(closed, nil))

	stuck.Leave()
	require.True(t, other.Enter(closed, nil))
	stuck.Exit() // Its launch has returned at last, and must not give away the other's turn.
	assert.False(t, o.Join().Enter(closed, nil))
	waitFor, _ := other.Admit(work("after"), nil)
	assert.Equal(t, []Work{work("before")}, waitFor)
	other.Exit()
	assert.False(t, stuck.Enter(nil, nil))
}
