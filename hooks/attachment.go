package hooks

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/lease"
	"github.com/segalloc/segalloc/snapshot"
)

// ErrAborted means that the target has been aborted.
var ErrAborted = errors.New("aborted")

// Attachment is one target's connection to the allocator.
type Attachment struct {
	attachmentForComm

	hooks      *Hooks
	name       string
	target     Target
	comm       communicator // It is the target, or nil if the target is no communicator.
	owned      bool         // The target is a communicator that Close destroys.
	takesSpans bool         // The target is a SpanTarget, and says so.
	watch      watch

	// The target's lock is held while the channel has a value. A channel
	// serves its waiters in order, so neither the worker nor the application starves.
	targetLock chan struct{}
	spans      spanTable // The holder of the target's lock may use it.

	wake chan struct{} // A value in it ends the worker's nap.

	// The lock guards the fields after it.
	mu      sync.Mutex
	offers  []*lease.Lease // These segments are to be registered, oldest first.
	recalls []*lease.Lease // These segments are to be deregistered.
	held    map[snapshot.SegmentID]registration
	uses    map[*use]struct{} // This work has not ended.
	offered uint64            // This counts the offers that have ever been made.
	handled uint64            // This counts the offers that have been registered or dropped.
	working bool              // The worker goroutine exists.
	behind  bool              // Allocations do not wait for the worker, which has the seed to register, or has been too slow and has not caught up.
	guards  uint64            // This counts the guards that have ever been given out.
	guard   uint64            // This is the number of the guard that holds the target's lock, or 0.
	failure error
	frozen  bool // The target's work has failed, so recalls are left for the teardown.

	changed chan struct{} // It is nil unless someone is in awaitChange, or has been since the last change.

	teardown
}

// registration is a segment that the target has registered.
type registration struct {
	lease  *lease.Lease
	handle Handle
}

// watch is the attachment's subscription to the allocator's segments. Package alloc documents the methods.
type watch interface {
	Takes(alloc.Block) bool
	Demand(alloc.Block) error
	KeepFor(*alloc.Graph, []snapshot.SegmentID) (retired snapshot.SegmentID)
	Add(*alloc.Pool) error
	Remove(p *alloc.Pool, release func([]snapshot.SegmentID)) error
	Covers(alloc.Block) bool
	Captured(alloc.Block) error
	Stop()
	MarkDestroyed()
}

func newAttachment(h *Hooks, name string, t Target) *Attachment {
	comm, _ := t.(communicator)
	spanTarget, isSpanTarget := t.(SpanTarget)
	return &Attachment{
		hooks: h, name: name, target: t, comm: comm, owned: comm != nil && comm.Owned(), takesSpans: isSpanTarget && spanTarget.TakesSpans(),
		held:       map[snapshot.SegmentID]registration{},
		uses:       map[*use]struct{}{},
		targetLock: make(chan struct{}, 1),
		wake:       make(chan struct{}, 1),
		teardown:   teardown{detached: make(chan struct{}), revoked: make(chan struct{}), done: make(chan struct{})},
	}
}

// Name returns the name that errors and snapshots use; see [Hooks.Attach].
func (at *Attachment) Name() string { return at.name }

// Segments returns the segments that are registered now, oldest first.
func (at *Attachment) Segments() []alloc.Segment {
	var segments []alloc.Segment
	for _, l := range at.leases() {
		segments = append(segments, alloc.Segment(l.Segment()))
	}
	return segments
}

func (at *Attachment) registrationOf(id snapshot.SegmentID) (r registration, found bool) {
	at.mu.Lock()
	defer at.mu.Unlock()
	r, found = at.held[id]
	return r, found
}

func (at *Attachment) leases() []*lease.Lease {
	at.mu.Lock()
	leases := make([]*lease.Lease, 0, len(at.held))
	for _, r := range at.held {
		leases = append(leases, r.lease)
	}
	at.mu.Unlock()
	slices.SortFunc(leases, func(x, y *lease.Lease) int { return cmp.Compare(x.Segment().ID, y.Segment().ID) })
	return leases
}

// Err returns nil while the target can be used. After that it says why not: a
// [*CallError], a communicator's failure, [ErrAborted], [alloc.ErrClosed], or several.
func (at *Attachment) Err() error {
	at.mu.Lock()
	defer at.mu.Unlock()
	var err error
	switch at.stage {
	case attached:
		err = at.failure
	case closing:
		err = errors.Join(alloc.ErrClosed, at.failure)
	case aborting:
		err = errors.Join(ErrAborted, at.failure)
	}
	return at.named(err)
}

func (at *Attachment) named(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", at.name, err)
}

// fail records the target's first error. If freeze is set, the target keeps its segments until the teardown.
func (at *Attachment) fail(err error, freeze bool) {
	if err == nil {
		return
	}
	at.mu.Lock()
	defer at.mu.Unlock()
	at.failure, at.offers, at.handled = cmp.Or(at.failure, err), nil, at.offered
	at.signalChange()
	if freeze {
		at.frozen, at.recalls = true, nil
	}
}

// acquire takes the target's lock, unless ctx ends or the target is detached first.
func (at *Attachment) acquire(ctx context.Context) bool {
	if at.tryAcquire() {
		return true
	}
	select {
	case at.targetLock <- struct{}{}:
		return true
	case <-at.detached:
	case <-ctx.Done():
	}
	return false
}

// tryAcquire takes the target's lock if it is free.
func (at *Attachment) tryAcquire() bool {
	select {
	case at.targetLock <- struct{}{}:
		return true
	default:
		return false
	}
}

func (at *Attachment) release() { <-at.targetLock }

// ready reports whether the holder of the lock has nothing to register first. The caller holds at.mu.
func (at *Attachment) ready() bool { return len(at.offers) == 0 && at.usable() }

// Guard is a hold on a target's lock. It belongs to one goroutine at a time.
type Guard struct {
	at *Attachment
	id uint64
}

// Lock takes the target's lock and registers the segments that were waiting for
// it. Hold it around your own calls to the target, and no longer: segments cannot
// be deregistered, and so not released, meanwhile. It is not reentrant. Most targets need only [Attachment.Use], which calls it.
func (at *Attachment) Lock(ctx context.Context) (Guard, error) {
	if !at.acquire(ctx) {
		return Guard{}, cmp.Or(at.Err(), at.named(context.Cause(ctx)))
	}
	at.mu.Lock()
	at.guards++
	at.guard = at.guards
	at.signalChange()
	g, ready := Guard{at, at.guard}, at.ready()
	at.mu.Unlock()
	if ready {
		return g, nil
	}
	if err := g.Sync(); err != nil {
		g.Unlock()
		return Guard{}, err
	}
	return g, nil
}

// Sync returns once every segment there is has been registered. It takes the lock.
func (at *Attachment) Sync(ctx context.Context) error {
	g, err := at.Lock(ctx)
	g.Unlock()
	return err
}

func (g Guard) state() (held, ready bool) {
	if g.at == nil {
		return false, false
	}
	g.at.mu.Lock()
	defer g.at.mu.Unlock()
	return g.at.guard == g.id, g.at.ready()
}

// Sync registers the segments that have been mapped since Lock, as by an allocation under the lock. [Guard.Use] calls it.
func (g Guard) Sync() error {
	switch held, ready := g.state(); {
	case !held:
		return fmt.Errorf("hooks: %w: the lock is not held", alloc.ErrInvalid)
	case ready:
		return nil
	}
	g.at.registerOffers()
	return g.at.Err()
}

// Unlock lets the lock go. A second call does nothing, and neither does a call
// on the zero Guard that Lock returns beside an error.
func (g Guard) Unlock() {
	at := g.at
	if at == nil {
		return
	}
	at.mu.Lock()
	if at.guard == g.id && len(at.offers) > 0 {
		at.mu.Unlock()
		at.registerOffers()
		at.mu.Lock()
	}
	held := at.guard == g.id
	if held {
		at.guard = 0
	}
	at.mu.Unlock()
	if held {
		at.release()
	}
}
