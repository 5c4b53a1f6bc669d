package viewer_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/e2e/internal/browser"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

// inSight reports whether the first element that matches a selector is in the window, with nothing over its top or its bottom.
func inSight(p *browser.Page, selector string) bool {
	return browser.Eval[bool](p, fmt.Sprintf(`(e => {
		const r = e.getBoundingClientRect();
		return r.height > 0 && [r.top + 2, r.bottom - 2].every(y => e.contains(document.elementFromPoint(r.x + r.width / 2, y)));
	})(document.querySelector(%q))`, selector))
}

// clippedText lists the elements that cut off their text: across, or in the answer also down.
const clippedText = `[...document.querySelectorAll('html, header *:not(input), main *')].filter(e => e.clientWidth > 0 && !e.querySelector(':scope > canvas') &&
	(e.scrollWidth > e.clientWidth + 1 || e.closest('#answer') && e.scrollHeight > e.clientHeight + 1)).map(e => e.tagName + ' ' + e.innerText)`

func testSmallWindows(t *testing.T, b *browser.Browser) {
	snap := recorded(t, "oom.pickle")
	long := calledBy(strings.Repeat("scaled_dot_product_", 5), 1)
	for i := range snap.Traces[0].Events {
		snap.Traces[0].Events[i].Stack = long
	}
	path := written(t, snap, strings.Repeat("a-long-name-", 6)+".pickle")
	for _, size := range [][2]int{{1280, 720}, {640, 720}, {1000, 600}} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			p := openSized(t, b, path, size[0], size[1])
			assert.Empty(t, browser.Eval[[]string](p, clippedText))
			assert.True(t, inSight(p, "#summary"))

			p.Click(p.Find(".culprit"))
			assert.True(t, inSight(p, "#details .blame"))
			assert.True(t, inSight(p, "#map"))
			assert.Empty(t, browser.Eval[[]string](p, clippedText))

			p.Press("Escape")
			p.Run("scrollBy(0, byId('map').getBoundingClientRect().top + 70 - innerHeight)")
			first := snap.Segments[0].Addr.Add(15 * mib)
			p.Click(inMap(p, first))
			assert.True(t, inSight(p, "#details .blame"))
			assert.Equal(t, text(p, "app.history.colourOf(app.selection.block)"), painted(p, inMap(p, first.Add(10*mib))), "and it does not hide the block")

			p.Run("scrollTo(0, 0)")
			search(p, "scaled")
			assert.True(t, inSight(p, "#holder-list .summary"))
			assert.True(t, inSight(p, "#search"))
			p.Press("Escape")

			p.Run("scrollTo(0, 0)")
			p.Press("w")
			require.True(t, inSight(p, "#chart"))
			span, scrolled := number(p, "app.chart.axis.span"), number(p, "scrollY")
			p.Wheel(p.Find("#chart"), -100, browser.Plain)
			require.InDelta(t, span, number(p, "app.chart.axis.span"), 0, "the wheel does not zoom")
			p.Await(fmt.Sprintf("scrollY < %f", scrolled))
		})
	}
}

func testScaleFits(t *testing.T, b *browser.Browser) {
	snap, err := snapfile.ReadFile("../../bench/traces/llama-generate.pickle.gz")
	require.NoError(t, err)
	p := openSized(t, b, written(t, snap, "llama"), 1280, 720)
	opening := text(p, describeView)
	// swing is the share of the plot's height between the least and the most that is live in view.
	swing := func() float64 {
		return number(p, `(({chart, history: {allocated}}) => {
			const first = chart.axis.momentAt(chart.axis.start), last = chart.axis.momentAt(chart.axis.end);
			return (chart.y(allocated.least(first, last)) - chart.y(allocated.most(first, last))) / (chart.bottom - chart.top);
		})(app)`)
	}

	p.Drag(inChart(p, 50_000, 0), inChart(p, 53_000, 0), browser.Shift)
	assert.InDelta(t, 0.8, swing(), 0.2)
	assert.Regexp(t, `^1\.\d+ GiB \+\d+ MiB`, text(p, "app.chart.scale.ticks().map(tick => tick[1]).join(' ')"))
	assert.Contains(t, text(p, "app.chart.offScale"), "GiB reserved")
	assert.Contains(t, p.Text("#chart-zoom"), "zoomed ×7")
	p.Click(p.Find("#from-zero"))
	assert.Less(t, swing(), 0.05)
	p.Press("y")

	start, span := number(p, "app.chart.axis.start"), number(p, "app.chart.axis.span")
	p.Press("d")
	p.Press("d")
	p.Press("a")
	assert.InDelta(t, start+span/4, number(p, "app.chart.axis.start"), 1e-6)
	assert.InDelta(t, 0.8, swing(), 0.2)

	p.Press("End")
	p.Press("]")
	search(p, "no stack")
	p.Click(p.Find("#reset"))
	assert.Equal(t, opening, text(p, describeView))
	assert.NotContains(t, address(p), "#")
}
