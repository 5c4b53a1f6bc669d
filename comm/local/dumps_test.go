package local_test

import (
	"errors"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/local"
)

// failTogether makes some groups of two ranks, then fails them all, and returns the paths of their dumps.
func failTogether(t *testing.T, devices segalloc.Devices, dir string, groups int) (paths []string) {
	var all []*comm.Comm
	for range groups {
		ranks, err := local.New(t.Context(), devices.Hooks(), comm.WithDumpDir(dir))
		require.NoError(t, err)
		all = append(all, ranks...)
	}
	for _, c := range all {
		c.Fail(errors.New("injected"))
		<-c.Done()
		var aborted *comm.AbortError
		require.ErrorAs(t, c.Err(), &aborted)
		if aborted.Dump != "" { // A slow disk leaves the error without a path.
			paths = append(paths, aborted.Dump)
		}
	}
	require.NotEmpty(t, paths)
	return paths
}

func TestDumpsAreBoundedByFailuresAndNotByFiles(t *testing.T) {
	devices, err := segalloc.OpenAll(segalloc.Host, 2)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, devices.Close()) })
	dir := t.TempDir()

	first := failTogether(t, devices, dir, 1)
	for range 99 {
		failTogether(t, devices, dir, 1)
	}
	files, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.LessOrEqual(t, len(files), 40)

	for _, path := range append(first, failTogether(t, devices, dir, 30)...) {
		assert.FileExists(t, path)
	}
}
