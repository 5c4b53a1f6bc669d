package flight_test

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/device"
)

// sample returns a file of testdata/v1. They must never change: later releases have to open them.
func sample(t testing.TB, rank int) string {
	data, err := os.ReadFile(fmt.Sprintf("testdata/v1/rank%d.json", rank))
	require.NoError(t, err)
	return string(data)
}

func read(t testing.TB, text string) *flight.Dump {
	d, err := flight.Read(strings.NewReader(text))
	require.NoError(t, err)
	return d
}

func TestVersion1StillOpens(t *testing.T) {
	var dumps []*flight.Dump
	for rank := range 3 {
		d := read(t, sample(t, rank))
		var written strings.Builder
		require.NoError(t, d.Write(&written))
		assert.JSONEq(t, sample(t, rank), written.String())
		dumps = append(dumps, d)
	}
	assert.Equal(t, "mismatch data#3 [1] skipped", summary(flight.Analyze(dumps...)))
}

func TestReadTakesWhatEditorsSave(t *testing.T) {
	text := sample(t, 1)
	for name, saved := range map[string]string{
		"a BOM":        "\ufeff" + text,
		"CRLF":         strings.ReplaceAll(text, "\n", "\r\n"),
		"blank lines":  "\n\n" + text + "\n\n",
		"unknown keys": strings.ReplaceAll(text, `"step"`, `"later": [{}], "step"`),
	} {
		assert.Equal(t, read(t, text), read(t, saved), name)
	}
}

type spaces struct{}

func (spaces) Read(p []byte) (int, error) { return copy(p, bytes.Repeat([]byte{' '}, len(p))), nil }

func TestReadRefuses(t *testing.T) {
	text := sample(t, 1)
	with := func(old, replacement string) string { return strings.Replace(text, old, replacement, 1) }
	for _, c := range []struct {
		text string
		err  error
		says string
	}{
		{" \n", flight.ErrNotDump, "empty"},
		{"\x80\x04pickle", flight.ErrNotDump, "not JSON"},
		{`{"segments": []}`, flight.ErrNotDump, "no \"segalloc_flight\""},
		{`[1]`, flight.ErrNotDump, "no \"segalloc_flight\""},
		{`{"ops": "changed", "segalloc_flight": 2}`, flight.ErrVersion, "format is 2"},
		{`{"segalloc_flight": 1, "ops": [` + strings.Repeat("0,", 1<<18) + `0]}`, flight.ErrTooLarge, "262144"},
		{`{"segalloc_flight": 1, "ops": ` + strings.Repeat("[", 20000), flight.ErrDamaged, "depth"},
		{text[:300], flight.ErrDamaged, "cut short after 300 bytes"},
		{text + text, flight.ErrDamaged, "a file holds one dump"},
		{with(`"pid":`, `"pid"`), flight.ErrDamaged, "at byte"},
		{with(`4101`, `"x"`), flight.ErrDamaged, "pid"},
		{with(`"1": 1`, `"\u001b": 1`), flight.ErrDamaged, `\x1b`},
		{with(`"recorder"`, `"other"`), flight.ErrDamaged, "no recorder"},
		{with(`"dropped": 1`, `"dropped": 18446744073709551615`), flight.ErrDamaged, "cannot have dropped"},
		{with(`"5f1c9a2e"`, `""`), flight.ErrDamaged, "groups[0] has no id"},
		{with(`"b07d33c4"`, `"5f1c9a2e"`), flight.ErrDamaged, "listed twice"},
		{with(`"rank": 1`, `"rank": 3`), flight.ErrDamaged, "rank 3 is not one of its 3 members"},
		{with("    0,", "    -1,"), flight.ErrDamaged, "negative member"},
		{with(`"b07d33c4"`, `"x"`), flight.ErrDamaged, `ops[1]: group "b07d33c4" is not listed`},
		{with(`"broadcast"`, `""`), flight.ErrDamaged, "no kind"},
		{with(`"finished"`, `"lost"`), flight.ErrDamaged, `state "lost"`},
		{with(`4096`, `-1`), flight.ErrDamaged, "-1 bytes"},
		{with(`"peer": 1`, `"peer": 2`), flight.ErrDamaged, "peer 2 is not in a group of 2"},
		{with(`"peer": 1`, `"peer": null`), flight.ErrDamaged, "a send has no peer"},
		{with(`"turn": 1`, `"turn": 0`), flight.ErrDamaged, "a turn"},
		{with(`"step": 3`, `"step": 1`), flight.ErrDamaged, "step 1 follows step 2"},
	} {
		d, err := flight.Read(strings.NewReader(c.text))
		assert.Nil(t, d, c.says)
		assert.ErrorIs(t, err, c.err, c.says)
		assert.ErrorContains(t, err, c.says)
	}
	for n := 20; n < len(text)-1; n++ {
		_, err := flight.Read(strings.NewReader(text[:n]))
		require.ErrorContains(t, err, "cut short", n)
	}
	_, err := flight.Read(spaces{})
	assert.ErrorIs(t, err, flight.ErrTooLarge)
	_, err = flight.Read(iotest.ErrReader(io.ErrClosedPipe))
	assert.ErrorIs(t, err, io.ErrClosedPipe)
}

func TestWriteFile(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new", "dumps")
	path := filepath.Join(dir, "rank.json")
	want := read(t, sample(t, 0))
	unstamped := *want
	unstamped.Version = 0
	require.NoError(t, read(t, sample(t, 1)).WriteFile(path))
	require.NoError(t, unstamped.WriteFile(path))

	unstamped.Time = time.Date(10000, 1, 1, 0, 0, 0, 0, time.UTC) // which JSON cannot hold
	assert.ErrorContains(t, unstamped.WriteFile(path), path)
	assert.Error(t, want.WriteFile(filepath.Join(path, "below")))

	data, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, want, read(t, string(data)))
	info, err := os.Stat(path)
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o600), info.Mode())
	files, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Len(t, files, 1)
}

func TestNilArguments(t *testing.T) {
	_, err := flight.Read(nil)
	for _, err := range []error{err, new(flight.Dump).Write(nil), new(flight.Dump).WriteFile("")} {
		assert.ErrorIs(t, err, device.ErrInvalid)
	}
}

// Whatever Read accepts can be analysed, beside other dumps too, and prints no control character.
func FuzzRead(f *testing.F) {
	compact := func(d *flight.Dump) string {
		var b strings.Builder
		require.NoError(f, d.Write(&b))
		return b.String()
	}
	f.Add(compact(read(f, sample(f, 1))), compact(read(f, sample(f, 2))))
	for _, scripts := range []ranks{
		{"a:send@1? a:recv@1?", "a:send@0! +a:own?"},
		{"a:barrier? b:barrier?", "b:barrier? a:barrier? abort:a"},
		{"a:barrier? b:send@0? dump fail:a drop:1 b:recv@0", "-"},
	} {
		dumps := run(twice, scripts...)
		f.Add(compact(dumps[0]), compact(dumps[1]))
	}
	f.Fuzz(func(t *testing.T, one, other string) {
		var dumps []*flight.Dump
		for _, text := range []string{one, other} {
			if d, err := flight.Read(strings.NewReader(text)); err != nil {
				require.NotContains(t, err.Error(), "\x1b")
			} else {
				dumps = append(dumps, d)
			}
		}
		r := flight.Analyze(dumps...)
		require.Len(t, dumps, r.Dumps)
		require.NotContains(t, r.String(), "\x1b")
	})
}
