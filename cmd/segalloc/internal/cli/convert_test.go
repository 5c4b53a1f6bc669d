package cli_test

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestConvertChoosesTheFormat(t *testing.T) {
	marks := map[string]string{"pickle": "\x80", "json": `"device_traces"`, "pprof": "inuse_space", "perfetto": `"traceEvents"`}
	for _, c := range []struct {
		args, format string
		zipped       bool
	}{
		{"a.pickle", "pickle", false}, {"a.PKL.gz", "pickle", true}, {"a.json", "json", false}, {"a.json.gz --gzip=false", "json", false},
		{"a.pprof", "pprof", true}, {"a.pb.gz", "pprof", true}, {"a.perfetto.json", "perfetto", false}, {"a.trace.json.gz", "perfetto", true},
		{"a.json --to perfetto", "perfetto", false}, {"a.bin --to json --gzip", "json", true},
	} {
		args := strings.Fields(c.args)
		out := filepath.Join(t.TempDir(), args[0])
		code, stdout, stderr := run(t, "", append([]string{"convert", oom, "--json", "-o", out}, args[1:]...)...)
		require.Zero(t, code, stderr)
		file, err := os.ReadFile(out)
		require.NoError(t, err)
		want, err := json.Marshal(map[string]any{"in": oom, "out": out, "format": c.format, "gzip": c.zipped, "bytes": len(file)})
		require.NoError(t, err)
		assert.JSONEq(t, string(want), stdout)
		if c.zipped {
			r, err := gzip.NewReader(bytes.NewReader(file))
			require.NoError(t, err)
			file, err = io.ReadAll(r)
			require.NoError(t, err)
		}
		assert.Contains(t, string(file), marks[c.format], c.args)
	}
}

func TestConvertThroughPipesAndInPlace(t *testing.T) {
	_, asJSON, _ := run(t, "", "convert", oom, "--to", "json")
	assert.True(t, json.Valid([]byte(asJSON)))
	_, asPickle, _ := run(t, asJSON, "convert", "-", "-", "--to", "pickle", "--gzip")
	assert.Equal(t, oomTotals, totalsOf(t, asPickle, "-"))

	path := filepath.Join(t.TempDir(), "a.json")
	require.NoError(t, os.WriteFile(path, []byte(asPickle), 0o600))
	code, _, stderr := run(t, "", "convert", path, path)
	require.Zero(t, code, stderr)
	code, _, stderr = run(t, "", "convert", path, filepath.Dir(path)+"/./a.json", "--to", "pprof")
	assert.Equal(t, 2, code)
	assert.Contains(t, stderr, "would replace the snapshot")
	code, _, _ = run(t, "junk", "convert", "-", path)
	assert.Equal(t, 1, code)
	kept, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.JSONEq(t, asJSON, string(kept))
}

func TestConvertChecksTheOutputFirst(t *testing.T) {
	code, _, stderr := run(t, "", "convert", "missing.pickle", t.TempDir(), "--to", "json")
	assert.Equal(t, 1, code)
	assert.Contains(t, stderr, "cannot write")
}

func TestConvertUsage(t *testing.T) {
	for args, want := range map[string]string{
		"":                   "name a file to write",
		"a.txt":              "does not say which format",
		"a.gz":               "does not say which format",
		"a.json -o b.json":   "not both",
		"--out= --to json":   "is empty",
		"a.json --to csv":    "choose pickle, json, pprof or perfetto",
		"- --to json --json": "--json prints a summary",
	} {
		code, _, stderr := run(t, "", strings.Fields("convert missing.pickle "+args)...)
		assert.Equal(t, 2, code, args)
		assert.Contains(t, stderr, want)
	}
}
