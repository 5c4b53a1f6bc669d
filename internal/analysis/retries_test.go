package analysis_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// ownSegments writes a trace in which each block has a segment to itself.
type ownSegments struct{ events []trace.Event }

func (o *ownSegments) write(block trace.Event, stack *trace.Stack, actions ...trace.Action) {
	block.Stack = stack
	for _, action := range actions {
		block.Action = action
		o.events = append(o.events, block)
	}
}

func (o *ownSegments) take(mib device.Size, stack *trace.Stack) trace.Event {
	block := trace.Event{Addr: device.Ptr(len(o.events)+1) << 34, Size: mib * device.MiB}
	o.write(block, stack, trace.SegmentAlloc, trace.Alloc)
	return block
}

func (o *ownSegments) explain(t *testing.T) *analysis.Explanation {
	return explainUnder(t, &snapshot.Snapshot{Traces: []snapshot.Trace{{Events: o.events}}}, 0)
}

func TestTheCacheThatCuDNNEmptiesAfterABenchmarkIsNoRetry(t *testing.T) {
	conv := trace.NewStack(callOf("conv2d"))
	var o ownSegments
	for _, mib := range [][2]device.Size{{4000, 100}, {500, 80}, {20, 60}} {
		trial := o.take(mib[0], conv)
		o.write(trial, conv, trace.FreeRequested, trace.FreeCompleted, trace.SegmentFree)
		o.write(o.take(mib[1], conv), trace.NewStack(callOf("main")), trace.FreeRequested, trace.FreeCompleted)
	}
	assert.NotContains(t, causesOf(o.explain(t)), analysis.Retries)
}

func TestAFlushThatWaitedForAnotherStreamIsARetry(t *testing.T) {
	for _, stack := range []*trace.Stack{nil, trace.NewStack(callOf("gather"))} {
		var o ownSegments
		shard := o.take(1000, stack)
		o.write(shard, stack, trace.FreeRequested)
		o.take(20, stack)
		o.write(shard, stack, trace.FreeCompleted, trace.SegmentFree)
		o.take(1000, stack)
		assert.Contains(t, causesOf(o.explain(t)), analysis.Retries)
	}
}

func TestTheSummaryNamesRetriesBesideAnotherCause(t *testing.T) {
	forward := trace.NewStack(callOf("forward"))
	var o ownSegments
	for i := range device.Size(12) {
		batch := o.take(100+50*i, forward)
		o.write(batch, trace.NewStack(callOf("main")), trace.FreeRequested, trace.FreeCompleted)
		if i < 11 {
			o.write(batch, forward, trace.SegmentFree)
		}
	}
	e := o.explain(t)
	assert.Contains(t, e.Summary, "live memory grows from step to step")
	assert.Contains(t, e.Summary, "11 requests had to flush the cache")
}

func TestALimitWhoseBoundsReadAlikeIsOneFigure(t *testing.T) {
	e := explainUnder(t, recording(t, "retries"), 0)
	e.Limit = 3300 * device.MiB
	e.LimitBelow = 3302 * device.MiB
	assert.Contains(t, unwrapped(e), "limit 3.22 GiB (inferred")
}
