package inprocess

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/fanout"
)

// Check returns an error unless each of the hooks can be a rank of one group.
// Two ranks on one allocator would wait for each other in its order of issue.
func Check(ranks []*hooks.Hooks) error {
	if len(ranks) == 0 {
		return fmt.Errorf("%w: no ranks", alloc.ErrInvalid)
	}
	for rank, h := range ranks {
		if h == nil || h.Allocator() == nil {
			return fmt.Errorf("%w: rank %d has no hooks", alloc.ErrInvalid, rank)
		}
		first := slices.IndexFunc(ranks, func(other *hooks.Hooks) bool { return other.Allocator() == h.Allocator() })
		if first != rank {
			return fmt.Errorf("%w: ranks %d and %d have the same allocator; open the device once for each", alloc.ErrInvalid, first, rank)
		}
	}
	return nil
}

// Create is [comm.Engine.Create].
type Create func(ctx context.Context, h *hooks.Hooks, ticket []byte, rank, size int, options ...comm.Option) (*comm.Comm, error)

// CreateAll makes every rank of a group, side by side and linked. If one fails, it aborts the rest.
func CreateAll(ctx context.Context, create Create, ticket []byte, ranks []*hooks.Hooks, options []comm.Option) (comm.Ranks, error) {
	comms, links := make(comm.Ranks, len(ranks)), Links(len(ranks))
	err := fanout.First(ctx, len(ranks), func(ctx context.Context, rank int) (err error) {
		comms[rank], err = create(ctx, ranks[rank], ticket, rank, len(ranks), append([]comm.Option{comm.WithLink(links[rank])}, options...)...)
		return err
	})
	if err != nil {
		return nil, errors.Join(err, comms.Abort(context.WithoutCancel(ctx)))
	}
	return comms, nil
}
