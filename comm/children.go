package comm

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/segalloc/segalloc/comm/internal/ranklist"
)

// NoColor is the colour of a rank that joins none of the groups that a Split makes.
const NoColor = -1

// Split makes a new group of the ranks that give each colour, ordered by key and then
// by their rank here. Every rank calls it. With [NoColor] it returns nil.
//
// A child is a new communicator, with its parent's options and pools. It lives and ends apart from its parent.
// Its ranks have the parent's timeout to make it, and at least a minute.
func (c *Comm) Split(ctx context.Context, color, key int, options ...Option) (*Comm, error) {
	if color < NoColor {
		return nil, c.named(invalid("a colour of %d", color))
	}
	ctx, cancel := c.settingUp(ctx)
	defer cancel()
	wishes, err := c.tellAll(ctx, "split", binary.AppendVarint(binary.AppendVarint(nil, int64(color)), int64(key)))
	if err != nil {
		return nil, err
	}
	var ranks []int
	keys := make([]int64, c.size)
	for rank, wish := range wishes {
		theirs, n := binary.Varint(wish)
		if keys[rank], _ = binary.Varint(wish[max(n, 0):]); color != NoColor && theirs == int64(color) {
			ranks = append(ranks, rank)
		}
	}
	slices.SortStableFunc(ranks, func(x, y int) int { return cmp.Compare(keys[x], keys[y]) })
	ticket, ticketErr := c.ticketFor(ranks)
	tickets, err := c.tellAll(ctx, "split", ticket)
	if err = cmp.Or(ticketErr, err); err != nil || color == NoColor {
		return nil, err
	}
	return c.child(ctx, ranks, tickets[ranks[0]], options)
}

// Shrink makes a new group without the excluded ranks, as Split would. Only the others call it.
//
// A group with a [Link] can shrink after it has failed. One without must still work.
func (c *Comm) Shrink(ctx context.Context, exclude []int, options ...Option) (*Comm, error) {
	gone := make([]bool, c.size)
	for _, rank := range exclude {
		if rank < 0 || rank >= c.size || rank == c.rank {
			return nil, c.named(invalid("cannot exclude rank %d", rank))
		}
		gone[rank] = true
	}
	return c.keep(ctx, c.id, slices.DeleteFunc(ranklist.UpTo(c.size), func(rank int) bool { return gone[rank] }), options)
}

// keep makes a child of some ranks, with no help from the others. They all give the same key.
func (c *Comm) keep(ctx context.Context, key string, ranks []int, options []Option) (*Comm, error) {
	ctx, cancel := c.settingUp(ctx)
	defer cancel()
	ticket, ticketErr := c.ticketFor(ranks)
	var err error
	if c.link == nil {
		ticket, err = c.sendTicket(ctx, ranks, ticket)
	} else {
		members := c.membersOf(ranks)
		var tickets map[int][]byte
		tickets, err = c.link.Meet(ctx, fmt.Sprintf("%s shrink %.8x", key, sha256.Sum256(fmt.Append(nil, members))), members, 0, ticket)
		ticket, err = tickets[members[0]], c.named(err)
	}
	if err = cmp.Or(ticketErr, err); err != nil {
		return nil, err
	}
	child, err := c.child(ctx, ranks, ticket, options)
	if err == nil {
		c.markHandled()
	}
	return child, err
}

// settingUp bounds the making of a child. A timeout that suits collectives can be too short for that.
func (c *Comm) settingUp(ctx context.Context) (context.Context, context.CancelFunc) {
	limit := max(c.timeout, time.Minute)
	return context.WithTimeoutCause(ctx, limit, &TimeoutError{Timeout: limit})
}

// tellAll is Exchange, but through the link if there is one, which needs nothing of the device.
func (c *Comm) tellAll(ctx context.Context, topic string, data []byte) ([][]byte, error) {
	if c.link == nil {
		return c.Exchange(ctx, data)
	}
	if err := c.Err(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		select {
		case <-c.failed:
			cancel()
		case <-ctx.Done():
		}
	}()
	told, err := c.link.Meet(ctx, c.id+" "+topic, c.Members(), 0, data)
	if err != nil {
		c.Fail(fmt.Errorf("%s: %w", topic, errors.Join(err, context.Cause(ctx)))) // the ranks are out of step
		return nil, c.explain(err)
	}
	all := make([][]byte, c.size)
	for rank, member := range c.members {
		all[rank] = told[member]
	}
	return all, nil
}

// ticketFor makes the ticket for a child of these ranks, if this is the first of them.
func (c *Comm) ticketFor(ranks []int) ([]byte, error) {
	if len(ranks) == 0 || ranks[0] != c.rank {
		return nil, nil
	}
	ticket, err := c.engine.NewTicket()
	if err == nil && len(ticket) > maxTicket {
		err = invalid("the engine made a ticket of %d bytes", len(ticket))
	}
	if err != nil {
		return nil, c.named(err)
	}
	return ticket, nil
}

func (c *Comm) membersOf(ranks []int) []int {
	members := make([]int, len(ranks))
	for i, rank := range ranks {
		members[i] = c.members[rank]
	}
	return members
}

func (c *Comm) child(ctx context.Context, ranks []int, ticket []byte, options []Option) (*Comm, error) {
	if len(ticket) == 0 {
		return nil, fmt.Errorf("%s: rank %d could not begin the new group", c.name, ranks[0])
	}
	inherit := func(s *settings) {
		*s = c.settings
		s.label, s.members, s.watched = "", c.membersOf(ranks), true
	}
	if c.link != nil { // an engine would wait for a rank that has died until ctx ends
		var cancel context.CancelCauseFunc
		ctx, cancel = context.WithCancelCause(ctx)
		defer cancel(nil)
		defer c.link.Follow(c.id+" child", c.membersOf(ranks), func(death PeerError) { cancel(&death) })()
	}
	child, err := c.engine.Create(ctx, c.hooks, ticket, slices.Index(ranks, c.rank), len(ranks), append([]Option{inherit}, options...)...)
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	added := slices.Clone(c.added)
	c.mu.Unlock()
	for _, p := range c.alloc.Pools() { // which leaves out those that have closed
		if slices.Contains(added, p) {
			if err := child.AddPool(ctx, p); err != nil {
				return nil, errors.Join(err, child.Abort(context.WithoutCancel(ctx)))
			}
		}
	}
	return child, nil
}
