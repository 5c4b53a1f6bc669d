package snapfile_test

import (
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

const (
	header = "Thread,Time,Action,Pointer,Size,Stream\n"
	log    = header +
		"7,23:59:59.999998,allocate,0x7f00,1048576,0x55e0\n" +
		"7,00:00:00.000001,allocate failure,(nil),999,0\n" +
		"8,23:59:59.999999,free,0x7f00,1048576,0x55e0\n"
)

func logged(times bool) *snapshot.Snapshot {
	const midnight = 24 * 3600e6
	events := []trace.Event{
		{Seq: 1, Action: trace.Alloc, Addr: 0x7f00, Size: 1 << 20, Stream: 0x55e0, UnixMicro: midnight - 2},
		{Seq: 2, Action: trace.OOM, Size: 999, UnixMicro: midnight + 1},
		{Seq: 3, Action: trace.FreeRequested, Addr: 0x7f00, Size: 1 << 20, Stream: 0x55e0, UnixMicro: midnight - 1},
		{Seq: 4, Action: trace.FreeCompleted, Addr: 0x7f00, Size: 1 << 20, Stream: 0x55e0, UnixMicro: midnight - 1},
	}
	for i := 0; i < len(events) && !times; i++ {
		events[i].UnixMicro = 0
	}
	return &snapshot.Snapshot{Source: snapshot.RMM, Traces: []snapshot.Trace{{Events: events}}}
}

func with(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(log) }

func withSize(size string) string { return with("1048576", size) }

func TestLogsAsSpreadsheetsSaveThem(t *testing.T) {
	for name, text := range map[string]string{
		"as RMM writes it":      log,
		"gzipped":               string(gzipped(t, []byte(log))),
		"an older clock":        with(".", ":"),
		"Windows":               "\ufeff" + with("\n", "\r\n"),
		"old Mac":               with("\n", "\r"),
		"semicolons":            "sep=;\r\n" + with(",", ";", ".", ",", "\n", "\r\n"),
		"quotes":                regexp.MustCompile(`[^,\n]+`).ReplaceAllString(log, `"$0"`),
		"blank rows":            ",,,,,\n\n" + with("\n", "\n,,,,,\n\n"),
		"empty columns":         with("\n", ",,\n"),
		"comments":              with("\n8,", "\n# a note\n###\n#7,t,free,0x1,1,0\n8,"),
		"error cells":           with("\n7,", "\n#N/A,", "\n8,", "\n#DIV/0!,"),
		"upper case":            strings.ToUpper(log),
		"a title like JSON":     "[run 3]\n{draft}\n" + log,
		"thousands by commas":   withSize(`"1,048,576"`),
		"thousands by points":   withSize(`"1.048.576,00"`),
		"thousands by spaces":   withSize("1\u202f048\u202f576"),
		"decimals":              with("1048576", "1048576.0", ",0\n", ",0.0\n"),
		"exact, and scientific": withSize("1.048576E+06"),
	} {
		assert.Equal(t, logged(true), mustRead(t, text), name)
	}
	for name, text := range map[string]string{
		"minutes and seconds": with("23:59:59.999998", "59:60.0"),
		"a fraction of a day": with("23:59:59.999999", "0.99999999"),
		"no such column":      with("Time", "When"),
	} {
		assert.Equal(t, logged(false), mustRead(t, text), name)
	}
	assert.Equal(t, &snapshot.Snapshot{Source: snapshot.RMM}, mustRead(t, header))
}

func TestLogsThatSpreadsheetsSpoil(t *testing.T) {
	for text, want := range map[string]string{
		withSize("1.05E+06"):                  `line 2: the size "1.05E+06" is in scientific notation, which has lost digits`,
		withSize("512.000"):                   `line 2: the size "512.000" may have a thousands separator or three decimals`,
		withSize("1,048,576"):                 "line 2: 8 fields under a header of 6; a number may have a ',' in it",
		withSize("1 MiB"):                     `line 2: the size "1 MiB" is not a whole number of bytes`,
		withSize("\x1b[2J"):                   `line 2: the size "\x1b[2J"`,
		with("0x55e0", "5.50E+01"):            `line 2: the stream "5.50E+01" is not hexadecimal: a spreadsheet took it for a number`,
		"a\r\n" + with("\n", "\r\n") + "8,,x": "line 6: only 3 of 6 fields",
	} {
		assert.ErrorContains(t, refusal(text), want)
	}
}
