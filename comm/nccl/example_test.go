package nccl_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/job"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/device"
)

// One process drives every GPU of the machine.
func ExampleLibrary_CreateAll() {
	ctx := context.Background()
	lib, err := nccl.Load("")
	if err != nil {
		log.Fatal(err)
	}
	gpus, err := segalloc.OpenAll(segalloc.CUDA, 0)
	if err != nil {
		log.Fatal(err)
	}
	ranks, err := lib.CreateAll(ctx, gpus.Hooks())
	if err != nil {
		log.Fatal(err)
	}
	err = ranks.Each(ctx, func(ctx context.Context, c *comm.Comm) error { return c.Barrier(ctx, nil) })
	fmt.Println(errors.Join(err, ranks.Close(ctx), gpus.Close()))
}

// Each process is one rank, under torchrun, Slurm, Open MPI or segalloc launch.
func ExampleLibrary_Join() {
	ctx := context.Background()
	lib, loadErr := nccl.Load("")
	env, envErr := job.FromEnv()
	if err := errors.Join(loadErr, envErr); err != nil {
		log.Fatal(err)
	}
	j, err := job.Join(ctx, env)
	if err != nil {
		log.Fatal(err)
	}
	mem, err := segalloc.Open(segalloc.CUDA, env.LocalRank)
	if err != nil {
		log.Fatal(err)
	}
	world, err := lib.Join(ctx, mem.Hooks, j)
	if err != nil {
		log.Fatal(err)
	}

	gradients, err := mem.Alloc(64*device.MiB, nil) // its segment is registered with world
	if err != nil {
		log.Fatal(err)
	}
	work, err := world.AllReduce(ctx, gradients, gradients, comm.Float32, comm.Sum, nil)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(errors.Join(work.Wait(ctx), mem.Free(gradients), world.Close(ctx), mem.Close(), j.Close()))
}
