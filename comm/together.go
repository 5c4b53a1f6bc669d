package comm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm/overlap"
	"github.com/segalloc/segalloc/internal/deviceorder"
	"github.com/segalloc/segalloc/internal/fanout"
)

// Call is one rank's [Comm.Batch].
type Call struct {
	Comm  *Comm
	After *alloc.Stream // nil is the default stream
	Ops   []Op
}

// request is a call that is well formed.
type request struct {
	ops []checked
	position
	readsFrom []int // In a plan, these are the earlier calls of other groups whose results it reads.
}

func (call Call) prepare(ctx context.Context) (r request, err error) {
	if call.Comm == nil {
		return r, fmt.Errorf("comm: %w", invalid("a call has no communicator"))
	}
	r.ops = make([]checked, len(call.Ops))
	r.position, err = call.Comm.prepare(ctx, call.After, r.ops, call.Ops)
	return r, err
}

// readsResultOf reports whether r, which is for c, reads what an earlier request writes. Neither may have been staged.
func (r request) readsResultOf(earlier request, c *Comm) bool {
	for i := range r.ops {
		for k := range earlier.ops {
			if r.ops[i].readsResultOf(&earlier.ops[k], c.rank) {
				return true
			}
		}
	}
	return false
}

// stageAll stages the request of each call, so that none is issued unless all have their memory.
func stageAll(calls []Call, requests []request) error {
	for i, r := range requests {
		if err := calls[i].Comm.stage(r.ops, r.after); err != nil {
			return err
		}
	}
	return nil
}

func unstageAll(calls []Call, requests []request) {
	for i, r := range requests {
		calls[i].Comm.unstage(r.ops)
	}
}

// issueOrFail is issue for one of several calls, the rest of which go ahead.
func (c *Comm) issueOrFail(ctx context.Context, r request) (*Work, error) {
	w, err := c.issue(ctx, r.ops, r.position)
	c.Fail(err)
	return w, err
}

// Together lets one goroutine drive the ranks of many devices. To call them one after
// another can hang, since a launch may block until the peers launch too. The calls of
// one device are issued in the order given. It returns a Work for each call.
//
// If one is not well formed, or cannot get its staging memory, none is issued.
// If one cannot be issued after that, its group fails.
func Together(ctx context.Context, calls ...Call) ([]*Work, error) {
	requests, devices := make([]request, len(calls)), map[*alloc.Allocator][]int{}
	for i, call := range calls {
		var err error
		if requests[i], err = call.prepare(ctx); err != nil {
			return nil, err
		}
		devices[call.Comm.alloc] = append(devices[call.Comm.alloc], i)
	}
	defer unstageAll(calls, requests)
	if err := stageAll(calls, requests); err != nil {
		return nil, err
	}
	works, errs := make([]*Work, len(calls)), make([]error, len(calls))
	var wg sync.WaitGroup
	for _, indices := range devices {
		wg.Go(func() {
			for _, i := range indices {
				works[i], errs[i] = calls[i].Comm.issueOrFail(ctx, requests[i])
			}
		})
	}
	wg.Wait()
	return works, errors.Join(errs...)
}

// Run issues one device's part of a plan, whose groups are lists of [Comm.Members].
// There is a call for each collective of the plan: the zero Call if this rank has no
// part in it, and then the Work is nil. The calls of a step run side by side, once the
// step before has ended on this device; what is issued after Run waits for the last step.
//
// Errors are as for [Together]. A step also starts after one that has failed. A call that
// reads a block which the failed call was to write then fails too, and so does its group.
func Run(ctx context.Context, plan *overlap.Plan, calls ...Call) ([]*Work, error) {
	requests, err := preparePlan(ctx, plan, calls)
	if err != nil {
		return nil, err
	}
	defer unstageAll(calls, requests)
	if err := stageAll(calls, requests); err != nil {
		return nil, err
	}
	works, errs := make([]*Work, len(calls)), make([]error, len(calls))
	for i, call := range calls { // a plan keeps the order of its list
		if call.Comm == nil {
			continue
		}
		r := requests[i]
		for _, earlier := range r.readsFrom {
			if errs[earlier] != nil {
				call.Comm.failAfter(errs[earlier])
			} else {
				r.producers = append(r.producers, producer{works[earlier]})
			}
		}
		works[i], errs[i] = call.Comm.issueOrFail(ctx, r)
	}
	return works, errors.Join(errs...)
}

func preparePlan(ctx context.Context, plan *overlap.Plan, calls []Call) ([]request, error) {
	if plan == nil {
		return nil, fmt.Errorf("comm: %w", invalid("nil plan"))
	}
	if plan.Len() != len(calls) {
		return nil, fmt.Errorf("comm: %w", invalid("%d calls for a plan of %d collectives", len(calls), plan.Len()))
	}
	requests := make([]request, len(calls))
	first := slices.IndexFunc(calls, func(call Call) bool { return call.Comm != nil })
	for _, indices := range plan.Steps() {
		step := new(deviceorder.Step)
		var spans []span
		for _, i := range indices {
			var err error
			if calls[i].Comm != nil || len(calls[i].Ops) > 0 {
				if requests[i], err = calls[i].prepare(ctx); err != nil {
					return nil, err
				}
			}
			if first >= 0 {
				if err := checkPart(plan.Groups(i), calls[i].Comm, calls[first].Comm); err != nil {
					return nil, fmt.Errorf("comm: collective %d of the plan: %w", i, err)
				}
			}
			for earlier := range indices[0] {
				if calls[earlier].Comm != calls[i].Comm && requests[i].readsResultOf(requests[earlier], calls[i].Comm) {
					requests[i].readsFrom = append(requests[i].readsFrom, earlier)
				}
			}
			requests[i].step, spans = step, spansOf(spans, requests[i].ops)
		}
		if err := checkApart(spans); err != nil {
			return nil, fmt.Errorf("comm: %w; see overlap.Collective.After", err)
		}
	}
	return requests, nil
}

// checkPart returns an error unless c is the one among groups that has the same member as first, or nil if none has.
func checkPart(groups []overlap.Group, c, first *Comm) error {
	member := first.members[first.rank]
	var planned []int
	if i := slices.IndexFunc(groups, func(g overlap.Group) bool { return slices.Contains(g, member) }); i >= 0 {
		planned = slices.Sorted(slices.Values(groups[i]))
	}
	var given []int
	if c != nil {
		given = slices.Sorted(slices.Values(c.members))
	}
	switch {
	case c != nil && (c.alloc != first.alloc || c.members[c.rank] != member):
		return invalid("%s and %s are not the same member on the same device", c.name, first.name)
	case !slices.Equal(planned, given):
		return invalid("rank %d is planned for the group %v, and the call is on %v", member, planned, given)
	}
	return nil
}

// Ranks is all the ranks of a group that are in this process. Each needs an allocator of its own.
type Ranks []*Comm

// Each calls f for every rank, side by side, as calls that block on their peers need.
// When one fails, the context of the others ends. It returns the first failure.
func (r Ranks) Each(ctx context.Context, f func(context.Context, *Comm) error) error {
	if f == nil {
		return fmt.Errorf("comm: %w", invalid("nil function"))
	}
	return fanout.First(ctx, len(r), func(ctx context.Context, i int) error { return f(ctx, r[i]) })
}

// Close closes every rank, side by side.
func (r Ranks) Close(ctx context.Context) error { return r.end(ctx, (*Comm).Close) }

// Abort aborts every rank, side by side.
func (r Ranks) Abort(ctx context.Context) error { return r.end(ctx, (*Comm).Abort) }

func (r Ranks) end(ctx context.Context, how func(*Comm, context.Context) error) error {
	return fanout.All(r, func(c *Comm) error {
		if c == nil { // A rank that could not be made has nothing to end.
			return nil
		}
		return how(c, ctx)
	})
}
