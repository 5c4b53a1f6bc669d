package main

import (
	"runtime"
	"runtime/debug"
	"syscall"

	"github.com/segalloc/segalloc/internal/headroom"
)

// The Go runtime knows nothing of a cap on memory (ulimit -v or -d). It would let garbage and
// threads use a tight one up, and then end the process with a dump.
func init() {
	const mostProcs = 4 // each takes a thread, whose whole stack counts
	if tight(syscall.RLIMIT_AS) || tight(syscall.RLIMIT_DATA) {
		runtime.GOMAXPROCS(min(runtime.GOMAXPROCS(0), mostProcs))
		debug.SetMemoryLimit(min(debug.SetMemoryLimit(-1), headroom.Bytes()/4*3))
	}
}

func tight(resource int) bool {
	var limit syscall.Rlimit
	return syscall.Getrlimit(resource, &limit) == nil && limit.Cur <= 8<<30
}
