package main

// #cgo LDFLAGS: -Wl,--wrap=pthread_create
import "C"

import (
	"os"
	"runtime"
)

// leastProcessors is how many threads can take turns at calling the library without a wait. A thread keeps one of Go's
// processors after its call has returned, until the runtime's monitor takes it back, and scheduler.c makes that slow.
const leastProcessors = 64

func init() {
	if os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), leastProcessors))
	}
}
