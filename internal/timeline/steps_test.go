package timeline_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// annotated returns the timeline of a script of words. A dot is an allocation, "(name" starts a range, and "name)" ends one.
func annotated(script string) *timeline.Timeline {
	snap := &snapshot.Snapshot{Traces: []snapshot.Trace{{}}}
	for i, word := range strings.Fields(script) {
		now := int64(i + 1)
		if word == "." {
			e := trace.Event{Action: trace.Alloc, Addr: device.Ptr(now << 20), Size: device.Size(now), UnixMicro: now}
			snap.Traces[0].Events = append(snap.Traces[0].Events, e)
			continue
		}
		snap.Annotations = append(snap.Annotations, snapshot.Annotation{Name: strings.Trim(word, "()"), End: word[0] != '(', UnixMicro: now})
	}
	return timeline.New(snap, 0)
}

func TestRanges(t *testing.T) {
	assert.Equal(t, []timeline.Range{
		{Name: "outer", From: 2, Until: 4},
		{Name: "inner", From: 3, Until: 4, Depth: 1},
		{Name: "empty", From: 4, Until: 4},
		{Name: "open", From: 4, Until: 5, Unfinished: true},
	}, annotated("(early early) . lost) (outer . (inner . inner) outer) (empty empty) (open .").Ranges())
}

func TestMarkedSteps(t *testing.T) {
	const optimize = " (Optimizer.step#SGD.step . Optimizer.step#SGD.step) "
	type steps = []timeline.Step
	for script, want := range map[string]steps{
		". (ProfilerStep#4 . ProfilerStep#4) . (ProfilerStep#5 ." + optimize: {{Name: "ProfilerStep#4", From: 2, Until: 4}, {Name: "ProfilerStep#5", From: 4, Until: 6}},
		"(train_step . (step . step) train_step)":                            {{Name: "train_step", From: 1, Until: 3}},
		"." + optimize + "." + optimize + ".":                                {{From: 1, Until: 3}, {From: 3, Until: 5}, {From: 5, Until: 6, Trailing: true}},
		"." + optimize + optimize + "." + optimize + optimize:                {{From: 1, Until: 4}, {From: 4, Until: 7}},
		". (forward . forward) . (forward . forward)":                        {{From: 2, Until: 4}, {From: 4, Until: 5}},
		"(forward (layer . layer) (layer . layer) (layer . layer) forward)":  nil,
	} {
		got, _ := annotated(script).Steps()
		assert.ElementsMatch(t, want, got, script)
	}
}

func TestTheStepsOfARecordingAreFoundWithLessAndLessToGoBy(t *testing.T) {
	snap := open(t, "gpt2-stacks.pickle.gz")
	check := func(want timeline.StepBasis) {
		steps, basis := timeline.New(snap, 0).Steps()
		assert.Len(t, slices.DeleteFunc(steps, func(s timeline.Step) bool { return s.Trailing }), 3, want)
		assert.Equal(t, want, basis)
	}
	check(timeline.StepsByMark)
	snap.Annotations = nil
	check(timeline.StepsByCall)
	snap.Segments = nil
	for i := range snap.Traces[0].Events {
		snap.Traces[0].Events[i].Stack = nil
	}
	check(timeline.StepsBySize)
}

func TestTheLayersOfOnePassAreNotSteps(t *testing.T) {
	snap := open(t, "../../../internal/analysis/testdata/one-pass.pickle.gz")
	steps, basis := timeline.New(snap, 0).Steps()
	assert.Empty(t, steps)
	assert.Equal(t, timeline.NoSteps, basis)
}

func TestTheLayersOfTwoPassesAreNotSteps(t *testing.T) {
	main := trace.Frame{Function: "main", File: "train.py"}
	layer := trace.NewStack(trace.Frame{Function: "forward", File: "model.py"}, main)
	var events []trace.Event
	write := func(action trace.Action, stack *trace.Stack) {
		events = append(events, trace.Event{Action: action, Addr: 1 << 20, Size: 512, Stack: stack})
	}
	for range 2 {
		for _, stack := range append(slices.Repeat([]*trace.Stack{layer}, 24), trace.NewStack(main)) {
			write(trace.Alloc, stack)
			write(trace.FreeRequested, stack)
			write(trace.FreeCompleted, stack)
		}
	}
	steps, _ := timeline.New(&snapshot.Snapshot{Traces: []snapshot.Trace{{Events: events}}}, 0).Steps()
	assert.Empty(t, steps)
}
