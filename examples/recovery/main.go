// Recovery is the training of ../dataparallel, in which one rank is lost and the rest go on.
//
// As a process, the victim kills itself with an all-reduce in flight, and the others
// hear of it at once. In one process it just stops, and their timeout finds it.
//
//	go run ./examples/recovery -victim 0 -at 60     # needs no GPU
//	go build ./examples/recovery
//	segalloc launch -n 4 --tolerate 1 --prefix -- ./recovery -victim 0 -at 60
package main

import (
	"cmp"
	"context"
	"flag"
	"log"
	"os"
	"time"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/examples/internal/group"
)

func main() {
	var v victim
	ranks := flag.Int("ranks", 4, "how many ranks to run, if there is no launcher")
	steps := flag.Int("steps", 200, "how many steps to train for")
	timeout := flag.Duration("timeout", 0, "how long a collective may take (default 2s in host memory, 30s with NCCL)")
	flag.IntVar(&v.rank, "victim", 1, "the rank to lose")
	flag.IntVar(&v.step, "at", 60, "the step in which it is lost")
	flag.Parse()
	out, fail := log.New(os.Stdout, "", 0), log.New(os.Stderr, "recovery: ", 0)

	plan, err := group.Choose(*ranks)
	if err != nil {
		fail.Fatal(err)
	}
	if err := v.check(plan.Size, *steps); err != nil {
		fail.Fatal(err)
	}
	v.process = plan.Processes
	usual := 2 * time.Second
	if plan.NCCL {
		usual = 30 * time.Second // its first collective makes the connections
	}
	options := []comm.Option{comm.WithTimeout(cmp.Or(*timeout, usual))}
	if !plan.Processes && plan.Size == 2 {
		// A victim that only stops is not known to have ended, and one rank of two is no majority.
		options = append(options, comm.AllowMinority())
	}
	out.Println(plan.Description)
	err = plan.Run(context.Background(), func(ctx context.Context, c *comm.Comm) error {
		_, err := survive(ctx, c, *steps, v, out)
		return err
	}, options...)
	if err != nil {
		fail.Fatal(err)
	}
}
