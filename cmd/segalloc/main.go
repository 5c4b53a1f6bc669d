// Segalloc is the allocator's command-line tool. Its commands:
//
//	replay  replays a recorded GPU workload on the allocator
//	doctor  checks a machine's driver and NCCL
//	hang    finds the cause of a hang in the ranks' dumps
//	launch  runs the ranks of a job on this machine
package main

import (
	"context"
	"os"

	"github.com/segalloc/segalloc/internal/cli"
)

func main() { os.Exit(cli.Run(context.Background(), os.Args[1:], os.Stdin, os.Stdout, os.Stderr)) }
