package dump_test

import (
	"errors"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/poll"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/dump"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

var _ = []dump.Source{(*alloc.Allocator)(nil), (*hooks.Hooks)(nil), (*segalloc.Memory)(nil), segalloc.Devices{}}

type card struct{}

func (card) Register(alloc.Segment) (hooks.Handle, error) { return 1, nil }
func (card) Deregister(hooks.Handle) error                { return nil }

// open returns memory that has one block, in a segment that a card holds.
func open(t *testing.T, options ...alloc.Option) (*segalloc.Memory, *hooks.Attachment) {
	mem, err := segalloc.Open(segalloc.Sim, 0, append(options, alloc.WithConf("history:100,stacks:True,limit:8MiB"))...)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, mem.Close()) })
	_, err = mem.Alloc(1000, nil)
	require.NoError(t, err)
	at, err := mem.Hooks.Attach("card", card{})
	require.NoError(t, err)
	require.NoError(t, at.Sync(t.Context()))
	return mem, at
}

func fail(t *testing.T, mem *segalloc.Memory) *alloc.OOMError {
	_, err := mem.Alloc(device.GiB, nil)
	oom, ok := errors.AsType[*alloc.OOMError](err)
	require.True(t, ok, err)
	return oom
}

func TestOnOOM(t *testing.T) {
	var observed []string
	mem, at := open(t, alloc.WithOOMObserver(func(e *alloc.OOMError, _ *snapshot.Snapshot) { observed = append(observed, e.Dump) }))
	dir := filepath.Join(t.TempDir(), "new")
	stop, err := dump.OnOOM(mem, dump.WithDir(dir), dump.WithFormat(snapfile.Format{JSON: true, Gzip: true}), nil)
	require.NoError(t, err)

	guard, err := at.Lock(t.Context()) // as a communicator has it while it allocates scratch room
	require.NoError(t, err)
	oom := fail(t, mem)
	guard.Unlock()
	assert.Regexp(t, `; a snapshot is in .*/new/segalloc-oom-.*\.json\.gz$`, oom.Error())
	snap, err := snapfile.ReadFile(oom.Dump)
	require.NoError(t, err)
	assert.Equal(t, []string{"card"}, snap.Segments[0].Registered)
	events := snap.Traces[0].Events
	require.Len(t, events, 3)
	assert.Equal(t, trace.OOM, events[2].Action)
	assert.Regexp(t, `dump_test\.fail$`, events[2].Stack.Frames()[0].Function)

	stop()
	stop()
	_ = fail(t, mem)
	assert.Equal(t, []string{oom.Dump, ""}, observed)
}

func TestOnOOMDumpsTheDeviceThatFailed(t *testing.T) {
	t.Setenv("SEGALLOC_DUMP_DIR", t.TempDir())
	devices, err := segalloc.OpenAll(segalloc.Sim, 2, alloc.WithLimit(device.MiB))
	require.NoError(t, err)
	stop, err := dump.OnOOM(devices)
	require.NoError(t, err)
	path := fail(t, devices[1]).Dump
	assert.Equal(t, os.Getenv("SEGALLOC_DUMP_DIR"), filepath.Dir(path))
	snap, err := snapfile.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, 1, snap.Devices[0].Ordinal)
	stop()
	assert.Empty(t, fail(t, devices[0]).Dump)
	assert.NoError(t, devices.Close())
}

func TestAFailureToWriteIsReported(t *testing.T) {
	var log strings.Builder
	mem, _ := open(t, alloc.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
	dir := filepath.Join(t.TempDir(), "dumps")
	var reports []error
	stop, err := dump.OnOOM(mem, dump.WithDir(dir), dump.WithNotify(func(_ string, err error) {
		reports = append(reports, err)
		_, _ = mem.Alloc(device.GiB, nil) // which must neither hang nor go on for ever
	}))
	require.NoError(t, err)
	defer stop()
	require.NoError(t, errors.Join(os.Remove(dir), os.WriteFile(dir, nil, 0o600)))
	assert.Empty(t, fail(t, mem).Dump)
	require.Len(t, reports, 3)
	assert.ErrorIs(t, reports[0], syscall.ENOTDIR)
	assert.Contains(t, log.String(), `level=ERROR msg="cannot write a snapshot"`)

	_, err = dump.OnOOM(mem, dump.WithDir(dir))
	assert.ErrorIs(t, err, syscall.ENOTDIR)
}

func TestOnSignal(t *testing.T) {
	mem, _ := open(t)
	// The first use of package signal starts a goroutine that never ends.
	_, stopNotifying := signal.NotifyContext(t.Context(), syscall.SIGUSR2)
	defer stopNotifying()
	before := runtime.NumGoroutine()
	written := make(chan string, 1)
	stop, err := dump.OnSignal(mem, syscall.SIGUSR1, dump.WithDir(t.TempDir()), dump.WithNotify(func(path string, err error) {
		assert.NoError(t, err)
		written <- path
	}))
	require.NoError(t, err)
	paths := map[string]bool{}
	for range 4 {
		require.NoError(t, syscall.Kill(os.Getpid(), syscall.SIGUSR1))
		select {
		case path := <-written:
			paths[path] = true
		case <-time.After(time.Minute):
			t.Fatal("no dump")
		}
	}
	assert.Len(t, paths, 4)
	for path := range paths {
		snap, err := snapfile.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, []string{"card"}, snap.Segments[0].Registered)
	}
	stop()
	stop()
	assert.NoError(t, poll.For(time.Minute, func() (bool, error) { return runtime.NumGoroutine() <= before, nil }), "a goroutine is left")
}

func TestBadArguments(t *testing.T) {
	mem, _ := open(t)
	for _, sig := range []os.Signal{nil, syscall.Signal(0), syscall.Signal(200), syscall.SIGKILL, syscall.SIGURG} {
		stop, err := dump.OnSignal(mem, sig)
		assert.ErrorIs(t, err, alloc.ErrInvalid)
		stop()
	}
	stop, err := dump.OnOOM(nil)
	assert.ErrorIs(t, err, alloc.ErrInvalid)
	stop()
	for _, src := range []dump.Source{(*alloc.Allocator)(nil), (*hooks.Hooks)(nil), (*segalloc.Memory)(nil), segalloc.Devices(nil)} {
		_, err := dump.OnOOM(src, dump.WithDir(t.TempDir()))
		assert.ErrorIs(t, err, alloc.ErrInvalid, "%T", src)
	}
}
