package comm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync/atomic"

	"github.com/segalloc/segalloc/comm/internal/ranklist"
)

// ErrNoMajority means that too few ranks came to [Comm.Regroup]. Nothing has been decided, so the rank may call it again.
var ErrNoMajority = errors.New("no majority")

// AllowMinority lets [Comm.Regroup] go on with whichever ranks come, however few. Each side of a partition
// then goes on by itself. Give it to every rank, when the group is made or in the call of Regroup.
func AllowMinority() Option { return func(s *settings) { s.allowMinority = true } }

// succession is a rank's place in the series of groups that Regroup makes, one from another.
// Only the call of Regroup that has set busy uses the other fields.
type succession struct {
	busy  atomic.Bool
	next  generation // zero until the rank has regrouped or tried to
	final error      // why the rank cannot regroup from this group again
}

// generation names a meeting to regroup, and has the members that it is for.
//
// The ranks that a meeting chose are the next generation, whether or not they then manage to make
// their group. So a rank that has the new group and one that failed to make it meet each other again.
type generation struct {
	origin  string // the id of the first group in the series
	number  int
	members []int
}

func (g generation) key() string { return fmt.Sprintf("%s regroup %d", g.origin, g.number) }

// Regroup aborts the group, and makes a new one of the ranks that also call it. It does not
// wait for those that have died, and for the others only so long; see [WithPatience]. It needs a [Link].
//
// Those that come must be more than half of the ranks that are not known to have ended, so a group has
// one successor at most. Otherwise the error matches [ErrNoMajority]; see also [AllowMinority]. A rank
// that is killed or closes its job has ended. One that is stuck, stopped, cut off or on a lost machine has not.
//
// The ranks may have got to different points: an operation can finish on some and fail on others.
// One that comes too late gets an error, and the same one if it calls again. If a rank
// fails while the new group is being made, the others get an error and may call again.
func (c *Comm) Regroup(ctx context.Context, options ...Option) (*Comm, error) {
	if c.link == nil {
		return nil, c.named(invalid("regrouping needs a link; see WithLink"))
	}
	s := &c.succession
	if !s.busy.CompareAndSwap(false, true) {
		return nil, c.named(invalid("the group is already regrouping"))
	}
	defer s.busy.Store(false)
	if s.final != nil {
		return nil, s.final
	}
	if s.next.members == nil {
		s.next = generation{origin: c.id, members: c.Members()}
	}

	// The meeting goes on beside the abort, whose length differs between ranks.
	aborted := make(chan error, 1)
	go func() { aborted <- c.Abort(ctx) }()
	came, err := c.meetSurvivors(ctx, s.next, options)
	if abortErr := <-aborted; abortErr != nil {
		c.alloc.Logger().Warn("regrouping after an abort that did not end well", "communicator", c.name, "error", abortErr)
	}
	if err != nil {
		err = fmt.Errorf("%s: regrouping: %w", c.name, err)
		gaveUp := ctx.Err() != nil || errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded)
		if !gaveUp && !errors.Is(err, ErrNoMajority) {
			s.final = err // the others have gone on, and another meeting could make this rank a group of its own
		}
		return nil, err
	}

	s.next.number++
	s.next.members = came
	ranks := slices.DeleteFunc(ranklist.UpTo(c.size), func(rank int) bool {
		_, found := slices.BinarySearch(came, c.members[rank])
		return !found
	})
	child, err := c.keep(ctx, s.next.key(), ranks, options)
	if err != nil {
		return nil, err
	}
	child.succession.next = s.next
	s.final = c.named(invalid("the group has a successor already; regroup from that"))
	return child, nil
}

// meetSurvivors returns the members of g that go on, in ascending order.
func (c *Comm) meetSurvivors(ctx context.Context, g generation, options []Option) ([]int, error) {
	wanted := c.settings
	wanted.apply(options)
	patience := cmp.Or(c.patience, 2*min(c.timeout, math.MaxInt64/2))
	if !wanted.allowMinority {
		return c.link.MeetMajority(ctx, g.key(), g.members, patience)
	}
	came, err := c.link.Meet(ctx, g.key(), g.members, patience, nil)
	return slices.Sorted(maps.Keys(came)), err
}
