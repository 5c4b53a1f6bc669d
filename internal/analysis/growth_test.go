package analysis_test

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

func unwrapped(e *analysis.Explanation) string { return strings.Join(strings.Fields(e.String()), " ") }

// loop writes a trace without segments. Sizes are in MiB.
type loop struct {
	events []trace.Event
	stacks map[string]*trace.Stack // nil if there are to be none
}

// take allocates at the innermost of some calls, as in "forward<train".
func (l *loop) take(mib device.Size, calls string) trace.Event {
	if l.stacks != nil && l.stacks[calls] == nil {
		var frames []trace.Frame
		for name := range strings.SplitSeq(calls, "<") {
			frames = append(frames, trace.Frame{Function: name, File: "a.py", Line: 1})
		}
		l.stacks[calls] = trace.NewStack(frames...)
	}
	e := trace.Event{Action: trace.Alloc, Addr: device.Ptr(len(l.events)+1) << 32, Size: mib * device.MiB, Stack: l.stacks[calls]}
	l.events = append(l.events, e)
	return e
}

func (l *loop) give(blocks ...trace.Event) {
	for _, e := range blocks {
		l.events = append(l.events, trace.Event{Action: trace.FreeCompleted, Addr: e.Addr, Size: e.Size})
	}
}

// step makes ten activations and frees them.
func (l *loop) step(mib device.Size) {
	var made []trace.Event
	for range 10 {
		made = append(made, l.take(mib, "forward<train"))
	}
	l.give(made...)
}

func TestGrowth(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var queue []trace.Event
	for _, c := range []struct {
		name  string
		steps int
		step  func(l *loop, i int)
		want  string // "" if there is no growth
	}{
		{"steady", 20, func(l *loop, _ int) { l.step(50) }, ""},
		{"varying shapes", 20, func(l *loop, _ int) { l.step(10 + device.Size(random.IntN(90))) }, ""},
		{"state made in the first step", 20, func(l *loop, i int) {
			for l.step(50); i == 0 && len(l.events) < 40; {
				l.take(30, "adam<train")
			}
		}, ""},
		{"a queue that is full", 40, func(l *loop, i int) {
			if l.step(50); i == 0 {
				queue = nil
				for range 30 {
					queue = append(queue, l.take(8, "keep<train"))
				}
			}
			l.give(queue[0])
			queue = append(queue[1:], l.take(8, "keep<train"))
		}, ""},
		{"a leak that stopped", 40, func(l *loop, i int) {
			if l.step(50); i < 8 {
				l.take(8, "keep<train")
			}
		}, ""},
		{"too little to matter", 4, func(l *loop, _ int) { l.step(500); l.take(1, "keep<train") }, ""},
		{"a leak", 20, func(l *loop, _ int) { l.step(50); l.take(8, "keep<train") }, "Each of 20 steps left about 8 MiB behind"},
		{"a leak of several blocks", 6, func(l *loop, _ int) {
			l.step(50)
			l.take(8, "keep<train")
			l.take(8, "keep<train")
		}, "Each of 6 steps left about 16 MiB behind"},
		{"a leak and nothing else", 20, func(l *loop, _ int) { l.take(8, "keep<train") }, "Each of 20 steps left about 8 MiB behind"},
		{"a leak of varying size", 20, func(l *loop, i int) { l.step(50); l.take(device.Size(20+i), "keep<train") }, "Each of 20 steps left"},
		{"a growing batch", 20, func(l *loop, i int) { l.step(device.Size(10 + 5*i)) }, "their peak rose steadily"},
	} {
		for _, stacks := range []map[string]*trace.Stack{nil, {}} {
			l := &loop{stacks: stacks}
			l.take(300, "main")
			for i := range c.steps {
				c.step(l, i)
			}
			e := explainUnder(t, &snapshot.Snapshot{Traces: []snapshot.Trace{{Events: l.events}}}, 0)
			if assert.Equal(t, c.want != "", slices.Contains(causesOf(e), analysis.Growth), "%s\n%v", c.name, e) {
				assert.Contains(t, unwrapped(e), c.want, c.name)
			}
		}
	}
}

func TestLayersAreNotSteps(t *testing.T) {
	for outer, want := range map[string]bool{"forward": false, "__init__": false, "evaluate": true} {
		l := &loop{stacks: map[string]*trace.Stack{}}
		for range 12 {
			l.give(l.take(50, "attend<"+outer+"<main"))
			l.take(20, "project<"+outer+"<main")
		}
		e := explainUnder(t, &snapshot.Snapshot{Traces: []snapshot.Trace{{Events: l.events}}}, 0)
		assert.Equal(t, want, slices.Contains(causesOf(e), analysis.Growth), outer)
	}
}

func TestGrowthNamesTheLineThatLeaks(t *testing.T) {
	e := explainUnder(t, recording(t, "leak"), 0)
	require.Len(t, e.Findings[0].Details, 1)
	assert.Regexp(t, `^\S+ MiB in 13 blocks, from train \(train.py:36\)$`, e.Findings[0].Details[0])
}
