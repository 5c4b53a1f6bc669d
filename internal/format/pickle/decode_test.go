package pickle_test

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/internal/format/budget"
	"github.com/segalloc/segalloc/internal/format/input"
	"github.com/segalloc/segalloc/internal/format/pickle"
	"github.com/segalloc/segalloc/internal/format/tree"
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

// show spells v roughly as Python does.
func show(doc *tree.Doc, v tree.Value) string {
	var parts []string
	for _, item := range doc.Items(v) {
		parts = append(parts, show(doc, item))
	}
	for key, item := range doc.Pairs(v) {
		parts = append(parts, show(doc, key)+":"+show(doc, item))
	}
	if text, scalar := doc.KeyText(v); scalar {
		return text
	}
	return fmt.Sprint(parts)
}

// decode reads data twice: a byte at a time, and with padding so that the quick loop takes all it can.
func decode(t *testing.T, data string, whole bool) (string, error) {
	read := func(in *input.Window) (string, error) {
		doc := tree.New(nil)
		root, err := pickle.Decode(in, doc)
		if err != nil {
			return "", err
		}
		return show(doc, root), nil
	}
	text, err := read(input.New(iotest.OneByteReader(strings.NewReader(data))))
	if whole {
		quick, quickErr := read(input.Of([]byte(data + strings.Repeat("\x00", 300))))
		assert.Equal(t, text, quick)
		assert.Equal(t, err, quickErr)
	}
	return text, err
}

func TestValues(t *testing.T) {
	for _, sample := range samples(t) {
		text, err := decode(t, sample, true)
		require.NoError(t, err)
		assert.Equal(t, "[a:[[name:f]] b:[[name:f]] n:[0 255 65535 -1 1099511627776 -1099511627776 "+
			"9223372036854775808 18446744073709551616 -9223372036854775809 1.5 null true [1 2] é]]", text)
	}
}

func TestAReferenceSeesWhatIsAddedLater(t *testing.T) {
	text, err := decode(t, "\x80\x04(}\x94h\x00K\x01K\x02sh\x00(K\x03K\x04ut.", true)
	require.NoError(t, err)
	assert.Equal(t, "[[1:2 3:4] [1:2 3:4] [1:2 3:4]]", text)
}

func TestWhatIsWrittenReadsBack(t *testing.T) {
	var out bytes.Buffer
	var want []string
	e := pickle.NewEncoder(&out)
	e.Begin(tree.List)
	for shift := range 64 {
		for _, n := range []int64{1<<shift - 1, 1 << shift, -1 << shift} {
			e.Int(n)
			e.Uint(uint64(n))
			want = append(want, fmt.Sprint(n), fmt.Sprint(uint64(n)))
		}
	}
	for _, text := range []string{"-0.0", "1e999", "NaN", "-" + strings.Repeat("9", 1000), "18446744073709551616"} {
		e.Number(text)
		want = append(want, text)
	}
	for i := range 3000 { // several batches and frames
		want = append(want, strings.Repeat("x", i%700))
		e.String(want[len(want)-1])
	}
	e.End()
	require.NoError(t, e.Close())
	text, err := decode(t, out.String(), true)
	require.NoError(t, err)
	assert.Equal(t, fmt.Sprint(want), text)
}

func TestEveryTruncationIsReported(t *testing.T) {
	for _, sample := range samples(t) {
		for n := 1; n < len(sample); n++ {
			_, err := decode(t, sample[:n], false)
			assert.ErrorIs(t, err, input.ErrTruncated, "%d bytes", n)
		}
	}
}

func TestRefusals(t *testing.T) {
	for name, c := range map[string]struct {
		data string
		want error
		text string
	}{
		"a function":           {"\x80\x02cbuiltins\nprint\n)R.", pickle.ErrCode, `"builtins.print"`},
		"a class":              {"\x80\x04\x8c\x05torch\x8c\x06Tensor\x93.", pickle.ErrCode, `"torch.Tensor"`},
		"a call":               {"\x80\x02N)R.", pickle.ErrCode, ""},
		"a false length":       {"\x80\x04\x8d\xff\xff\xff\xff\xff\xff\xff\xffabc", input.ErrTruncated, ""},
		"a far memo index":     {"\x80\x02Nr\xff\xff\xff\xff.", input.ErrDamaged, "memo index"},
		"an unknown reference": {"\x80\x02h\x00.", input.ErrDamaged, "does not hold"},
		"no value":             {"\x80\x02.", input.ErrDamaged, "value is missing"},
		"a value under a mark": {"\x80\x02N(\x85.", input.ErrDamaged, "value is missing"},
		"no mark":              {"\x80\x02]e.", input.ErrDamaged, "mark is missing"},
		"a key alone":          {"\x80\x02}(Nu.", input.ErrDamaged, "no value"},
		"append to a number":   {"\x80\x02K\x01Na.", input.ErrDamaged, "cannot hold"},
		"append to a tuple":    {"\x80\x02)(Ne.", input.ErrDamaged, "cannot hold"},
		"append under a mark":  {"\x80\x02]((Ne.", input.ErrDamaged, "value is missing"},
		"memo under a mark":    {"\x80\x04N(\x94.", input.ErrDamaged, "value is missing"},
		"endless marks":        {"\x80\x02" + strings.Repeat("(", 1000), budget.ErrLimit, "nested too deeply"},
		"a long number":        {"\x80\x02\x8b\x00\x02\x00\x00" + strings.Repeat("1", 512) + ".", budget.ErrLimit, "1024 digits"},
		"an unknown opcode":    {"\x80\x02\xfe", input.ErrDamaged, "0xfe"},
		"trailing bytes":       {"\x80\x02N.N.", input.ErrDamaged, "after its end"},
	} {
		_, err := decode(t, c.data, name != "a false length")
		assert.ErrorIs(t, err, c.want, name)
		assert.ErrorContains(t, err, c.text, name)
	}
}

func TestTheStackDoesNotGrowOnceTheBudgetRefuses(t *testing.T) {
	old := budget.Base
	budget.Base = 17 << 20 // for a stack of 8 MiB and the smaller ones before it
	t.Cleanup(func() { budget.Base = old })
	in := input.New(strings.NewReader("\x80\x04" + strings.Repeat("K\x01", 3<<20)))
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err := pickle.Decode(in, tree.New(new(budget.Budget)))
	runtime.ReadMemStats(&after)
	assert.ErrorIs(t, err, budget.ErrLimit)
	assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(budget.Base+2<<20))
}
