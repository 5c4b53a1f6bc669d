// Package gomlxtest runs tests on a fake driver and a fake XLA plug-in, or with the build tag gpu, on the real ones.
package gomlxtest

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const (
	// PluginVariable has the path of XLA's CUDA plug-in.
	PluginVariable = "SEGALLOC_TEST_PJRT"
	childVariable  = "SEGALLOC_TEST_CHILD"
)

// IsChild reports whether this process was started by Command.
func IsChild() bool { return os.Getenv(childVariable) != "" }

// Command returns a command that runs only the test t, in a process of its own, with more variables.
func Command(t *testing.T, variables ...string) *exec.Cmd {
	names := strings.Split(t.Name(), "/")
	for i, name := range names {
		names[i] = "^" + regexp.QuoteMeta(name) + "$"
	}
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run", strings.Join(names, "/"))
	cmd.Env = append(cmd.Environ(), childVariable+"=1", "GOPJRT_CUDA_CHECKS=0")
	cmd.Env = append(cmd.Env, variables...)
	return cmd
}

// InProcess runs a test's body in a process of its own, since the adapter's hooks and allocators last as long as a process.
func InProcess(t *testing.T, body func(), variables ...string) {
	if IsChild() {
		body()
		return
	}
	output, err := Command(t, variables...).CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Contains(t, string(output), "--- PASS: "+t.Name())
	t.Logf("%s", output)
}

// Backends calls test for each back end, with its configuration.
func Backends(t *testing.T, test func(t *testing.T, config string)) {
	t.Run("cuda", func(t *testing.T) { test(t, "cuda") })
	t.Run("xla", func(t *testing.T) {
		require.NotEmpty(t, os.Getenv(PluginVariable), "set %s to the path of xla_cuda_plugin.so", PluginVariable)
		test(t, "xla:"+os.Getenv(PluginVariable))
	})
}

// EachBackend is Backends, with a process for each.
func EachBackend(t *testing.T, test func(t *testing.T, config string)) {
	Backends(t, func(t *testing.T, config string) { InProcess(t, func() { test(t, config) }) })
}
