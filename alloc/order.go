package alloc

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/alloc/internal/fence"
)

// Wait holds later work on s back until the work enqueued on other so far has finished. It does not
// block the caller. Either stream may be nil for the default stream, and a stream need not wait for itself.
// A block that s then uses still needs [Allocator.RecordStream].
//
// If other has waited for a collective that fails, s reports the failure too; see [Stream.Synchronize].
//
// To wait for a stream that is being captured joins the capture, and Wait calls [Graph.Include] for that.
// The stream that began the capture must wait for s in turn before the end. A wait that would break a
// capture is refused with [ErrCapturing], and the capture goes on. That is so in these cases:
//
//   - A captured stream would wait for a stream outside its capture, or the default stream for a captured one.
//   - Either stream is the default stream, while a wrapped stream is being captured.
//   - After [Graph.ExpectAny], other is not known to be in the capture.
func (s *Stream) Wait(other *Stream) error {
	if s == nil && other == nil {
		return nil
	}
	if s == nil {
		s = other.alloc.defaultStream
	}
	if _, err := s.alloc.Resolve(s); err != nil {
		return err
	}
	other, err := s.alloc.Resolve(other)
	if err != nil || other == s {
		return err
	}
	if g := other.Capturing(); g != nil {
		err = s.waitInCapture(g, other)
	} else {
		err = s.waitOutsideCapture(other)
	}
	if err != nil {
		return fmt.Errorf("alloc: stream %#x cannot wait for stream %#x: %w", s.id, other.id, err)
	}
	return nil
}

// waitInCapture passes on no failure, because captured work does not run until the graph is launched.
func (s *Stream) waitInCapture(g *Graph, other *Stream) error {
	if s == s.alloc.defaultStream {
		return fmt.Errorf("that is %w into %v, which the default stream cannot join", ErrCapturing, g)
	}
	if err := g.Include(s); err != nil {
		return err
	}
	return s.timeline.WaitInCapture(other.timeline)
}

func (s *Stream) waitOutsideCapture(other *Stream) error {
	// The list is taken first, so that it has no work that other waits for only after the event.
	var buffer [4]fence.AwaitedWork
	inherited := other.awaited.AppendDeciding(buffer[:0])
	err := s.timeline.Wait(other.timeline)
	if errors.Is(err, fence.ErrMuted) {
		return fmt.Errorf("work is %w, and a wait outside the capture could break it", ErrCapturing)
	}
	if err == nil {
		s.awaited.Inherit(inherited)
	}
	return err
}
