package comm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/poll"
)

// capture says that g records work of c's, on a stream in its capture, that touches the blocks.
func (c *Comm) capture(hold hooks.Guard, g *alloc.Graph, s *alloc.Stream, blocks []alloc.Block) error {
	for _, b := range blocks {
		if err := errors.Join(c.alloc.RecordStream(b, s), c.attachment.Captured(b)); err != nil {
			return err
		}
	}
	if err := hold.Sync(); err != nil { // their pool may have resumed since the lock was taken
		return err
	}
	open := c.openGraphs()
	if !slices.Contains(open, g) {
		friend.Of(g).Require(c.fitForGraphs)
		open = append(open, g)
	}
	c.graphs.Store(&open) // the attachment's lock makes this the only writer
	return nil
}

// recording is a stream, during one capture.
type recording struct {
	stream *alloc.Stream
	graph  *alloc.Graph
}

// before makes s wait for all that has been recorded so far, unless the capture has ended.
func (r recording) before(s *alloc.Stream) error {
	switch {
	case s == r.stream || r.stream.Capturing() != r.graph:
		return nil
	case s.Capturing() != r.graph:
		return invalid("stream %#x is outside the capture that holds the work; see Graph.Include", s.ID())
	}
	e, err := s.Raw().Device().NewEvent()
	if err != nil {
		return err
	}
	if err = e.Record(r.stream.Raw()); err == nil {
		err = s.Raw().Wait(e)
	}
	return errors.Join(err, e.Close())
}

// fitForGraphs is Err, except that it does not wait for the dump.
func (c *Comm) fitForGraphs() error {
	c.notice()
	switch f := c.failure.Load(); {
	case f == nil:
		return c.attachment.Err()
	case c.armed.Load() && !errors.Is(f.cause, ErrAborted):
		return c.named(&AbortError{Cause: f.cause})
	default:
		return c.named(f.cause)
	}
}

// openGraphs returns those that hold c's collectives.
func (c *Comm) openGraphs() []*alloc.Graph {
	all := c.graphs.Load()
	if all == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(*all), (*alloc.Graph).Closed)
}

func isBusy(g *alloc.Graph) bool { return friend.Of(g).Busy() }

// destroyGraphs destroys those that are ours: NCCL cannot end a communicator while such a graph exists.
func (c *Comm) destroyGraphs() error {
	var errs []error
	for _, g := range c.openGraphs() {
		if friend.Of(g).Owned() {
			errs = append(errs, friend.Of(g).Destroy())
		}
	}
	return errors.Join(errs...)
}

// graphNotice is how long the driver gets to tell a communicator that its graphs are gone.
// It does that from a thread of its own, and there is no way to wait for it.
const graphNotice = 100 * time.Millisecond

// endGraphs destroys ours. If that leaves none existing or running, it returns c.graphs.
func (c *Comm) endGraphs() *[]*alloc.Graph {
	all := c.graphs.Load()
	if c.destroyGraphs() != nil || poll.For(lastLook/2, func() (bool, error) {
		return !slices.ContainsFunc(c.openGraphs(), func(g *alloc.Graph) bool { return !friend.Of(g).Destroyed() || isBusy(g) }), nil
	}) != nil {
		return nil
	}
	return all
}

// outliveGraphs destroys ours, and waits for the rest. NCCL does not wait for them
// once it has been revoked, and each calls back into the communicator when it is destroyed.
func (c *Comm) outliveGraphs() error {
	err := c.destroyGraphs()
	return errors.Join(err, poll.Until(context.Background(), func() (bool, error) {
		return !slices.ContainsFunc(c.openGraphs(), func(g *alloc.Graph) bool { return !friend.Of(g).Destroyed() }), nil
	}))
}

// blameGraphs adds the graphs that still exist to the error of a teardown that has not ended.
func (c *Comm) blameGraphs(err error) error {
	if err == nil || poll.IsClosed(c.Done()) {
		return err
	}
	var names []string
	for _, g := range c.openGraphs() {
		if !friend.Of(g).Owned() {
			names = append(names, g.String()+" (the application's)")
		} else if !friend.Of(g).Destroyed() {
			names = append(names, g.String())
		}
	}
	if len(names) == 0 {
		return err
	}
	return fmt.Errorf("%w; it cannot end until the graphs that hold its collectives are destroyed: %s", err, strings.Join(names, ", "))
}
