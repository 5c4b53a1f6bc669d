package segalloc_test

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/local"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

func TestDumpKeepsAllOfASnapshot(t *testing.T) {
	devices, err := segalloc.OpenAll(segalloc.Sim, 2, alloc.WithStacks(), alloc.WithHistory(4), alloc.WithTorchSettings(alloc.TorchSettings{GCThreshold: 0.5}))
	require.NoError(t, err)
	_, err = local.New(t.Context(), devices.Hooks())
	require.NoError(t, err)
	pool, err := devices[1].NewPool("weights", alloc.PoolLimit(device.GiB))
	require.NoError(t, err)
	for _, p := range []*alloc.Pool{devices[0].DefaultPool(), devices[0].HostPool(), devices[1].DefaultPool(), pool, pool} {
		_, err := p.NewScope("step").Alloc(1000, nil)
		require.NoError(t, err)
	}
	for _, name := range []string{"all.pickle", "all.json.gz"} {
		path := filepath.Join(t.TempDir(), name)
		require.NoError(t, devices.Dump(path))
		got, err := snapfile.ReadFile(path)
		require.NoError(t, err)
		want := devices.Snapshot()
		assert.Equal(t, want.Devices, got.Devices)
		assert.Equal(t, want.Segments, got.Segments)
		assert.Equal(t, want.Settings, got.Settings)
		assert.Len(t, got.HostEvents, 2)
		assert.Len(t, got.Traces[1].Events, 4)
		assert.Positive(t, got.Traces[1].Dropped)

		require.NoError(t, devices[1].Dump(path))
		got, err = snapfile.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, want.Devices[1:], got.Devices)
	}
	assert.Error(t, devices.Dump(t.TempDir()))
	assert.NoError(t, devices.Close())
}

// checkDumpOnOOM has a job run out of memory that the environment alone has told to record and to dump.
func checkDumpOnOOM(t *testing.T, backend segalloc.Backend) {
	t.Setenv(alloc.ConfVariable, "history:1000,stacks:True,limit:1GiB,policy:torch")
	t.Setenv(segalloc.DumpOnVariable, "oom")
	t.Setenv(comm.DumpDirVariable, t.TempDir())
	m, err := segalloc.Open(backend, 0)
	require.NoError(t, err)
	ranks, err := local.New(t.Context(), []*hooks.Hooks{m.Hooks})
	require.NoError(t, err)
	large, err := m.Alloc(800*device.MiB, nil)
	require.NoError(t, errors.Join(err, m.DefaultStream().Fill(large, 1), m.Free(large)))
	pin, err := m.NewScope("pin").Alloc(30*device.MiB, nil)
	require.NoError(t, err)
	_, err = m.Alloc(900*device.MiB, nil)
	oom, ok := errors.AsType[*alloc.OOMError](err)
	require.True(t, ok, err)

	assert.Equal(t, os.Getenv(comm.DumpDirVariable), filepath.Dir(oom.Dump))
	snap, err := snapfile.ReadFile(oom.Dump)
	require.NoError(t, err)
	info, d := m.Device().Info(), snap.Devices[0]
	assert.Equal(t, []any{string(backend), info.Name, info.Capacity, device.GiB}, []any{d.Backend, d.Name, d.Capacity, d.Limit})
	line := timeline.New(snap, 0)
	assert.Empty(t, line.Notes)
	require.Equal(t, []int{len(line.Events) - 1}, line.Failures)
	failure := line.Events[line.Failures[0]]
	assert.Equal(t, 900*device.MiB, failure.Size)
	assert.Positive(t, failure.DeviceFree)
	require.Len(t, snap.Segments, 1)
	seg := snap.Segments[0]
	assert.Equal(t, []string{ranks[0].Name()}, seg.Registered)
	assert.Equal(t, []any{pin.Ptr(), "pin"}, []any{seg.Blocks[0].Addr, seg.Blocks[0].Label})
	for _, e := range line.Events {
		assert.Regexp(t, `\.checkDumpOnOOM$`, e.Stack.Frames()[0].Function, e)
	}
	assert.NoError(t, m.Close())
}

func TestDumpOnOOMWithoutARebuild(t *testing.T) { checkDumpOnOOM(t, segalloc.Sim) }

func TestDumpOnASignalWithoutARebuild(t *testing.T) {
	dir := t.TempDir()
	t.Setenv(comm.DumpDirVariable, dir)
	t.Setenv(segalloc.DumpOnVariable, "oom, sigusr2")
	m, err := segalloc.Open(segalloc.Sim, 0)
	require.NoError(t, err)
	require.NoError(t, syscall.Kill(os.Getpid(), syscall.SIGUSR2))
	assert.Eventually(t, func() bool {
		files, _ := filepath.Glob(filepath.Join(dir, "segalloc-signal-*.pickle"))
		return len(files) == 1
	}, time.Minute, time.Millisecond)
	assert.NoError(t, m.Close())

	t.Setenv(segalloc.DumpOnVariable, "oom,True")
	_, err = segalloc.Open(segalloc.Sim, 0)
	assert.ErrorContains(t, err, `SEGALLOC_DUMP_ON: invalid argument: "oom,True": list oom, SIGUSR1 or SIGUSR2`)
}
