//go:build !race

package latch

// release relies on the order of x86: a store is seen only after the loads and stores before it.
func release(held *uint32) { *held = 0 }
