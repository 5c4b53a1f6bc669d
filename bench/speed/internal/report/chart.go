package report

import (
	"bytes"
	"errors"
	"fmt"
	"html"
	"math"
	"slices"
)

// The chart's geometry, in pixels.
const (
	chartWidth = 900
	margin     = 20
	plotLeft   = 230
	plotRight  = 770
	rowHeight  = 22
	firstRow   = 126
)

// The chart has a ground of its own, so it can be read on a page of either theme whichever the browser prefers.
const style = `
svg { --ground: #fff; --ink: #1f2328; --faint: #59636e; --grid: #dfe3e8; --c0: #0860ca; --c1: #d1490b; --c2: #9a6700; --c3: #1a7f5a; --c4: #8250df }
@media (prefers-color-scheme: dark) {
  svg { --ground: #0d1117; --ink: #e6edf3; --faint: #9da7b3; --grid: #2b323b; --c0: #58a6ff; --c1: #ff8a4c; --c2: #e3b341; --c3: #4ac9a0; --c4: #c297ff }
}
text { font: 13px system-ui, sans-serif; fill: var(--ink) }
line { stroke: var(--grid) }
.faint { font-size: 12px; fill: var(--faint) }
.strong { font-weight: 600 }
.end { text-anchor: end }
.middle { text-anchor: middle }
`

// marker is how an allocator is drawn. The shapes differ, so colour is not needed to tell them apart.
type marker struct {
	allocator, path string
	filled          bool
}

var markers = []marker{
	{ours, "m-5.5 0a5.5 5.5 0 1 0 11 0a5.5 5.5 0 1 0-11 0", true},
	{pytorch, "m-4.5-4.5h9v9h-9z", true},
	{"pytorch-expandable", "m0-7 7 7-7 7-7-7z", false},
	{"cuMemAllocAsync", "m0-6 6 11h-12z", false},
	{"cuMemAlloc", "m-4.5-4.5 9 9m0-9-9 9", false},
}

// chart is a row of dots for each benchmark, on one logarithmic axis of time.
type chart struct {
	*Results
	body      bytes.Buffer
	low, high float64 // the axis's ends, as powers of ten
}

// Chart returns an SVG image of the replays and the pairs.
func (r *Results) Chart() ([]byte, error) {
	groups := []struct {
		title      string
		benchmarks []string
	}{
		{"Warm replay", r.benchmarks(warm)},
		{"Cached pair", r.benchmarks(pairs...)},
		{"Passes 2 to 10", r.benchmarks(settling)},
		{"First pass", r.benchmarks(first)},
	}
	all := r.benchmarks(append([]string{warm, settling, first}, pairs...)...)
	c := &chart{Results: r, low: math.Inf(1), high: math.Inf(-1)}
	for _, b := range all {
		for _, m := range markers {
			if ns := r.timeOf(b, m.allocator); ns > 0 {
				c.low, c.high = min(c.low, math.Floor(math.Log10(ns))), max(c.high, math.Floor(math.Log10(ns))+1)
			}
		}
	}
	if c.low > c.high {
		return nil, errors.New("there are no replays or pairs to draw")
	}
	c.heading(r.allocators(all))
	y := float64(firstRow)
	for _, g := range groups {
		if len(g.benchmarks) > 0 {
			y = c.group(g.title, g.benchmarks, y)
		}
	}
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%.0[2]f" viewBox="0 0 %[1]d %.0[2]f" role="img">
<title>The time that each allocator takes</title>
<style>%[3]s</style>
<rect width="100%%" height="100%%" rx="6" style="fill:var(--ground)"/>
%[4]s</svg>
`, chartWidth, y-rowHeight, style, &c.body), nil
}

func (c *chart) heading(allocators []string) {
	c.text(margin, 28, "strong", "Time for an operation of a replay, or for a pair; left is faster. Speed-ups are on pytorch.")
	c.text(margin, 48, "faint", c.setting(deviceKeys))
	c.text(margin, 65, "faint", c.setting(hostKeys))
	x := float64(margin + 6)
	for i, m := range markers {
		if slices.Contains(allocators, m.allocator) {
			c.mark(i, x, 90)
			c.text(x+13, 94, "", m.allocator)
			x += 44 + 7.5*float64(len(m.allocator))
		}
	}
}

// group draws a title, an axis and rows from y on, and returns where the next group begins.
func (c *chart) group(title string, benchmarks []string, y float64) float64 {
	c.text(margin, y, "strong", title)
	if len(c.speedUps(benchmarks)) > 0 {
		c.text(chartWidth-margin, y, "faint end", "speed-up")
	}
	for power := c.low; power <= c.high; power++ {
		x := c.x(math.Pow(10, power))
		c.text(x, y, "faint middle", tick(power))
		c.line(x, y+7, x, y+7+rowHeight*float64(len(benchmarks)))
	}
	for _, b := range benchmarks {
		y += rowHeight
		c.text(margin, y, "", describe(b))
		c.line(plotLeft, y-4, plotRight, y-4)
		for i, m := range slices.Backward(markers) {
			if ns := c.timeOf(b, m.allocator); ns > 0 {
				c.mark(i, c.x(ns), y-4)
			}
		}
		if x := c.speedUp(b); x > 0 {
			c.text(chartWidth-margin, y, "strong end", ratio(x)+"×")
		}
	}
	return y + 2*rowHeight
}

func (c *chart) x(ns float64) float64 {
	return plotLeft + (plotRight-plotLeft)*(math.Log10(ns)-c.low)/(c.high-c.low)
}

// tick names a power of ten of nanoseconds.
func tick(power float64) string {
	units := []string{"ns", "µs", "ms", "s"}
	unit := min(max(int(power)/3, 0), len(units)-1)
	return fmt.Sprintf("%.4g %s", math.Pow(10, power-3*float64(unit)), units[unit])
}

func (c *chart) text(x, y float64, class, text string) {
	fmt.Fprintf(&c.body, "<text x=\"%.1f\" y=\"%.1f\" class=%q>%s</text>\n", x, y, class, html.EscapeString(text))
}

func (c *chart) line(x1, y1, x2, y2 float64) {
	fmt.Fprintf(&c.body, "<line x1=\"%.1f\" y1=\"%.1f\" x2=\"%.1f\" y2=\"%.1f\"/>\n", x1, y1, x2, y2)
}

func (c *chart) mark(i int, x, y float64) {
	paint := "fill:none;stroke-width:1.8;stroke"
	if markers[i].filled {
		paint = "fill"
	}
	fmt.Fprintf(&c.body, "<path d=\"M%.1f %.1f%s\" style=\"%s:var(--c%d)\"/>\n", x, y, markers[i].path, paint, i)
}
