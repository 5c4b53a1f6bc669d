package torchdump_test

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/comm/flight/torchdump"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/format/budget"
)

func gzipped(t testing.TB, data []byte) []byte {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, err := w.Write(data)
	require.NoError(t, err)
	require.NoError(t, w.Close())
	return packed.Bytes()
}

func TestReadTakesWhatPeopleSave(t *testing.T) {
	text := absentRank(2)[0].json(t)
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().Bytes(text)
	require.NoError(t, err)
	for name, saved := range map[string][]byte{
		"gzipped":           gzipped(t, text),
		"a BOM":             append([]byte("\ufeff\r\n"), text...),
		"UTF-16":            wide,
		"ranks in a list":   bytes.Replace(text, []byte(`"[0, 1, 2, 3]"`), []byte(`[0,1,2,3]`), 1),
		"a quoted number":   bytes.Replace(text, []byte(`"collective_seq_id":2`), []byte(`"collective_seq_id":"2"`), 1),
		"a time as a float": bytes.Replace(text, []byte(`3600000000000000,`), []byte(`3.6e15,`), 1),
		"one count of old":  bytes.ReplaceAll(text, []byte(`"collective_seq_id"`), []byte(`"seq_id"`)),
	} {
		assert.NotEqual(t, text, saved, name)
		assert.Equal(t, read(t, text, "0"), read(t, saved, "0"), name)
	}
}

func TestTheOldestFormatIsAListOfEntries(t *testing.T) {
	const first = `{"record_id": 0, "pg_id": 0, "seq_id": 1, "profiling_name": "nccl:all_reduce", "input_sizes": [[3, 4]], "state": "completed"}`
	const second = `{"record_id": 1, "pg_id": 0, "seq_id": 2, "profiling_name": "nccl:all_reduce", "input_sizes": [[3, 4]], "state": "scheduled"}`
	r := report(t, read(t, []byte("["+first+"]"), "rank_0"), read(t, []byte("["+first+","+second+"]"), "rank_1"))
	assert.Equal(t, "absent [0]", causes(r))
}

// repeats returns a pickle of a dump whose one entry has thousands of shapes that are one list of thousands of lengths.
func repeats() string {
	const many = 1 << 13
	text := func(s string) string { return "\x8c" + string(rune(len(s))) + s }
	shapes := "](](" + strings.Repeat("K\x01", many) + "eq\x00" + strings.Repeat("h\x00", many) + "e"
	return "\x80\x04](}(" + text("profiling_name") + text("nccl:reduce") + text("record_id") + "K\x00" + text("seq_id") + "K\x01" +
		text("state") + text("started") + text("input_sizes") + shapes + "ue."
}

func TestReadRefuses(t *testing.T) {
	usual := budget.Base
	budget.Base = 1 << 20 // A lower allowance is used up sooner.
	t.Cleanup(func() { budget.Base = usual })
	text := string(absentRank(2)[0].call("0", scheduled, 4, "send 0->1").json(t))
	with := func(old, replacement string) string { return strings.Replace(text, old, replacement, 1) }
	for _, c := range []struct {
		text string
		err  error
		says string
	}{
		{" \n", flight.ErrNotDump, "it is empty"},
		{"Traceback", flight.ErrNotDump, "neither a pickle nor JSON"},
		{`{"segments": [], "device_traces": []}`, flight.ErrNotDump, "it is a memory snapshot"},
		{`[{"blocks": []}]`, flight.ErrNotDump, "it is a memory snapshot"},
		{`{"traceEvents": []}`, flight.ErrNotDump, "a profiler's trace"},
		{`{"segalloc_flight": 1}`, flight.ErrNotDump, "segalloc's own"},
		{`{"entries": [1]}`, flight.ErrNotDump, "pg_config"},
		{"\x80\x02cos\nsystem\n.", flight.ErrNotDump, "code"},
		{with(`"2.10"`, `"3.0"`), flight.ErrVersion, `"3.0"`},
		{`{"entries": ` + strings.Repeat("[", 1000), flight.ErrTooLarge, "nested"},
		{repeats(), flight.ErrTooLarge, "expands"},
		{text[:200], flight.ErrDamaged, "truncated"},
		{string(gzipped(t, []byte(text))[:100]), flight.ErrDamaged, "truncated"},
		{with(`[0, 1, 2, 3]`, `[0, 1, 1]`), flight.ErrDamaged, "listed twice"},
		{with(`[0, 1, 2, 3]`, `[0, -1]`), flight.ErrDamaged, `"-1" is not a rank`},
		{with(`"record_id":2`, `"record_id":1`), flight.ErrDamaged, "entries[2]: record_id 1 follows 1"},
		{with(`"collective_seq_id":2`, `"other":2`), flight.ErrDamaged, "entries[1]: it has no collective_seq_id"},
		{with(`"collective_seq_id":2`, `"collective_seq_id":2.5`), flight.ErrDamaged, `"2.5", and not a whole number`},
		{with(`"completed"`, `"lost\u001b"`), flight.ErrDamaged, `state "lost\x1b" is unknown`},
		{with(`"retired":true`, `"retired":"yes"`), flight.ErrDamaged, "neither true nor false"},
		{with(`"nccl:all_reduce"`, `"all_reduce"`), flight.ErrDamaged, "profiling_name"},
		{with(`\u003e1`, `\u003ex`), flight.ErrDamaged, "does not name two ranks"},
		{with(`"Float"`, `"Float "`), flight.ErrDamaged, "not the name of a type"},
		{with(`[[4]]`, `[[null]]`), flight.ErrDamaged, "input_sizes has a null"},
		{with(`[[4]]`, `[4]`), flight.ErrDamaged, "input_sizes has the wrong type"},
		{with(`[[4]]`, `[[-4]]`), flight.ErrDamaged, "input_sizes is -4"},
		{with(`[[4]]`, `[[4294967296, 4294967296]]`), flight.ErrDamaged, "larger than any tensor"},
	} {
		f, err := torchdump.Read(strings.NewReader(c.text), "0")
		assert.Nil(t, f, c.says)
		assert.ErrorIs(t, err, c.err, c.says)
		assert.ErrorContains(t, err, c.says)
	}
	_, err := torchdump.Read(iotest.ErrReader(io.ErrClosedPipe), "0")
	assert.ErrorIs(t, err, io.ErrClosedPipe)
	_, err = torchdump.Read(nil, "0")
	assert.ErrorIs(t, err, device.ErrInvalid)
}

// Whatever Read accepts becomes a valid dump, beside other files too, and prints no control character.
func FuzzRead(f *testing.F) {
	all := loadRecordings(f)
	for _, job := range []string{"batch", "crossed", "splits", "uneven"} {
		active := all["nccl/"+job+"/active"]
		f.Add(active["_dump_0"], active["_dump_1"])
	}
	late := all["gloo/late/json"]
	f.Add(late["rank0.json"], late["rank2.json"])
	pair := world(2, 1)
	pair[0].batch("0", scheduled, 4, "send 0->1", "recv 0<-1").call("0", scheduled, 4, "all_to_all")
	pair[1].addGroup("1", "", 1).call("1", scheduled, 4, "broadcast").call("0", completed, 4, "recv 1<-0")
	f.Add(pair[0].json(f), pair[1].json(f))
	f.Fuzz(func(t *testing.T, one, other []byte) {
		var files []*torchdump.File
		for name, data := range map[string][]byte{"rank_0": one, "rank_1": other} {
			if file, err := torchdump.Read(bytes.NewReader(data), name); err != nil {
				require.NotContains(t, err.Error(), "\x1b")
			} else {
				files = append(files, file)
			}
		}
		if _, _, err := torchdump.Convert(files...); err == nil {
			require.NotContains(t, report(t, files...).String(), "\x1b")
		}
	})
}

// FuzzConvert varies the calls of a job, which FuzzRead seldom does without breaking a file.
func FuzzConvert(f *testing.F) {
	f.Add([]byte("\x00\x00\x01\x10\x02\x23\x00\x45\x11\x67\x22\x89\x07\x02"))
	titles := []string{"all_reduce", "all_to_all", "_broadcast_oop", "ALLGATHER_coalesced", "coalesced", "send", "recv", "barrier"}
	f.Fuzz(func(t *testing.T, script []byte) {
		dumps := world(3, 1)
		for rank, d := range dumps {
			d.addGroup("1", "other", 2, 1, 0)
			d.Entries[0].Retired = rank > 0
		}
		for i := 0; i+1 < len(script); i += 2 {
			who, what := int(script[i]), int(script[i+1])
			rank, group := who%3, []string{"0", "1"}[who/3%2]
			d, title, state := dumps[rank], titles[what%8], []string{scheduled, completed, "started"}[what/8%3]
			if arrow, ok := map[string]string{"send": "->", "recv": "<-"}[title]; ok {
				place := map[string]int{"0": rank, "1": 2 - rank}[group]
				title += fmt.Sprint(" ", place, arrow, what/24%3)
			}
			switch who / 6 % 6 {
			case 0:
				d.record(group, state, what/72, title)
			case 1:
				d.batch(group, state, what/72, title, title)
			default:
				d.call(group, state, what/72, title)
			}
			d.Entries[len(d.Entries)-1].Retired = who/36%3 == 0
		}
		for rank, d := range dumps {
			switch len(script) >> (2 * rank) % 4 {
			case 1:
				d.keepLast(3)
			case 2:
				d.keepActive()
			}
		}
		if slices.ContainsFunc(dumps, func(d *dump) bool { return len(d.Entries) > 0 }) {
			analyze(t, dumps...)
		}
	})
}
