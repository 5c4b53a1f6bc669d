//go:build gpu

package main

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/examples/internal/exampletest"
)

func TestGPURecovery(t *testing.T) {
	for _, v := range []victim{{rank: 0, step: 60}, {rank: 3, step: 60}} {
		t.Run(fmt.Sprint("rank", v.rank), func(t *testing.T) {
			out, err := exampletest.Launch(t, 1, "-victim", strconv.Itoa(v.rank), "-at", strconv.Itoa(v.step))
			require.NoError(t, err)
			assert.Contains(t, out, fmt.Sprintf("rank %d was killed by SIGKILL; the others go on", v.rank))
			// NCCL may see the broken connection before the job sees the death. None waits for the timeout.
			assert.Equal(t, 3, strings.Count(out, "failed with *comm.PeerError")+strings.Count(out, "failed with *nccl.Error"))
			assert.NotContains(t, out, "timed out")
			checkRecovery(t, out, v)
		})
	}
}
