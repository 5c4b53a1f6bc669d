// Segalloc is the allocator's command-line tool. Its commands:
//
//	explain  says why memory ran out, and what would have fitted
//	view     shows a snapshot as a web page
//	stats    sums a snapshot up by device, pool and stream
//	top      lists who holds the memory
//	diff     lists what grew between two snapshots
//	convert  writes a snapshot as a pickle, JSON, a profile or a Perfetto trace
//	dump     fetches a snapshot from a running program
//	replay   replays a recorded GPU workload on the allocator
//	doctor   checks a machine's driver and NCCL
//	stress   tries to break the allocator and its communicators
//	hang     finds the cause of a hang in the ranks' dumps
//	launch   runs the ranks of a job on this machine
//	version  says which build this is
//
// "segalloc completion bash" prints a script that completes them in bash; so do zsh and fish.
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

// fitIn tells the Go runtime how much memory there is. Under a control group or ulimit -d,
// it would otherwise let garbage and the stacks of threads use it all up, which ends the process.
func fitIn(room int64) {
	const roomPerThread = 128 << 20 // A thread's stack of 8 MiB counts in full against ulimit -d.
	runtime.GOMAXPROCS(min(runtime.GOMAXPROCS(0), 1+int(room/roomPerThread)))
	debug.SetMemoryLimit(min(debug.SetMemoryLimit(-1), room/4*3))
}
