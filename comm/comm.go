package comm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/deviceorder"
	"github.com/segalloc/segalloc/internal/failure"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/oplog"
	"github.com/segalloc/segalloc/internal/poll"
)

// Comm is one rank of a group: a communicator, with a stream and a watchdog of its own.
// It is safe for concurrent use, but all ranks must issue collectives in the same order.
type Comm struct {
	forEngines

	// These fields never change once Attach has set them.
	settings
	engine     Engine
	features   Features
	hooks      *hooks.Hooks // as given to Attach
	alloc      *alloc.Allocator
	attachment *hooks.Attachment
	name, id   string
	rank, size int
	born       time.Time
	stream     *alloc.Stream
	timer      device.Timer // if timing
	order      *deviceorder.Group
	log        *oplog.Group
	source     *failure.Source
	aftermath  *aftermath
	unfollow   func() // stops the link's notices

	state
	backlog
	launcher launcher
	scratch  scratch
	inputs   inputs
	graphs   graphSet

	waiting    atomic.Int32  // callers who wait for their turn
	added      []*alloc.Pool // by AddPool; guarded by backlog.mu
	succession succession
}

// Attach makes a Comm of an engine, and registers the segments there are now.
// It takes the pools that h selects, unless the engine's [Features] say otherwise. The name
// says which engine and rank it is, as in "nccl rank 0 of 2".
// If it fails, an engine that is owned is aborted, and any other is detached.
func Attach(ctx context.Context, h *hooks.Hooks, name string, engine Engine, options ...Option) (*Comm, error) {
	if engine == nil {
		return nil, fmt.Errorf("comm: %w: nil engine", alloc.ErrInvalid)
	}
	if h == nil || h.Allocator() == nil {
		err := fmt.Errorf("comm: %w: nil hooks or allocator", alloc.ErrInvalid)
		return nil, errors.Join(err, abortIfOwned(engine))
	}
	c := &Comm{engine: engine, hooks: h, alloc: h.Allocator(), name: name, born: time.Now()}
	c.attached, c.failed = make(chan struct{}), make(chan struct{})
	c.scratch.turn = make(chan struct{}, 1)
	c.forEngines = friend.Offer(engineAPI{c})
	err := c.init(options)
	if err == nil {
		c.attachment, err = c.features.Registration.restrict(h).Attach(c.name, target{c.engine, c})
	}
	if err != nil {
		return nil, errors.Join(err, abortIfOwned(c.engine), c.undoInit())
	}
	c.follow()
	close(c.attached)
	go c.watch()
	if err := c.seed(ctx); err != nil {
		return nil, &AttachError{cmp.Or(c.attachment.Close(context.WithoutCancel(ctx)), err), c.Done()}
	}
	return c, nil
}

// abortIfOwned ends an engine that could not be attached, unless it is the application's.
func abortIfOwned(engine Engine) error {
	if !engine.Owned() {
		return nil
	}
	return engine.Abort()
}

// seed registers the segments, and only then lets the watchdog abort an adopted communicator.
func (c *Comm) seed(ctx context.Context) error {
	if err := c.attachment.Sync(ctx); err != nil {
		c.pollFailure()
		c.fail(err)
		return c.explain(err)
	}
	c.advance(running)
	if f := c.failure.Load(); f != nil && c.watched && !f.aborts { // The failure came a moment before.
		return c.explain(nil)
	}
	return nil
}

// init makes all that c holds of its own.
func (c *Comm) init(options []Option) (err error) {
	if c.settings, err = newSettings(c.engine, options); err != nil {
		return c.named(err)
	}
	for _, wrap := range c.wrappers {
		c.engine = wrap(c.hooks, c.name, c.engine)
	}
	c.rank, c.size = c.engine.Rank(), c.engine.Size()
	c.features = featuresOf(c.engine, c.settings)
	c.source = new(failure.Source)
	c.aftermath = &aftermath{peersStopped: c.features.PeersStopped, order: friend.Of(c.hooks).Order()}
	if c.label != "" {
		c.name = c.label + ", " + c.name
	}
	if c.stream, err = c.alloc.NewStream(); err != nil {
		return c.named(err)
	}
	friend.Of(c.stream).KeepWhole() // Staging blocks come from this stream's cache.
	var canTime bool
	if c.timer, canTime = c.alloc.Device().(device.Timer); c.timing && !canTime {
		return fmt.Errorf("%s: timing on %v: %w", c.name, c.alloc.Device().Info(), errors.ErrUnsupported)
	}
	if c.launcher.gate, err = c.alloc.Device().NewEvent(); err != nil {
		return c.named(err)
	}
	c.launcher.enqueue = c.enqueueBound
	c.order = friend.Of(c.hooks).Order().Join()
	identity := oplog.Identity{ID: c.engine.ID(), Name: c.label, Rank: c.rank, Members: c.members, Unordered: c.unordered}
	if c.log, err = friend.Of(c.hooks).Recorder().Join(identity); err != nil {
		return c.named(err)
	}
	c.id = c.log.ID()
	return nil
}

// undoInit gives back what init has made.
func (c *Comm) undoInit() (err error) {
	if c.log != nil {
		c.log.Leave()
	}
	if c.launcher.gate != nil {
		err = c.launcher.gate.Close()
	}
	if c.stream != nil {
		err = errors.Join(err, c.stream.Close())
	}
	return err
}

func (c *Comm) named(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", c.name, err)
}

// Name returns what errors and snapshots call this rank.
func (c *Comm) Name() string { return c.name }

// ID returns a text that all ranks of the group share, and no other group has.
// For an adopted communicator it is made of the name from [WithName], and a count.
func (c *Comm) ID() string { return c.id }

// Rank returns this rank's index, from 0.
func (c *Comm) Rank() int { return c.rank }

// Size returns the number of ranks.
func (c *Comm) Size() int { return c.size }

// Members returns each rank's number in the job. Split and Shrink change ranks, and keep these.
func (c *Comm) Members() []int { return slices.Clone(c.members) }

// Timeout returns how long the group's oldest operation may take.
func (c *Comm) Timeout() time.Duration { return c.timeout }

// Allocator returns the allocator whose blocks the group takes.
func (c *Comm) Allocator() *alloc.Allocator { return c.alloc }

// Segments returns the segments that are registered now, oldest first.
func (c *Comm) Segments() []alloc.Segment { return c.attachment.Segments() }

// AddPool has the communicator register p's segments, now and from now on, and
// so its later children. Every rank should add the same pools.
func (c *Comm) AddPool(ctx context.Context, p *alloc.Pool) error {
	if c.features.Registration == RegisterNothing {
		return c.Err()
	}
	if err := c.attachment.AddPool(ctx, p); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !slices.Contains(c.added, p) {
		c.added = append(c.added, p)
	}
	return nil
}

// RemovePool undoes [Comm.AddPool]. It waits for the unfinished work, and then deregisters p's segments.
// While an open graph holds a collective on them, it fails with [alloc.ErrBusy]. A ctx without a deadline gets the allocator's timeout.
func (c *Comm) RemovePool(ctx context.Context, p *alloc.Pool) error {
	ctx, cancel := poll.Bounded(ctx, c.alloc.Timeout())
	defer cancel()
	hold, err := c.lock(ctx)
	if err != nil {
		return err
	}
	defer hold.Unlock()
	if g := c.graphs.using(p); g != nil {
		return fmt.Errorf("%s: %w: %v holds a collective on pool %q; close the graph first", c.name, alloc.ErrBusy, g, p.Name())
	}
	if err := poll.Until(ctx, func() (bool, error) { return c.reap(), c.explain(nil) }); err != nil {
		return c.explain(err)
	}
	c.mu.Lock()
	c.added = slices.DeleteFunc(c.added, func(other *alloc.Pool) bool { return other == p })
	c.mu.Unlock()
	return hold.RemovePool(p)
}

// Err returns nil while the group can be used, and after that, why not.
func (c *Comm) Err() error {
	c.pollFailure()
	err := c.attachment.Err()
	return cmp.Or(c.explain(nil), err)
}

// Close waits for unfinished work, deregisters every segment and destroys the
// communicator. Every rank should call it. If the group has failed, or
// ctx ends while there is unfinished work, it is aborted instead, and Close returns
// an error. If a peer has aborted and nothing was unfinished, Close returns nil. The last step waits for the machine's other ranks and cannot be
// aborted; if ctx ends during it, the memory is already free of this communicator.
//
// An adopted communicator is only detached: it stays alive, and is the
// application's to destroy once [Comm.Done] is closed.
//
// Graphs that hold its collectives cannot be launched afterwards. Those from
// [alloc.Allocator.Capture] are destroyed; the last step waits until the
// application has destroyed any others.
//
// Close goes on past errors. A ctx without a deadline gets the allocator's timeout. Once
// that has ended, the teardown goes on in the background, and the error says what it waits for.
func (c *Comm) Close(ctx context.Context) error {
	c.noteEnd()
	c.pollFailure()
	return c.explainUnfinished(c.attachment.Close(ctx))
}

// Abort stops unfinished work, frees any goroutine that is blocked in the
// communicator, deregisters every segment and destroys it, adopted or not.
// It needs no help from the peers, whose groups fail too. If the watchdog has
// begun an abort, it waits for that one. Graphs and deadlines are as for Close.
//
// It detaches, tells the peers, revokes, deregisters and aborts, in that order. To deregister before the revoke
// faults a late peer and hangs on a stopped one, and to leave registrations to NCCL's abort crashes the peer.
// Unfinished work fails with [ErrAborted], whatever the engine has returned.
func (c *Comm) Abort(ctx context.Context) error {
	c.noteEnd()
	return c.explainUnfinished(c.attachment.Abort(ctx))
}

// Done is closed when a Close or an abort has finished, even one that timed out first. The group then holds no registrations.
func (c *Comm) Done() <-chan struct{} { return c.attachment.Done() }

// Gone says that the application has destroyed an adopted communicator. Until then, the memory
// that its captures have used cannot be paused, and those addresses are not used again. It is an error before Close has finished.
func (c *Comm) Gone() error { return friend.Of(c.attachment).MarkDestroyed() }

// forEngines hides engineAPI from the public API. The packages below this one reach it with friend.Of.
type forEngines = friend.Methods[engineAPI]

// engineAPI has calls that are not the application's, and so say nothing of whether it knows of a failure.
type engineAPI struct{ comm *Comm }

// Err is [Comm.Err].
func (api engineAPI) Err() error {
	c := api.comm
	c.pollFailure()
	err := c.attachment.Err()
	if f := c.failure.Load(); f != nil {
		return f.error()
	}
	return err
}

// StartAbort begins [Comm.Abort]. It leaves the outcome for the owner's Close or Abort.
func (api engineAPI) StartAbort() {
	go api.comm.attachment.Abort(context.Background()) //nolint:errcheck // see above
}
