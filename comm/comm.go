package comm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/hooks"
)

// ErrAborted means that the communicator was aborted.
var ErrAborted = hooks.ErrAborted

var (
	errNoComm    = fmt.Errorf("comm: %w: no communicator; see Attach", alloc.ErrInvalid)
	errNoContext = fmt.Errorf("comm: %w: nil context", alloc.ErrInvalid)
)

// Comm is one rank of a communicator. It is safe for concurrent use.
type Comm struct {
	engine     Engine
	alloc      *alloc.Allocator
	attachment *hooks.Attachment
	name       string

	revoked      atomic.Bool
	interrupted  atomic.Bool                    // a launch has failed
	graphs       atomic.Pointer[[]*alloc.Graph] // that have captured its collectives; replaced, never changed
	goneAtRevoke *[]*alloc.Graph                // graphs then, if all had ended; the hooks order its write before its read

	mu         sync.Mutex
	unfinished []*Work // oldest first
}

// AttachError means that the segments there were could not be registered.
type AttachError struct {
	Err error
	// Done is closed once the engine will not be called again. Unless a call to
	// it hangs, that is before Attach returns.
	Done <-chan struct{}
}

func (e *AttachError) Error() string { return e.Err.Error() }

// Unwrap returns the cause.
func (e *AttachError) Unwrap() error { return e.Err }

// Attach makes a Comm of an engine, and registers the segments there are now.
// It takes the pools that h selects, within the rule at [MayUseNVLS].
// If it fails, an engine that is owned is aborted, and any other is detached.
func Attach(ctx context.Context, h *hooks.Hooks, name string, engine Engine) (*Comm, error) {
	if engine == nil {
		return nil, fmt.Errorf("comm: %w: nil engine", alloc.ErrInvalid)
	}
	c := &Comm{engine: engine, alloc: h.Allocator(), name: name}
	err := errNoContext
	if ctx != nil {
		c.attachment, err = heedNVLS(h, name).Attach(name, target{engine, c})
	}
	if err != nil {
		if engine.Owned() {
			err = errors.Join(err, engine.Abort())
		}
		return nil, err
	}
	if err := c.attachment.Sync(ctx); err != nil {
		c.fail(err)
		return nil, &AttachError{c.attachment.Close(context.WithoutCancel(ctx)), c.Done()}
	}
	return c, nil
}

// attached returns the attachment, whose methods accept the nil that a nil or zero Comm has.
func (c *Comm) attached() *hooks.Attachment {
	if c == nil {
		return nil
	}
	return c.attachment
}

func (c *Comm) unmade() bool { return c.attached() == nil }

// Name returns what errors and snapshots call the communicator.
func (c *Comm) Name() string { return c.attached().Name() }

// Rank returns this rank's index, from 0.
func (c *Comm) Rank() int {
	if c.unmade() {
		return 0
	}
	return c.engine.Rank()
}

// Size returns the number of ranks.
func (c *Comm) Size() int {
	if c.unmade() {
		return 0
	}
	return c.engine.Size()
}

// Segments returns the segments that are registered now, oldest first.
func (c *Comm) Segments() []alloc.Segment { return c.attached().Segments() }

// AddPool has the communicator register p's segments, now and from now on. Every rank should add the same pools.
func (c *Comm) AddPool(ctx context.Context, p *alloc.Pool) error { return c.attached().AddPool(ctx, p) }

// Err returns nil while the communicator can be used, and after that, why not.
// One that has failed must still be closed or aborted.
func (c *Comm) Err() error {
	if c.unmade() {
		return errNoComm
	}
	c.fail(c.engine.Err())
	return c.attachment.Err()
}

// fail puts the communicator out of use. What goes wrong after a revoke is no news.
func (c *Comm) fail(err error) {
	if !c.revoked.Load() {
		c.attachment.Fail(err)
	}
}

// AllGather enqueues on s, where nil is the default stream, a copy of every
// rank's send into recv, in rank order. To work in place, send is this rank's
// slice of recv.
func (c *Comm) AllGather(ctx context.Context, send, recv alloc.Block, s *alloc.Stream) (*Work, error) {
	return c.run(ctx, Op{Kind: AllGather, Type: Uint8}, send, recv, s)
}

// AllReduce enqueues on s, where nil is the default stream, the element-wise
// reduction of every rank's send into recv. To work in place, they are the same.
func (c *Comm) AllReduce(ctx context.Context, send, recv alloc.Block, t DataType, r Reduction, s *alloc.Stream) (*Work, error) {
	return c.run(ctx, Op{Kind: AllReduce, Type: t, Reduction: r}, send, recv, s)
}

func (c *Comm) run(ctx context.Context, op Op, send, recv alloc.Block, s *alloc.Stream) (*Work, error) {
	switch {
	case c.unmade():
		return nil, errNoComm
	case ctx == nil:
		return nil, errNoContext
	}
	s, err := c.prepare(&op, send, recv, s)
	if err = cmp.Or(err, context.Cause(ctx)); err != nil {
		return nil, fmt.Errorf("%s: %s: %w", c.name, op.Kind, err)
	}
	g, err := c.Lock(ctx)
	if err != nil {
		return nil, err
	}
	if err := g.Use(s, send, recv); err != nil {
		g.release(nil)
		return nil, err
	}
	if send.Size() > 0 {
		if err = c.engine.Launch(ctx, op); op.Captured && errors.Is(err, errors.ErrUnsupported) {
			g.release(nil)
			return nil, fmt.Errorf("%s: capturing %s: %w", c.name, op.Kind, err)
		} else if err != nil {
			err = fmt.Errorf("%s: %w", op.Kind, err)
		}
	}
	return g.finish(err)
}

func (c *Comm) prepare(op *Op, send, recv alloc.Block, s *alloc.Stream) (*alloc.Stream, error) {
	s, err := c.alloc.Resolve(s)
	if err != nil {
		return nil, err
	}
	op.Stream, op.Captured = s.Raw(), s.Capturing() != nil
	if op.Send, err = c.buffer(send); err != nil {
		return nil, err
	}
	if op.Recv, err = c.buffer(recv); err != nil {
		return nil, err
	}
	return s, op.check(c.Rank(), c.Size())
}

func (c *Comm) buffer(b alloc.Block) (Buffer, error) {
	seg, err := c.alloc.SegmentOf(b)
	if seg.Pool == alloc.HostPoolName {
		err = fmt.Errorf("%w: %v is host memory", alloc.ErrInvalid, b)
	}
	return Buffer{b.Ptr(), b.Size(), seg, c.attachment.Covers(b)}, err
}

// Close waits for unfinished work, deregisters every segment and destroys the
// communicator. Every rank should call it. If the communicator has failed, or
// ctx ends while there is unfinished work, it is aborted instead, and Close returns
// an error. The last step waits for the machine's other ranks and cannot be
// aborted; if ctx ends during it, the memory is already free of this communicator.
//
// An adopted communicator is only detached: it stays alive, and is the
// application's to destroy once [Comm.Done] is closed.
//
// Graphs that hold its collectives cannot be launched afterwards. Those from
// [alloc.Allocator.Capture] are destroyed; the last step waits until the
// application has destroyed any others.
//
// A ctx without a deadline gets the allocator's timeout.
func (c *Comm) Close(ctx context.Context) error {
	if c.unmade() {
		return errNoComm
	}
	c.fail(c.engine.Err())
	return c.blameGraphs(c.attachment.Close(ctx))
}

// Abort stops unfinished work, frees any goroutine that is blocked in the
// communicator, deregisters every segment and destroys it, adopted or not.
// It needs no help from the peers. Graphs and deadlines are as for Close.
func (c *Comm) Abort(ctx context.Context) error { return c.blameGraphs(c.attached().Abort(ctx)) }

// Done is closed when a Close or Abort has finished, even one that timed out first.
func (c *Comm) Done() <-chan struct{} { return c.attached().Done() }

// Gone says that the application has destroyed an adopted communicator. See [hooks.Attachment.Gone].
func (c *Comm) Gone() error { return c.attached().Gone() }
