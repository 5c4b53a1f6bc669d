package cli_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/cli"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
)

func outputOf(t *testing.T, args ...string) string {
	var out, errs strings.Builder
	require.Zero(t, cli.Run(t.Context(), args, nil, &out, &errs), "%v: %s", args, &errs)
	return out.String()
}

// dropOurKeys leaves what PyTorch would have written.
func dropOurKeys(v any) {
	switch v := v.(type) {
	case map[string]any:
		for _, key := range strings.Fields("segalloc segment_id pool_name paused releasing registered label seq") {
			delete(v, key)
		}
		for _, item := range v {
			dropOurKeys(item)
		}
	case []any:
		for _, item := range v {
			dropOurKeys(item)
		}
	}
}

// bothDumps runs a recording out of memory on segalloc. It returns our dump of that, and the one that PyTorch
// would write on the plug-in with the given settings after the mark.
func bothDumps(t *testing.T, recording, conf, marked string) (ours, theirs string) {
	ours, theirs = filepath.Join(t.TempDir(), "ours.json"), filepath.Join(t.TempDir(), "theirs.json")
	recording = "../../../../internal/analysis/testdata/" + recording + ".pickle.gz"
	var out strings.Builder
	require.Equal(t, 3, cli.Run(t.Context(), []string{"replay", recording, "--backend", "sim", "--conf", conf, "--out", ours}, nil, &out, &out), &out)
	data, err := os.ReadFile(ours)
	require.NoError(t, err)
	var file map[string]any
	decoder := json.NewDecoder(strings.NewReader(string(data)))
	decoder.UseNumber()
	require.NoError(t, decoder.Decode(&file))
	dropOurKeys(file)
	file["allocator_settings"] = map[string]any{"PYTORCH_CUDA_ALLOC_CONF": "backend:segalloc," + marked}
	data, err = json.Marshal(file)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(theirs, data, 0o600))
	return ours, theirs
}

func explanationOf(t *testing.T, path string) (e analysis.Explanation) {
	require.NoError(t, json.Unmarshal([]byte(outputOf(t, "explain", path, "--json")), &e))
	return e
}

func TestPyTorchsDumpOfThePlugInReadsAsOurOwn(t *testing.T) {
	const conf = "policy:tight,limit:5GiB"
	ours, theirs := bothDumps(t, "varlen-capped", conf, conf)
	stats := outputOf(t, "stats", theirs)
	for _, want := range []string{"recorded by segalloc\nSettings: " + conf + "\n", "Device 0: limit 5 GiB", "default: tight", "segment_unmap"} {
		assert.Contains(t, stats, want)
	}
	assert.Equal(t, outputOf(t, "top", ours, "--at", "peak"), outputOf(t, "top", theirs, "--at", "peak"))

	got := explanationOf(t, theirs)
	assert.Equal(t, explanationOf(t, ours), got)
	assert.Equal(t, "segalloc, tight", got.Trials[0].Name)

	type pass struct {
		Peak int64 `json:"peak_reserved_bytes"`
		Maps int   `json:"segments_created"`
	}
	replayed := func(path string) (report struct{ Passes []pass }) {
		require.NoError(t, json.Unmarshal([]byte(outputOf(t, "replay", path, "--backend", "sim", "--json")), &report))
		require.NotZero(t, report.Passes[0].Peak)
		require.NotZero(t, report.Passes[0].Maps)
		return report
	}
	assert.Equal(t, replayed(ours), replayed(theirs))

	outputOf(t, "view", theirs, "-o", filepath.Join(t.TempDir(), "page.html"))
	converted := filepath.Join(t.TempDir(), "converted.pickle")
	outputOf(t, "convert", theirs, converted)
	assert.Equal(t, stats, outputOf(t, "stats", converted))
}

func TestAdviceOnThePlugInIsASettingOfSegallocs(t *testing.T) {
	const conf = "policy:torch,limit:700MiB"
	_, theirs := bothDumps(t, "stranded", conf, conf)
	assert.Equal(t, "SEGALLOC_CONF=limit:700MiB,policy:lean", explanationOf(t, theirs).Advice[0].Setting)
}

func TestALimitInTheSettingsIsNotBlamedIfItHadRoom(t *testing.T) {
	_, theirs := bothDumps(t, "stranded", "policy:torch,limit:700MiB", "policy:torch,limit:40GiB") // as if a memory fraction was lower
	e := explanationOf(t, theirs)
	assert.Equal(t, [2]device.Size{400 * device.MiB, 800 * device.MiB}, [2]device.Size{e.Limit, e.LimitBelow})
}
