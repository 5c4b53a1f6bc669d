package rankfiles_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/rankfiles"
	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/ranktest"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/autodump"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

var sound = ranktest.Rank{Weights: device.MiB}

func segments(snap *snapshot.Snapshot) (int, error) { return len(snap.Segments), nil }

func read(t *testing.T, args ...string) *rankfiles.Job[int] {
	job, err := rankfiles.Read(t.Context(), ranktest.Source(args...), segments)
	require.NoError(t, err)
	return job
}

// described returns what sentences call each member, with a mark on those that have an error.
func described(job *rankfiles.Job[int]) string {
	var all []string
	for _, m := range job.Members {
		name := strings.TrimPrefix(rankfiles.Describe(m.File), "rank ")
		if m.Err != nil {
			name += "!"
		}
		all = append(all, name)
	}
	return strings.Join(all, ", ")
}

func TestRanksInNames(t *testing.T) {
	for _, pattern := range []string{
		"rank%d.pickle", "Rank_%03d.pkl.gz", "oom_rank-%d_snapshot.pickle", "rank=%d/snapshot.json", "global_rank%d_local_rank1.pickle",
		"iteration_50/rank%d_memory_snapshot.pickle", "memory_snapshot_rank%d_step6.pkl", "lora_rank16_rank%d.pickle", "rank%d_tp_rank0_pp_rank1.pickle",
		"snapshot_%d.pickle", "mem_snapshot.%d.pickle", "%d.pickle", "attempt_0/%d/snapshot.pickle", "llama3_8b_gpu%d_step0.pickle",
		"r%d_20260102.pickle", "snapshot.pickle.%d", "local_rank_%d", "rank16/worker%d.pickle",
	} {
		folder := t.TempDir()
		for rank := range 12 {
			sound.Write(t, folder, fmt.Sprintf(pattern, rank))
		}
		job := read(t, folder)
		assert.Equal(t, "0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11", described(job), pattern)
		assert.Equal(t, filepath.Join(folder, fmt.Sprintf(pattern, 10)), job.Members[10].Path)
		assert.Empty(t, job.Notes)
	}
}

func TestRanksInTheNamesOfOurDumps(t *testing.T) {
	folder := t.TempDir()
	for _, rank := range []string{"2", "0", "1"} {
		t.Setenv("RANK", rank)
		sound.Write(t, folder, autodump.FileName("oom", nil, snapfile.Format{}))
	}
	assert.Equal(t, "0, 1, 2", described(read(t, folder)))

	ranktest.WriteText(t, folder, "segalloc-oom-other-rank3-pid9-20260102T150405Z-1rank7q.pickle", `{"segments": 1}`)
	assert.Equal(t, "0, 1, 2, 3!", described(read(t, folder)), "the tag is no rank, and no reason to pass a damaged dump over")
}

func TestNamesAndRounds(t *testing.T) {
	for names, want := range map[string]string{
		"before.pickle after.pickle":                   "after.pickle, before.pickle",
		"d512.pickle d1024.pickle":                     "d512.pickle, d1024.pickle",
		"step0.pickle step1.pickle":                    "step0.pickle, step1.pickle",
		"pid4101.pickle pid4102.pickle":                "pid4101.pickle, pid4102.pickle",
		"snap-9f3c0.pickle snap-7e2a1.pickle":          "snap-7e2a1.pickle, snap-9f3c0.pickle",
		"v1/a.pickle v1/a_0.pickle":                    "a.pickle, a_0.pickle",
		"a/rank0.pkl a/rank0.json b/rank0.pkl":         "0 (a/rank*.json), 0 (a/rank*.pkl), 0 (b)",
		"rank3/snapshot.pickle":                        "3",
		"rank1.pickle all.pickle rank0.pickle":         "0, 1, all.pickle",
		"node-b_0.pickle node-a_1.pickle":              "0, 1",
		"node0/rank1.pickle node1/rank2.pickle":        "1, 2",
		"i10/rank0.pkl i9/rank1.pkl i9/rank0.pkl":      "0 (i9), 1 (i9), 0 (i10)",
		"rank0_a.pkl rank0_b.pkl rank1_b.pkl":          "0 (rank*_a.pkl), 0 (rank*_b.pkl), 1 (rank*_b.pkl)",
		"rank0-t11.pkl rank0-t25.pkl rank1-t12.pkl":    "0 (dump 1), 1 (dump 1), 0 (dump 2)",
		"n0_gpu0.pkl n0_gpu1.pkl n1_gpu0.pkl":          "0 (n0_gpu*.pkl), 1 (n0_gpu*.pkl), 0 (n1_gpu*.pkl)",
		"rank99999999999999999999.pickle other.pickle": "other.pickle, rank99999999999999999999.pickle",
	} {
		folder := t.TempDir()
		for name := range strings.FieldsSeq(names) {
			sound.Write(t, folder, name)
		}
		assert.Equal(t, want, described(read(t, folder)), names)
	}
}

func TestStraysAreNamedAndAreNoErrors(t *testing.T) {
	folder := t.TempDir()
	sound.Write(t, folder, "rank0.pickle")
	sound.Write(t, folder, "rank1.pickle")
	sound.Write(t, folder, ".hidden/rank2.pickle")
	ranktest.WriteText(t, folder, "._rank0.pickle", "\x00\x05\x16\x07")
	strays := map[string]string{
		"rank0.log": "[rank0]: step 1\n", "stdout": "", "config.json": `{"lr": 0.1}`, "results.json": "[]", "metrics.json": "{}\n{}\n",
		"segalloc-data-rank0-x.json": `{"segalloc_flight": 1, "ops": []}`, "args.pkl": "\x80\x02cargparse\nNamespace\n.", "ckpt/rank0.pt": "PK\x03\x04",
		"flight_0.pkl": "\x80\x02}(X\x07\x00\x00\x00entries]X\x07\x00\x00\x00versionX\x03\x00\x00\x002.4X\x09\x00\x00\x00pg_config}u.",
	}
	for name, text := range strays {
		ranktest.WriteText(t, folder, name, text)
	}
	require.NoError(t, syscall.Mkfifo(filepath.Join(folder, "pipe"), 0o600))
	require.NoError(t, os.Symlink(".", filepath.Join(folder, "latest")))
	require.NoError(t, os.Symlink("rank0.pickle", filepath.Join(folder, "same.pickle")))

	job := read(t, folder)
	assert.Equal(t, "0, 1", described(job))
	assert.NoError(t, job.Err())
	assert.Len(t, job.Strays, len(strays)+2)
	assert.Equal(t, []string{"passed over 11 files that are not snapshots: args.pkl, rank0.pt, config.json, flight_0.pkl and 7 more"}, job.Notes)

	assert.Equal(t, "0, 1, config.json!", described(read(t, folder, filepath.Join(folder, "config.json"))), "a file that is named is no stray")
}

func TestADamagedFileStaysInTheJob(t *testing.T) {
	for _, pattern := range []string{"rank%d.pickle", "rank%d.json", "rank%d.pickle.gz", "snapshot_%d", "%d/snapshot.bin"} {
		folder := t.TempDir()
		whole, err := os.ReadFile(sound.Write(t, folder, fmt.Sprintf(pattern, 0)))
		require.NoError(t, err)
		for i, text := range []string{"", string(whole[:len(whole)/2]), strings.Repeat("\x00", 100), `{"other": 1}`} {
			ranktest.WriteText(t, folder, fmt.Sprintf(pattern, i+1), text)
		}
		job := read(t, folder)
		assert.Equal(t, "0, 1!, 2!, 3!, 4!", described(job), pattern)
		assert.ErrorContains(t, job.Err(), fmt.Sprintf(pattern, 1)+": the file is empty")
	}
}

func TestADamagedFileWithANameOfItsOwnStaysInTheJob(t *testing.T) {
	for _, ending := range []string{".pickle", ".json"} {
		folder := t.TempDir()
		sound.Write(t, folder, "ant-rank0"+ending)
		ranktest.WriteText(t, folder, "bee-rank1"+ending, "")
		require.NoError(t, os.Symlink("gone", filepath.Join(folder, "cat-rank2"+ending)))
		assert.Equal(t, "0, 1!, 2!", described(read(t, folder)), ending)
	}
}

func TestMissingRanksAreNoted(t *testing.T) {
	for want, ranks := range map[string][]int{"there is no file of ranks 0, 3": {1, 2, 4}, "": {8, 9, 10}} {
		folder := t.TempDir()
		var paths []string
		for _, rank := range ranks {
			paths = append(paths, sound.Write(t, folder, fmt.Sprintf("rank%d.pickle", rank)))
		}
		assert.Equal(t, want, strings.Join(read(t, folder).Notes, ""))
		assert.Empty(t, read(t, paths...).Notes, "files that are named were chosen")
	}
}

func TestAJobNeedsOneGoodFile(t *testing.T) {
	folder := t.TempDir()
	fails := func() error {
		_, err := rankfiles.Read(t.Context(), ranktest.Source(folder), segments)
		return err
	}
	assert.EqualError(t, fails(), "there is no snapshot in "+folder)
	ranktest.WriteText(t, folder, "train.log", "step 1")
	assert.ErrorContains(t, fails(), "only 1 other file, such as "+filepath.Join(folder, "train.log")+": neither")
	ranktest.WriteText(t, folder, "rank0.pickle", "")
	assert.ErrorContains(t, fails(), "rank0.pickle: the file is empty")
}

func TestReadingStopsWithItsContext(t *testing.T) {
	folder := t.TempDir()
	sound.Write(t, folder, "rank0.pickle")
	sound.Write(t, folder, "rank1.pickle")
	ctx, cancel := context.WithCancel(t.Context())
	calls := 0
	_, err := rankfiles.Read(ctx, ranktest.Source(folder), func(*snapshot.Snapshot) (int, error) {
		calls++
		cancel()
		return 0, nil
	})
	assert.ErrorIs(t, err, context.Canceled)
	assert.Equal(t, 1, calls)
}
