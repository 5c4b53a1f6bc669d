// Package exampletest runs the training examples in tests, and checks what they learn.
package exampletest

import (
	"context"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/internal/launch"
	"github.com/segalloc/segalloc/internal/testenv"
)

const childVariable = "SEGALLOC_TEST_EXAMPLE"

// Main is a TestMain. In the processes of [Launch] it runs the example instead of the tests.
func Main(m *testing.M, example func()) {
	if os.Getenv(childVariable) != "" {
		example()
		os.Exit(0)
	}
	testenv.Main(m)
}

// Launch runs the example as four processes, and returns and logs their output.
func Launch(t *testing.T, tolerate int, args ...string) (string, error) {
	self, err := os.Executable()
	require.NoError(t, err)
	t.Setenv(childVariable, "1")
	t.Setenv(comm.DumpDirVariable, t.TempDir())
	t.Setenv("NCCL_SOCKET_IFNAME", "lo")
	t.Setenv("NCCL_IB_DISABLE", "1")
	t.Setenv("NCCL_NVLS_ENABLE", "0") // with it, the default pool is not registered
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	var out strings.Builder
	err = launch.Run(ctx, launch.Config{
		Command: append([]string{self}, args...), Ranks: 4, Tolerate: tolerate,
		Grace: 5 * time.Second, Prefix: true, Stdout: &out, Stderr: &out,
	})
	t.Log("\n" + out.String())
	return out.String(), err
}
