package viewer_test

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/e2e/internal/browser"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// describeMoment lists the totals, the segments and their pieces that the page has for a moment.
const describeMoment = `m => {
	const { history, scene } = app, lines = [];
	scene.moveTo(m);
	const stacked = history.layers.at(m).reduce((sum, bytes) => sum + bytes);
	lines.push([history.allocated.values[m], stacked, history.active.values[m], history.reserved.values[m]].join(' '));
	for (const s of scene.mapped) {
		lines.push('segment ' + history.address(s.position) + ' ' + s.size);
		for (let at = s.position; at < s.position + s.size;) {
			const { block, size } = scene.pieceAt(s, at);
			const state = block < 0 ? 'inactive' : m < history.blocks.freed[block] ? 'active_allocated' : 'active_pending_free';
			lines.push(history.address(at) + ' ' + size + ' ' + state);
			at += size;
		}
	}
	return lines.join('\n');
}`

func testAgreesWithTimeline(t *testing.T, b *browser.Browser) {
	midRun := recorded(t, "gpt2-stacks.pickle.gz")
	midRun.Traces[0].Events = midRun.Traces[0].Events[1500:]
	for name, snap := range map[string]*snapshot.Snapshot{
		"small": small(), "mid-run": midRun, "expandable": recorded(t, "expandable.pickle"), "graph-pool": recorded(t, "graph-pool.pickle"),
	} {
		p, line := open(t, b, written(t, snap, name)), timeline.New(snap, 0)
		for i := range 24 {
			m := timeline.Moment(i*7%24) * line.Now() / 23 // back and forth, from the first to the last
			want := []string{fmt.Sprintf("%d %[1]d %d %d", line.Allocated[m], line.Active[m], line.Reserved[m])}
			for _, s := range line.At(m) {
				want = append(want, fmt.Sprintf("segment %v %d", s.Addr, s.Size))
				for _, block := range s.Blocks {
					want = append(want, fmt.Sprintf("%v %d %v", block.Addr, block.Size, block.State))
				}
			}
			require.Equal(t, strings.Join(want, "\n"), text(p, fmt.Sprintf("(%s)(%d)", describeMoment, m)), "%s at %d", name, m)
		}
	}
}

// A profiler's trace has the allocator's totals in place of segments, and may miss some of its calls.
func testTotals(t *testing.T, b *browser.Browser) {
	var s script
	s.do(trace.Alloc, shared, 10*mib, calledBy("step", 1)).Seq = 1
	s.do(trace.Alloc, waiting, 20*mib, calledBy("step", 2)).Seq = 2
	totals := []snapshot.Total{{Seq: 1, Allocated: 10 * mib, Reserved: 64 * mib}, {Seq: 2, Allocated: 35 * mib, Reserved: 128 * mib}}
	p := open(t, b, written(t, &snapshot.Snapshot{Source: snapshot.Profiler, Traces: []snapshot.Trace{{Events: s.events, Totals: totals}}}, "profile"))
	p.Press("p")
	assert.Equal(t, "35 MiB live 128 MiB reserved", strings.Join(strings.Fields(p.Text("#totals")), " "))
	assert.Contains(t, p.Text("#holder-list"), "The allocator counts 5 MiB more than these blocks")
	p.Press("ArrowLeft")
	assert.Equal(t, "10 MiB live 64 MiB reserved", strings.Join(strings.Fields(p.Text("#totals")), " "))
	assert.NotContains(t, p.Text("#holder-list"), "The allocator counts")
	p.Press("]")
	assert.Equal(t, "Block of 10 MiB", p.Text("#details h2"))
	assert.NotRegexp(t, "stream|Requested|Segment", p.Text("#panels"), "the profiler records none of these")
}

func testSpanningBlock(t *testing.T, b *browser.Browser) {
	var s script
	s.do(trace.SegmentMap, shared, 16*mib, nil)
	s.do(trace.SegmentMap, waiting, 32*mib, nil)
	s.do(trace.SegmentUnmap, waiting, 32*mib, nil)
	s.do(trace.SegmentMap, shared.Add(16*mib), 32*mib, nil)
	s.do(trace.Alloc, shared, 40*mib, calledBy("step", 1))
	snap := s.snapshot()
	snap.Source = snapshot.Segalloc
	p := open(t, b, written(t, snap, "pages"))
	p.Press("End")
	for _, offset := range []device.Size{8 * mib, 36 * mib} {
		p.Press("Escape")
		p.Click(inMap(p, shared.Add(offset)))
		assert.Equal(t, "Block of 40 MiB", p.Text("#details h2"))
		assert.Contains(t, p.Text("#details dl"), "48 MiB, of which 8 MiB is free")
	}
	assert.Equal(t, "pages", text(p, "segmentStates(app.history, app.scene.segments[0]).join()"))
	assert.Contains(t, text(p, "app.history.describe(3)"), "A page of 32 MiB left its address")
}

func testSpike(t *testing.T, b *browser.Browser) {
	var s script
	s.do(trace.SegmentAlloc, shared, 1024*mib, nil)
	spikes := map[int]device.Size{}
	for i := range 10_000 {
		size := device.Size(1+i%13) * mib
		if i%1777 == 1000 {
			size = device.Size(900-i/100) * mib
			spikes[len(s.events)+1] = size
		}
		s.do(trace.Alloc, shared, size, calledBy("step", 1))
		s.free(shared, size)
	}
	p := open(t, b, written(t, s.snapshot(), "spikes"))
	for m, size := range spikes {
		p.Press("Home")
		at, plain := inChart(p, m, size/2), painted(p, inChart(p, m-500, size/2))
		beside := []browser.Point{{X: at.X - 1, Y: at.Y}, at, {X: at.X + 1, Y: at.Y}}
		i := slices.IndexFunc(beside, func(at browser.Point) bool { return painted(p, at) != plain })
		require.GreaterOrEqual(t, i, 0, "the spike at %d is drawn", m)
		p.Click(beside[i])
		assert.Equal(t, m, moment(p), "and a click lands on it")
	}

	assert.Empty(t, text(p, `(({allocated}) => {
		for (let i = 1; i < 400; i++) {
			const first = i * 7919 % 20000, last = first + i * i * 31 % 9000, part = allocated.values.subarray(first, last + 1);
			if (allocated.extreme(first, last, 1) !== first + part.indexOf(Math.max(...part)) || allocated.least(first, last) !== Math.min(...part)) {
				return 'the pyramid is wrong from ' + first + ' to ' + last;
			}
		}
		return '';
	})(app.history)`))
}

// Some logs number their blocks, which then seem to overlap.
func testNumberedBlocks(t *testing.T, b *browser.Browser) {
	var s script
	for i := range 3 {
		s.do(trace.Alloc, device.Ptr(1+i), device.Size(30-i)*mib, nil)
	}
	p := open(t, b, written(t, &snapshot.Snapshot{Source: snapshot.RMM, Traces: []snapshot.Trace{{Events: s.events}}}, "numbered"))
	for i := range 3 {
		at := inMap(p, device.Ptr(1+i))
		at.X += 20
		p.Click(at)
		assert.Equal(t, fmt.Sprintf("Block of %d MiB", 30-i), p.Text("#details h2"))
	}
}

func testAnnotations(t *testing.T, b *browser.Browser) {
	snap := small()
	before := func(event int) int64 { return snap.Traces[0].Events[event].UnixMicro - 1 }
	snap.Annotations = []snapshot.Annotation{
		{Name: "never begun", End: true, UnixMicro: before(0)},
		{Name: "step", UnixMicro: before(2)},
		{Name: "elsewhere", Device: 1, UnixMicro: before(3)},
		{Name: "forward", UnixMicro: before(4)},
		{Name: "forward", End: true, UnixMicro: before(6)},
		{Name: "step", End: true, UnixMicro: before(8)},
		{Name: "never ended", UnixMicro: before(9)},
	}
	p := open(t, b, written(t, snap, "annotated"))
	assert.Equal(t, "step 0 3 9, never ended 0 10 13, forward 1 5 7", text(p, `(({name, depth, from, until}) =>
		Array.from(name, (n, i) => [app.recording.texts[n], depth[i], from[i], until[i]].join(' ')).join(', '))(app.history.ranges)`))
	lane := browser.Point{X: inChart(p, 7, 0).X, Y: number(p, "app.chart.canvas.getBoundingClientRect().y") + 5}
	assert.Equal(t, text(p, "app.theme['accent-wash']"), painted(p, lane))
	p.Hover(inChart(p, 6, 2300*mib))
	assert.Equal(t, "Event 6 · 55 µs · step · forward\n2.75 GiB live, 10 GiB reserved\n512 MiB · bucket (model.py:30)", p.Text("#tip"))
}

func testOddFiles(t *testing.T, b *browser.Browser) {
	changed := func(change func(*snapshot.Snapshot)) *snapshot.Snapshot {
		snap := small()
		snap.Source = snapshot.PyTorch
		change(snap)
		return snap
	}
	var bare script
	bare.do(trace.SegmentAlloc, shared, 20*mib, nil)
	bare.do(trace.Alloc, shared, 3*mib, nil)
	for name, c := range map[string]struct {
		snap           *snapshot.Snapshot
		selector, want string
	}{
		"empty":     {&snapshot.Snapshot{}, "#holder-list", "Nothing is allocated"},
		"no trace":  {changed(func(s *snapshot.Snapshot) { s.Traces = nil }), "#answer", "_record_memory_history"},
		"no stacks": {bare.snapshot(), "#holder-list", "no stack, 1 MiB to 4 MiB"},
		"no segments": {changed(func(s *snapshot.Snapshot) {
			s.Segments = nil
			s.Traces[0].Events = slices.DeleteFunc(s.Traces[0].Events, func(e trace.Event) bool { return e.Action == trace.SegmentAlloc })
		}), "#answer", "no segments"},
		"paused": {changed(func(s *snapshot.Snapshot) { s.Segments[0].Paused = true }), "#totals", "8 GiB"},
		"damaged": {changed(func(s *snapshot.Snapshot) {
			events := s.Traces[0].Events
			events[2].Size, events[4].Size, events[5].Addr, events[6].UnixMicro = -5, math.MaxInt64, math.MaxUint64, math.MaxInt64
			events[7].Action, s.Segments[0].Size = 200, 0
		}), "#holder-list", "weights"},
	} {
		t.Run(name, func(t *testing.T) {
			p := open(t, b, written(t, c.snap, name))
			p.Run(`for (let m = 0; m <= app.history.now; m++) {
				app.setAxis(m % 2), app.setMoment(m), app.stepBlock(1), app.draw(), app.selectEvent(), app.draw();
			}`)
			assert.Contains(t, p.Text(c.selector), c.want)
			assert.NotRegexp(t, "NaN|undefined", p.Text("body"))
		})
	}
}
