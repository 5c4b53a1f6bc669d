package viewer_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/e2e/internal/browser"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// TestPage runs the tests of the page, in one browser.
func TestPage(t *testing.T) {
	b := browser.Start(t)
	for _, test := range []struct {
		name string
		run  func(*testing.T, *browser.Browser)
	}{
		{"answer", testAnswer},
		{"click", testClick},
		{"jumps", testJumps},
		{"chart zoom", testChartZoom},
		{"map zoom", testMapZoom},
		{"search", testSearch},
		{"registrations", testRegistrations},
		{"devices", testDevices},
		{"hostile names", testHostileNames},
		{"requests are seen", testRequestsAreSeen},
		{"agrees with the timeline", testAgreesWithTimeline},
		{"a block that spans pages", testSpanningBlock},
		{"totals without segments", testTotals},
		{"spike", testSpike},
		{"numbered blocks", testNumberedBlocks},
		{"annotations", testAnnotations},
		{"odd files", testOddFiles},
		{"the address keeps the view", testAddressKeepsTheView},
		{"an address from elsewhere", testOddAddresses},
		{"a long drag", testManyChangesOfAddress},
		{"communicators over time", testCommunicatorSearch},
		{"a search says what is live", testSearchSaysWhatIsLive},
		{"the tooltip follows", testTooltipFollows},
		{"a segment's history", testSegmentHistory},
		{"one verdict", testOneVerdict},
		{"a scale that fits", testScaleFits},
		{"small windows", testSmallWindows},
		{"the zoom is shown", testZoomIsShown},
		{"annotations are searched", testAnnotationSearch},
		{"cut short", testCutShort},
		{"partial lists", testPartialLists},
		{"no stack", testWhyNoStack},
	} {
		t.Run(test.name, func(t *testing.T) { test.run(t, b) })
	}
}

// inMap returns where an address is drawn.
func inMap(p *browser.Page, addr device.Ptr) browser.Point {
	return browser.Eval[browser.Point](p, fmt.Sprintf(`(({map, history}) => {
		const position = history.position(%dn), box = map.boxOf(position), r = map.canvas.getBoundingClientRect();
		return {x: r.x + map.x(box, position), y: r.y + box.top + 5 - map.box.scrollTop};
	})(app)`, uint64(addr)))
}

// inChart returns where so many bytes are at a moment.
func inChart(p *browser.Page, m int, bytes device.Size) browser.Point {
	return browser.Eval[browser.Point](p, fmt.Sprintf(`(({chart}) => {
		const r = chart.canvas.getBoundingClientRect();
		return {x: r.x + chart.x(chart.axis.middle(%d)), y: r.y + chart.y(%d)};
	})(app)`, m, int64(bytes)))
}

// painted returns the colour that a canvas has at a point.
func painted(p *browser.Page, at browser.Point) string {
	return browser.Eval[string](p, fmt.Sprintf(`((x, y) => {
		const canvas = document.elementFromPoint(x, y), r = canvas.getBoundingClientRect();
		const copy = new OffscreenCanvas(1, 1).getContext('2d');
		copy.drawImage(canvas, -Math.floor(x - r.x), -Math.floor(y - r.y));
		return '#' + [...copy.getImageData(0, 0, 1, 1).data].slice(0, 3).map(c => c.toString(16).padStart(2, '0')).join('');
	})(%f, %f)`, at.X, at.Y))
}

func text(p *browser.Page, script string) string { return browser.Eval[string](p, script) }

func number(p *browser.Page, script string) float64 { return browser.Eval[float64](p, script) }

func moment(p *browser.Page) int { return browser.Eval[int](p, "app.moment") }

func search(p *browser.Page, query string) {
	p.Press("Escape")
	p.Press("/")
	p.Type(query)
}

func testAnswer(t *testing.T, b *browser.Browser) {
	snap := recorded(t, "oom.pickle")
	why, err := analysis.Explain(t.Context(), snap, analysis.ExplainOptions{})
	require.NoError(t, err)
	p := open(t, b, written(t, snap, "oom.pickle"))
	assert.Equal(t, why.Summary, p.Text("#summary"))
	assert.Contains(t, p.Text("#details"), "Failed request for 900 MiB")
	assert.Equal(t, why.Advice[0].Setting, p.Text(".setting code"))
	assert.Equal(t, "replayed", p.Text(".advice .tag"))
	assert.Contains(t, p.Text(".advice"), "python -m segalloc_torch train.py")
	assert.Equal(t, len(why.Trials), browser.Eval[int](p, "document.querySelectorAll('.trial').length"))
	assert.Greater(t, number(p, "Math.min(app.chart.height, app.map.height)"), 150.0)

	pins := why.Findings[0].Blocks
	require.Len(t, pins, 4)
	for i, pin := range pins {
		p.Press("Home")
		p.Click(p.Find(fmt.Sprintf(".culprit:nth-child(%d)", i+1)))
		assert.Contains(t, p.Text("#details"), pin.Addr.String())
		assert.Contains(t, p.Text("#details"), "This block pins its segment.")
		assert.Equal(t, why.Failure.Event+1, moment(p))
	}
	p.Click(p.Find(".setting button"))
	assert.Equal(t, why.Advice[0].Setting, text(p, "getSelection().toString()"))
}

func testClick(t *testing.T, b *browser.Browser) {
	p := open(t, b, written(t, small(), "small"))
	for _, c := range []struct {
		addr, inside device.Ptr
		title, frame string
	}{
		{weights, weights.Add(1000 * mib), "Block of 2 GiB", "load\n/src/model.py:10"},
		{shared, shared.Add(200 * mib), "Block of 512 MiB", "bucket\n/src/model.py:30"},
		{waiting, waiting.Add(100 * mib), "Block of 256 MiB", "bucket\n/src/model.py:31"},
		{crumb, crumb, "Block of 512 B", "count\n/src/model.py:20"},
	} {
		p.Click(inMap(p, c.inside))
		assert.Equal(t, c.title, p.Text("#details h2"))
		assert.Equal(t, c.addr.String(), p.Text("#details .mono"))
		assert.Equal(t, c.frame, p.Text(".frame.user"))
		assert.Equal(t, c.addr == waiting, p.Text("#details .tag") == "pending free")
	}
	assert.Equal(t, "2 framework frames\ncount\n/src/model.py:20\nmain\n/src/train.py:7", p.Text(".stack"))
	p.Click(p.Find(".stack summary"))
	assert.Contains(t, p.Text(".stack"), "linear\n/usr/lib/python3/site-packages/torch/nn/functional.py:11\n_call_impl")

	at := inMap(p, weights.Add(1000*mib))
	assert.Equal(t, text(p, "getComputedStyle(document.querySelector('.holder-row .swatch')).backgroundColor"), rgb(t, painted(p, at)))
	p.Hover(at)
	assert.Contains(t, p.Text("#tip"), "[weights] load (model.py:10)")

	p.Click(inMap(p, spike.Add(1000*mib))) // which is free by now
	assert.Equal(t, "Segment of 8 GiB", p.Text("#details h2"))
	p.Press("p")
	p.Click(inMap(p, spike.Add(1000*mib)))
	assert.Equal(t, "attend\n/src/model.py:40", p.Text(".frame.user"))
}

func rgb(t *testing.T, hex string) string {
	var r, g, b int
	_, err := fmt.Sscanf(hex, "#%02x%02x%02x", &r, &g, &b)
	require.NoError(t, err)
	return fmt.Sprintf("rgb(%d, %d, %d)", r, g, b)
}

func testJumps(t *testing.T, b *browser.Browser) {
	p := open(t, b, written(t, small(), "small"))
	assert.Equal(t, secondFailure, moment(p), "it opens at the last failure")
	assert.Equal(t, "regrow\n/src/model.py:60", p.Text(".frame.user"))

	p.Click(p.Find("#to-peak"))
	assert.Equal(t, spikeMoment, moment(p))
	assert.Equal(t, "Allocated 1.95 GiB at "+spike.String()+" · attend (model.py:40)", p.Text("#event"))
	assert.Equal(t, "4.70 GiB live 10 GiB reserved", strings.Join(strings.Fields(p.Text("#totals")), " "))
	assert.Contains(t, p.Text(".holder-row:nth-child(2)"), "attend")
	p.Press("ArrowRight")
	assert.Contains(t, p.Text("#event"), "Freed 1.95 GiB")
	assert.NotContains(t, p.Text("#holder-list"), "attend")

	p.Click(p.Find("#to-end"))
	assert.Equal(t, smallNow, moment(p))
	for _, want := range []int{secondFailure, firstFailure} {
		p.Click(p.Find("#to-failure"))
		assert.Equal(t, want, moment(p))
	}
	assert.Contains(t, p.Text("#event"), "a request for 4.88 GiB failed")

	p.Drag(inChart(p, 2, 0), inChart(p, 5, 0), browser.Plain)
	assert.Equal(t, 5, moment(p))
	p.Click(p.Find("#by-time"))
	p.Click(inChart(p, 3, 0))
	assert.Equal(t, "Event 3 · 22 µs", p.Text("#moment"))
}

func testChartZoom(t *testing.T, b *browser.Browser) {
	p := open(t, b, written(t, training(10_000, 100), "training"))
	whole, at := number(p, "app.chart.axis.span"), inChart(p, 3000, 0)
	p.Wheel(at, -200, browser.Ctrl)
	assert.Less(t, number(p, "app.chart.axis.span"), whole*0.6)
	assert.InDelta(t, at.X, inChart(p, 3000, 0).X, 1.5, "what is under the pointer stays there")

	p.Drag(inChart(p, 2000, 0), inChart(p, 4000, 0), browser.Shift)
	assert.InDelta(t, 2000, number(p, "app.chart.axis.start"), 20)
	assert.InDelta(t, 4000, number(p, "app.chart.axis.end"), 20)
	from, to := inChart(p, 3000, 0), inChart(p, 2500, 0)
	from.Y += 12 // on the scale
	p.Drag(from, to, browser.Plain)
	assert.InDelta(t, 2500, number(p, "app.chart.axis.start"), 20)

	p.Click(p.Find("#to-end"))
	assert.InDelta(t, whole, number(p, "app.chart.axis.end"), 1e-6, "the view follows a jump")
	p.Click(p.Find("#chart-fit"))
	assert.InDelta(t, whole, number(p, "app.chart.axis.span"), 1e-6)
}

func testMapZoom(t *testing.T, b *browser.Browser) {
	p := open(t, b, written(t, small(), "small"))
	width := func() float64 { return inMap(p, crumb+512).X - inMap(p, crumb).X }
	before := width()
	p.Wheel(inMap(p, crumb), -100, browser.Ctrl)
	assert.Greater(t, width(), 1.5*before)

	p.Click(inMap(p, crumb))
	p.Click(p.Find("#details .bar button"))
	assert.Greater(t, width(), 300.0, "512 bytes of 8 GiB")
	assert.Equal(t, text(p, "app.history.colourOf(app.selection.block)"), painted(p, inMap(p, crumb+256)))
	assert.Equal(t, text(p, "app.theme.free"), painted(p, inMap(p, crumb+600)))
	p.Click(p.Find("#map-fit"))
	assert.InEpsilon(t, before, width(), 1e-3)
}

func testSearch(t *testing.T, b *browser.Browser) {
	p := open(t, b, written(t, small(), "small"))
	for query, want := range map[string]string{
		"BUCKET":                "512 MiB live in 1 block",
		"model.py:31":           "0 B live in 0 blocks", // its free is pending
		"_call_impl":            "2.50 GiB live in 3 blocks",
		"weights":               "2 GiB live in 1 block",
		"tensor-par":            "2 GiB in 1 segment",
		"gradients":             "2 GiB in 1 segment",
		(crumb + 100).String():  "512 B live in 1 block",
		(crumb + 1000).String(): "8 GiB in 1 segment",
		"0x7f0":                 "512 MiB live in 1 block",
		"absent":                "No match",
	} {
		search(p, query)
		assert.Equal(t, want, p.Text("#matches"), query)
	}

	search(p, "bucket")
	dim := text(p, "app.theme.dim")
	assert.Equal(t, dim, painted(p, inMap(p, weights.Add(1000*mib))))
	assert.NotEqual(t, dim, painted(p, inMap(p, shared.Add(200*mib))))
	assert.Equal(t, dim, painted(p, inChart(p, 3, 400*mib)))
	assert.Equal(t, text(p, "app.theme.accent"), painted(p, inChart(p, 6, 400*mib)))
	for _, want := range []device.Ptr{shared, waiting, shared} {
		p.Press("Enter")
		assert.Equal(t, want.String(), p.Text("#details .mono"))
	}
	assert.Equal(t, "1 of 2 · 512 MiB live in 1 block", p.Text("#matches"))

	search(p, "attend")
	p.Press("Enter")
	assert.Equal(t, spikeMoment, moment(p), "it goes to when the match was there")
	p.Press("Escape")
	assert.NotEqual(t, dim, painted(p, inMap(p, weights.Add(1000*mib))))
}

func testRegistrations(t *testing.T, b *browser.Browser) {
	p := open(t, b, written(t, small(), "small"))
	stripe := func(addr device.Ptr, i int) string {
		at := inMap(p, addr.Add(700*mib))
		at.Y += number(p, "app.map.layout.density.bar") - 2 + 3*float64(i)
		return painted(p, at)
	}
	for i, name := range []string{"data-parallel", "tensor-parallel"} {
		assert.Equal(t, text(p, "app.history.holderColours.get('"+name+"')"), stripe(shared, i))
		assert.Equal(t, text(p, "app.theme.card"), stripe(huge, i))
		assert.Contains(t, p.Text("#map-keys"), name)
	}
	p.Click(inMap(p, shared.Add(700*mib)))
	assert.Regexp(t, `Registered\s+data-parallel\s+tensor-parallel\s+\(as of the snapshot\)`, p.Text("#details"))
	p.Press("End")
	assert.NotContains(t, p.Text("#details"), "as of the snapshot")
	p.Click(inMap(p, weights.Add(700*mib)))
	assert.Regexp(t, `Registered\s+with no communicator`, p.Text("#details"))

	snap := small()
	events := &snap.Traces[0].Events
	*events = append(*events, trace.Event{Action: trace.SegmentFree, Addr: 0x1000_0000, Size: 1024 * mib})
	p = open(t, b, written(t, snap, "released"))
	p.Click(inMap(p, 0x2000_0000))
	assert.Contains(t, p.Text("#details"), "not known: it was released before the snapshot")
	assert.Contains(t, p.Text("#map-keys"), "not known")

	for i := range *events {
		(*events)[i].Seq = uint64(i + 1)
	}
	last := uint64(len(*events))
	snap.Traces[0].RegistrationsFrom = 1
	snap.Traces[0].Registrations = []snapshot.Registration{
		{Holder: "pipeline", Addr: 0x1000_0000, Size: 1024 * mib, From: 1, Until: last},
		{Holder: "late", Addr: shared, Size: mib, From: last},
	}
	p = open(t, b, written(t, snap, "recorded"))
	p.Click(inMap(p, 0x2000_0000))
	assert.Regexp(t, `Registered\s+pipeline`, p.Text("#details"))
	assert.NotRegexp(t, "not known|as of the snapshot", p.Text("#details")+p.Text("#map-keys"))
	p.Click(inMap(p, shared.Add(700*mib)))
	assert.Regexp(t, `Registered\s+with no communicator`, p.Text("#details"))
	p.Press("End")
	assert.Regexp(t, `Registered\s+late`, p.Text("#details"))
}

func testDevices(t *testing.T, b *browser.Browser) {
	snap := small()
	snap.Segments = append(snap.Segments, snapshot.Segment{
		Device: 3, Addr: shared, Size: 20 * mib, Blocks: []snapshot.Block{{Addr: shared, Size: 20 * mib, State: snapshot.Allocated, Stack: calledBy("elsewhere", 3)}},
	})
	p := open(t, b, written(t, snap, "two"))
	assert.Equal(t, "Device 0 · out of memory\nDevice 3", p.Text("#device"))
	p.Run("byId('device').selectedIndex = 1; byId('device').dispatchEvent(new Event('change'))")
	assert.Contains(t, p.Text("#answer"), "RecordHistory")
	p.Click(inMap(p, shared.Add(mib)))
	assert.Equal(t, "elsewhere\n/src/model.py:3", p.Text(".frame.user"))

	light := painted(p, p.Find("#map"))
	p.Click(p.Find("#theme"))
	assert.NotEqual(t, light, painted(p, p.Find("#map")))
	p.Resize(400, 800, 2)
	p.Run("await new Promise(requestAnimationFrame)")
	assert.LessOrEqual(t, number(p, "document.documentElement.scrollWidth"), 400.0)
	assert.Equal(t, 2*browser.Eval[int](p, "app.map.box.clientWidth"), browser.Eval[int](p, "app.map.canvas.width"))
}

func testHostileNames(t *testing.T, b *browser.Browser) {
	const markup = `</script><img src=x onerror="window.ran=1"><!--{{data}}`
	evil := func(what string) string { return what + markup + "\x1b[2J\u202e" }
	shown := func(what string) string { return what + markup + `\x1b[2J\u202e` }
	stack := trace.NewStack(trace.Frame{Function: "</script><img onerror=window.ran=1>", File: evil("file") + ".py", Line: 1})
	var s script
	s.do(trace.SegmentAlloc, shared, 20*mib, stack)
	s.do(trace.Alloc, shared, 10*mib, stack).Label = evil("label")
	s.do(trace.OOM, 0, 30*mib, stack)
	snap := s.snapshot()
	snap.Segments[0].Pool, snap.Segments[0].Registered, snap.Settings = evil("pool"), []string{evil("comm")}, evil("settings")
	snap.Devices = []snapshot.Device{{Name: evil("gpu")}}
	snap.Annotations = []snapshot.Annotation{{Name: evil("range"), UnixMicro: 1}}

	path := written(t, snap, evil("title"))
	source, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.NotContains(t, string(source), "onerror=")

	p := open(t, b, path)
	assert.Equal(t, shown("title"), p.Text("h1"))
	assert.Equal(t, shown("title")+" · segalloc", text(p, "document.title"))
	assert.Contains(t, p.Text("#about"), shown("gpu"))
	assert.Contains(t, p.Text("#about"), shown("settings"))
	p.Click(inMap(p, shared.Add(15*mib)))
	assert.Contains(t, p.Text("#details"), shown("pool"))
	p.Click(inMap(p, shared.Add(mib)))
	assert.Equal(t, "</script><img onerror=window.ran=1>\n"+shown("file")+".py:1", p.Text(".frame.user"))
	assert.Contains(t, p.Text("#details"), shown("label"))
	search(p, "<img")
	assert.Regexp(t, `(?s)10 MiB live now.*20 MiB in 1 segment`, p.Text("#holder-list"))
	p.Hover(inMap(p, shared.Add(2*mib)))
	assert.Contains(t, p.Text("#tip"), shown("comm"))

	assert.Zero(t, number(p, "document.images.length"))
	assert.Equal(t, "undefined", text(p, "typeof ran"))
	assert.NotRegexp(t, "[\x1b\u202e]", text(p, "document.documentElement.textContent"))
}

// testRequestsAreSeen shows that what open checks can fail, and that the page's policy stops what a fault would let through.
func testRequestsAreSeen(t *testing.T, b *browser.Browser) {
	var hits atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { hits.Add(1) }))
	defer server.Close()
	fetchImage := func(path string) *browser.Page {
		p := b.NewPage(t)
		p.Load("file://" + path)
		p.Run("await new Promise(done => Object.assign(new Image(), {onerror: done, src: '" + server.URL + "/image'}))")
		return p
	}

	p := fetchImage(written(t, small(), "small"))
	assert.Contains(t, strings.Join(p.Complaints(), ""), "img-src")
	assert.Zero(t, hits.Load())
	assert.Equal(t, "TypeError", text(p, "try { document.body.innerHTML = '<b>' } catch (error) { error.name }"))

	unguarded := filepath.Join(t.TempDir(), "unguarded.html")
	require.NoError(t, os.WriteFile(unguarded, []byte("<script>missing()</script>"), 0o600))
	p = fetchImage(unguarded)
	assert.Contains(t, p.Requests(), server.URL+"/image")
	assert.Contains(t, strings.Join(p.Complaints(), ""), "missing is not defined")
	assert.Positive(t, hits.Load())
}
