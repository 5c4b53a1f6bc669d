package main

import (
	"context"
	"errors"
	"log"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/examples/internal/group"
	"github.com/segalloc/segalloc/examples/internal/replica"
)

// survive is one rank's part: it trains in one group after another. The victim returns no replica.
func survive(ctx context.Context, c *comm.Comm, steps int, v victim, out *log.Logger) (*replica.Replica, error) {
	r, err := replica.New(c)
	if err != nil {
		return nil, group.End(ctx, c, err)
	}
	me := member(c)
	r.InFlight = func() error {
		if me != v.rank || r.Steps < v.step {
			return nil
		}
		out.Printf("rank %d: dying in step %d, with an all-reduce in flight", me, r.Steps)
		return v.strike()
	}
	for {
		err := train(ctx, c, r, steps, out)
		if errors.Is(err, errStopped) {
			return nil, nil // without a word to the others
		}
		if !errors.Is(err, comm.ErrAborted) { // success, or an error that a new group would not cure
			return r, group.End(ctx, c, err)
		}
		out.Printf("rank %d: step %d failed with %T: %v", me, r.Steps, cause(err), err)

		// The failed step has freed its spoiled blocks. The rest of the memory is as it was.
		next, err := c.Regroup(ctx)
		if err != nil {
			return nil, err
		}
		out.Printf("rank %d: the old group holds %d registrations", me, len(c.Segments()))
		c = next
	}
}

// train goes on until the last step, or until the group fails.
func train(ctx context.Context, c *comm.Comm, r *replica.Replica, steps int, out *log.Logger) error {
	// An all-reduce can finish on some ranks and fail on others, so survivors may be a step apart.
	if err := r.Agree(ctx, c); err != nil {
		return err
	}
	out.Printf("rank %d: at step %d with ranks %v; registrations: %d", member(c), r.Steps, c.Members(), len(c.Segments()))
	for step := r.Steps; step < steps; step++ {
		loss, err := r.Step(ctx, c)
		if err != nil {
			return err
		}
		if c.Rank() == 0 && (step%25 == 0 || step == steps-1) {
			out.Printf("step %3d  loss %.6f", step, loss)
		}
	}
	digest, err := r.Verify(ctx, c)
	if err != nil {
		return err
	}
	out.Printf("rank %d: weights %.8x, the same on all %d ranks", member(c), digest, c.Size())
	return nil
}

// cause returns the typed error behind an abort.
func cause(err error) error {
	if peer, ok := errors.AsType[*comm.PeerError](err); ok { // another rank died, or gave up first
		return peer
	}
	if timeout, ok := errors.AsType[*comm.TimeoutError](err); ok {
		return timeout
	}
	if call, ok := errors.AsType[*nccl.Error](err); ok { // such as a broken connection
		return call
	}
	return err
}

// member returns the rank in the job, which stays when the rank in the group changes.
func member(c *comm.Comm) int { return c.Members()[c.Rank()] }
