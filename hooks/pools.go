package hooks

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/lease"
	"github.com/segalloc/segalloc/snapshot"
)

// selection is the pools that a target takes.
type selection struct {
	filter   lease.PoolFilter
	pools    []*alloc.Pool
	askedAll bool // The program has called WithAllPools, which overrides the rule for NVLS.
	lockstep bool // Only lockstep pools may be added, and nothing is registered on demand.
}

// WithPools returns the same hooks, except that what attaches through the result
// takes only the given pools. With none, it takes none until [Attachment.AddPool].
// A segment of any other pool is registered only when work needs it; see [Guard.Use].
func (h *Hooks) WithPools(pools ...*alloc.Pool) *Hooks {
	return h.with(selection{filter: lease.NoPools, pools: slices.Clone(pools)})
}

// WithAllPools returns the same hooks, except that what attaches through the
// result takes all pools even where NVLS would keep it from that. Pools that
// are [alloc.ByInvitation] must still be named, here or later.
func (h *Hooks) WithAllPools(invited ...*alloc.Pool) *Hooks {
	return h.with(selection{pools: slices.Clone(invited), askedAll: true})
}

func (r *registry) with(s selection) *Hooks {
	h := &Hooks{registry: r, selection: s}
	h.forComm = friend.Offer(commAPI{h})
	return h
}

// admit returns why a target cannot take p.
func (h *Hooks) admit(p *alloc.Pool) error {
	switch {
	case !slices.Contains(h.alloc.Pools(), p):
		return fmt.Errorf("%w: not an open pool of this allocator's device memory", alloc.ErrInvalid)
	case h.lockstep && !p.IsLockstep() && !friend.Of(h.alloc).HasSource(p): // A program that brings its own memory, as from ncclMemAlloc, answers for its placement.
		return fmt.Errorf("%w: pool %q is not in lockstep, and the ranks must pair the same segments; see Hooks.WithAllPools", alloc.ErrInvalid, p.Name())
	}
	return nil
}

// AddPool has the target take p from now on, and returns once its segments are registered. It takes the lock.
func (at *Attachment) AddPool(ctx context.Context, p *alloc.Pool) error {
	err := cmp.Or(at.Err(), at.hooks.admit(p))
	if err == nil {
		at.beginSeed()
		defer at.endSeed()
		err = at.watch.Add(p)
	}
	if err != nil {
		return at.named(err)
	}
	return at.Sync(ctx)
}

// RemovePool undoes [Attachment.AddPool], and deregisters the segments of the pool, and of the lent pools that came with the default one.
// It does nothing to a pool that the target does not take, or takes without naming it. While any work from Use has not ended, the error matches [alloc.ErrBusy].
func (g Guard) RemovePool(p *alloc.Pool) error {
	if err := g.Sync(); err != nil {
		return err
	}
	if n := g.at.unfinishedUses(); n > 0 {
		return g.at.named(fmt.Errorf("%w: the work on %d blocks has not ended", alloc.ErrBusy, n))
	}
	if err := g.at.watch.Remove(p, g.at.deregisterEach); err != nil {
		return g.at.named(err)
	}
	return g.Sync()
}

// deregisterEach stops at a failure, and leaves the other segments to the teardown. It needs the target's lock.
func (at *Attachment) deregisterEach(segments []snapshot.SegmentID) {
	at.registerOffers() // An offer from just before the removal would otherwise be registered after it.
	for _, id := range segments {
		if r, found := at.registrationOf(id); found && at.Err() == nil { // To deregister before a revoke could fault a peer.
			at.serveRecall(r.lease)
		}
	}
}

// Covers reports whether b lies in one segment of a pool that the target takes, and so in one registration.
// It is false for a block that spans pages, although each of those is registered; see [Guard.Use].
func (at *Attachment) Covers(b alloc.Block) bool { return at.watch.Covers(b) }
