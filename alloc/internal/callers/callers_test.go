package callers

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/trace"
)

const here = "github.com/segalloc/segalloc/alloc/internal/callers."

// descend captures a stack that is different for each path.
func descend(t *Table, depth int, path uint) *trace.Stack {
	if depth == 0 {
		return t.Capture()
	}
	if path&1 == 0 {
		return descend(t, depth-1, path/2)
	}
	return descend(t, depth-1, path>>1)
}

func TestEqualStacksAreOneAndCostNoGarbage(t *testing.T) {
	table := NewTable(here + "descend")
	var got []*trace.Stack
	for _, path := range []uint{0, 1, 0} {
		got = append(got, descend(table, 3, path))
		runtime.GC()
	}
	assert.Same(t, got[0], got[2])
	assert.NotSame(t, got[0], got[1])
	assert.Equal(t, here+t.Name(), got[0].Frames()[0].Function)
	assert.Zero(t, testing.AllocsPerRun(100, func() { got[0] = table.Capture() }))
	assert.Nil(t, (*Table)(nil).Capture())
}

func TestDepth(t *testing.T) {
	table := NewTable()
	frames := descend(table, 200, 0).Frames()
	require.Greater(t, len(frames), 201)
	assert.Equal(t, here+t.Name(), frames[201].Function)
	assert.Len(t, descend(table, 1000, 0).Frames(), MaxDepth)
}

func TestStacksThatNobodyHoldsAreForgotten(t *testing.T) {
	table := NewTable()
	var held []*trace.Stack
	for range 2 {
		held = append(held, descend(table, 1, 0))
		for path := range uint(4 * firstSweep) {
			if descend(table, 12, path); path%256 == 0 {
				runtime.GC()
			}
		}
	}
	assert.LessOrEqual(t, len(table.known), firstSweep)
	assert.Same(t, held[0], held[1])
}
