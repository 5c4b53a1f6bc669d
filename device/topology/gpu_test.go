//go:build gpu && linux && cgo

package topology_test

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/cuda"
	"github.com/segalloc/segalloc/device/topology"
)

const (
	childVariable = "SEGALLOC_TEST_HOLD_MEMORY"
	childHolds    = 2 * device.GiB
	parentHolds   = 8 * device.GiB
)

func hold(t *testing.T, size device.Size) device.Info {
	d, err := cuda.Open(cuda.Config{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, d.Close()) })
	_, err = d.Map(size)
	require.NoError(t, err)
	return d.Info()
}

// startChild returns once another process holds memory, which it does until the test ends.
func startChild(t *testing.T) (pid int) {
	child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), childVariable+"=1")
	in, err := child.StdinPipe()
	require.NoError(t, err)
	out, err := child.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, child.Start())
	t.Cleanup(func() {
		assert.NoError(t, in.Close())
		assert.NoError(t, child.Wait())
	})
	line, err := bufio.NewReader(out).ReadString('\n')
	require.NoError(t, err)
	require.Equal(t, "ready\n", line)
	return child.Process.Pid
}

func TestGPUProcessesFindsAChild(t *testing.T) {
	if os.Getenv(childVariable) != "" {
		hold(t, childHolds)
		fmt.Println("ready")
		_, err := io.Copy(io.Discard, os.Stdin)
		require.NoError(t, err)
		return
	}
	info := hold(t, parentHolds)
	pid := startChild(t)
	got, err := topology.Processes(info)
	t.Logf("this process is %d and its child %d: %+v", os.Getpid(), pid, got)
	if errors.Is(err, topology.ErrForeignPIDs) {
		assert.GreaterOrEqual(t, len(got), 2)
		t.Skip(err)
	}
	require.NoError(t, err)
	index := func(pid int) int { return slices.IndexFunc(got, func(p device.Process) bool { return p.PID == pid }) }
	assert.Equal(t, -1, index(os.Getpid()))
	require.NotEqual(t, -1, index(pid))
	child := got[index(pid)]
	assert.Equal(t, filepath.Base(os.Args[0]), child.Name)
	assert.GreaterOrEqual(t, child.Used, childHolds)
	assert.Less(t, child.Used, parentHolds)
}
