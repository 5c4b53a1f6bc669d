package streamalloc

import (
	"errors"
	"sync"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/friend"
)

// AnnounceCapture is [alloc.Allocator.AnnounceCapture] for a handle. A capture needs it if its stream
// has been kept, to share a pool, or to be safe from the waits for the whole device that the package comment lists.
func (f *Allocator) AnnounceCapture(id device.StreamID, pool *alloc.Pool) (*alloc.Graph, error) {
	on, err := f.begin(id)
	if err != nil {
		return nil, err
	}
	defer on.end()
	return f.alloc.AnnounceCapture(on.Stream, pool)
}

// followedCaptures has the captures that nobody has announced, from the first call on one of their streams until their graphs are destroyed.
type followedCaptures struct {
	mu       sync.Mutex // It guards the captures' fields too.
	bySerial map[uint64]*capture
}

type capture struct {
	all   *followedCaptures
	graph *alloc.Graph
	calls int // This many calls on the capture's streams are under way.
}

// follow tells the allocator, until leave, that a stream is in a capture. It returns nil if that capture has been announced.
func (f *Allocator) follow(s *stream, serial uint64) (c *capture, err error) {
	all := &f.captures
	all.mu.Lock()
	defer all.mu.Unlock()
	c = all.bySerial[serial]
	switch {
	case s.Capturing() != nil && (c == nil || s.Capturing() != c.graph):
		return nil, nil
	case c == nil:
		if c, err = f.addCapture(s, serial); err != nil {
			return nil, err
		}
	}
	if err := c.enter(s); err != nil {
		return nil, err
	}
	return c, nil
}

// enter needs the lock of the followed captures.
func (c *capture) enter(s *stream) error {
	err := friend.Of(c.graph).Enter(s.Stream)
	if err == nil {
		c.calls++
	}
	return err
}

// tryEnter is follow for a capture that may have ended. It reports false if the graph has gone, or the stream is in another.
func (c *capture) tryEnter(s *stream) bool {
	c.all.mu.Lock()
	defer c.all.mu.Unlock()
	other := s.Capturing()
	return (other == nil || other == c.graph) && c.enter(s) == nil
}

// addCapture needs the lock of the followed captures.
func (f *Allocator) addCapture(s *stream, serial uint64) (*capture, error) {
	all := &f.captures
	graph, err := friend.Of(f.alloc).FollowCapture()
	if err != nil {
		return nil, err
	}
	err = f.interop.AfterGraph(s.ID(), func() {
		all.mu.Lock()
		delete(all.bySerial, serial)
		all.mu.Unlock()
		if err := graph.Close(); err != nil {
			f.alloc.Logger().Warn("a destroyed graph keeps its memory", "error", err)
		}
	})
	if err != nil {
		return nil, errors.Join(err, graph.Close())
	}
	if all.bySerial == nil {
		all.bySerial = map[uint64]*capture{}
	}
	all.bySerial[serial] = &capture{all: all, graph: graph}
	return all.bySerial[serial], nil
}

func (c *capture) leave() {
	c.all.mu.Lock()
	defer c.all.mu.Unlock()
	if c.calls--; c.calls == 0 {
		_ = c.graph.EndCapture() // It fails only for a graph that the allocator itself captures.
	}
}
