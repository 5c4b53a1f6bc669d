package manual_test

import (
	"errors"
	"time"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/job"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/comm/peer"
)

var _ = func(train func(*comm.Comm)) {
	env, err := job.FromEnv() // The error is job.ErrNoLauncher if the program was started alone.
	check(err)
	j, err := job.Join(ctx, env)
	check(err)
	mem, err := segalloc.Open(segalloc.CUDA, env.LocalRank)
	check(err)
	lib, err := nccl.Load("")
	check(err)
	c, err := lib.Join(ctx, mem.Hooks, j, comm.WithTimeout(time.Minute))
	check(err)

	train(c)

	check(errors.Join(c.Close(ctx), mem.Close(), j.Close()))
}

var _ = func(c *comm.Comm, work *comm.Work) *comm.Comm {
	if err := work.Wait(ctx); errors.Is(err, comm.ErrAborted) {
		c, err = c.Regroup(ctx)
		check(err)
		// The operation may have finished on some ranks, so agree on the step again.
	}
	return c
}

var _ = func(c *comm.Comm, send, recv alloc.Block, stream *alloc.Stream) {
	buffer, err := peer.Map(ctx, c, recv) // Every rank calls this.
	check(err)
	work, err := buffer.Permute(ctx, send, recv, []comm.Pair{{From: 0, To: 1}, {From: 1, To: 0}}, stream)
	check(err)
	check(work.Wait(ctx))
	check(buffer.Close(ctx))
}
