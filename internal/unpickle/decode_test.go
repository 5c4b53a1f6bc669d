package unpickle

import (
	"bufio"
	"encoding/hex"
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// samples are what Python writes, in protocols 2 and 5, for
//
//	frames = [{"name": "f"}]
//	{"a": frames, "b": frames,
//	 "n": [0, 255, 65535, -1, 2**40, -2**40, 2**63, 2**64, -2**63-1, 1.5, None, True, (1, 2), "é"]}
func samples(t testing.TB) (pickles []string) {
	const numbers = "4b004bff4dffff4affffffff8a060000000000018a060000000000ff8a09000000000000008000" +
		"8a090000000000000000018a09ffffffffffffff7fff473ff80000000000004e884b014b0286"
	for _, digits := range []string{
		"80027d71002858010000006171015d71027d710358040000006e616d657104580100000066710573615801000000627106680258010000006e71075d710828" +
			numbers + "71095802000000c3a9710a65752e",
		"8005957b000000000000007d94288c0161945d947d948c046e616d65948c01669473618c01629468028c016e945d9428" + numbers + "948c02c3a99465752e",
	} {
		data, err := hex.DecodeString(digits)
		require.NoError(t, err)
		pickles = append(pickles, string(data))
	}
	return pickles
}

func decode(data string) (*Document, error) { return Decode(bufio.NewReader(strings.NewReader(data))) }

func TestValues(t *testing.T) {
	for _, sample := range samples(t) {
		doc, err := decode(sample)
		require.NoError(t, err)
		top := doc.Items(doc.Root)
		require.Len(t, top, 6)
		assert.Equal(t, top[1], top[3], "a list that is referred to twice")
		assert.Equal(t, "f", doc.Text(doc.Items(doc.Items(top[3])[0])[1]))

		values := doc.Items(top[5])
		assert.Equal(t, []Value{
			{Int, 0}, {Int, 255}, {Int, 65535}, {Int, math.MaxUint64}, {Int, 1 << 40}, {Int, 1<<64 - 1<<40}, {Uint, 1 << 63},
			{Other, 0}, {Other, 0}, {Other, 0}, {None, 0}, {Bool, 1},
		}, values[:12])
		assert.Equal(t, []Value{{Int, 1}, {Int, 2}}, doc.Items(values[12]))
		assert.Equal(t, "é", doc.Text(values[13]))
	}
}

func TestEveryTruncationIsReported(t *testing.T) {
	for _, sample := range samples(t) {
		for n := 1; n < len(sample); n++ {
			_, err := decode(sample[:n])
			assert.ErrorIs(t, err, ErrTruncated, "%d bytes", n)
		}
	}
}

func TestRefusals(t *testing.T) {
	for name, c := range map[string]struct {
		data string
		want error
		text string
	}{
		"nothing":              {"", ErrNotPickle, ""},
		"protocol 0":           {"(lp0\n.", ErrNotPickle, ""},
		"protocol 6":           {"\x80\x06N.", ErrNotPickle, ""},
		"a function":           {"\x80\x02cbuiltins\nprint\n)R.", ErrCode, `"builtins.print"`},
		"a class":              {"\x80\x04\x8c\x05torch\x8c\x06Tensor\x93.", ErrCode, `"torch.Tensor"`},
		"a call":               {"\x80\x02N)R.", ErrCode, ""},
		"a false length":       {"\x80\x04\x8d\xff\xff\xff\xff\xff\xff\xff\xffabc", ErrTruncated, ""},
		"a far memo index":     {"\x80\x02Nr\xff\xff\xff\xff.", ErrDamaged, "memo index"},
		"an unknown reference": {"\x80\x02h\x00.", ErrDamaged, "does not hold"},
		"no value":             {"\x80\x02.", ErrDamaged, "value is missing"},
		"a value under a mark": {"\x80\x02N(\x85.", ErrDamaged, "value is missing"},
		"no mark":              {"\x80\x02]e.", ErrDamaged, "mark is missing"},
		"a key alone":          {"\x80\x02}(Nu.", ErrDamaged, "no value"},
		"append to a number":   {"\x80\x02K\x01Na.", ErrDamaged, "cannot hold"},
		"an unknown opcode":    {"\x80\x02\xfe", ErrDamaged, "0xfe"},
		"trailing bytes":       {"\x80\x02N.N.", ErrDamaged, "after its end"},
	} {
		_, err := decode(c.data)
		assert.ErrorIs(t, err, c.want, name)
		assert.ErrorContains(t, err, c.text, name)
	}
}

func TestDeepNestingNeedsNoStack(t *testing.T) {
	const depth = 200_000
	doc, err := decode("\x80\x02" + strings.Repeat("]", depth) + strings.Repeat("a", depth-1) + ".")
	require.NoError(t, err)
	assert.Len(t, doc.Items(doc.Root), 1)
}
