//go:build gpu

package testenv

// The tests that need a GPU load the NCCL that the user names. The others must not find it.
func init() { toolVariables = append(toolVariables, "SEGALLOC_NCCL") }
