package viewer_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/e2e/internal/browser"
)

// describeView lists what a user sees of the page's state.
const describeView = `[
	...['h1', '#about', '#moment', '#details', '#holders', '#matches', '#map-zoom', '#chart-zoom', '#answer'].map(s => document.querySelector(s).innerText),
	byId('search').value, byId('device').value, document.documentElement.dataset.theme, app.chart.axis.byTime, app.chart.isFitted,
	...[app.chart.axis.start, app.chart.axis.end, app.map.view.start * 1e6, app.map.view.end * 1e6, app.map.box.scrollTop].map(x => x.toFixed(1)),
].join('\n')`

// address returns the file and the view that the page's address has, once it is up to date.
func address(p *browser.Page) string {
	p.Await("!app.address.timer")
	return strings.TrimPrefix(text(p, "location.href"), "file://")
}

func testAddressKeepsTheView(t *testing.T, b *browser.Browser) {
	snap := recorded(t, "gpt2-stacks.pickle.gz")
	other := small()
	other.Traces[0].Device = 2
	for i := range other.Segments {
		other.Segments[i].Device = 2
	}
	snap.Traces = append(snap.Traces, other.Traces...)
	snap.Segments = append(snap.Segments, other.Segments...)
	path := written(t, snap, "two devices")
	chooseDevice := func(p *browser.Page) {
		p.Run("byId('device').selectedIndex = 0; byId('device').dispatchEvent(new Event('change'))")
	}

	for name, act := range map[string]func(*browser.Page){
		"a match, zoomed": func(p *browser.Page) {
			chooseDevice(p)
			search(p, "cross_entropy")
			p.Press("Enter")
			p.Press("Enter")
			p.Click(p.Find("#chart-in"))
			p.Click(p.Find("#by-time"))
			require.Contains(t, p.Text("#map-zoom"), "×")
		},
		"an annotation": func(p *browser.Page) {
			chooseDevice(p)
			search(p, "Optimizer.step#")
			p.Click(p.Find(".holder-row"))
			require.Equal(t, "Annotation", p.Text("#details h2"))
		},
		"a segment and a site": func(p *browser.Page) {
			p.Press("p")
			p.Click(p.Find(".verdict button"))
			p.Click(inMap(p, huge.Add(4000*mib)))
			p.Click(p.Find(".holder-row"))
			p.Press("y")
			p.Click(p.Find("#theme"))
			require.Equal(t, "Segment of 8 GiB", p.Text("#details h2"))
		},
		"an earlier failure": func(p *browser.Page) { p.Press("f") },
		"no selection":       func(p *browser.Page) { p.Press("Escape") },
	} {
		t.Run(name, func(t *testing.T) {
			p := open(t, b, path)
			opening := text(p, describeView)
			assert.Equal(t, path, address(p))
			act(p)
			view, copied := text(p, describeView), address(p)
			require.NotEqual(t, opening, view)

			p.Reload()
			p.Run("await ready")
			assert.Equal(t, view, text(p, describeView), "after a reload")
			p.Run("await new Promise(done => { addEventListener('hashchange', done); location.hash = '' })")
			assert.Equal(t, opening, text(p, describeView), "after the address is edited")
			assert.Equal(t, view, text(open(t, b, copied), describeView), "in another tab")
		})
	}

	p := open(t, b, path)
	p.Click(inMap(p, crumb))
	p.Click(p.Find("#details .bar button"))
	p = openSized(t, b, address(p), 640, 720)
	assert.Equal(t, text(p, "app.history.colourOf(app.selection.block)"), painted(p, inMap(p, crumb+256)), "a window of another size shows the same block")
}

func testOddAddresses(t *testing.T, b *browser.Browser) {
	path := written(t, small(), "small")
	for _, view := range []string{
		"device=9&at=x&chart=1&map=a,b,c&theme=blue&site=absent&%",
		"at=1e99&select=block,0x1,2&chart=-5,0&map=9,-1,1e30",
		"at=-3&select=segment,0xffffffffffffffffff,NaN",
		"select=event,2.5", "select=annotation,1,absent", "select=",
	} {
		p := open(t, b, path+"#"+view)
		assert.Contains(t, p.Text("#summary"), "failed", view)
		assert.NotRegexp(t, "NaN|undefined|Infinity", p.Text("body")+address(p), view)
	}
}

// Chromium ignores a page that changes its address 200 times in ten seconds, and says so on the console.
func testManyChangesOfAddress(t *testing.T, b *browser.Browser) {
	p := open(t, b, written(t, recorded(t, "gpt2-stacks.pickle.gz"), "gpt2"))
	p.Run("for (let m = 1; m <= 300; m++) app.setMoment(m), app.address.save()")
	assert.True(t, strings.HasSuffix(address(p), "#at=300"), address(p))
}
