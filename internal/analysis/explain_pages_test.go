package analysis_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// turnToPages makes a request that the one idle segment is too small for.
func (p *program) turnToPages() {
	p.give(p.take(20, nil))
	p.give(p.take(200, nil))
	require.True(p.t, timeline.New(p.Snapshot(), 0).HasPages())
}

// slivers converts weights to a smaller type. With whole segments, each new block leaves a sliver of an old one's.
func (p *program) slivers() {
	var weights []alloc.Block
	for range 36 {
		weights = append(weights, p.take(42, nil))
	}
	p.give(weights...)
	for range weights {
		p.take(22, nil)
	}
}

func TestExplainAdvisesToDropPagesFalse(t *testing.T) {
	run := func(conf string) *program {
		p := newProgram(t, alloc.WithConf(conf))
		p.slivers()
		p.take(500, nil)
		return p
	}
	whole := run("patience_ms:1,pages:False")
	e := whole.explain()
	assert.Equal(t, "segalloc, lean, pages:False", e.Trials[0].Name)
	assert.Equal(t, whole.Stats().ReservedBytes.All.Peak, e.Trials[0].PeakReserved)
	require.Equal(t, []string{"SEGALLOC_CONF=patience_ms:1,policy:lean"}, settingsOf(e, true), e.String())
	assert.Equal(t, run("patience_ms:1,policy:lean").Stats().ReservedBytes.All.Peak, e.Trials[1].PeakReserved)
}

func TestWithoutATraceTheAdviceToDropPagesFalseIsInferred(t *testing.T) {
	p := newProgram(t, alloc.WithConf("pages:False"))
	p.slivers()
	p.fail(1000)
	e := explainUnder(t, cut(p.Snapshot(), 100), 0)
	assert.Equal(t, []string{"SEGALLOC_CONF=policy:lean"}, settingsOf(e, false), e.String())
}

func TestNoReplayHasPagesThatACommunicatorRulesOut(t *testing.T) {
	p := newProgram(t, alloc.WithPages(false))
	p.slivers()
	p.take(500, nil)
	snap := p.Snapshot()
	snap.Segments[0].Registered = []string{"rank 0"}
	e := explainUnder(t, snap, 0)
	assert.Equal(t, p.Stats().ReservedBytes.All.Peak, e.Trials[0].PeakReserved)
	assert.Contains(t, unwrapped(e), "the replays use no pages")
}

func TestAFailureAmongPagesGetsNoneOfPyTorchsAdvice(t *testing.T) {
	p := newProgram(t)
	p.turnToPages()
	p.slivers()
	p.fail(1500)
	e := p.explain()
	assert.Equal(t, []analysis.Cause{analysis.Full}, causesOf(e), e.String())
	assert.False(t, e.Trials[0].Fits)
	assert.NotRegexp(t, "(?i)expandable|PYTORCH_", e.String())
}

func TestTheRecordedReplayOfPagesReservesWhatTheProgramDid(t *testing.T) {
	for _, policy := range []alloc.Policy{alloc.Lean, alloc.Tight} {
		p := newProgram(t, alloc.WithPolicy(policy))
		var kept []alloc.Block
		for i := range device.Size(200) {
			kept = append(kept, p.take(2+i*37%90, nil))
			if victim := int(i*7) % 12; len(kept) > 12 {
				p.give(kept[victim])
				kept = append(kept[:victim], kept[victim+1:]...)
			}
		}
		require.True(t, timeline.New(p.Snapshot(), 0).HasPages())
		assert.Equal(t, p.Stats().ReservedBytes.All.Peak, p.explain().Trials[0].PeakReserved, policy)
	}
}

// The trace has a page of 64 MiB and two of 256 MiB on one stream, and a block that ends 1 MiB into the second.
func TestOnlyPagesWithNoBlockAreIdle(t *testing.T) {
	const base, mib = device.Ptr(1 << 40), device.MiB
	snap := &snapshot.Snapshot{Source: snapshot.Segalloc, Traces: []snapshot.Trace{{Events: []trace.Event{
		{Action: trace.SegmentMap, Addr: base, Size: 64 * mib, Stream: 1},
		{Action: trace.SegmentMap, Addr: base.Add(64 * mib), Size: 256 * mib, Stream: 1},
		{Action: trace.SegmentMap, Addr: base.Add(320 * mib), Size: 256 * mib, Stream: 1},
		{Action: trace.Alloc, Addr: base, Size: 65 * mib, Stream: 1},
		{Action: trace.SegmentAlloc, Addr: 2 * base, Size: 2 * mib},
		{Action: trace.Alloc, Addr: 2 * base, Size: 2 * mib},
	}}}}
	found := map[analysis.Cause]device.Size{}
	for _, f := range explainUnder(t, snap, 0).Findings {
		found[f.Cause] = f.Bytes
	}
	want := map[analysis.Cause]device.Size{analysis.Idle: 256 * mib, analysis.Stranded: 255 * mib}
	assert.Equal(t, want, found, "an idle page goes to any stream, and the rest of one in use does not")
}

func TestABlockThatGrowsByResizingLeavesNoGapInTheTrace(t *testing.T) {
	p := newProgram(t)
	b := p.take(100, nil)
	for mib := device.Size(200); mib <= 1000; mib += 100 {
		var err error
		b, err = p.Resize(b, mib*device.MiB)
		require.NoError(t, err)
		p.take(3, nil) // The block cannot always grow in place.
	}
	s, err := analysis.Stats(p.Snapshot(), analysis.StatsOptions{})
	require.NoError(t, err)
	assert.Empty(t, s.Notes)
	assert.Equal(t, p.Stats().ReservedBytes.All.Peak, s.Devices[0].PeakReserved)
	assert.Equal(t, p.Stats().AllocatedBytes.All.Peak, s.Devices[0].PeakAllocated)
	assert.True(t, explainUnder(t, p.Snapshot(), 1200*device.MiB).Trials[0].Fits)
}

func TestStatsAndDiffCountEachPageOnce(t *testing.T) {
	p := newProgram(t)
	before := p.Snapshot()
	p.turnToPages()
	p.slivers()
	after, want := p.Snapshot(), p.Stats()
	s, err := analysis.Stats(after, analysis.StatsOptions{})
	require.NoError(t, err)
	assert.Equal(t, want.ReservedBytes.All.Current, s.Reserved)
	assert.Equal(t, want.ReservedBytes.All.Peak, s.Devices[0].PeakReserved)
	assert.Equal(t, want.AllocatedBytes.All.Current, s.Allocated)
	assert.Empty(t, s.Notes)
	d, err := analysis.Diff(before, after, analysis.DiffOptions{})
	require.NoError(t, err)
	assert.Equal(t, want.ReservedBytes.All.Current, d.Change.Reserved)
	assert.Equal(t, 36, d.Change.Blocks, "a block that spans pages is one block")
}
