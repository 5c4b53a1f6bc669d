package alloc_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// interpreter is another language's runtime, whose stack is the number of the line that it is at. It is for one goroutine.
type interpreter struct {
	line    uintptr
	lookups [][]uintptr
}

func (i *interpreter) Capture() *trace.Stack {
	if i.line == 0 {
		return nil
	}
	return trace.NewForeignStack(i.line)
}

func (i *interpreter) Resolve(stacks []*trace.Stack) (resolved []*trace.Stack) {
	var lines []uintptr
	for _, s := range stacks {
		lines = append(lines, s.Foreign())
		resolved = append(resolved, trace.NewStack(trace.Frame{Function: fmt.Sprint("script.", s.Foreign())}))
	}
	i.lookups = append(i.lookups, lines)
	return resolved
}

func actionsWithStacks(events []trace.Event) (list []string) {
	for _, e := range events {
		list = append(list, e.Action.String()+innermost(e.Stack))
	}
	return list
}

func TestForeignStacksAreResolvedOnlyForASnapshot(t *testing.T) {
	r, script := newRig(t, alloc.WithHistory(100)), &interpreter{line: 1}
	r.RecordStacks(script)
	r.Snapshot()
	r.alloc(KiB)
	script.line = 2
	b := r.alloc(whole)
	script.line = 3
	r.free(b)
	script.line = 4
	require.NoError(t, r.EmptyCache())
	script.line = 5
	r.mustAllocIn(r.HostPool(), KiB, nil)

	raw := r.UnresolvedSnapshot()
	assert.EqualValues(t, 1, raw.Segments[0].Blocks[0].Stack.Foreign())
	assert.Equal(t, raw.Segments, r.Segments())
	assert.Empty(t, script.lookups)

	snap := r.Snapshot()
	assert.Equal(t, []string{
		"snapshot", "segment_alloc.1", "alloc.1", "segment_alloc.2", "alloc.2", "free_requested.3", "free_completed.3", "segment_free.4", "snapshot",
	}, actionsWithStacks(snap.Traces[0].Events), "Segments leaves no event")
	assert.Equal(t, []string{"segment_alloc.5", "alloc.5"}, actionsWithStacks(snap.HostEvents))
	for want, seg := range map[string]snapshot.Segment{".1": snap.Segments[0], ".5": snap.HostSegments[0]} {
		assert.Equal(t, want, innermost(seg.Stack))
		assert.Equal(t, want, innermost(seg.Blocks[0].Stack))
	}
	require.Len(t, script.lookups, 1)
	assert.ElementsMatch(t, []uintptr{1, 2, 3, 4, 5}, script.lookups[0])
	assert.Equal(t, raw.Traces[0].Events, r.UnresolvedSnapshot().Traces[0].Events[:len(raw.Traces[0].Events)], "the history keeps the handles")
}

func TestForeignStacksBeginAndEndInAWarmCache(t *testing.T) {
	r, script := newRig(t, alloc.WithHistory(100)), &interpreter{line: 1}
	early := r.alloc(KiB)
	r.RecordStacks(script)
	during := r.alloc(KiB)
	r.free(early)
	r.RecordStacks(nil)
	r.free(during, r.alloc(KiB))
	assert.Equal(t, []string{
		"segment_alloc", "alloc", "alloc.1", "free_requested.1", "free_completed.1",
		"alloc", "free_requested", "free_completed", "free_requested", "free_completed",
	}, actionsWithStacks(r.Snapshot().Traces[0].Events))
}

func TestTheStackOfAFreeDoesNotReachOtherBlocksOfItsLabel(t *testing.T) {
	r := newRig(t, alloc.WithHistory(100))
	scope := r.NewScope("weights")
	first, err := scope.Alloc(KiB, nil)
	require.NoError(t, err)
	second, err := scope.Alloc(KiB, nil)
	require.NoError(t, err)
	r.RecordStacks(&interpreter{line: 1})
	r.free(first)
	r.RecordStacks(nil)
	r.free(second)
	events := r.Snapshot().Traces[0].Events[3:]
	assert.Equal(t, []string{"free_requested.1", "free_completed.1", "free_requested", "free_completed"}, actionsWithStacks(events))
	assert.Equal(t, "weights", events[0].Label)
	assert.Zero(t, r.Labels()["weights"].Blocks)
}

func TestGoStacksStandInForForeignOnes(t *testing.T) {
	r, script := newHostRig(t, alloc.WithConf("debug:True,history:100")), new(interpreter)
	r.RecordStacks(script)
	r.alloc(KiB)
	script.line = 1
	b := r.alloc(KiB)
	assert.Equal(t, []string{"segment_alloc.allocOn", "alloc.allocOn", "alloc.1"}, actionsWithStacks(r.Snapshot().Traces[0].Events))

	require.NoError(t, r.DefaultStream().Raw().Fill(b.Ptr(), 1, KiB+1))
	assert.ErrorIs(t, r.Check(), alloc.ErrCorrupt, "a block with a foreign stack has a guard")
	_ = r.Free(b) // It finds the overrun again, unless the stream is behind.
	_ = r.Check()
}

func TestTheSnapshotOfAFailureHasForeignStacksResolved(t *testing.T) {
	var got []string
	r := newRig(t, alloc.WithLimit(2*MiB), alloc.WithOOMObserver(func(_ *alloc.OOMError, snap *snapshot.Snapshot) {
		got = append(actionsWithStacks(snap.Traces[0].Events), innermost(snap.Segments[0].Stack))
	}))
	script := &interpreter{line: 1}
	r.RecordStacks(script)
	r.alloc(KiB)
	script.line = 2
	_ = r.oom(whole)
	assert.Equal(t, []string{"oom.2", ".1"}, got)
}
