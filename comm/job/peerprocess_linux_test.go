package job

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestMPICHOnOneMachineIsNamedAfterItsProxy(t *testing.T) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, unix.Close(ends[0]))
		assert.NoError(t, unix.Close(ends[1]))
	})
	settings := fmt.Sprint(hydra, "MASTER_ADDR=a PMI_FD=", ends[0])

	env, err := parse(settings + " MPI_LOCALNRANKS=4")
	require.NoError(t, err)
	assert.Equal(t, fmt.Sprint("hydra/", os.Getpid()), env.ID)

	_, err = parse(settings)
	assert.ErrorContains(t, err, "set SEGALLOC_JOB", "each machine has a proxy of its own")
}
