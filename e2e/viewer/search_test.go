package viewer_test

import (
	"fmt"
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

// listed returns the sizes in the list beside the map.
func listed(p *browser.Page) []string {
	return browser.Eval[[]string](p, "[...document.querySelectorAll('.holder-row b')].map(b => b.innerText)")
}

func testSearchSaysWhatIsLive(t *testing.T, b *browser.Browser) {
	snap := recorded(t, "gpt2-stacks.pickle.gz")
	p, line := open(t, b, written(t, snap, "gpt2")), timeline.New(snap, 0)
	search(p, "cross_entropy")
	for _, m := range []timeline.Moment{line.Peak, 410, 3000} {
		var sizes []device.Size
		var sum device.Size
		for block := range line.Live(m) {
			matches := slices.ContainsFunc(block.Stack.Frames(), func(f trace.Frame) bool { return strings.Contains(f.Function, "cross_entropy") })
			if matches && block.State(m) == snapshot.Allocated {
				sizes = append(sizes, block.Size)
				sum += block.Size
			}
		}
		require.NotEmpty(t, sizes)
		slices.Sort(sizes)
		var want []string
		for _, size := range slices.Backward(sizes) {
			want = append(want, size.String())
		}
		p.Run(fmt.Sprintf("app.setMoment(%d)", m))
		assert.Contains(t, p.Text("#matches"), fmt.Sprintf("%v live in %d block", sum, len(sizes)))
		assert.Contains(t, p.Text("#holder-list"), fmt.Sprintf("%v live now, in %d of the 9 blocks", sum, len(sizes)))
		assert.Equal(t, want, listed(p))
	}

	p.Click(p.Find("#to-end"))
	assert.Equal(t, "0 B live in 0 blocks", p.Text("#matches"))
	require.Len(t, listed(p), 9, "those of any time are listed in their place")
	p.Click(p.Find(".holder-row"))
	assert.Equal(t, "Block of 296.78 MiB", p.Text("#details h2"))
	assert.Equal(t, "live", p.Text("#details .tag"))
}

func testTooltipFollows(t *testing.T, b *browser.Browser) {
	p := open(t, b, written(t, small(), "small"))
	p.Press("p")
	p.Hover(inMap(p, spike.Add(1000*mib)))
	assert.Contains(t, p.Text("#tip"), "attend")
	p.Press("End")
	assert.NotContains(t, p.Text("#tip"), "attend")

	search(p, "bucket")
	p.Hover(inChart(p, 6, 0))
	assert.Contains(t, p.Text("#tip"), "768 MiB in the matches")
	p.Press("Escape")
	assert.NotContains(t, p.Text("#tip"), "matches")
}

func testCommunicatorSearch(t *testing.T, b *browser.Browser) {
	var s script
	s.do(trace.SegmentAlloc, huge, 100*mib, nil)
	s.do(trace.Alloc, huge, mib, nil)
	s.do(trace.SegmentAlloc, shared, 40*mib, nil)
	s.free(huge, mib)
	s.do(trace.SegmentFree, huge, 100*mib, nil)
	s.do(trace.Alloc, shared, mib, nil)
	snap := s.snapshot()
	snap.Segments[0].Registered = []string{"ring"}
	const overTime = "app.matches.series.values.join(' ').replace(/\\d+/g, bytes => bytes >> 20)"

	p := open(t, b, written(t, snap, "not recorded"))
	search(p, "ring")
	assert.Equal(t, "0 0 0 0 0 0 0 0 40", text(p, overTime))
	assert.Contains(t, p.Text("#holder-list"), "The file does not record the registrations before the snapshot")

	for i := range s.events {
		s.events[i].Seq = uint64(i + 1)
	}
	snap.Traces[0].RegistrationsFrom = 1
	snap.Traces[0].Registrations = []snapshot.Registration{
		{Holder: "ring", Addr: huge, Size: 100 * mib, From: 2, Until: 6},
		{Holder: "ring (2)", Addr: huge, Size: 100 * mib, From: 2, Until: 3},
		{Holder: "ring", Addr: shared, Size: 40 * mib, From: 5},
	}
	p = open(t, b, written(t, snap, "recorded"))
	search(p, "rin")
	assert.Equal(t, "0 0 100 100 100 140 40 40 40", text(p, overTime), "a segment that two hold counts once")
	p.Run("app.setMoment(4)")
	assert.Equal(t, "100 MiB in 1 segment", p.Text("#matches"))
	search(p, "ring (2)")
	assert.Equal(t, "0 B in 0 segments", p.Text("#matches"))
	p.Press("Enter")
	assert.Equal(t, 2, moment(p), "it goes to when the communicator held something")
	assert.Equal(t, "Segment of 100 MiB", p.Text("#details h2"))
}

func testAnnotationSearch(t *testing.T, b *browser.Browser) {
	snap := small()
	annotate := func(name string, first, last int) {
		events := snap.Traces[0].Events
		snap.Annotations = append(snap.Annotations,
			snapshot.Annotation{Name: name, UnixMicro: events[first].UnixMicro - 1},
			snapshot.Annotation{Name: name, End: true, UnixMicro: events[last].UnixMicro + 1})
	}
	annotate("epoch", 0, 11)
	annotate("step", 1, 10)
	annotate("forward", 2, 9)
	annotate("Layer 1", 4, 4)
	annotate("Layer 2", 6, 8)
	p := open(t, b, written(t, snap, "annotated"))

	search(p, "layer") // which lies deeper than the chart's lanes
	assert.Equal(t, "512 MiB live in 1 block", p.Text("#matches"))
	assert.Equal(t, []string{"4.70 GiB", "2.50 GiB", "512 MiB"}, listed(p))
	assert.NotEqual(t, painted(p, inChart(p, 6, 7000*mib)), painted(p, inChart(p, 8, 7000*mib)), "a match is shaded")
	p.Press("Enter")
	p.Press("Enter")
	assert.Regexp(t, `(?s)Layer 2.*Most live\s+4.70 GiB at event 7.*as much is live at its end`, p.Text("#details"))
	assert.Equal(t, spikeMoment, moment(p))
	p.Click(inMap(p, spike.Add(1000*mib)))
	assert.Contains(t, p.Text("#details"), "epoch › step › forward › Layer 2")

	p.Click(browser.Point{X: inChart(p, 5, 0).X, Y: number(p, "app.chart.canvas.getBoundingClientRect().y") + 20})
	assert.Regexp(t, `Name\s+step`, p.Text("#details"))
}

func testZoomIsShown(t *testing.T, b *browser.Browser) {
	p := openSized(t, b, written(t, small(), "small"), 1280, 720)
	search(p, "count")
	assert.False(t, inSight(p, "#map-zoom"))
	p.Press("Enter")
	require.Equal(t, "Block of 512 B", p.Text("#details h2"))
	assert.Regexp(t, `zoomed ×[\d,]{4,}`, p.Text("#map-zoom"))
	assert.True(t, inSight(p, "#map-zoom"))
	p.Press("Escape")
	assert.False(t, inSight(p, "#map-zoom"))
	assert.InDelta(t, 1, number(p, "app.map.view.span"), 0)

	assert.False(t, browser.Eval[bool](p, `Array.from({length: 99}, (_, i) => new Viewport(-i / 200, i * 1.01, 0.01)).some(view => {
		view.zoom(3, 0.7), view.zoom(1 / 3, 0.2);
		return view.zoomed;
	})`), "a rounding error is not shown as a zoom")

	p.PressWith(browser.Shift, "W")
	assert.Equal(t, "zoomed ×3.0", p.Text("#map-zoom"))
	start := number(p, "app.map.view.start")
	p.PressWith(browser.Shift, "A")
	assert.Less(t, number(p, "app.map.view.start"), start)
	p.Press("Escape")
	assert.InDelta(t, 1, number(p, "app.map.view.span"), 0)
}
