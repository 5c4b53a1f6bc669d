//go:build gpu

package gomlxtest

import "testing"

// OnGPU says whether the driver is real, so that kernels compute.
const OnGPU = true

// Main runs a package's tests.
func Main(m *testing.M) { m.Run() }
