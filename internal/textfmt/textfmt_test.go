package textfmt_test

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/internal/textfmt"
)

func TestPrintableLines(t *testing.T) {
	assert.Equal(t, "é\\x1b[2J\\r\n\tb\\tc\\u202e\ufffd\n", textfmt.PrintableLines("é\x1b[2J\r\n\tb\tc\u202e\x9b\n"))
}

func TestPrintableJSONMeansTheSame(t *testing.T) {
	const text = "é\x1b\x7f\u009b\u202e\U000e0001😀"
	plain, err := json.Marshal(text)
	require.NoError(t, err)
	safe := textfmt.AppendPrintableJSON([]byte(" "), plain)
	assert.Equal(t, ` "é\u001b\u007f\u009b\u202e\udb40\udc01😀"`, string(safe))
	var back string
	require.NoError(t, json.Unmarshal(safe, &back))
	assert.Equal(t, text, back)

	for size := 1; size < len(plain); size++ {
		var streamed strings.Builder
		w := textfmt.PrintableJSON(&streamed)
		for part := range slices.Chunk(plain, size) {
			_, err := w.Write(part)
			require.NoError(t, err)
		}
		assert.Equal(t, string(safe[1:]), streamed.String())
	}
}

func TestShorten(t *testing.T) {
	for n, want := range map[int]string{-1: "", 2: "..", 4: "...è", 7: "éa...fè", 8: "éabcdefè"} {
		assert.Equal(t, want, textfmt.Shorten("éabcdefè", n))
	}
}

func TestTable(t *testing.T) {
	assert.Equal(t, "é    1  a\\n\nbb  22\n", textfmt.Table("lrl", [][]string{{"é", "1", "a\n"}, {"bb", "22"}}))
}

func TestWrap(t *testing.T) {
	word := strings.Repeat("x", 49)
	assert.Equal(t, word+" "+word+"\n  "+word+"\n  "+word, textfmt.Wrap(strings.Repeat(word+" ", 3)+word, "  "))
}

func TestWrapKeepsAUnitWithItsNumber(t *testing.T) {
	start := strings.Repeat("x", 95) + " 4.11"
	assert.Equal(t, start+" GiB.\nNext", textfmt.Wrap(start+" GiB. Next", ""))
}

func TestRanks(t *testing.T) {
	assert.Equal(t, "rank 3", textfmt.Ranks([]int{3, 3}))
	assert.Equal(t, "ranks 1, 3-5, 8, 9", textfmt.Ranks([]int{9, 1, 3, 4, 5, 8}))
	var even []int
	for r := range 1000 {
		even = append(even, 2*r)
	}
	assert.Regexp(t, `^ranks 0, 2, .*, 30 and 984 more$`, textfmt.Ranks(even))
}
