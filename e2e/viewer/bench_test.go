package viewer_test

import (
	"io"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/e2e/internal/browser"
	"github.com/segalloc/segalloc/snapshot/viewer"
)

// frameTimes makes a change in each of 120 frames, and returns the milliseconds from each frame to the
// next. They include the browser's painting, and are never much under the screen's 16.7.
const frameTimes = `async change => {
	const times = [];
	app.chart.axis.fit(), app.map.view.fit(), app.highlightSite(null), app.setMoment(app.history.peak);
	await new Promise(requestAnimationFrame);
	for (let i = 0, last = performance.now(); i < 120; i++) {
		change(i);
		await new Promise(requestAnimationFrame);
		times.push(performance.now() - last);
		last = performance.now();
	}
	return times;
}`

// BenchmarkMillion measures a snapshot with a million events, 100,000 live blocks and 2,200 segments.
func BenchmarkMillion(b *testing.B) {
	snap := training(1_000_000, 100_000)
	path := written(b, snap, "million")
	b.Run("write", func(b *testing.B) {
		for b.Loop() {
			require.NoError(b, viewer.Write(b.Context(), io.Discard, snap, viewer.Options{}))
		}
		info, err := os.Stat(path)
		require.NoError(b, err)
		b.ReportMetric(float64(info.Size())/1e6, "MB")
	})

	chromium := browser.Start(b)
	b.Run("open", func(b *testing.B) {
		var sum float64
		for b.Loop() {
			sum += number(open(b, chromium, path), "performance.now()")
		}
		b.ReportMetric(0, "ns/op")
		b.ReportMetric(sum/float64(b.N), "ms-to-paint")
	})
	for _, c := range []struct{ name, change string }{
		{"zoom chart", "app.chart.axis.zoom(i < 60 ? 1.1 : 1 / 1.1, 0.6), app.redraw('chart')"},
		{"pan chart", "app.chart.axis.show(i * 4000, 500000), app.redraw('chart')"},
		{"scrub", "app.setMoment(110000 + i * 7001)"},
		{"scrub while segments come", "app.setMoment(1000 + i * 800)"},
		{"zoom map", "app.map.view.zoom(i < 60 ? 1.1 : 1 / 1.1, 0.6), app.redraw('map')"},
		{"scroll map", "app.map.box.scrollTop = i * 12, app.redraw('map')"},
		{"search", "byId('search').value = 'layer' + i % 40, app.redraw('search')"},
	} {
		b.Run(c.name, func(b *testing.B) {
			p := open(b, chromium, path)
			var times []float64
			for b.Loop() {
				times = append(times, browser.Eval[[]float64](p, "("+frameTimes+")(i => {"+c.change+"})")...)
			}
			slices.Sort(times)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(times[len(times)/2], "ms/frame")
			b.ReportMetric(times[len(times)*95/100], "p95-ms/frame")
		})
	}
}
