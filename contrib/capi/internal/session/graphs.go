package session

import (
	"errors"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

func (s *Session) graph(id ID) (*alloc.Graph, error) {
	if g := s.graphs.get(id); g != nil {
		return g, nil
	}
	return nil, invalid("graph %d is not open on this allocator", id)
}

// BeginCapture announces a capture that any stream may join. If share is not nil, it takes that graph's pool.
func (s *Session) BeginCapture(id device.StreamID, share *ID) (ID, error) {
	var pool *alloc.Pool
	if share != nil {
		shared, err := s.graph(*share)
		if err != nil {
			return 0, err
		}
		pool = shared.Pool()
	}
	return s.BeginCaptureIn(id, pool)
}

// BeginCaptureIn is BeginCapture with a given pool, or with a new one if that is nil.
func (s *Session) BeginCaptureIn(id device.StreamID, pool *alloc.Pool) (ID, error) {
	g, err := s.AnnounceCapture(id, pool)
	if err != nil {
		return 0, err
	}
	graph := newID()
	if err := g.ExpectAny(); err != nil {
		// Closing it would wait for the very stream that has failed.
		err = errors.Join(err, g.EndCapture())
		s.failedCaptures.put(graph, g)
		return 0, err
	}
	s.graphs.put(graph, g)
	return graph, nil
}

// Include says that a stream is in a capture.
func (s *Session) Include(graph ID, id device.StreamID) error {
	g, err := s.graph(graph)
	if err != nil {
		return err
	}
	stream, err := s.Stream(id)
	if err != nil {
		return err
	}
	return g.Include(stream)
}

// EndCapture says that a capture has ended.
func (s *Session) EndCapture(graph ID) error {
	g, err := s.graph(graph)
	if err != nil {
		return err
	}
	return g.EndCapture()
}

// CloseGraph ends a graph's claim on memory.
func (s *Session) CloseGraph(graph ID) error {
	g, err := s.graph(graph)
	if err != nil {
		return err
	}
	if err = g.Close(); !g.Closed() {
		return err
	}
	s.graphs.remove(graph, g)
	for id, g := range s.failedCaptures.now() { // one may have a claim on the same pool
		if g.Close() == nil {
			s.failedCaptures.remove(id, g)
		}
	}
	return err
}
