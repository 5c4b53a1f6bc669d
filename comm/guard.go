package comm

import (
	"context"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/hooks"
)

var errNotHeld = fmt.Errorf("comm: %w: the lock is not held", alloc.ErrInvalid)

// Guard is a hold on a communicator's lock. It belongs to one goroutine at a time.
type Guard struct {
	comm    *Comm
	hold    hooks.Guard
	work    *Work // nil once unlocked
	streams []*alloc.Stream
}

// Lock takes the communicator's lock, for an application that calls the library
// itself. Hold it round each call, or from ncclGroupStart to ncclGroupEnd. It is
// not reentrant: the Comm's own collectives, and Close, wait for it.
//
// Allocating and freeing work under the lock. Segments cannot be deregistered
// under it, so memory that this communicator holds is not released until Unlock.
func (c *Comm) Lock(ctx context.Context) (*Guard, error) {
	hold, err := c.attached().Lock(ctx)
	if err != nil {
		return nil, err
	}
	c.forgetFinished()
	return &Guard{comm: c, hold: hold, work: newWork(c)}, nil
}

// Use says that calls under this lock enqueue work on s that touches the blocks.
// Call it before them. It registers segments made since Lock, so it is required
// for a block allocated under the lock. It also keeps the blocks from being reused
// until the work has ended, and lets Close wait for it.
//
// If s is being captured, their memory is kept for as long as the graph lives, and
// the Work is done at once: the collective runs when the graph is launched.
func (g *Guard) Use(s *alloc.Stream, blocks ...alloc.Block) error {
	if g == nil {
		return errNotHeld
	}
	if err := g.hold.Sync(); err != nil {
		return err
	}
	c := g.comm
	s, err := c.alloc.Resolve(s)
	if err != nil {
		return fmt.Errorf("%s: %w", c.name, err)
	}
	if graph := s.Capturing(); graph != nil {
		if err := c.capture(graph, s, blocks); err != nil {
			return fmt.Errorf("%s: %w", c.name, err)
		}
		return nil
	}
	if !slices.Contains(g.streams, s) {
		g.streams = append(g.streams, s)
	}
	for _, b := range blocks {
		if err := c.alloc.Pin(b, g.work.pin); err != nil {
			return fmt.Errorf("%s: %w", c.name, err)
		}
	}
	return nil
}

// Unlock lets the lock go, and returns the work on the streams given to Use. If
// the communicator was aborted meanwhile it fails, whatever the library's calls
// returned. After the first call, it only returns an error.
func (g *Guard) Unlock() (*Work, error) {
	if g == nil || g.work == nil {
		return nil, errNotHeld
	}
	return g.finish(g.comm.engine.Settle())
}

// finish ends the hold, given the outcome of the calls made under it.
func (g *Guard) finish(err error) (*Work, error) {
	c := g.comm
	if err != nil {
		c.interrupted.Store(true)
	}
	if c.revoked.Load() {
		err = ErrAborted
	}
	c.fail(err) // the ranks no longer agree on what has been issued
	w := g.work
	g.release(err)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", c.name, err)
	}
	return w, nil
}

func (g *Guard) release(failure error) {
	marks := make([]alloc.Mark, len(g.streams))
	for i, s := range g.streams {
		marks[i] = s.Mark()
	}
	g.work.start(marks, failure)
	g.work = nil
	g.hold.Unlock()
}
