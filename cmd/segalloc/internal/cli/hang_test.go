package cli_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm/flight"
)

const flightDumps = "../../../../comm/flight/testdata/v1"

const torchDumps = "../../../../comm/flight/torchdump/testdata/skipped"

func TestHangFindsPyTorchsDumps(t *testing.T) {
	dir := t.TempDir()
	for rank, name := range []string{"node0/nccl_trace_rank_0", "node0/nccl_trace_rank_1", "node1/rank2.pkl.gz"} {
		data, err := os.ReadFile(fmt.Sprintf("%s/nccl_trace_rank_%d.gz", torchDumps, rank))
		require.NoError(t, err)
		require.NoError(t, os.MkdirAll(filepath.Join(dir, filepath.Dir(name)), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), data, 0o600))
	}
	require.NoError(t, os.WriteFile(filepath.Join(dir, "node1/nccl_trace_rank_3"), nil, 0o600))
	code, stdout, stderr := run(t, "", "hang", dir)
	assert.Equal(t, 1, code, stderr)
	assert.Contains(t, stdout, "Unsure: The dumps lack the call of rank 3, so either side may be the minority.")
	assert.Contains(t, stdout, "nccl_trace_rank_3: not a flight dump: it is empty")
	assert.Contains(t, stdout, "Read 3 dumps")

	code, _, stderr = run(t, `{"segments": []}`, "hang", "-")
	assert.Equal(t, 2, code)
	assert.Contains(t, stderr, "it is a memory snapshot")
}

func TestHangTakesFilesDirectoriesAndStandardInput(t *testing.T) {
	middle, err := os.ReadFile(flightDumps + "/rank1.json")
	require.NoError(t, err)
	for _, args := range [][]string{
		{"hang", flightDumps},
		{"hang", flightDumps + "/rank2.json", "-", flightDumps + "/rank0.json", "-"},
		{"hang", flightDumps, flightDumps + "/rank0.json"},
	} {
		code, stdout, stderr := run(t, string(middle), args...)
		assert.Equal(t, 1, code, stderr)
		assert.Contains(t, stdout, "rank 1 skipped the all-gather")
		assert.Contains(t, stdout, "Read 3 dumps of 3 devices, with 2 groups.")
	}
}

func TestHangJSON(t *testing.T) {
	code, stdout, _ := run(t, "", "hang", "--json", flightDumps)
	assert.Equal(t, 1, code)
	var got flight.Report
	require.NoError(t, json.Unmarshal([]byte(stdout), &got))
	require.Len(t, got.Findings, 1)
	assert.Equal(t, flight.Mismatch, got.Findings[0].Kind)
	assert.Equal(t, []int{1}, got.Findings[0].Suspects)

	code, stdout, stderr := run(t, `{"segalloc_flight": 1, "recorder": "r"}`, "hang", "--json", "-")
	assert.Zero(t, code, stderr)
	assert.JSONEq(t, `{"dumps": 1, "devices": 1, "groups": 0, "findings": []}`, stdout)
}

func TestHangWithBadFiles(t *testing.T) {
	dir := t.TempDir()
	fails := func(want string, args ...string) {
		code, stdout, stderr := run(t, "", append([]string{"hang"}, args...)...)
		assert.Equal(t, 2, code, want)
		assert.Empty(t, stdout)
		assert.Contains(t, stderr, want)
		assert.NotContains(t, stderr, "\x1b")
	}
	require.NoError(t, os.Mkdir(filepath.Join(dir, "folder.json"), 0o700))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "train.log"), nil, 0o600))
	fails("at least 1 arg")
	fails("no dump in "+dir, dir)
	fails("standard input: not a flight dump: it is empty", "-")
	fails("no such file", filepath.Join(dir, "missing\x1b"))

	cut := filepath.Join(dir, "cut\x1b[2J.json")
	require.NoError(t, os.WriteFile(cut, []byte(`{"segalloc_flight": 1, "ti`), 0o600))
	fails("cut short", flightDumps, cut)
	fails("to go on without it, leave it out, or give its directory", flightDumps, cut)
	fails("no file is a dump", dir)

	require.NoError(t, (&flight.Dump{Recorder: "r"}).WriteFile(filepath.Join(dir, "good.JSON")))
	code, stdout, stderr := run(t, "", "hang", dir)
	assert.Zero(t, code, stderr)
	assert.Equal(t, 1, strings.Count(stdout, "note: passed over"), stdout)
	assert.Contains(t, stdout, `cut\x1b[2J.json: the dump is damaged`)
}
