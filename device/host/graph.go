package host

import (
	"fmt"
	"sync/atomic"

	"github.com/segalloc/segalloc/device"
)

// step is a piece of work, and the ranges that it is known to touch.
type step struct {
	run      func() error
	dst, src device.Ptr
	n        device.Size
}

type graph struct {
	dev    *Device
	steps  []step
	closed atomic.Bool
}

// BeginCapture implements [device.Capturer].
func (s *Stream) BeginCapture() error {
	return s.do(func() error { return s.dev.captures.Begin(s.id) })
}

// EndCapture implements [device.Capturer]. A launch of the graph fails unless
// the ranges of its copies and fills are mapped and have memory.
func (s *Stream) EndCapture() (g device.Graph, err error) {
	err = s.do(func() error {
		steps, err := s.dev.captures.End(s.id)
		if err == nil {
			g = &graph{dev: s.dev, steps: steps}
		}
		return err
	})
	if err != nil {
		s.dev.captures.Abandon(s.id)
	}
	return g, err
}

func (g *graph) Launch(s device.Stream) error {
	stream, ok := s.(*Stream)
	if !ok || stream == nil || stream.dev != g.dev {
		return fmt.Errorf("%v: %w: stream of another device", g.dev.info, device.ErrInvalid)
	}
	if g.closed.Load() {
		return fmt.Errorf("%v: graph is %w", g.dev.info, device.ErrClosed)
	}
	if err := g.checkRanges(); err != nil {
		return err
	}
	return stream.do(func() error {
		err := g.dev.captures.Forbid(stream.id, "launched a graph")
		if err == nil {
			stream.enqueue(g.run)
		}
		return err
	})
}

func (g *graph) checkRanges() error {
	g.dev.mu.RLock()
	defer g.dev.mu.RUnlock()
	if err := g.dev.checkOpen(); err != nil {
		return err
	}
	for _, w := range g.steps {
		if err := g.dev.maps.CheckCopy(w.dst, w.src, w.n); err != nil {
			return fmt.Errorf("launch of a graph: %w", err)
		}
	}
	return nil
}

func (g *graph) run() error {
	for _, w := range g.steps {
		if err := w.run(); err != nil {
			return err
		}
	}
	return nil
}

func (g *graph) Close() error {
	g.closed.Store(true)
	return nil
}
