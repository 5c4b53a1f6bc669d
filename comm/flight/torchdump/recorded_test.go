package torchdump_test

import (
	"archive/tar"
	"compress/gzip"
	"errors"
	"io"
	"maps"
	"os"
	"path"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/comm/flight/torchdump"
)

// recordings holds the files of testdata/jobs.tar.gz, by folder and name.
type recordings map[string]map[string][]byte

func loadRecordings(t testing.TB) recordings {
	file, err := os.Open("testdata/jobs.tar.gz")
	require.NoError(t, err)
	defer func() { require.NoError(t, file.Close()) }()
	unpacked, err := gzip.NewReader(file)
	require.NoError(t, err)
	all := recordings{}
	for archive := tar.NewReader(unpacked); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return all
		}
		require.NoError(t, err)
		if header.Typeflag != tar.TypeReg {
			continue
		}
		folder := path.Dir(header.Name)
		if all[folder] == nil {
			all[folder] = map[string][]byte{}
		}
		all[folder][path.Base(header.Name)], err = io.ReadAll(archive)
		require.NoError(t, err)
	}
}

func (all recordings) files(t testing.TB, folder string, without ...string) (files []*torchdump.File) {
	require.NotEmpty(t, all[folder], folder)
	for _, name := range slices.Sorted(maps.Keys(all[folder])) {
		if !slices.Contains(without, name) {
			files = append(files, read(t, all[folder][name], name))
		}
	}
	return files
}

func TestJobsThatRanOnAGPU(t *testing.T) {
	all := loadRecordings(t)
	for job, c := range map[string]struct{ want, says string }{
		"healthy":   {"", "Nothing is wrong"},
		"absent":    {"absent [2]", `rank 2 never arrived at all-reduce #12 of group "default_pg"`},
		"skipped":   {"mismatch [1]", "Called by rank 1 at skipped (/tmp/job/record.py:102)"},
		"size":      {"mismatch [3]", "ranks 0-2: all-reduce, 4 MiB, float32\n  rank 3: all-reduce, 16 MiB, float32"},
		"dtype":     {"mismatch [0]", "rank 0: all-reduce, 8 MiB, bfloat16"},
		"splits":    {"mismatch [2]", "rank 2: all-to-all, 16 MiB, float32, receives 28 MiB"},
		"uneven":    {"absent [0]", "rank 0 never arrived at all-gather #4"},
		"unmatched": {"unmatched [1]", "unmatched: rank 1 never issued the send"},
		"crossed":   {"crossed [2 3]", "each rank receives first"},
		"batch":     {"order [3]", "and not yet transfer #3 from rank 3 to rank 0"},
		"order":     {"order [2]", `rank 2 issued all-reduce #2 of group "second" at order (/tmp/job/record.py:158) before`},
		"killed":    {"no-dump [3]", "there is no dump from rank 3"},
		"kernel":    {"stalled [1]", "it never started on rank 1"},
		"sharded":   {"absent [5]", `all-gather #19 of group "mesh_shard"`},
		"grid":      {"absent [9]", `absent: rank 9 (group rank 1) never arrived at all-reduce #8 of group "tensor"`},
	} {
		t.Run(job, func(t *testing.T) {
			// With onlyActive, the calls that finished are not there to compare.
			active, differs := map[string]string{"size": "", "dtype": "", "splits": "stalled [2]", "unmatched": "absent [1]"}[job]
			if !differs {
				active = c.want
			}
			for form, want := range map[string]string{"pickle": c.want, "json": c.want, "active": active} {
				r := report(t, all.files(t, path.Join("nccl", job, form))...)
				assert.Equal(t, want, causes(r), "%s\n%v", form, r)
				assert.Empty(t, r.Notes, form)
				if form == "pickle" {
					assert.Contains(t, r.String(), c.says)
				}
			}
		})
	}
}

func TestGlooAndTheModelOfTheRecorder(t *testing.T) {
	all := loadRecordings(t)
	for folder, want := range map[string]string{
		"gloo/healthy/json": "",
		"gloo/absent/json":  "absent [2]",
		"gloo/skipped/json": "mismatch [1]",
		"gloo/order/json":   "order [2]",
		"gloo/sharded/json": "absent [5]",
		"gloo/late/json":    "late [2]",
		"gloo/killed/json":  "no-dump [2]",
		"model/pickle":      "absent [2]",
		"model/json":        "absent [2]",
	} {
		assert.Equal(t, want, causes(report(t, all.files(t, folder)...)), folder)
	}
	assert.Contains(t, report(t, all.files(t, "gloo/healthy/json")...).String(), "Gloo does not record sends")
}

func TestTheRankAtFaultLeavesNoDump(t *testing.T) {
	all := loadRecordings(t)
	for _, c := range []struct{ folder, without, want string }{
		{"nccl/grid/pickle", "nccl_trace_rank_9", "no-dump [9]"},
		{"nccl/grid/active", "_dump_9", "no-dump [9]"},
		{"nccl/sharded/json", "rank5.json", "no-dump [5]"},
		{"gloo/sharded/json", "rank5.json", "no-dump [5]"},
		{"gloo/absent/json", "rank2.json", "no-dump [2]"},
		{"nccl/healthy/json", "rank2.json", ""},
	} {
		assert.Equal(t, c.want, causes(report(t, all.files(t, c.folder, c.without)...)), c.folder)
	}
}

func TestAMissingDumpDoesNotHideAStuckGPU(t *testing.T) {
	r := report(t, loadRecordings(t).files(t, "nccl/kernel/pickle", "nccl_trace_rank_3")...)
	assert.Equal(t, "no-dump [1 3]", causes(r))
	assert.Contains(t, r.String(), "It started on other ranks, but never on rank 1")
}

func TestSeveralFilesOfARank(t *testing.T) {
	all := loadRecordings(t)
	files := slices.Concat(all.files(t, "nccl/skipped/active"), all.files(t, "nccl/skipped/json"), all.files(t, "nccl/skipped/pickle"))
	r := report(t, files...)
	assert.Equal(t, "mismatch [1]", causes(r))
	assert.Contains(t, r.String(), "The dump of rank 1: nccl_trace_rank_1\n", "the file with stacks says most")
	assert.Len(t, r.Notes, 8)

	// Gloo has a recorder of its own, whose groups have the same names.
	r = report(t, slices.Concat(all.files(t, "nccl/healthy/pickle"), all.files(t, "gloo/absent/json"))...)
	assert.Equal(t, "absent [2]", causes(r))
	assert.Equal(t, flight.Report{Dumps: 4, Devices: 4, Groups: 4}, flight.Report{Dumps: r.Dumps, Devices: r.Devices, Groups: r.Groups})
}

func TestARankThatMayWaitInAnUnrecordedCallIsNotSurelyAbsent(t *testing.T) {
	r := report(t, loadRecordings(t).files(t, "nccl/absent/pickle")...)
	assert.Contains(t, r.String(), "Unsure: A rank also looks absent while it waits for others in a call that is not recorded: the making of a group")
}
