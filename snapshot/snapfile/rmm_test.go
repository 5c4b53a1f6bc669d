package snapfile_test

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/internal/timeline"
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

func TestLogsAsTheyAreSaved(t *testing.T) {
	for name, text := range map[string]string{
		"as RMM writes it":  log,
		"gzipped":           string(gzipped(t, []byte(log))),
		"an older clock":    with(".", ":"),
		"Windows":           "\ufeff" + with("\n", "\r\n"),
		"old Mac":           with("\n", "\r"),
		"semicolons":        "sep=;\r\n" + with(",", ";", ".", ",", "\n", "\r\n"),
		"quotes":            regexp.MustCompile(`[^,\n]+`).ReplaceAllString(log, `"$0"`),
		"blank rows":        ",,,,,\n\n" + with("\n", "\n,,,,,\n\n"),
		"empty columns":     with("\n", ",,\n"),
		"comments":          with("\n8,", "\n# a note\n###\n# padded,,,,,\n8,"),
		"upper case":        strings.ToUpper(log),
		"a title like JSON": "[run 3]\n{draft}\n" + log,
		"UTF-16":            utf16LE(log),
		"no last line end":  strings.TrimSpace(log),
	} {
		assert.Equal(t, logged(true), mustRead(t, text), name)
	}
	for name, text := range map[string]string{
		"minutes and seconds": with("23:59:59.999998", "59:60.0"),
		"a fraction of a day": with("23:59:59.999999", "0.99999999"),
		"an error cell":       with("23:59:59.999999", "#VALUE!"),
	} {
		want := logged(false)
		want.Notes = []string{"not every row's time is HH:MM:SS, so the trace has no times"}
		assert.Equal(t, want, mustRead(t, text), name)
	}
	assert.Equal(t, logged(false), mustRead(t, with("Time", "When")))
	assert.Equal(t, &snapshot.Snapshot{Source: snapshot.RMM}, mustRead(t, header))
}

func TestLogsThatSpreadsheetsSpoil(t *testing.T) {
	for _, size := range []string{"1.05E+06", "1.048576E+06", "512.000", "1048576.0", "1.048.576", "1'048'576", "1 MiB", "#REF!", "####", "\x1b[2J"} {
		assert.ErrorContains(t, refusal(withSize(size)), fmt.Sprintf("line 2: the size %+q is not a number of bytes in plain digits", size))
	}
	for text, want := range map[string]string{
		withSize(`"1,048,576"`):                       `line 2: the size "1,048,576" is not a number of bytes in plain digits; if a spreadsheet has saved the log`,
		withSize("1,048,576"):                         "line 2: 8 fields under a header of 6; a number may have a ',' in it",
		with("0x55e0", "5.50E+01"):                    `line 2: the stream "5.50E+01" is not hexadecimal`,
		with("\n8,", "\n#N/A,"):                       `line 4: the row begins with "#N/A"`,
		log + strings.Repeat("#REF!,", 5) + "#REF!\n": `line 5: the row begins with "#REF!"`,
		"a\r\n" + with("\n8,", "\r\n8,,x\r\n8,"):      "line 5: it has fewer than 6 fields",
	} {
		assert.ErrorContains(t, refusal(text), want)
	}
}

func TestALogThatRMMDidNotFlush(t *testing.T) {
	snap := mustRead(t, load(t, "cut-short.csv.gz"))
	history := timeline.New(snap, 0)
	assert.Equal(t, 83, history.Counts[trace.Alloc])
	assert.Equal(t, 74, history.Counts[trace.FreeCompleted])
	assert.Contains(t, history.Notes[0], "the log ends in mid-row, so line 159 is left out")
	assert.Equal(t, snap, mustRead(t, unpacked(t, "cut-short.csv.gz")+"\n\n,,,\n"))
}

func TestALogCutAnywhereGivesItsWholeRows(t *testing.T) {
	const sizeLast = "Action,Pointer,Stream,Size\nallocate,0x10,0,8\n"
	for whole, last := range map[string]string{
		header + "7,10:00:00.1,allocate,0x10,8,0\n":      "7,10:00:00.2,allocate,0x7f00,1048576,55e0",
		header + "7,10:00:00.1,allocate,0x10,8,0x55e0\n": "7,10:00:00.2,allocate failure,(nil),1048576,0x55e0",
		sizeLast: "allocate,0x20,0,8192",
	} {
		for n := 1; n < len(last); n++ {
			for _, tail := range []string{"", "\x00\x00\x00"} { // After a crash, a file may end in zeros.
				snap := mustRead(t, whole+last[:n]+tail)
				assert.Equal(t, mustRead(t, whole).Traces, snap.Traces, last[:n])
				require.Len(t, snap.Notes, 1)
				assert.Contains(t, snap.Notes[0], "line 3 is left out")
			}
		}
	}
}

// RMM writes the default stream as 0, which is also how every other begins.
func TestALastRowWhoseStreamIsInDoubt(t *testing.T) {
	snap := mustRead(t, log+"7,00:00:01,allocate,0x8000,512,0")
	assert.Len(t, snap.Traces[0].Events, 5)
	assert.Equal(t, []string{"line 5 has no line end, so the log may be cut short, and that row's stream may not be 0"}, snap.Notes)
}
