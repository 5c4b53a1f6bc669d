//go:build !linux

package headroom

func headroom() int64 { return unbounded }
