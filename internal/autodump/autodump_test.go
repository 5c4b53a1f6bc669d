package autodump

import (
	"errors"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/internal/format/schema"
	"github.com/segalloc/segalloc/snapshot"
)

// failing returns a call that runs out of memory and gives the path of its dump. Each write begins with a call to disk.
func failing(t *testing.T, dir string, disk func() error) (fail func() string) {
	dev, err := sim.Open(sim.Config{})
	require.NoError(t, err)
	a, err := alloc.New(dev, alloc.WithLimit(device.MiB))
	require.NoError(t, err)
	d, err := newDumper(a, Config{Dir: dir}, "oom", mostOOMFiles)
	require.NoError(t, err)
	d.writeFile = func(path string, _ *snapshot.Snapshot) error {
		if err := disk(); err != nil {
			return err
		}
		return os.WriteFile(path, nil, 0o600)
	}
	t.Cleanup(d.onOOM(a))
	return func() string {
		_, err := a.Alloc(device.GiB, nil)
		oom, _ := errors.AsType[*alloc.OOMError](err)
		return oom.Dump
	}
}

func TestALoopOfFailuresIsRateLimited(t *testing.T) {
	for _, c := range []struct {
		took time.Duration
		err  error
		want int
	}{{0, nil, 3 + 9}, {10 * time.Second, nil, 3 + 2}, {0, os.ErrPermission, 3 + 9}} {
		synctest.Test(t, func(t *testing.T) {
			dir, attempts := t.TempDir(), 0
			fail := failing(t, dir, func() error {
				attempts++
				time.Sleep(c.took)
				return c.err
			})
			var named []string
			for end := time.Now().Add(10 * time.Minute); time.Now().Before(end); time.Sleep(time.Second) {
				if path := fail(); path != "" {
					named = append(named, path)
				}
			}
			assert.Equal(t, c.want, attempts)
			left, err := filepath.Glob(filepath.Join(dir, "*"))
			require.NoError(t, err)
			if c.err != nil {
				assert.Empty(t, named)
			} else {
				assert.ElementsMatch(t, []string{named[0], named[c.want-2], named[c.want-1]}, left)
			}
		})
	}
}

func TestRestartsLeaveTheFirstRunAndTheLatest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		byName := filepath.Join(dir, FileName("oom", nil, schema.Format{}))
		require.NoError(t, os.WriteFile(byName, nil, 0o600))
		want := []string{byName}
		const runs, ranks = 20, 8
		for run := range runs {
			var job []func() string
			for range ranks {
				job = append(job, failing(t, dir, func() error { return nil }))
			}
			for _, fail := range job {
				if path := fail(); run == 0 || run >= runs-latestRuns {
					want = append(want, path)
				}
				time.Sleep(time.Millisecond)
			}
		}
		left, err := filepath.Glob(filepath.Join(dir, "*"))
		require.NoError(t, err)
		assert.ElementsMatch(t, want, left)
	})
}

func TestSignalsLeaveTheFirstFileAndTheLatest(t *testing.T) {
	dev, err := sim.Open(sim.Config{})
	require.NoError(t, err)
	a, err := alloc.New(dev)
	require.NoError(t, err)
	dir, written := t.TempDir(), make(chan string)
	stop, err := OnSignal(a, syscall.SIGUSR2, Config{Dir: dir, Notify: func(path string, _ error) { written <- path }})
	require.NoError(t, err)
	defer stop()
	var paths []string
	for range mostSignalFiles + 2 {
		require.NoError(t, syscall.Kill(os.Getpid(), syscall.SIGUSR2))
		paths = append(paths, <-written)
	}
	left, err := filepath.Glob(filepath.Join(dir, "*"))
	require.NoError(t, err)
	assert.ElementsMatch(t, append(paths[3:], paths[0]), left)
}

func TestASignalDuringASlowWriteIsNotLost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dev, err := sim.Open(sim.Config{})
		require.NoError(t, err)
		a, err := alloc.New(dev)
		require.NoError(t, err)
		d, err := newDumper(a, Config{Dir: t.TempDir()}, "signal", mostSignalFiles)
		require.NoError(t, err)
		written := 0
		d.writeFile = func(string, *snapshot.Snapshot) error {
			time.Sleep(2 * longestWait)
			written++
			return nil
		}
		signals := make(chan os.Signal, 2)
		signals <- syscall.SIGUSR1
		signals <- syscall.SIGUSR1
		close(signals)
		d.dumpOnEach(signals, a.Snapshot)
		assert.Equal(t, 2, written)
	})
}

func TestADiskThatHangsHoldsTheProgramUpOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		disk, began := make(chan error), time.Now()
		fail := failing(t, t.TempDir(), func() error { return <-disk })
		for range 10 {
			assert.Empty(t, fail())
		}
		assert.Equal(t, longestWait, time.Since(began))
		close(disk)
		synctest.Wait()
		assert.FileExists(t, fail())
	})
}

// The first of them to return may end the program.
func TestFailuresSideBySideAllWaitForAFile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		fail := failing(t, dir, func() error { time.Sleep(time.Second); return nil })
		var wg sync.WaitGroup
		for range 8 {
			wg.Go(func() {
				fail()
				files, _ := os.ReadDir(dir)
				assert.NotEmpty(t, files)
			})
		}
		wg.Wait()
	})
}

func TestNames(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // the clock stands still
		t.Setenv("RANK", "3")
		snap := &snapshot.Snapshot{Devices: []snapshot.Device{{Ordinal: 5}}}
		name := FileName("oom", snap, schema.Format{Gzip: true})
		assert.Regexp(t, `^segalloc-oom-[\w-]+-rank3-pid\d+-dev5-20000101T000000Z-[0-9a-f]{8}\.pickle\.gz$`, name)
		assert.NotEqual(t, name, FileName("oom", snap, schema.Format{Gzip: true}))
		t.Setenv("RANK", "../x")
		assert.NotContains(t, FileName("oom", nil, schema.Format{}), "/")
	})
}
