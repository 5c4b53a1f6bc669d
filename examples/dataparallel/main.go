// Dataparallel trains a small network on several ranks, each with a shard of the data.
//
// Rank 0 broadcasts its weights. Each layer's gradient is then averaged in a block
// of its own, while the next is computed. The arithmetic is on the CPU, since segalloc has no kernels.
//
//	go run ./examples/dataparallel                  # ranks in one process; needs no GPU
//	go build ./examples/dataparallel
//	segalloc launch -n 4 --prefix -- ./dataparallel # a process a rank; or torchrun, srun, mpirun
//
// The collectives are in ../internal/replica, and the start-up in ../internal/group.
package main

import (
	"context"
	"flag"
	"log"
	"os"
	"time"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/examples/internal/group"
	"github.com/segalloc/segalloc/examples/internal/replica"
)

func main() {
	ranks := flag.Int("ranks", 4, "how many ranks to run, if there is no launcher")
	steps := flag.Int("steps", 200, "how many steps to train for")
	flag.Parse()
	out, fail := log.New(os.Stdout, "", 0), log.New(os.Stderr, "dataparallel: ", 0)

	plan, err := group.Choose(*ranks)
	if err != nil {
		fail.Fatal(err)
	}
	out.Println(plan.Description)
	err = plan.Run(context.Background(), func(ctx context.Context, c *comm.Comm) error {
		_, err := train(ctx, c, *steps, out)
		return err
	}, comm.WithTimeout(time.Minute))
	if err != nil {
		fail.Fatal(err)
	}
}

// train is one rank's part.
func train(ctx context.Context, c *comm.Comm, steps int, out *log.Logger) (_ *replica.Replica, err error) {
	defer func() { err = group.End(ctx, c, err) }()
	r, err := replica.New(c)
	if err != nil {
		return nil, err
	}
	if err := r.Agree(ctx, c); err != nil {
		return nil, err
	}
	for step := range steps {
		loss, err := r.Step(ctx, c)
		if err != nil {
			return nil, err
		}
		if c.Rank() == 0 && (step%25 == 0 || step == steps-1) {
			out.Printf("step %3d  loss %.6f", step, loss)
		}
	}
	digest, err := r.Verify(ctx, c)
	if err != nil {
		return nil, err
	}
	out.Printf("rank %d: weights %.8x, the same on all %d ranks", c.Rank(), digest, c.Size())
	return r, nil
}
