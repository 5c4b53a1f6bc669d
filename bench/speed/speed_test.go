package main

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

// command returns the exit status and the output of the program.
func command(t *testing.T, args ...string) (status int, stdout, stderr string) {
	t.Helper()
	log, err := os.Create(filepath.Join(t.TempDir(), "log")) // a file, since the peers write to it too
	require.NoError(t, err)
	var out strings.Builder
	status = run(args, &out, log)
	require.NoError(t, log.Close())
	text, err := os.ReadFile(log.Name())
	require.NoError(t, err)
	return status, out.String(), string(text)
}

// beside makes a small run on sim, beside fake peers.
func beside(t *testing.T, fault string, args ...string) (status int, stdout, stderr string) {
	t.Helper()
	t.Setenv(fakeVariable, fault)
	program, err := os.Executable()
	require.NoError(t, err)
	small := strings.Fields("-backend sim -count 2 -benchtime 200us -live 2000 -segments 50 -history 64")
	return command(t, append(append(small, "-peer", program), args...)...)
}

// tinyTrace returns a file of two blocks of 1 MiB that are live together.
func tinyTrace(t *testing.T) string {
	t.Helper()
	o := open(t, alloc.WithHistory(100))
	var blocks [2]alloc.Block
	var err error
	for i := range blocks {
		blocks[i], err = o.Alloc(device.MiB, nil)
		require.NoError(t, err)
	}
	for _, b := range blocks {
		require.NoError(t, o.Free(b))
	}
	path := filepath.Join(t.TempDir(), "tiny one.pickle")
	require.NoError(t, snapfile.WriteFile(path, o.Snapshot()))
	return path
}

func open(t *testing.T, options ...alloc.Option) *ours {
	t.Helper()
	o, err := openOurs(segalloc.Sim, options...)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, o.close()) })
	return o
}

// samples returns the metrics on each line of one benchmark.
func samples(output, name string) (all []string) {
	for _, match := range regexp.MustCompile(`(?m)^Benchmark`+regexp.QuoteMeta(name)+`\t\d+\t(.*)$`).FindAllStringSubmatch(output, -1) {
		all = append(all, match[1])
	}
	return all
}

func TestAWholeRun(t *testing.T) {
	t.Setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64") // reaches neither side
	t.Setenv(alloc.ConfVariable, "limit:1")
	status, out, log := beside(t, "", "-v", tinyTrace(t))
	require.Zero(t, status, log)

	for line := range strings.Lines(out) {
		assert.Regexp(t, `^([a-z]+: \S.*|Benchmark[A-Z]\S*/allocator=\S+\t[1-9]\d*(\t-?[\d.]+ \S+)+)\n$`, line)
	}
	assert.Contains(t, out, "\npytorch: 0.1\n")
	for name, want := range map[string]string{
		"Pair/size=4KiB/goroutines=16/allocator=pytorch":            "1000 ns/op",
		"Pair/size=64MiB/goroutines=1/allocator=pytorch-expandable": "2000 ns/op",
		"TwoBlocks/allocator=pytorch":                               "1001 ns/op",
		"FirstBlock/size=4KiB/allocator=cuMemAlloc":                 "4096 ns/op",
		"Replay/phase=first/trace=tiny_one/allocator=pytorch":       "1000 ns/op\t25 efficiency-%",
		"Replay/phase=warm/trace=tiny_one/allocator=pytorch":        "1000 ns/op\t25 efficiency-%\t12 passes-to-settle\t0 passes-that-grew",
		"Latency/trace=tiny_one/allocator=cuMemAllocAsync":          "11 p50-ns\t22 p99-ns\t33 worst-ns\t4 clock-ns",
	} {
		assert.Equal(t, []string{want, want}, samples(out, name), name)
	}
	assert.Contains(t, out, "BenchmarkReplay/phase=settling/trace=tiny_one/allocator=pytorch\t36\t1000 ns/op\n", "nine passes of four operations")
	assert.Contains(t, samples(out, "Replay/phase=warm/trace=tiny_one/allocator=segalloc")[0], "\t100 efficiency-%\t1 passes-to-settle\t")
	assert.Equal(t, []string{"1 equal\t2 compared"}, samples(out, "Statistics/trace=tiny_one/allocator=segalloc-torch"))
	assert.Contains(t, log, "allocation.all.peak is 77 in PyTorch and 2 here")
}

func TestAPeerThatFailsLosesOnlyItsOwnCase(t *testing.T) {
	status, out, log := beside(t, "crash:pairs 1 2", "-run", "^Pair/size=4KiB/goroutines=[24]/")
	assert.Equal(t, 1, status)
	assert.Contains(t, log, "Pair/size=4KiB/goroutines=2/allocator=pytorch: no answer from")
	assert.Contains(t, log, "failures: 1;")
	assert.Empty(t, samples(out, "Pair/size=4KiB/goroutines=2/allocator=pytorch"))
	assert.Len(t, samples(out, "Pair/size=4KiB/goroutines=2/allocator=cuMemAlloc"), 2)
	assert.Len(t, samples(out, "Pair/size=4KiB/goroutines=4/allocator=pytorch"), 2, "it is started again")
}

func TestAPeerThatKeepsHangingIsLeftOut(t *testing.T) {
	t.Setenv(fakeVariable, "hang:latencies")
	program, err := os.Executable()
	require.NoError(t, err)
	p := &peer{program: program, name: pytorch}
	for range mostTimeouts {
		p.timeout = alloc.DefaultTimeout
		_, err := p.open()
		require.NoError(t, err)
		p.timeout = 1
		_, err = p.latencies()
		assert.ErrorContains(t, err, "within 1ns")
		assert.NoError(t, p.close())
	}
	_, err = p.open()
	assert.ErrorIs(t, err, errLeftOut)
}

func TestWhatCannotRunIsReportedOnce(t *testing.T) {
	notATrace := filepath.Join(t.TempDir(), "notes.txt")
	require.NoError(t, os.WriteFile(notATrace, []byte("hello"), 0o600))
	status, out, log := beside(t, "", "-peer", filepath.Join(t.TempDir(), "missing"), "-run", "^Cross|phase=first", notATrace, tinyTrace(t))
	assert.Equal(t, 1, status)
	assert.Contains(t, log, notATrace)
	assert.Contains(t, log, "failures: 5;", "four peers and a trace")
	assert.Len(t, samples(out, "CrossStream/size=4KiB/allocator=segalloc"), 2)
	assert.Len(t, samples(out, "Replay/phase=first/trace=tiny_one/allocator=segalloc"), 2)
}

func TestRunChoosesByTheWholeName(t *testing.T) {
	profile := filepath.Join(t.TempDir(), "cpu.prof")
	status, out, log := beside(t, "", "-count", "1", "-cpuprofile", profile, "-run", "warm.*=pytorch$", tinyTrace(t))
	require.Zero(t, status, log)
	assert.Equal(t, 1, strings.Count(out, "Benchmark"))
	assert.Contains(t, out, "\t12 passes-to-settle\t0 passes-that-grew\n", "the earlier passes are made all the same")
	assert.FileExists(t, profile)
}

func TestBadArguments(t *testing.T) {
	for _, c := range []struct {
		args, message string
		status        int
	}{
		{"-count 0", "must be positive", 2},
		{"-run (", "missing closing )", 2},
		{"absent.pickle", "absent.pickle", 2},
		{"-h", "usage:", 0},
		{"-backend tpu", `no back end "tpu"`, 1},
		{"-backend sim -run Nothing", `no benchmark matches "Nothing"`, 1},
	} {
		status, _, log := command(t, strings.Fields(c.args)...)
		assert.Equal(t, c.status, status, c.args)
		assert.Contains(t, log, c.message, c.args)
	}
}
