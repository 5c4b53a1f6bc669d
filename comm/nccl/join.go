package nccl

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/internal/ranklist"
	"github.com/segalloc/segalloc/hooks"
)

// Join makes this process's rank of a group of the whole job, on the GPU of h.
// Every rank calls it. The link is usually a job.Job.
//
// The ranks meet through the link first, so the error names any that are missing.
// A ctx without a deadline gets [comm.DefaultTimeout].
func (l *Library) Join(ctx context.Context, h *hooks.Hooks, link comm.Link, options ...comm.Option) (*comm.Comm, error) {
	if link == nil {
		return nil, fmt.Errorf("nccl: %w: nil link", alloc.ErrInvalid)
	}
	if _, err := l.newEngine(h); err != nil {
		return nil, err
	}
	ctx, cancel := bounded(ctx)
	defer cancel()
	members := ranklist.UpTo(link.Size())
	var ticket []byte
	var ticketErr error
	if link.Rank() == 0 {
		ticket, ticketErr = l.newTicket()
	}
	tickets, err := link.Meet(ctx, "nccl join", members, 0, ticket)
	if err = cmp.Or(ticketErr, err); err != nil {
		return nil, fmt.Errorf("nccl: joining: %w", err)
	}
	// NCCL would wait for a rank that has died until ctx ends.
	ctx, giveUp := context.WithCancelCause(ctx)
	defer giveUp(nil)
	defer link.Follow("nccl join", members, func(death comm.PeerError) { giveUp(&death) })()
	return l.createFromTicket(ctx, h, tickets[0], link.Rank(), link.Size(), append([]comm.Option{comm.WithLink(link)}, options...)...)
}

// bounded gives a deadline to a context that has none.
func bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	if _, ok := ctx.Deadline(); ok {
		return ctx, func() {}
	}
	return context.WithTimeoutCause(ctx, comm.DefaultTimeout, &comm.TimeoutError{Timeout: comm.DefaultTimeout})
}

func (l *Library) newTicket() ([]byte, error) {
	id, err := l.NewUniqueID()
	if err != nil {
		return nil, err
	}
	return id[:], nil
}

func (l *Library) createFromTicket(ctx context.Context, h *hooks.Hooks, ticket []byte, rank, size int, options ...comm.Option) (*comm.Comm, error) {
	if len(ticket) != len(UniqueID{}) {
		return nil, errors.New("nccl: the first rank could not make an id")
	}
	return l.Create(ctx, h, UniqueID(ticket), rank, size, options...)
}

// A child is a communicator like any other, and not NCCL's split or shrink of its
// parent. So it needs no particular version, and can be made after the parent has been aborted.
func (e *engine) NewTicket() ([]byte, error) { return e.lib.newTicket() }

func (e *engine) Create(ctx context.Context, h *hooks.Hooks, ticket []byte, rank, size int, options ...comm.Option) (*comm.Comm, error) {
	return e.lib.createFromTicket(ctx, h, ticket, rank, size, options...)
}
