package replay_test

import (
	"encoding/binary"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/bench/replay"
)

const (
	header = "Thread,Time,Action,Pointer,Size,Stream\n"
	log    = header +
		"1,12:00:00.1,allocate,0x7f00,100,0\n" +
		"1,12:00:00.2,allocate,0x7f80,200,55e0\n" +
		"1,12:00:00.3,allocate,(nil),0,0x0\n" +
		"1,12:00:00.4,allocate failure,(nil),999,0\n" +
		"1,12:00:00.5,free,0x7f00,100,0\n" +
		"1,12:00:00.6,free,(nil),0,0\n" +
		"1,12:00:00.7,free,0x9000,50,0x55e0\n" +
		"1,12:00:00.8,allocate,0x7f00,10,0\n"
)

func read(text string) (*replay.Workload, error) {
	return replay.Read(strings.NewReader(text), replay.BusiestDevice)
}

func TestRMMLog(t *testing.T) {
	wide := func(order binary.ByteOrder) string {
		data, err := binary.Append(nil, order, utf16.Encode([]rune("\ufeff"+log)))
		require.NoError(t, err)
		return string(data)
	}
	for name, text := range map[string]string{
		"as RMM writes it": log,
		"Windows":          "\ufeff" + strings.ReplaceAll(log, "\n", "\r\n"),
		"old Mac":          strings.ReplaceAll(log, "\n", "\r"),
		"UTF-16LE":         wide(binary.LittleEndian),
		"UTF-16BE":         wide(binary.BigEndian),
		"semicolons":       "sep=;\n" + strings.ReplaceAll(log, ",", ";"),
		"tabs":             strings.ReplaceAll(log, ",", "\t"),
		"spaces":           strings.ReplaceAll(log, ",", " , "),
		"upper case":       strings.ToUpper(log),
		"titles and gaps":  "My log\n\n" + log + ",,,,,\n\n# done\n" + header,
		"an index column":  "," + strings.ReplaceAll(log, "\n1,", "\n7,1,"),
	} {
		w, err := read(text)
		require.NoError(t, err, name)
		assert.Equal(t, &replay.Workload{
			Ops: []replay.Op{
				{Kind: replay.Alloc, Stream: 1, Slot: 1, Size: 50},
				{Kind: replay.Alloc, Slot: 2, Size: 100}, {Kind: replay.Alloc, Stream: 1, Slot: 3, Size: 200}, {Kind: replay.Alloc},
				{Kind: replay.Free, Slot: 2, Size: 100}, {Kind: replay.Free}, {Kind: replay.Free, Slot: 1, Size: 50},
				{Kind: replay.Alloc, Slot: 1, Size: 10},
			},
			Streams: 2, Slots: 4, Count: 8, PeakRequested: 350,
			Notes: []string{
				"allocations that failed in the recording (1) are left out",
				"the recording begins mid-run; the blocks that were live then (1) are allocated first",
			},
		}, w, name)
	}
}

func TestBadFiles(t *testing.T) {
	const first = header + "1,t,allocate,0x10,8,0\n"
	for text, want := range map[string]string{
		"":                                    "the file is empty",
		"name,age\nAda,36\n":                  "neither a PyTorch snapshot",
		"PK\x03\x04":                          "neither a PyTorch snapshot",
		strings.Repeat("x", 1<<17):            "neither a PyTorch snapshot",
		header:                                "no allocations or frees",
		first + "1,t,free,0x1\n" + first:      "line 3: it has fewer than 6 fields",
		first + "1,t,grow,0x10,8,0":           `line 3: the action "grow"`,
		first + "1,t,free,0x1g,8,0":           `line 3: the pointer "0x1g" is not hexadecimal`,
		first + "1,t,free,0x10,8,\n":          `line 3: the stream "" is not hexadecimal`,
		first + "1,t,allocate,0x20,-8,0":      `line 3: the size "-8"`,
		first + "1,t,allocate,0x20,1.3E+10,0": `line 3: the size "1.3E+10"`,
		first + "1,t,allocate,0x10,8,0":       "line 3: 0x10 is allocated again before it is freed",
		first + "1,t,allocate,0x0,8,0":        "line 3: 8 B were allocated at a null pointer",
		first + "1,t,\"free":                  "line 3: ",
		first + "1,t,allocate,0x20,4611686018427387904,0": "line 3: a size of 4 EiB is beyond any device",
		first + "1,t,free,0x10,8,0\n\n1,t,free,0x10,8,0":  "line 5: 0x10 is freed twice",
	} {
		_, err := read(text)
		assert.ErrorContains(t, err, want)
	}
}
