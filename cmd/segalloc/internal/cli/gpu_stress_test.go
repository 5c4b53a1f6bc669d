//go:build gpu

package cli_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestGPUStress(t *testing.T) {
	code, stdout, stderr := run(t, "", "stress", "--backend", "cuda", "--faults", "--duration", "15s")
	assert.Zero(t, code, "%s%s", stdout, stderr)
	assert.Contains(t, stdout, "communicator  nccl")
}
