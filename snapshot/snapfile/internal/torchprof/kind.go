package torchprof

import (
	"bytes"
	"regexp"

	"github.com/segalloc/segalloc/internal/format/input"
)

// Kind is which of the profiler's files some JSON is.
type Kind int

// The kinds.
const (
	Other          Kind = iota
	Trace               // for [ReadTrace]
	RawTimeline         // for [ReadTimeline]
	SummedTimeline      // a list of times and a list of sums by category, which is not read
)

// The starts of the kinds. The profiler puts schemaVersion first, but a script that filters a trace may not.
var (
	traceStart  = regexp.MustCompile(`^\s*(\{\s*"schemaVersion"|\[\s*\{[^{}]*"ph"\s*:)`)
	summedStart = regexp.MustCompile(`^\s*\[\s*\[(\s*\]\s*,\s*\[\s*\]|[-\d\s,]+\]\s*,\s*\[\s*\[|(\s*-?\d+\s*,){5})`)
	rawStart    = regexp.MustCompile(`^\s*\[\s*\[\s*[^\s\[\]{]`)
)

// KindOf tells the kinds apart by the start of the JSON in in, and consumes nothing.
func KindOf(in *input.Window) Kind {
	const startBytes, headBytes = 4 << 10, 1 << 20
	in.Fill(headBytes)
	head := in.Rest()[:min(len(in.Rest()), headBytes)]
	start := head[:min(len(head), startBytes)]
	_, afterKey, _ := bytes.Cut(head, []byte(`"traceEvents"`))
	switch {
	case traceStart.Match(start), bytes.HasPrefix(bytes.TrimSpace(afterKey), []byte(":")):
		return Trace
	case summedStart.Match(start):
		return SummedTimeline
	case rawStart.Match(start):
		return RawTimeline
	default:
		return Other
	}
}
