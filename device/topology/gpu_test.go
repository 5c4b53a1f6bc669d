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
	"strings"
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

func TestGPUFabricAgreesWithNvidiaSMI(t *testing.T) {
	info := hold(t, 2*device.MiB)
	got, err := topology.Fabric(info)
	require.NoError(t, err)
	t.Log(got)

	u := info.UUID
	id := fmt.Sprintf("GPU-%x-%x-%x-%x-%x", u[:4], u[4:6], u[6:8], u[8:10], u[10:])
	out, err := exec.Command("nvidia-smi", "-q", "-i", id).Output()
	if err != nil {
		t.Skip("nothing to compare with: nvidia-smi: ", err)
	}
	fields := map[string]string{}
	for line := range strings.Lines(string(out)) {
		name, value, _ := strings.Cut(line, ":")
		fields[strings.ToLower(strings.Join(strings.Fields(name), ""))] = strings.TrimSpace(value)
	}
	want := "no fabric"
	if cluster := fields["clusteruuid"]; cluster != "N/A" && strings.Trim(cluster, "0-") != "" {
		want = fmt.Sprintf("cluster %s, clique %s", cluster, fields["cliqueid"])
	}
	assert.Equal(t, want, got.String())
}
