package dump_test

import (
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/snapshot/dump"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

func TestWhatACallbackDoesHoldsNoDumpUp(t *testing.T) {
	for name, meddle := range map[string]func(mem *segalloc.Memory, stop func()){
		"fails":  func(mem *segalloc.Memory, _ func()) { _, _ = mem.Alloc(device.GiB, nil) },
		"stops":  func(_ *segalloc.Memory, stop func()) { stop() },
		"closes": func(mem *segalloc.Memory, _ func()) { _ = mem.Close() },
	} {
		for _, from := range []string{"subscriber", "notify"} {
			t.Run(from+" "+name, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					mem, _ := open(t)
					var stop func()
					called, began := false, time.Now()
					callback := func(as string) {
						if as == from && !called {
							called = true
							meddle(mem, stop)
						}
					}
					mem.Subscribe(func(trace.Event) { callback("subscriber") }, trace.OOM)
					stop, err := dump.OnOOM(mem, dump.WithDir(t.TempDir()), dump.WithNotify(func(string, error) { callback("notify") }))
					require.NoError(t, err)
					defer stop()
					_, err = dump.OnOOM(mem, dump.WithDir(t.TempDir()))
					require.NoError(t, err)
					assert.FileExists(t, fail(t, mem).Dump)
					assert.True(t, called)
					assert.Less(t, time.Since(began), time.Second)
				})
			})
		}
	}
}

// A server recovers from a panic in one request, and goes on.
func TestDumpsOutliveASubscribersPanic(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		mem, _ := open(t)
		stop, err := dump.OnOOM(mem, dump.WithDir(t.TempDir()))
		require.NoError(t, err)
		defer stop()
		cancel := mem.Subscribe(func(trace.Event) { panic("a bug") }, trace.OOM)
		assert.Panics(t, func() { _ = fail(t, mem) })
		cancel()
		assert.FileExists(t, fail(t, mem).Dump)
	})
}

func TestASlowNotifyDoesNotLoseThePath(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		mem, _ := open(t)
		upload := make(chan struct{})
		defer close(upload)
		stop, err := dump.OnOOM(mem, dump.WithDir(t.TempDir()), dump.WithNotify(func(string, error) { <-upload }))
		require.NoError(t, err)
		defer stop()
		assert.FileExists(t, fail(t, mem).Dump)
	})
}

func TestManyFailAtOnceAmongOthersThatAllocate(t *testing.T) {
	mem, _ := open(t)
	mem.RecordHistory(10_000)
	dir := t.TempDir()
	stop, err := dump.OnOOM(mem, dump.WithDir(dir))
	require.NoError(t, err)
	var wg sync.WaitGroup
	for range 16 {
		wg.Go(func() {
			for range 20 {
				b, err := mem.Alloc(device.KiB, nil)
				assert.NoError(t, err)
				_, err = mem.Alloc(device.GiB, nil)
				assert.ErrorIs(t, err, alloc.ErrOutOfMemory)
				assert.NoError(t, mem.Free(b))
			}
			stop()
		})
	}
	wg.Wait()
	paths, err := filepath.Glob(filepath.Join(dir, "*"))
	require.NoError(t, err)
	require.Len(t, paths, 3)
	for _, path := range paths {
		snap, err := snapfile.ReadFile(path)
		require.NoError(t, err)
		assert.True(t, slices.ContainsFunc(snap.Traces[0].Events, func(e trace.Event) bool { return e.Action == trace.OOM }))
	}
}

// stuck is a target that never returns from Register until it is closed.
type stuck chan struct{}

func (s stuck) Register(alloc.Segment) (hooks.Handle, error) { <-s; return 1, nil }
func (stuck) Deregister(hooks.Handle) error                  { return nil }

func TestADumpDuringACaptureWithATargetStuck(t *testing.T) {
	mem, _ := open(t)
	target := make(stuck)
	defer close(target)
	_, err := mem.Hooks.Attach("stuck", target)
	require.NoError(t, err)
	stop, err := dump.OnOOM(mem, dump.WithDir(t.TempDir()))
	require.NoError(t, err)
	defer stop()
	s, err := mem.NewStream()
	require.NoError(t, err)
	_, err = mem.Capture(s, nil, func(*alloc.Graph) error {
		_, err := mem.Alloc(device.GiB, s)
		return err
	})
	var oom *alloc.OOMError
	require.ErrorAs(t, err, &oom)
	snap, err := snapfile.ReadFile(oom.Dump)
	require.NoError(t, err)
	assert.Equal(t, []string{"card"}, snap.Segments[0].Registered)
}
