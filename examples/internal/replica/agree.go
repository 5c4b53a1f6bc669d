package replica

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/examples/internal/model"
)

// Agree begins work in a group. It takes the step and the weights of the first rank
// that has got furthest, which at the start is rank 0, and this rank's shard of the data.
func (r *Replica) Agree(ctx context.Context, c *comm.Comm) (err error) {
	all, err := c.Exchange(ctx, binary.BigEndian.AppendUint64(nil, uint64(r.Steps)))
	if err != nil {
		return err
	}
	steps := make([]int, len(all))
	for rank, data := range all {
		steps[rank] = int(binary.BigEndian.Uint64(data))
	}
	root := slices.Index(steps, slices.Max(steps))

	scope := r.mem.NewScope("weights")
	defer func() { err = errors.Join(err, scope.Free()) }()
	var net model.Net
	for layer := range net {
		net[layer] = slices.Clone(r.Net[layer])
		b, err := r.upload(scope, net[layer])
		if err != nil {
			return err
		}
		if b.work, err = c.Broadcast(ctx, b.block, root, r.stream); err != nil {
			return err
		}
		if err := r.collect(ctx, b); err != nil {
			return err
		}
	}
	r.Net, r.Steps, r.shard = net, steps[root], model.Shard(c.Rank(), c.Size())
	return nil
}

// Verify returns a digest of the weights, or an error unless every rank has the same bits.
func (r *Replica) Verify(ctx context.Context, c *comm.Comm) ([]byte, error) {
	hash := sha256.New()
	if err := binary.Write(hash, binary.NativeEndian, slices.Concat(r.Net[:]...)); err != nil {
		return nil, err
	}
	mine := hash.Sum(nil)
	all, err := c.Exchange(ctx, mine)
	if err != nil {
		return nil, err
	}
	for rank, theirs := range all {
		if !bytes.Equal(mine, theirs) {
			return nil, fmt.Errorf("the weights of ranks %d and %d differ", c.Rank(), rank)
		}
	}
	return mine, nil
}
