//go:build !amd64

package clock

const haveTicks = false

func ticks() uint64 { return 0 }
