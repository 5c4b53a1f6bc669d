// Segalloc is the allocator's command. It reads memory snapshots and flight dumps, replays workloads, and checks a machine.
// "segalloc --help" lists what it can do.
package main

import (
	"context"
	"os"
	"runtime"
	"runtime/debug"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/cli"
	"github.com/segalloc/segalloc/internal/headroom"
)

func main() {
	fitIn(headroom.Bytes())
	os.Exit(cli.Run(context.Background(), os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}

// fitIn tells the Go runtime how much memory there is. Under a control group or ulimit,
// it would otherwise let garbage and the stacks of threads use it all up, which ends the process.
func fitIn(room int64) {
	const roomPerThread = 128 << 20 // A thread's stack of 8 MiB counts in full against ulimit -d.
	runtime.GOMAXPROCS(min(runtime.GOMAXPROCS(0), 1+int(room/roomPerThread)))
	debug.SetMemoryLimit(min(debug.SetMemoryLimit(-1), room/4*3))
}
