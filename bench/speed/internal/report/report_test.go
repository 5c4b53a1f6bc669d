package report

import (
	"encoding/xml"
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The figures are made up, to give round results.
const run = `device: A <GPU>
cpus: 16
speed: a line of the log
BenchmarkReplay/phase=warm/trace=a/allocator=segalloc 1 90 ns/op
BenchmarkReplay/phase=warm/trace=a/allocator=segalloc 1 100 ns/op
BenchmarkReplay/phase=warm/trace=a/allocator=segalloc 1 5000 ns/op
BenchmarkReplay/phase=warm/trace=a/allocator=pytorch 1 300 ns/op
BenchmarkReplay/phase=warm/trace=a/allocator=pytorch 1 500 ns/op
BenchmarkReplay/phase=warm/trace=b/allocator=segalloc 1 100 ns/op
BenchmarkReplay/phase=warm/trace=b/allocator=pytorch 1 1000 ns/op
BenchmarkReplay/phase=warm/trace=c/allocator=segalloc 1 10 ns/op
BenchmarkPair/size=4KiB/goroutines=1/allocator=segalloc 1 100 ns/op
BenchmarkPair/size=4KiB/goroutines=1/allocator=pytorch 1 790 ns/op
BenchmarkRecording/work=pair/goroutines=1/record=nothing/allocator=segalloc 1 100 ns/op
BenchmarkRecording/work=pair/goroutines=1/record=history/allocator=segalloc 1 280 ns/op
BenchmarkRecording/work=replay/trace=a/backend=sim/record=nothing/allocator=segalloc 1 100 ns/op
BenchmarkRecording/work=replay/trace=a/backend=sim/record=history/allocator=segalloc 1 280 ns/op
BenchmarkAttached/work=hit/communicators=0/allocator=segalloc 1 100 ns/op
BenchmarkAttached/work=hit/communicators=8/allocator=segalloc 1 98 ns/op
BenchmarkAttached/work=hit/communicators=64/allocator=segalloc 1 110 ns/op
BenchmarkChurn/among=0/layout=alone/allocator=segalloc 1 100 ns/op 200 B/block
BenchmarkChurn/among=1000000/layout=scattered/allocator=segalloc 1 310 ns/op 128 B/block
BenchmarkSeeding/segments=10000/work=hit/backend=sim/allocator=segalloc 1 1000 ns/op 7 ops-meanwhile 100 worst-ns
BenchmarkSeeding/segments=10000/work=miss/backend=sim/allocator=segalloc 1 1000 ns/op 7 ops-meanwhile 900 worst-ns
`

func parsed(t *testing.T, text string) *Results {
	t.Helper()
	r, err := parse(text)
	require.NoError(t, err)
	return r
}

func TestTables(t *testing.T) {
	text := parsed(t, run).Markdown()
	assert.Contains(t, text, "A <GPU>, 16 CPUs. Figures are medians, unless a table says otherwise.\n")
	for _, row := range []string{
		"| 4 KiB, 1 goroutine | 100 | 790 | 7.9 |",
		"| pair, 1 goroutine | 50.0 | +90.0 |",
		"| warm replay of a, on sim | 100 | +180 |",
		"| 64 | 110 |",
		"| scattered, among 1,000,000 | 310 | 3.1 | 128 |",
		"| 10,000 segments on sim, beside a miss at a time | 1.0 | 7 | 0.9 |",
	} {
		assert.Contains(t, text, "\n"+row+"\n")
	}
	assert.Contains(t, text, `
|  | segalloc | pytorch | speed-up on pytorch |
| --- | --: | --: | --: |
| a | 100 | 400 | 4.0 |
| b | 100 | 1,000 | 10.0 |
| c | 10.0 |  |  |
| mean |  |  | 7.0 |
| geometric mean |  |  | 6.3 |
`)
	assert.NotContains(t, text, "Latency")
	assert.Equal(t, text, parsed(t, "\ufeff"+strings.ReplaceAll(run, "\n", "\r\n")).Markdown())
	assert.Equal(t, text, parsed(t, run+run).Markdown(), "two runs on one machine")
}

func TestSettlingCountsItsCostlyPasses(t *testing.T) {
	const name = "BenchmarkReplay/phase=settling/trace=a/allocator="
	text := name + "segalloc 1 1000 ns/op\n" + strings.Repeat(name+"segalloc 1 100 ns/op\n", 2) + name + "pytorch 1 200 ns/op"
	assert.Contains(t, parsed(t, text).Markdown(), "| a | 400 | 200 | 0.50 |")
}

func TestWithoutPeersThereIsNoSpeedUp(t *testing.T) {
	text := parsed(t, "BenchmarkCrossStream/size=4KiB/allocator=segalloc 1 5 ns/op").Markdown()
	assert.Contains(t, text, "|  | segalloc |\n| --- | --: |\n| 4 KiB, used on a second stream | 5.0 |\n")
	assert.NotContains(t, text, "speed-up")
}

func TestBadResults(t *testing.T) {
	const name = "BenchmarkCrossStream/size=4KiB/allocator=segalloc"
	for text, want := range map[string]string{
		"":                          "no results",
		"BenchmarkOther 1 2 ns/op":  "no results",
		"\n" + name + " 1 2":        "line 2: a result must have",
		name + " 1 2,5 ns/op":       `line 1: "2,5" is not a number`,
		name + " 1 NaN ns/op":       `"NaN" is not a number`,
		run + "device: another one": `device is "another one" here and "A <GPU>" above`,
	} {
		_, err := parse(text)
		assert.ErrorContains(t, err, want)
	}
}

func TestChart(t *testing.T) {
	svg, err := parsed(t, run).Chart()
	require.NoError(t, err)
	var image struct {
		Texts []string `xml:"text"`
		Paths []struct {
			D string `xml:"d,attr"`
		} `xml:"path"`
	}
	require.NoError(t, xml.Unmarshal(svg, &image))
	assert.Subset(t, image.Texts, []string{"A <GPU>", "10 ns", "10 µs", "4.0×", "4 KiB, 1 goroutine"})
	var xs []string
	for _, p := range image.Paths[2:] { // after the legend
		xs = append(xs, strings.Fields(p.D)[0])
	}
	// A power of ten is 180 pixels, from 10 ns at 230.
	assert.Equal(t, []string{"M518.4", "M410.0", "M590.0", "M410.0", "M230.0", "M571.6", "M410.0"}, xs)

	_, err = parsed(t, "BenchmarkChurn/allocator=segalloc 1 5 ns/op").Chart()
	assert.ErrorContains(t, err, "no replays or pairs")
}

func TestNumbers(t *testing.T) {
	for x, want := range map[float64]string{0: "0.0", 99.94: "99.9", 99.96: "100", -123456: "-123,456", 1234567: "1,234,567", math.NaN(): ""} {
		assert.Equal(t, want, number(x))
	}
	for x, want := range map[float64]string{0.025: "0.025", 0.5: "0.50", 0.999: "1.0", math.NaN(): ""} {
		assert.Equal(t, want, ratio(x))
	}
}
