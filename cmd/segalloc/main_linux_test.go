//go:build cgo

package main

import (
	"bytes"
	"compress/gzip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The command is built anew, since the race detector does not start under a cap.
func TestUnderACapOnAMachineOfManyCores(t *testing.T) {
	command := filepath.Join(t.TempDir(), "segalloc")
	out, err := exec.Command("go", "build", "-o", command, ".").CombinedOutput()
	require.NoError(t, err, "%s", out)
	gzipped := func(text string) []byte {
		var packed bytes.Buffer
		w := gzip.NewWriter(&packed)
		_, err := w.Write([]byte(text))
		require.NoError(t, err)
		require.NoError(t, w.Close())
		return packed.Bytes()
	}
	const events = 300_000
	long := gzipped(`{"device_traces": [[` + strings.Repeat(`{"action": "alloc", "addr": 512, "size": 512}, {"action": "free_completed", "addr": 512, "size": 512},`, events/2) + `{"action": "snapshot"}]]}`)
	bomb := append(gzipped("\x80\x04"), bytes.Repeat(gzipped(strings.Repeat("}", 1<<20)), 1000)...)

	for _, resource := range []string{"-v", "-d"} {
		run := func(file []byte, args string) (string, int) {
			cmd := exec.Command("sh", "-c", "ulimit "+resource+` 1048576 && exec "$0" `+args, command)
			cmd.Stdin = bytes.NewReader(file)
			cmd.Env = append(os.Environ(), "GOMAXPROCS=64")
			out, _ := cmd.CombinedOutput() // The exit code says as much as the error.
			return string(out), cmd.ProcessState.ExitCode()
		}
		text, code := run(long, "view - -o /dev/null")
		assert.Zero(t, code, "%s: %.300s", resource, text)
		text, code = run(bomb, "stats -")
		assert.Equal(t, 1, code, "%s: %.300s", resource, text)
		assert.Contains(t, text, "that this process can spare")
	}
}
