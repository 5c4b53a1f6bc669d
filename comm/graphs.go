package comm

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/failure"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/poll"
)

// graphSet has the graphs that hold a group's collectives. It is safe for concurrent use, but for the methods that need the attachment's lock.
type graphSet struct {
	all atomic.Pointer[[]*alloc.Graph] // The slice is replaced, and never changed.
	// endedAtRevoke is what all was at the revoke, if none of those graphs existed or ran by then. The hooks order its write before its read.
	endedAtRevoke *[]*alloc.Graph
	pools         []poolUse // The attachment's lock guards it.
}

// poolUse says that a graph holds a collective on a block of a pool.
type poolUse struct {
	graph *alloc.Graph
	pool  *alloc.Pool
}

// addPool needs the attachment's lock.
func (s *graphSet) addPool(g *alloc.Graph, p *alloc.Pool) {
	if use := (poolUse{g, p}); !slices.Contains(s.pools, use) {
		s.pools = slices.DeleteFunc(s.pools, func(old poolUse) bool { return old.graph.Closed() })
		s.pools = append(s.pools, use)
	}
}

// using returns an open graph that holds a collective on a block of p, or nil. It needs the attachment's lock.
func (s *graphSet) using(p *alloc.Pool) *alloc.Graph {
	for _, use := range s.pools {
		if use.pool == p && !use.graph.Closed() {
			return use.graph
		}
	}
	return nil
}

// add reports whether g is new to the set. The attachment's lock makes the caller the only writer.
func (s *graphSet) add(g *alloc.Graph) bool {
	open := s.open()
	if slices.Contains(open, g) {
		return false
	}
	s.all.Store(new(append(open, g)))
	return true
}

// outlastedRevoke reports whether a graph existed or ran at the revoke, or has been captured since.
func (s *graphSet) outlastedRevoke() bool { return s.all.Load() != s.endedAtRevoke }

// capture says that g records work of c's, on a stream in its capture, that touches the blocks.
func (c *Comm) capture(hold hooks.Guard, g *alloc.Graph, s *alloc.Stream, blocks []alloc.Block) error {
	for _, b := range blocks {
		if err := c.alloc.RecordStream(b, s); err != nil {
			return err
		}
		if err := friend.Of(c.attachment).UseInGraph(hold, b, g); err != nil {
			return err
		}
		if b.Size() > 0 {
			c.graphs.addPool(g, friend.Of(c.alloc).PoolOf(b))
		}
	}
	if c.graphs.add(g) {
		friend.Of(g).AddGroup(graphGroup{c})
	}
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

// graphGroup is a Comm as a graph that holds its collectives sees it.
type graphGroup struct{ comm *Comm }

// Err is [Comm.Err], except that it does not wait for the dump.
func (g graphGroup) Err() error {
	c := g.comm
	c.pollFailure()
	f := c.failure.Load()
	if f == nil {
		return c.attachment.Err()
	}
	f.reported.Store(true)
	if f.aborts && !errors.Is(f.cause, ErrAborted) {
		return c.named(&AbortError{Cause: f.cause})
	}
	return c.named(f.cause)
}

func (g graphGroup) Failure() failure.Record {
	g.comm.pollFailure()
	if f := g.comm.failure.Load(); f != nil {
		return f
	}
	return nil
}

// Launched makes a launch of the graph work of the group's, so that it has the timeout, and so that the stream reports its failure.
func (g graphGroup) Launched(s *alloc.Stream) {
	c := g.comm
	w := c.blankWork(1)[0].issuedNow()
	err := w.addEnd()
	if err == nil {
		err = w.ends[0].Record(s.Raw())
	}
	if err == nil {
		w.start()
	} else {
		w.start(friend.Of(s).Mark())
	}
	c.list(w)
	w.awaitedBy(s)
}

// open returns the graphs that have not been closed.
func (s *graphSet) open() []*alloc.Graph {
	all := s.all.Load()
	if all == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(*all), (*alloc.Graph).Closed)
}

func isBusy(g *alloc.Graph) bool { return friend.Of(g).Busy() }

// destroy destroys the graphs that the allocator has made: NCCL cannot end a communicator while such a graph exists.
func (s *graphSet) destroy() error {
	var errs []error
	for _, g := range s.open() {
		if friend.Of(g).Owned() {
			errs = append(errs, friend.Of(g).Destroy())
		}
	}
	return errors.Join(errs...)
}

// graphNotice is how long the driver gets to tell a communicator that its graphs are gone.
// It does that from a thread of its own, and there is no way to wait for it.
const graphNotice = 100 * time.Millisecond

// end calls destroy. If that leaves no graph existing or running, it returns s.all.
func (s *graphSet) end() *[]*alloc.Graph {
	all := s.all.Load()
	if s.destroy() != nil || poll.For(pollTimeout/2, func() (bool, error) {
		return !slices.ContainsFunc(s.open(), func(g *alloc.Graph) bool { return !friend.Of(g).Destroyed() || isBusy(g) }), nil
	}) != nil {
		return nil
	}
	return all
}

// outlive calls destroy, and waits for the application to destroy the other graphs. NCCL does not wait for them
// once it has been revoked, and each calls back into the communicator when it is destroyed.
func (s *graphSet) outlive() error {
	err := s.destroy()
	return errors.Join(err, poll.Until(context.Background(), func() (bool, error) {
		return !slices.ContainsFunc(s.open(), func(g *alloc.Graph) bool { return !friend.Of(g).Destroyed() }), nil
	}))
}

// remaining names the graphs that still exist.
func (s *graphSet) remaining() (names []string) {
	for _, g := range s.open() {
		if !friend.Of(g).Owned() {
			names = append(names, g.String()+" (the application's)")
		} else if !friend.Of(g).Destroyed() {
			names = append(names, g.String())
		}
	}
	return names
}
