//go:build !linux

package tree

// Make is make for a slice that may be large and is about to be filled.
func Make[T any](n int) []T { return make([]T, n) }
