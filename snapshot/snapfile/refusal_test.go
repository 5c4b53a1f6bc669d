package snapfile_test

import (
	"bytes"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/internal/format/budget"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

func TestEveryTruncation(t *testing.T) {
	snap := everything()
	snap.Devices, snap.HostSegments, snap.Segments, snap.Annotations = nil, nil, snap.Segments[1:], nil
	for ending, f := range formats {
		data := bytes.TrimSuffix(written(t, snap, f), []byte("\n"))
		for n := 1; n < len(data); n++ {
			if f.JSON && f.Gzip && n%8 != 0 { // the pickle has tried gzip's own bytes
				continue
			}
			require.ErrorIs(t, refusal(data[:n]), snapfile.ErrTruncated, "%d bytes of %s", n, ending)
		}
	}
}

func TestRefusals(t *testing.T) {
	event := func(keys string) string { return `{"device_traces": [[{"action": "alloc", ` + keys + `}]]}` }
	badChecksum := gzipped(t, load(t, "oom.pickle"))
	badChecksum[len(badChecksum)-6]++
	for want, cases := range map[error]map[string]string{
		snapfile.ErrUnknownFormat: {
			"": "the file is empty", " \n": "the file is empty", string(gzipped(t, nil)): "the file is empty",
			"name,age\nAda,36\n": "neither a PyTorch snapshot", "\x80\x06N.": "neither a PyTorch snapshot",
			"Action;Size;Stream\n":             "its header lacks Pointer",
			"PK\x03\x04...archive/data.pkl":    "a zip archive, like what torch.save writes",
			"PK\x03\x04...[Content_Types].xml": "save it as CSV",
			"(dp0\n.":                          "protocol 0 or 1",
			"version https://git-lfs.github":   "Git LFS",
			string(gzipped(t, badChecksum)):    "gzipped twice",
		},
		snapfile.ErrCode: {
			"cbuiltins\nprint\n(tR.":                      `it names "builtins.print"`,
			"ccollections\nOrderedDict\nq\x00)R.":         `it names "collections.OrderedDict"`,
			"\x80\x02cbuiltins\nprint\n)R.":               `it names "builtins.print"`,
			"\x80\x04\x8c\x05torch\x8c\x06Tenso\x1b\x93.": `it names "torch.Tenso\x1b"`,
		},
		snapfile.ErrTruncated: {
			"\x80\x04\x95\x03\x00\x00\x00\x00\x00\x00\x00].":  "after 13 bytes, inside a frame that claims to be longer",
			"\x80\x04\x95\xff\xff\xff\xff\xff\xff\xff\xff].":  "inside a frame that claims to be longer",
			"\x80\x04\x8d\xff\xff\xff\xff\xff\xff\xff\x7fabc": "claims a length of 9223372036854775807",
			"\x80\x04X\xff\xff\xff\x7fabc":                    "claims a length of 2147483647",
		},
		snapfile.ErrDamaged: {
			string(badChecksum):   "checksum",
			`{"segments": []} {}`: "at byte 17: there is more after its end",
			`{"segments": [],}`:   `"}" is where a key should be`,
			`{'segments': []}`:    "where a key should be",
			`{"segments" []}`:     "where a colon should be",
			`[1 2]`:               "where a comma or ] should be",
			`[01]`:                "where a value should be",
			`["\x"]`:              "a bad escape",
		},
		snapfile.ErrNotSnapshot: {
			"\x80\x02K\x03.":            "its top level is not a dict",
			`{"losses": []}`:            `neither "segments" nor "device_traces"; its keys begin "losses"`,
			`[1]`:                       "a segment is not a dict",
			`{"segments": 1}`:           `"segments" of its top level is not a list`,
			`{"device_traces": [{}]}`:   "the trace of device 0 is not a list",
			`{"segalloc": {}}`:          `"segalloc" has no "version"`,
			event(`"size": 1`):          `an event has no "addr"`,
			event(`"addr": "x"`):        `"addr" of an event is not a 64-bit integer`,
			event(`"addr":1,"size":-1`): `"size" of an event is not a size`,
			`[{"address": 1, "total_size": 1, "blocks": [{"size": 1, "state": "odd"}]}]`:                                `the unknown state "odd"`,
			`[{"address": 1, "total_size": 1, "device": 99999999}]`:                                                     "the device ordinal 99999999",
			`[{"address": 1, "total_size": 9223372036854775807}]`:                                                       "beyond any device",
			"[" + strings.Repeat(`{"address":1,"total_size":72057594037927936},`, 64) + `{"address":1,"total_size":1}]`: "the sizes add up to more than 4 EiB",
		},
		snapfile.ErrLimit: {
			strings.Repeat("[", 100_000):                                                "nested too deeply",
			`{"traceEvents":[{"args":{"x":` + strings.Repeat("[", 100_000):              "nested too deeply",
			`{"traceEvents":[{"ts":` + strings.Repeat("1", 2000):                        "a number of more than 1024 digits",
			page("\x80\x02" + strings.Repeat("(", 100_000)):                             "nested too deeply",
			strings.Repeat(`{"a":`, 100_000):                                            "nested too deeply",
			"\x80\x02" + strings.Repeat("(", 100_000):                                   "nested too deeply",
			"\x80\x02" + strings.Repeat("]", 10_000) + strings.Repeat("a", 9_999) + ".": "nested too deeply",
			"\x80\x04]\x94h\x00a.":                                                      "contain themselves",
			"\x80\x04}\x94(\x8c\x08segments]\x8c\x01xh\x00u.":                           "contain themselves",
		},
	} {
		for data, text := range cases {
			err := refusal(data)
			assert.ErrorIs(t, err, want, text)
			assert.ErrorContains(t, err, text)
		}
	}
}

// lowerTheAllowance lets a test reach the limits without taking their time and memory.
func lowerTheAllowance(t *testing.T) {
	old := budget.Base
	budget.Base = 1 << 20
	t.Cleanup(func() { budget.Base = old })
}

func TestBombs(t *testing.T) {
	lowerTheAllowance(t)
	const (
		proto = "\x80\x04"
		much  = "expands to more than"
	)
	for name, c := range map[string]struct{ head, unit, want string }{
		"zeros":                      {"", "\x00", "neither a PyTorch snapshot"},
		"spaces":                     {"[", " ", "white space in a row"},
		"a pickle string":            {proto + "\x8d\x00\x00\x00\x00\x01\x00\x00\x00", "x", much},
		"a JSON string":              {`["`, "x", much},
		"values":                     {proto, "N", much},
		"values popped":              {proto, "N0", much},
		"frames":                     {proto, "\x95\x00\x00\x00\x00\x00\x00\x00\x00", much},
		"memo entries":               {proto + "N", "\x94", much},
		"dicts":                      {proto, "}", much},
		"appends":                    {proto + "]", "Na", much},
		"tuples":                     {proto + "N", "\x85", much},
		"JSON events":                {`{"device_traces":[[`, `{"action":"alloc","addr":139622304710656,"size":1,"stream":0},`, much},
		"other trace events":         {`{"traceEvents":[`, `{"cat":"kernel","name":"k","args":{"grid":[1,1,1]}},`, much},
		"memory events":              {`{"traceEvents":[`, memory(1, 0x1000, 512, 512, 512) + ",", much},
		"operators":                  {`{"traceEvents":[`, span("cpu_op", "aten::mm", 1, 2) + ",", much},
		"annotations":                {`{"traceEvents":[`, span("user_annotation", "step", 1, 2) + ",", much},
		"a skipped list":             {`{"traceEvents":[],"x":[`, "0,", much},
		"a skipped string":           {`{"traceEvents":[],"x":"`, "x", much},
		"timeline rows":              {"[", "[1,2,512,7],", much},
		"new versions":               {"[", "[1,3,-512,7],[1,3,512,7],", much},
		"a page's pickle":            {pageStart + "gARO", "Tk5O", much},
		"a page's end":               {pageStart + "gARdLgAA\"}]", "x", much},
		"empty frames":               {`{"device_traces":[[`, `{"action":"oom","frames":[` + strings.Repeat("{},", 1000) + "{}]},", much},
		"our own header":             {`{"segalloc":{"version":1},"device_traces":[[`, `{"action":"oom"},`, much},
		"our own header, and labels": {`{"segalloc":{"version":1},"device_traces":[[`, `{"action":"oom","user_metadata":"` + strings.Repeat("x", 1<<17) + `"},`, much},
		"rows":                       {header, "1,t,allocate,0x10,8,0\n1,t,free,0x10,8,0\n", much},
		"blank rows":                 {header, ",,\n", much},
		"blank lines":                {header, "\n", "no row ends within 1 MiB"},
		"an open quote":              {header + `"`, "x\n", "no row ends within 1 MiB"},
	} {
		// Members of a gzip file are joined, so this unpacks to a gibibyte or so.
		member := gzipped(t, []byte(strings.Repeat(c.unit, 1<<18/len(c.unit))))
		err := refusal(append(gzipped(t, []byte(c.head)), bytes.Repeat(member, 4000)...))
		if name != "zeros" {
			assert.ErrorIs(t, err, snapfile.ErrLimit, name)
		}
		assert.ErrorContains(t, err, c.want, name)
	}
}

// A snapshot of long labels takes next to no memory or work, so only its decoded size can stop it.
func TestTheDecodedSizeIsBounded(t *testing.T) {
	lowerTheAllowance(t)
	events := gzipped(t, []byte(strings.Repeat(`{"action":"oom","user_metadata":"`+strings.Repeat("x", 1<<16)+`"},`, 16)))
	start := gzipped(t, []byte(`{"device_traces":[[`))
	end := gzipped(t, []byte(`{"action":"oom"}]]}`))
	assert.NoError(t, refusal(slices.Concat(start, events, end)))

	bomb := bytes.NewReader(slices.Concat(start, bytes.Repeat(events, 4000), end))
	_, err := snapfile.Read(bomb)
	assert.ErrorIs(t, err, snapfile.ErrLimit)
	assert.ErrorContains(t, err, "expands to more than")
	assert.Greater(t, bomb.Len(), 3000*len(events))
}

func TestOnlyOurOwnFilesMayUnpackToHundredsOfTimesTheirSize(t *testing.T) {
	lowerTheAllowance(t)
	event := `{"action":"oom"},` + strings.Repeat(" ", 1200)
	traces := `"device_traces":[[` + strings.Repeat(event, 10_000) + `{"action":"oom"}]]}`
	assert.NoError(t, refusal(gzipped(t, []byte(`{"segalloc":{"version":1},`+traces))))
	assert.ErrorIs(t, refusal(gzipped(t, []byte(`{`+traces))), snapfile.ErrLimit)
}

// The first release wrote these with its allowance lowered in the same way, and padded them to just within its limits.
func TestPaddedFilesOfTheFirstReleaseOpenWhole(t *testing.T) {
	lowerTheAllowance(t)
	for name, events := range map[string]int{"padded-equal-events.pickle.gz": 15_000, "padded-long-labels.json.gz": 150, "padded-unknown-keys.json.gz": 300} {
		snap, err := snapfile.ReadFile(filepath.Join("testdata", name))
		require.NoError(t, err)
		assert.Len(t, snap.Traces[0].Events, events, name)
	}
}

func TestALargeTraceIsNotABomb(t *testing.T) {
	lowerTheAllowance(t)
	var events []string
	for i := range 5000 {
		at := 100 * i
		events = append(events, span("cpu_op", "aten::empty", at, 9), memory(at+1, 0x1000, 512, 512, 512), span("kernel", "fill", at+20, 9), memory(at+50, 0x1000, -512, 0, 512))
	}
	assert.NoError(t, refusal(gzipped(t, []byte(chromeTrace(events...)))))
}

func TestABombTakesLittleMoreThanItsAllowance(t *testing.T) {
	lowerTheAllowance(t)
	for _, unit := range []string{"}", "]", "N", "K\x00", ")"} {
		bomb := gzipped(t, []byte("\x80\x04"+strings.Repeat(unit, 1<<20)))
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		require.ErrorIs(t, refusal(bomb), snapfile.ErrLimit)
		runtime.ReadMemStats(&after)
		assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(4<<20), unit)
	}
}

// Short lists take no memory, and these pack too poorly for gzip's limit.
func TestABombOfShortListsIsRefusedEarly(t *testing.T) {
	lowerTheAllowance(t)
	member := gzipped(t, []byte(strings.Repeat("["+strings.Repeat("0,", 100)+"0],", 1000)))
	bomb := bytes.NewReader(append(gzipped(t, []byte(`{"x":[`)), bytes.Repeat(member, 200)...))
	_, err := snapfile.Read(bomb)
	assert.ErrorIs(t, err, snapfile.ErrLimit)
	assert.Greater(t, bomb.Len(), 150*len(member))
}

func TestALongString(t *testing.T) {
	text := strings.Repeat("x", 16<<20+1)
	assert.ErrorContains(t, refusal("\x80\x04X\x01\x00\x00\x01"+text+"."), "a string of more than 16 MiB")
	assert.ErrorContains(t, refusal(`["`+text+`"]`), "a string of more than 16 MiB")
}

// A plain pickle can describe far more than it holds, by referring to the same parts again.
func TestReferencesThatMultiply(t *testing.T) {
	lowerTheAllowance(t)
	str := func(s string) string { return "\x8c" + string([]byte{byte(len(s))}) + s }
	list := func(item string, memo byte, n int) string {
		return "(" + item + "q" + string(memo) + strings.Repeat("h"+string(memo), n) + "l"
	}
	block := "(" + str("size") + "K\x01" + str("state") + str("inactive") + "d"
	event := "(" + str("action") + str("oom")
	doubled := "]q\x000" + strings.Repeat("h\x00h\x00\x86q\x000", 90) + "h\x00"
	for name, root := range map[string]string{
		"blocks":   list("("+str("address")+"K\x01"+str("total_size")+"K\x01"+str("blocks")+list(block, 0, 2000)+"d", 1, 2000),
		"events":   "(" + str("device_traces") + list(list(event+"d", 0, 2000), 1, 2000) + "d",
		"keys":     "(" + str("device_traces") + "(" + list(event+strings.Repeat("NN", 2000)+"d", 0, 2000) + "ld",
		"an Extra": "(" + str("segments") + "]" + str("x") + doubled + "d",
	} {
		assert.ErrorIs(t, refusal("\x80\x04"+root+"."), snapfile.ErrLimit, name)
	}
}
