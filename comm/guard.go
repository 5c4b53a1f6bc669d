package comm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/oplog"
)

var errNotHeld = fmt.Errorf("comm: %w: the lock is not held", alloc.ErrInvalid)

// Guard is a communicator's lock while it is held; see [Comm.Lock]. It belongs to one goroutine at a time.
type Guard struct {
	comm    *Comm
	hold    hooks.Guard
	work    *Work // nil once unlocked
	streams []*alloc.Stream
}

// Lock takes the communicator's lock, for an application that calls the library
// itself. Hold it around each call, or from ncclGroupStart to ncclGroupEnd. It is
// not reentrant: the Comm's own collectives, and Close, wait for it.
//
// Allocating and freeing work under the lock. Segments cannot be deregistered
// under it, so memory that this communicator holds is not released until Unlock. At the memory limit, an allocation
// under the lock that needs such memory fails after the allocator's timeout, and names the communicator.
// The hold and its work count towards the timeout. They are not part of the device's order of issue.
func (c *Comm) Lock(ctx context.Context) (*Guard, error) {
	c.waiting.Add(1)
	defer c.waiting.Add(-1)
	hold, err := c.lock(ctx)
	if err != nil {
		return nil, err
	}
	g := &Guard{comm: c, hold: hold, work: newWork(c)}
	c.list(g.work)
	return g, nil
}

// Use says that calls under this lock enqueue work on s that touches the blocks.
// Call it before them. It registers what the blocks need, so it is required for a block that was allocated
// under the lock, spans pages, or is of a pool that the communicator does not take. It also keeps the blocks from being reused
// until the work has ended, and lets Close wait for it.
//
// Unless the group takes spans, a block that spans pages is refused, with an error that
// matches [alloc.ErrSpans]. The library would treat it as unregistered, while its peers' may not be.
//
// If s is being captured, their memory is kept for as long as the graph lives, and
// the Work is done at once: the collective runs when the graph is launched.
func (g *Guard) Use(s *alloc.Stream, blocks ...alloc.Block) error {
	if g.work == nil {
		return errNotHeld
	}
	c := g.comm
	if err := g.hold.Sync(); err != nil {
		return err
	}
	s, err := c.alloc.Resolve(s)
	if err != nil {
		return c.named(err)
	}
	for _, b := range blocks {
		if _, err := c.alloc.SegmentOf(b); errors.Is(err, alloc.ErrSpans) && c.registers(b) && !c.canSpan(b) {
			return c.named(err)
		}
	}
	if graph := s.Capturing(); graph != nil {
		if r := (recording{s, graph}); !slices.Contains(g.work.recordedOn, r) {
			g.work.recordedOn = append(g.work.recordedOn, r)
		}
		return c.named(c.capture(g.hold, graph, s, blocks))
	}
	if !slices.Contains(g.streams, s) {
		if err := g.work.addEnd(); err != nil {
			return c.named(err)
		}
		g.streams = append(g.streams, s)
	}
	for _, b := range blocks {
		if err := c.alloc.Hold(b, g.work.hold); err != nil {
			return c.named(err)
		}
		if err := c.use(g.hold, b, g.work); err != nil {
			return c.named(err)
		}
	}
	return nil
}

// Unlock lets the lock go, and returns the work on the streams given to Use. If
// the communicator was aborted meanwhile it fails, whatever the library's calls
// returned. After the first call, it only returns an error.
func (g *Guard) Unlock() (*Work, error) {
	if g.work == nil {
		return nil, errNotHeld
	}
	c, w := g.comm, g.work
	if err := c.engine.Settle(); err != nil {
		c.launcher.cutShort.Store(true)
		c.fail(err)
	}
	if len(g.streams) > 0 {
		_, counts := c.log.Log(&w.status.Launch, false, oplog.Op{})
		w.sequence = Sequence(counts)
	}
	w.start(g.recordEnds()...)
	for _, s := range g.streams {
		w.awaitedBy(s)
	}
	g.work = nil
	g.hold.Unlock()
	if err := c.explain(nil); err != nil {
		return nil, err
	}
	return w, nil
}

// recordEnds returns nothing, or else marks in place of events that it could not record.
func (g *Guard) recordEnds() (marks []mark) {
	var err error
	for i, s := range g.streams {
		if s.Capturing() != nil { // since Use; an event would be swallowed
			err = cmp.Or(err, invalid("a capture began on stream %#x under the lock", s.ID()))
		} else {
			err = cmp.Or(err, g.work.ends[i].Record(s.Raw()))
		}
	}
	if err != nil {
		g.comm.fail(err)
		for _, s := range g.streams {
			marks = append(marks, friend.Of(s).Mark())
		}
	}
	return marks
}
