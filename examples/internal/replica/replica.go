// Package replica is one rank's copy of the model, and the collectives that train it.
package replica

import (
	"context"
	"errors"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/examples/internal/model"
)

// Replica is a rank's state. It outlives any group, and no call that fails changes it.
type Replica struct {
	Net   model.Net
	Steps int // that the weights have had
	// InFlight, if set, is called whenever a layer's all-reduce has been started. Its error ends the step.
	InFlight func() error

	mem    *alloc.Allocator
	stream *alloc.Stream
	shard  []model.Sample
}

// New returns a replica in the memory of c, with weights that no other rank has. Call [Replica.Agree] next.
func New(c *comm.Comm) (*Replica, error) {
	stream, err := c.Allocator().NewStream() // it is closed with the allocator
	if err != nil {
		return nil, err
	}
	return &Replica{Net: model.New(uint64(c.Rank())), mem: c.Allocator(), stream: stream}, nil
}

// Step takes one step of gradient descent, and returns the loss before it, over all ranks' data.
func (r *Replica) Step(ctx context.Context, c *comm.Comm) (_ float32, err error) {
	// Each step has new blocks, from the cache. Those of failed work are spoiled, since
	// a peer may still write to them: once freed, the allocator does not hand them out again.
	scope := r.mem.NewScope("gradients")
	defer func() { err = errors.Join(err, scope.Free()) }()

	var buckets []bucket
	average := func(values []float32) error {
		b, err := r.upload(scope, values)
		if err == nil {
			b.work, err = c.AllReduce(ctx, b.block, b.block, comm.Float32, comm.Average, r.stream)
			buckets = append(buckets, b)
		}
		return err
	}

	// With this scale the ranks' average is the mean over all samples, even if the shards are uneven.
	mine, backward := r.Net.Pass(r.shard, float32(c.Size())/model.Samples)
	var gradients model.Net
	for layer, gradient := range backward { // a layer's all-reduce runs while the next is computed
		gradients[layer] = gradient
		if err := average(gradient); err != nil {
			return 0, err
		}
		if r.InFlight != nil {
			if err := r.InFlight(); err != nil {
				return 0, err
			}
		}
	}
	loss := []float32{mine}
	if err := average(loss); err != nil {
		return 0, err
	}
	for _, b := range buckets {
		if err := r.collect(ctx, b); err != nil {
			return 0, err
		}
	}
	r.Net.Descend(gradients) // only now, so that a failure leaves no half of a step
	r.Steps++
	return loss[0], nil
}
