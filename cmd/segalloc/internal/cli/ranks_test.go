package cli_test

import (
	"encoding/json"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/ranktest"
	"github.com/segalloc/segalloc/device"
)

// A model of PyTorch's allocator made these. Of the eight ranks, rank 3 peaks 768 MiB higher and rank 5 leaks.
// Of the two devices, device 0 has the most events and device 1 holds 8 GiB.
const (
	eightRanks = "testdata/ranks"
	twoDevices = "testdata/two-devices.pickle.gz"
)

func TestTheHeavyRankAndTheLeakAreNamed(t *testing.T) {
	paths, err := filepath.Glob(eightRanks + "/*")
	require.NoError(t, err)
	for _, command := range []string{"stats", "top", "explain"} {
		code, text, stderr := run(t, "", command, eightRanks)
		require.Zero(t, code, stderr)
		assert.Contains(t, text, "Rank 3 peaks at 3.81 GiB, which is 768 MiB above ranks 0-2, 4, 6, 7.")
		assert.Regexp(t, `\+512 MiB .* mlp \(model.py:40\)\n.*\+256 MiB .* attention \(model.py:24\)`, text)
		assert.Regexp(t, `Rank 5 grows from step to step, by 576 MiB.*\n.*\n.*remember \(metrics.py:17\)`, text)
		_, named, _ := run(t, "", append([]string{command}, paths...)...)
		assert.Equal(t, text, named)

		var report struct {
			Heaviest struct{ Rank int }
			Files    []struct {
				Rank, Device int
				Peak         device.Size `json:"peak_allocated_bytes"`
				Growth       device.Size `json:"growth_bytes"`
			}
		}
		_, text, _ = run(t, "", command, eightRanks, "--json")
		require.NoError(t, json.Unmarshal([]byte(text), &report))
		require.Len(t, report.Files, 8)
		assert.Equal(t, 3, report.Heaviest.Rank)
		assert.Equal(t, 768*device.MiB, report.Files[3].Peak-report.Files[0].Peak)
		for rank, f := range report.Files {
			assert.Equal(t, rank, f.Rank)
			assert.Equal(t, rank, f.Device)
			assert.Equal(t, rank == 5, f.Growth > 0)
		}
	}
}

func TestStatusesOfJobsAndChecks(t *testing.T) {
	good := ranktest.Rank{Weights: device.GiB, Activations: device.GiB}
	damaged := t.TempDir()
	good.Write(t, damaged, "rank0.pickle")
	ranktest.WriteText(t, damaged, "rank1.pickle", "")
	ranktest.Rank{}.Write(t, damaged, "rank2.pickle")
	hollow := t.TempDir()
	good.Write(t, hollow, "rank0.pickle")
	empty := ranktest.Rank{}.Write(t, hollow, "rank1.pickle")
	split := t.TempDir()
	good.Write(t, split, "rank0.pickle")
	ranktest.Rank{Device: 1, Activations: 64 * device.MiB, OnDevice0: 40 * device.GiB}.Write(t, split, "rank1.pickle")
	rank0 := eightRanks + "/rank0.pickle.gz"

	for _, c := range []struct {
		args           string
		code           int
		stdout, stderr string
	}{
		{"explain --check --limit 2GiB " + twoDevices, 3, "device 1  8 GiB reserved", ""},
		{"explain --check --limit 2GiB --json " + twoDevices, 3, `"device": 1`, ""},
		{"explain --check --limit 500MiB " + twoDevices, 3, "something is wrong on device 1 too", ""},
		{"explain --check --limit 9GiB " + twoDevices, 0, "device 0 ", ""},
		{"explain --check --limit 2GiB --device 0 " + twoDevices, 0, "device 0 ", ""},
		{"explain --check --limit 39GiB " + split + "/rank1.pickle", 3, "device 0  40 GiB reserved", ""},
		{"explain --check --limit 39GiB " + split, 3, "Something is wrong with rank 1.", ""},
		{"explain --check --limit 41GiB " + split, 0, "Nothing is wrong with any", ""},
		{"explain --check " + eightRanks, 3, "rank5.pickle.gz ==", ""},
		{"explain --check " + empty, 4, "", "nothing to check"},
		{"explain --check " + hollow, 4, "empty", "rank 1: "},
		{"explain --check " + damaged, 1, "no figures for rank 1", "rank1.pickle: the file is empty"},
		{"explain --check --limit 1GiB " + damaged, 3, "no figures for rank 1", "rank1.pickle: the file is empty"},
		{"stats " + damaged, 1, "no figures for rank 1", "rank1.pickle: the file is empty"},
		{"top --json " + damaged, 1, `rank1.pickle: the file is empty"`, "rank1.pickle: the file is empty"},
		{"stats " + hollow, 0, "empty", ""},
		{"stats " + oom + " missing.pickle", 1, "oom.pickle", "missing.pickle: no such file"},
		{"top --peak --by category " + eightRanks, 0, "+768 MiB  2.25 GiB  1.50 GiB  activations", ""},
		{"top --by category " + eightRanks, 0, "category (inferred)", ""},
		{"top --peak --by phase " + eightRanks, 0, "+768 MiB  2.25 GiB  1.50 GiB  ## forward ##", ""},
		{"top --peak --by file " + eightRanks, 0, "+768 MiB  2.75 GiB   2 GiB  model.py", ""},
		{"top - " + oom, 0, "2 files.", ""},

		{"check --max 8GiB " + twoDevices, 0, "Passed: device 1", ""},
		{"check --max 8589934591 " + twoDevices, 3, "1 B over", ""},
		{"check --max 2GiB --json " + twoDevices, 3, `"over_bytes": 6442450944`, ""},
		{"check --max 3.7GiB " + eightRanks, 3, "Failed: device 3 of rank3.pickle.gz", ""},
		{"check --max 40MiB -", 0, "peaks at 40 MiB", ""},
		{"check --max 2GiB " + oom, 0, "a request ran out of memory", ""},
		{"check --baseline " + eightRanks + " --tolerance 0 " + eightRanks, 0, "Passed", ""},
		{"check --baseline " + rank0 + " " + eightRanks, 3, "+512 MiB", ""},
		{"check --baseline " + rank0 + " --tolerance 768MiB " + eightRanks, 0, "Passed", ""},
		{"check --baseline " + rank0 + " --tolerance 768MiB --max 3.7GiB " + eightRanks, 3, "over the budget", ""},
		{"check --max 8GiB " + empty, 4, "", "nothing to check"},
		{"check --max 8GiB " + hollow, 4, "rank 1 could not be checked", "nothing to check"},
		{"check --max 8GiB " + damaged, 1, "ranks 1, 2 could not be checked", "the file is empty"},
		{"check --max 1GiB " + damaged, 3, "over the budget", "the file is empty"},
		{"check --max 8GiB " + t.TempDir(), 1, "", "there is no snapshot in"},
		{"check --baseline missing.pickle " + oom, 1, "", "the baseline: open missing.pickle"},
		{"check " + oom, 2, "", "give a budget"},
		{"check --max 1GiB", 2, "", "at least 1 arg"},
		{"check --max 8GiB --baseline= " + oom, 2, "", "--baseline: name a file"},
		{"check --max 8GiB --tolerance 5% " + oom, 2, "", "needs --baseline"},
		{"check --baseline x --tolerance lots " + oom, 2, "", "a percentage or a size"},
		{"check --baseline - -", 2, "", "only one"},
	} {
		code, stdout, stderr := run(t, log, strings.Fields(c.args)...)
		assert.Equal(t, c.code, code, c.args)
		assert.Contains(t, stdout, c.stdout, c.args)
		assert.Contains(t, stderr, c.stderr, c.args)
		assert.Equal(t, c.stderr == "", stderr == "", c.args)
	}
}
