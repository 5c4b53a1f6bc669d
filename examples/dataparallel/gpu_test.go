//go:build gpu

package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device/cuda"
	"github.com/segalloc/segalloc/examples/internal/exampletest"
)

func TestGPUDataParallel(t *testing.T) {
	out, err := exampletest.Launch(t, 0)
	require.NoError(t, err)
	exampletest.CheckOutput(t, out, 0, 1, 2, 3)
	assert.Equal(t, 4, strings.Count(out, "with NCCL"))

	driver, err := cuda.Load()
	require.NoError(t, err)
	assert.Equal(t, driver.Count() < 4, strings.Contains(out, "poses as a host"))
}
