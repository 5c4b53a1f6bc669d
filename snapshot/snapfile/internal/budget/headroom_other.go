//go:build !linux

package budget

func headroom() int64 { return unbounded }
