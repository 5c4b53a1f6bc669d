package main

// #cgo LDFLAGS: -Wl,--wrap=pthread_create
import "C"

import (
	"os"
	"runtime"
)

// leastProcessors is the least GOMAXPROCS, and so how many threads can take turns at calling the library without a wait. A thread
// keeps one of those processors after its call has returned, until the runtime's monitor takes it back, and scheduler.c makes
// that slow. More would cost threads, since Go's collector starts one for every four.
const leastProcessors = 16

func init() {
	if os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), leastProcessors))
	}
}
