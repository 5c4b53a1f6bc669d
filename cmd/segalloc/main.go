// Segalloc replays recorded GPU workloads on the allocator, and checks a machine's driver and NCCL.
package main

import (
	"context"
	"os"

	"github.com/segalloc/segalloc/internal/cli"
)

func main() { os.Exit(cli.Run(context.Background(), os.Args[1:], os.Stdin, os.Stdout, os.Stderr)) }
