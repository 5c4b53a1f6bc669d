package cli_test

import (
	"encoding/json"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/cli"
	"github.com/segalloc/segalloc/device/cuda"
)

const (
	oom = "../../../../snapshot/snapfile/testdata/oom.pickle"
	log = "Thread,Time,Action,Pointer,Size,Stream\n" +
		"1,10:00:00,allocate,0x10,31457280,0\n1,10:00:00,free,0x10,31457280,0\n1,10:00:00,allocate,0x10,41943040,0\n"
)

func run(t *testing.T, stdin string, args ...string) (code int, stdout, stderr string) {
	var out, errOut strings.Builder
	code = cli.Run(t.Context(), args, strings.NewReader(stdin), &out, &errOut)
	return code, out.String(), errOut.String()
}

func needsNoGPU(t *testing.T) {
	if _, err := cuda.Load(); err == nil {
		t.Skip("this machine has a GPU")
	}
}

// Local communicators take spans, so the pool uses pages, and each of the three registers every page mapping.
func TestReplayJSON(t *testing.T) {
	for _, backend := range []string{"host", "sim"} {
		// With the default patience, a stall of the machine during a deregistration would raise the peak.
		code, stdout, stderr := run(t, log, "replay", "-", "--backend", backend, "--passes", "2", "--comms", "3", "--json", "--conf", "patience_ms:600000")
		require.Zero(t, code, stderr)
		var got map[string]any
		require.NoError(t, json.Unmarshal([]byte(stdout), &got))
		for _, pass := range got["passes"].([]any) {
			assert.Positive(t, pass.(map[string]any)["ns_per_op"])
			delete(pass.(map[string]any), "ns_per_op")
		}
		untimed, err := json.Marshal(got)
		require.NoError(t, err)
		assert.JSONEq(t, `{
			"file": "-", "backend": "`+backend+`", "policy": "lean", "ops": 3, "peak_requested_bytes": 41943040,
			"registrations": 33, "deregistrations": 33,
			"passes": [
				{"peak_reserved_bytes": 41943040, "segments_created": 11, "segments_created_late": 10, "reclaims": 1},
				{"peak_reserved_bytes": 41943040, "segments_created": 0, "segments_created_late": 0, "reclaims": 0}
			]}`, string(untimed))
	}
}

func TestReplayOfTheBundledRecording(t *testing.T) {
	needsNoGPU(t)
	code, stdout, stderr := run(t, "", "replay")
	require.Zero(t, code, stderr)
	for _, want := range []string{"46391 operations", "back end  host", "7.59 GiB", "less than recorded", "there is no GPU"} {
		assert.Contains(t, stdout, want)
	}
	code, _, stderr = run(t, "", "replay", "--backend", "cuda")
	assert.Equal(t, 1, code)
	assert.Contains(t, stderr, "CUDA is not available")
}

func TestReplayBesideTheRecording(t *testing.T) {
	_, stdout, _ := run(t, "", "replay", oom, "--backend", "sim", "--policy", "torch")
	assert.Contains(t, stdout, "The same as recorded, to the byte.")
	recorded := regexp.MustCompile(`(?m)^recorded (.*% +[1-9]\d* +\d+)$`).FindStringSubmatch(stdout)
	require.NotNil(t, recorded, stdout)
	assert.Contains(t, stdout, "pass 1   "+recorded[1], "the same memory and the same maps")
	assert.Contains(t, stdout, "Note: allocations that failed in the recording (1) are left out.")
	_, stdout, _ = run(t, log, "replay", "-", "--backend", "sim")
	assert.Contains(t, stdout, "The recording does not say what was reserved.")
}

func TestSettings(t *testing.T) {
	replay := func(args ...string) string {
		_, stdout, stderr := run(t, log, append([]string{"replay", "-", "--backend", "sim"}, args...)...)
		return stdout + stderr
	}
	got := replay("--conf", "expandable_segments:True,max_split_size_mb:128")
	assert.Contains(t, got, "Note: expandable_segments has no effect")
	assert.Contains(t, got, "Note: max_split_size_mb has no effect")
	assert.NotContains(t, replay("--conf", "max_split_size_mb:128", "--policy", "torch"), "no effect")

	t.Setenv("SEGALLOC_CONF", "policy:torch,limit:32MiB")
	assert.Contains(t, replay(), "under a limit of 32 MiB")
	assert.Contains(t, replay("--limit", "1GiB"), "policy    torch")
	assert.Contains(t, replay("--conf", "policy:tight,limit:1GiB"), "policy    tight")
	assert.Contains(t, replay("--conf", "policy:tight,limit:1GiB", "--policy", "lean"), "policy    lean")

	t.Setenv("SEGALLOC_CONF", "polcy:torch")
	assert.Contains(t, replay(), `SEGALLOC_CONF: alloc: invalid argument: unknown setting "polcy"`)
}

func TestFailures(t *testing.T) {
	snapshot, err := os.ReadFile(oom)
	require.NoError(t, err)
	for _, c := range []struct {
		stdin, args string
		code        int
		want        string
	}{
		{log, "- --limit 32MiB --json", 3, "operation 3 of 3: out of memory on sim:0: cannot allocate 40 MiB under a limit of 32 MiB"},
		{log, "- --limit 41943039", 3, "out of memory"},
		{string(snapshot[:2000]), "-", 1, "standard input: the pickle is truncated"},
		{"", "cli.go", 1, "cli.go: neither a PyTorch snapshot"},
		{"", "missing.pickle", 1, "missing.pickle: no such file"},
		{"", ".", 1, "is a directory"},
		{"", "--limit lots", 2, `--limit: invalid argument: size "lots"`},
		{"", "--limit 0", 2, "nothing fits"},
		{"", "--limit=", 2, "--limit"},
		{"", "--policy best", 2, `no policy "best"`},
		{"", "--conf max_split_size:128", 2, `unknown setting "max_split_size": did you mean max_split_size_mb?`},
		{"", "--conf max_split_size_mb:2", 2, "max_split_size_mb"},
		{"", "--conf debug:True,", 2, `stray ","`},
		{"", "../../../../bench/replay/testdata/pinned-segment.csv --policy torch --limit 16GiB", 3, `(1.06 GiB) "operation 4" pins a segment of 12.53 GiB`},
		{"", "--backend tpu", 2, `--backend "tpu"`},
		{"", "--passes 0", 2, "--passes 0"},
		{"", "--comms -1", 2, "--comms -1"},
		{"", "--fast", 2, "unknown flag"},
		{"", "a b", 2, "at most 1"},
	} {
		code, stdout, stderr := run(t, c.stdin, strings.Fields("replay --backend sim "+c.args)...)
		assert.Equal(t, c.code, code, c.args)
		assert.Contains(t, stderr, c.want)
		assert.Empty(t, stdout)
	}
}

func TestDoctorWithoutAGPU(t *testing.T) {
	needsNoGPU(t)
	code, stdout, _ := run(t, "", "doctor", "--nccl", "/nowhere/libnccl.so.2")
	assert.Equal(t, 1, code)
	for _, want := range []string{"fail  driver", "Install NVIDIA's driver", "fail  NCCL", "/nowhere/libnccl.so.2", "skip  zero copy"} {
		assert.Contains(t, stdout, want)
	}
}
