package viewer_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/e2e/internal/browser"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/viewer"
	"github.com/segalloc/segalloc/trace"
)

func testSegmentHistory(t *testing.T, b *browser.Browser) {
	snap := recorded(t, "expandable.pickle")
	p := open(t, b, written(t, snap, "expandable"))
	p.Press("End")
	p.Click(inMap(p, snap.Segments[0].Addr.Add(35*mib)))
	const history = `(?s)Reserved\s+event 1 .*Released\s+not before the snapshot.*event 1 .* Mapped 400 MiB.*event 33 .* Unmapped 360 MiB`
	assert.Equal(t, "Segment of 40 MiB", p.Text("#details h2"))
	assert.Regexp(t, history, p.Text("#details"))
	p.Click(p.Find("#details dd .link"))
	assert.Equal(t, "Segment of 400 MiB", p.Text("#details h2"), "it is the same segment before the unmap")
	assert.Regexp(t, history, p.Text("#details"))

	var s script
	s.do(trace.SegmentMap, shared.Add(20*mib), 40*mib, calledBy("first", 1))
	s.do(trace.SegmentMap, shared, 20*mib, calledBy("second", 2))
	s.do(trace.SegmentUnmap, shared, 40*mib, nil)
	s.do(trace.SegmentUnmap, shared.Add(40*mib), 20*mib, nil)
	s.do(trace.SegmentMap, shared, 60*mib, calledBy("unrelated", 3))
	p = open(t, b, written(t, s.snapshot(), "run")+"#at=2")
	p.Click(inMap(p, shared.Add(mib)))
	assert.Regexp(t, `(?s)Segment of 60 MiB.*Reserved\s+event 1 .*Released\s+event 4 `, p.Text("#details"))
	assert.Equal(t, "first\n/src/model.py:1", p.Text(".frame.user"))
	p.Press("ArrowRight")
	assert.Equal(t, "Segment of 20 MiB", p.Text("#details h2"), "the selection outlasts its first page")
	p.Press("End")
	assert.Equal(t, "gone by now", p.Text("#details .tag"), "and is not what comes to its address later")
}

func testOneVerdict(t *testing.T, b *browser.Browser) {
	snap := recorded(t, "gpt2-stacks.pickle.gz")
	p := open(t, b, writtenWith(t, snap, viewer.Options{Request: device.GiB, Limit: 2560 * mib}))
	assert.Contains(t, p.Text("#summary"), "would not fail")
	assert.Equal(t, "The request fits", p.Text(".verdict .tag"))
	assert.Zero(t, number(p, "document.querySelectorAll('#answer.bad, #answer .tag.bad').length"))

	p = open(t, b, writtenWith(t, snap, viewer.Options{Request: 3 * device.GiB, Limit: 2560 * mib}))
	assert.NotContains(t, p.Text("#summary"), "would not fail")
	assert.Equal(t, "Out of memory", p.Text(".verdict .tag.bad"))
}

func testCutShort(t *testing.T, b *browser.Browser) {
	path := written(t, recorded(t, "gpt2-stacks.pickle.gz"), "gpt2")
	assert.NotContains(t, open(t, b, path).Text("body"), "cut short")
	whole, err := os.ReadFile(path)
	require.NoError(t, err)
	for _, length := range []int{2000, 16_000, len(whole) / 4, len(whole) * 3 / 4, len(whole) - 100} {
		cut := filepath.Join(t.TempDir(), "cut.html")
		require.NoError(t, os.WriteFile(cut, whole[:length], 0o600))
		p := b.NewPage(t)
		p.Load("file://" + cut)
		assert.Contains(t, p.Text("body"), "the page is cut short", length)
	}
}

func testPartialLists(t *testing.T, b *browser.Browser) {
	var s script
	for i := range 50 {
		segment := shared.Add(device.Size(i) * 100 * mib)
		s.do(trace.SegmentAlloc, segment, 100*mib, nil)
		for j := range device.Size(5) {
			s.do(trace.Alloc, segment.Add(j*20*mib), 2*mib, calledBy("keep", i))
		}
	}
	s.do(trace.OOM, 0, 500*mib, nil)
	p := open(t, b, written(t, s.snapshot(), "pinned"))
	assert.Equal(t, "A partial list: these are 32 of the 40 live blocks in their segments, and 3.69 GiB of the free memory is in other segments.", p.Text("#answer .partial"))
	p.Click(p.Find("#answer summary"))
	assert.Contains(t, p.Text("#answer details"), "26 more blocks not described here")
	assert.Equal(t, "20 more sites, with 200 MiB, not listed. Show more", p.Text("#holder-list .partial"))
	p.Click(p.Find("#holder-list .partial button"))
	assert.Len(t, listed(p), 50)
	assert.NotContains(t, p.Text("#holder-list"), "not listed")
	search(p, "keep")
	assert.Contains(t, p.Text("#holder-list"), "220 more blocks, with 440 MiB, not listed.")

	assert.NotContains(t, open(t, b, written(t, recorded(t, "oom.pickle"), "oom")).Text("main"), "partial")

	s = script{}
	for i := range device.Size(25) {
		s.do(trace.SegmentMap, shared.Add(i*20*mib), 20*mib, nil)
	}
	p = open(t, b, written(t, s.snapshot(), "pages")+"#at=26")
	p.Click(inMap(p, shared.Add(mib)))
	assert.Contains(t, p.Text(".changes"), "15 earlier changes not listed")
}

func testWhyNoStack(t *testing.T, b *browser.Browser) {
	// The block at shared has no stack. The one after it is live at the end, and has that of kept.
	made := func(kept, segment *trace.Stack, dropped int) *snapshot.Snapshot {
		var s script
		s.do(trace.SegmentAlloc, shared, 20*mib, segment)
		s.do(trace.Alloc, shared, 10*mib, nil)
		s.do(trace.Alloc, shared.Add(10*mib), 10*mib, kept)
		s.free(shared, 10*mib)
		snap := s.snapshot()
		snap.Traces[0].Events = s.events[dropped:]
		return snap
	}
	stack, log := calledBy("step", 1), made(nil, nil, 0)
	log.Source = snapshot.RMM
	for want, snap := range map[string]*snapshot.Snapshot{
		"recorded without stacks":            made(nil, nil, 0),
		"an RMM log cannot hold":             log,
		"before the trace began":             made(stack, stack, 2),
		"only for the blocks that were live": made(stack, nil, 0),
		"as in the backward pass":            made(stack, stack, 0),
	} {
		p := open(t, b, written(t, snap, want)+fmt.Sprintf("#at=%d", len(snap.Traces[0].Events)-2))
		p.Click(inMap(p, shared.Add(mib)))
		assert.Contains(t, p.Text(".no-stack"), want)
	}
}
