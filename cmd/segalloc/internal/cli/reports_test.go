package cli_test

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

// totals is the head of stats --json.
type totals struct {
	Segments  int64 `json:"segments"`
	Reserved  int64 `json:"reserved_bytes"`
	Allocated int64 `json:"allocated_bytes"`
	Events    int64 `json:"events"`
}

var oomTotals = totals{4, 1677721600, 125829120, 33}

func totalsOf(t *testing.T, stdin, path string) (got totals) {
	code, stdout, stderr := run(t, stdin, "stats", path, "--json")
	require.Zero(t, code, stderr)
	require.NoError(t, json.Unmarshal([]byte(stdout), &got))
	return got
}

func TestStatsEqualPythonsFigures(t *testing.T) {
	assert.Equal(t, oomTotals, totalsOf(t, "", oom))
}

func TestReportFlags(t *testing.T) {
	file, err := os.ReadFile(oom)
	require.NoError(t, err)
	for args, want := range map[string]string{
		"stats - --device 0":             "1 request ran out of memory",
		"top -":                          "120 MiB  100.0%       4  <lambda> (train.py:5)",
		"top - --peak --at peak":         "1.56 GiB  100.0%       4  <lambda>",
		"top - --at failure --json":      `"moment": 32`,
		"top - --skip <lambda>,nothing":  "keep_small_in_large (train.py:9)",
		"top - --stacks":                 "  <module> (train.py:12)",
		"top - --by size":                "blocks of 30 MiB",
		"diff - " + oom:                  "Nothing that is allocated grew or shrank",
		"diff " + oom + " - --json -n 0": `"grew": []`,
	} {
		code, stdout, stderr := run(t, string(file), strings.Fields(args)...)
		assert.Zero(t, code, stderr)
		assert.Contains(t, stdout, want, args)
		assert.Empty(t, stderr)
	}
}

func TestALogIsNotSaidToHoldNothing(t *testing.T) {
	_, stdout, _ := run(t, log, "stats", "-")
	assert.Regexp(t, `^No segments; \d+ events; recorded by RMM`, stdout)
	_, stdout, _ = run(t, log, "diff", oom, "-")
	assert.Contains(t, stdout, "the second snapshot does not say what was reserved")
}

func TestReportFailures(t *testing.T) {
	const expandable = "../../../../snapshot/snapfile/testdata/expandable.pickle"
	for _, c := range []struct {
		args string
		code int
		want string
	}{
		{"stats missing.pickle", 1, "missing.pickle: no such file"},
		{"stats ../version", 1, "there is no snapshot in ../version"},
		{"stats cli.go", 1, "cli.go: "},
		{"stats -", 1, "standard input: "},
		{"diff " + oom + " cli.go", 1, "cli.go: "},
		{"stats", 2, "at least 1 arg"},
		{"stats x --device -1", 2, "numbered from 0"},
		{"top x --at later", 2, "choose now, peak or failure"},
		{"top x --peak --at now", 2, "different moments"},
		{"top x -n -1", 2, "-n -1"},
		{"diff x y --stacks --by site", 2, "cannot go with --by site"},
		{"diff - -", 2, "only one"},
		{"stat x", 2, "Did you mean this?\n\tstats"},
		{"stats " + oom + " --device 1", 4, "nothing of device 1, only of device 0"},
		{"replay " + oom + " --trace-device 1", 4, "none for 1"},
		{"replay .", 1, ". is a directory"},
		{"replay x -o x.perfetto.json", 2, "make a perfetto file of it with segalloc convert"},
		{"top " + expandable + " --at failure", 4, "no request failed"},
	} {
		code, stdout, stderr := run(t, "", strings.Fields(c.args)...)
		assert.Equal(t, c.code, code, c.args)
		assert.Contains(t, stderr, c.want)
		assert.Empty(t, stdout)
	}
}

func TestControlCharactersStayOffTheTerminal(t *testing.T) {
	const bad = "\x1b[2J\a\r\nFORGED\x7f\u009b\u202e"
	stack := trace.NewStack(trace.Frame{Function: "f" + bad, File: bad + ".py", Line: 1}, trace.Frame{Function: bad, File: "b.py", Line: 2})
	snap := &snapshot.Snapshot{
		Source: snapshot.Segalloc, Settings: bad, Annotations: []snapshot.Annotation{{Name: bad}},
		Devices: []snapshot.Device{{Name: bad, Backend: bad, Pools: []snapshot.Pool{{Name: bad, Policy: bad}}}},
		Segments: []snapshot.Segment{{Addr: 0x1000, Size: 1024, Pool: bad, Registered: []string{bad}, Blocks: []snapshot.Block{
			{Addr: 0x1000, Size: 512, State: snapshot.Allocated, Stack: stack}, {Addr: 0x1200, Size: 512, State: snapshot.Allocated, Label: bad},
		}}},
		Traces: []snapshot.Trace{{Events: []trace.Event{{Recorded: &trace.Recorded{Action: bad}}, {Action: trace.OOM, Label: bad, Stack: stack}}}},
	}
	dir := t.TempDir()
	path := filepath.Join(dir, bad+".pickle")
	require.NoError(t, snapfile.WriteFile(path, snap))
	require.NoError(t, os.WriteFile(path+".junk", []byte(bad), 0o600))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { http.ServeFile(w, r, path) }))
	defer server.Close()
	for _, args := range []string{
		"dump " + server.URL + "?format=json -o -", "dump " + server.URL + " -o @.2", "replay @", "replay " + oom + " --backend sim -o @.3",
		"stats @", "stats @ --json", "top @", "top @ --json", "top @ --stacks", "top @ --by stack", "top @ --by label", "top @ --peak",
		"diff @ " + oom, "diff " + oom + " @ --json", "diff @ " + oom + " --stacks",
		"convert @ --to json", "convert @ --to perfetto", "convert @ @.json", "convert @ @.pprof --json", "convert @ @.what", "convert @ --out=@/x.json",
		"stats @ @.junk", "top @ " + oom + " --stacks", "explain @ " + oom, "stats @ " + oom + " --json", "check --max 1 @ @.junk", "check --baseline " + oom + " @",
		"stats @.missing", "stats @.junk", "stats @ --device 9", "stats --@", "top @ --at @", "@", "hang @",
	} {
		fields := strings.Fields(args)
		for i := range fields {
			fields[i] = strings.ReplaceAll(fields[i], "@", path)
		}
		_, stdout, stderr := run(t, "", fields...)
		printed := stdout + stderr
		assert.Contains(t, printed, "FORGED", args)
		assert.NotContains(t, printed, "\nFORGED", args)
		assert.False(t, strings.ContainsFunc(printed, func(r rune) bool { return r != '\n' && !strconv.IsPrint(r) }), "%s: %q", args, printed)
	}
}
