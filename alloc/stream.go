package alloc

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/segalloc/segalloc/device"
)

// Stream is a device stream that an allocator knows. It has its own cache and
// its own lock, so goroutines on different streams do not wait for each other.
type Stream struct {
	heap     heap
	timeline timeline

	raw      device.Stream
	id       device.StreamID
	owned    bool        // Close destroys raw
	retired  atomic.Bool // Close has begun
	finished bool        // Close has ended; guarded by Allocator.mu
}

// addStream needs a.mu.
func (a *Allocator) addStream(raw device.Stream, owned bool) *Stream {
	s := &Stream{raw: raw, id: raw.ID(), owned: owned}
	s.heap.alloc, s.heap.stream, s.heap.policy = a, s, a.config.policy
	s.timeline.stream = raw
	a.streams = append(a.streams, s)
	return s
}

// DefaultStream returns the device's default stream.
func (a *Allocator) DefaultStream() *Stream { return a.standard }

// NewStream makes a stream on the device.
func (a *Allocator) NewStream() (*Stream, error) {
	if err := a.checkOpen(); err != nil {
		return nil, err
	}
	raw, err := a.dev.NewStream()
	if err != nil {
		return nil, fmt.Errorf("alloc: making a stream: %w", err)
	}
	s, err := a.admit(raw, true)
	if err != nil {
		return nil, errors.Join(err, raw.Close())
	}
	return s, nil
}

// WrapStream returns the Stream for one that was made elsewhere; for the same
// stream, the same one. Close it before you destroy the original.
func (a *Allocator) WrapStream(raw device.Stream) (*Stream, error) {
	if raw == nil {
		return nil, fmt.Errorf("alloc: %w: nil stream", ErrInvalid)
	}
	if raw.Device() != a.dev {
		return nil, fmt.Errorf("alloc: %w: stream %#x is on another device", ErrInvalid, raw.ID())
	}
	return a.admit(raw, false)
}

func (a *Allocator) admit(raw device.Stream, owned bool) (*Stream, error) {
	id := raw.ID()
	a.mu.Lock()
	defer a.mu.Unlock()
	if err := a.checkOpen(); err != nil {
		return nil, err
	}
	if i := slices.IndexFunc(a.streams, func(s *Stream) bool { return s.id == id && !s.retired.Load() }); i >= 0 && !owned {
		return a.streams[i], nil
	}
	return a.addStream(raw, owned), nil
}

// Resolve returns s, or the default stream if s is nil. It is an error if the
// stream is closed or is another allocator's.
func (a *Allocator) Resolve(s *Stream) (*Stream, error) {
	if s == nil {
		s = a.standard
	}
	switch {
	case s.heap.alloc != a:
		return nil, fmt.Errorf("alloc: stream %#x %w", s.id, ErrForeign)
	case a.closed.Load():
		return nil, errAllocatorClosed
	case s.retired.Load():
		return nil, fmt.Errorf("alloc: stream %#x is %w", s.id, ErrClosed)
	}
	return s, nil
}

// ID returns the device's name for the stream: on a GPU, the CUstream.
func (s *Stream) ID() device.StreamID {
	if s == nil {
		return 0
	}
	return s.id
}

// Raw returns the device's stream, for events and for copies by address.
func (s *Stream) Raw() device.Stream {
	if s == nil {
		return nil
	}
	return s.raw
}

// Close waits for the stream's work, stops using the stream, and destroys it if
// NewStream made it. Its live blocks stay valid. After an error, the stream takes
// no new blocks, and Close can be called again. On the default stream it does nothing.
//
// No other goroutine may be enqueueing work on the stream.
func (s *Stream) Close() error {
	if s == nil || s.raw == nil || s == s.heap.alloc.standard {
		return nil
	}
	h, a := &s.heap, s.heap.alloc
	a.mu.Lock()
	h.mu.Lock()
	h.state = max(h.state, heapRetired)
	s.retired.Store(true)
	h.mu.Unlock()
	a.mu.Unlock()

	ctx, cancel := context.WithTimeout(context.Background(), a.config.timeout)
	defer cancel()
	if err := s.finish(ctx); err != nil {
		return fmt.Errorf("alloc: closing a stream: %w", err)
	}
	// Nobody can use its cache now. What does not go at once goes with the next release.
	a.releasePatiently(h.idleSegments(nil))
	return nil
}

// finish waits for a stream that takes no more work, and frees its driver objects.
func (s *Stream) finish(ctx context.Context) error {
	t := &s.timeline
	last := t.now()
	var left obstacles
	waitOut(ctx, &left, func(now *obstacles) {
		if now.fail(t.advance(last)); now.failure == nil && !t.passed(last) {
			now.stream(s.id)
		}
	})
	failure := left.err()
	if failure == nil {
		failure = t.end()
	}
	if failure == nil && s.owned {
		failure = unlessFault(s.raw.Close())
	}
	if failure != nil {
		return failure
	}
	a := s.heap.alloc
	a.mu.Lock()
	defer a.mu.Unlock()
	s.finished = true
	a.forgetIfEmpty(s)
	return nil
}

// forgetIfEmpty drops a closed stream once it has no segment. It needs a.mu.
func (a *Allocator) forgetIfEmpty(s *Stream) {
	h := &s.heap
	if !s.finished || s == a.standard || h.incoming > 0 {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	i := slices.Index(a.streams, s)
	if i < 0 || len(h.segments) > 0 {
		return
	}
	a.streams = slices.Delete(a.streams, i, i+1)
	for k := range kinds {
		for g := range gauges {
			a.books.added[k][g] += h.ledger.added[k][g]
		}
	}
}

// allStreams returns a copy of a.streams. It takes a.mu.
func (a *Allocator) allStreams() []*Stream {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Clone(a.streams)
}
