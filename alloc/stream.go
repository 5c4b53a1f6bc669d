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
	heap     heap                    // in the default pool
	others   atomic.Pointer[[]*heap] // in other pools; replaced under Allocator.mu
	timeline timeline

	capture    atomic.Pointer[Graph] // written under every lock
	enqueueing atomic.Int32          // calls that have checked their blocks, and not yet reached the device

	raw      device.Stream
	id       device.StreamID
	owned    bool        // Close destroys raw
	retired  atomic.Bool // Close has begun
	finished bool        // Close has ended; guarded by Allocator.mu
}

// addStream needs a.mu.
func (a *Allocator) addStream(raw device.Stream, owned bool) *Stream {
	s := &Stream{raw: raw, id: raw.ID(), owned: owned}
	s.others.Store(new([]*heap))
	s.heap.enrol(s, a.pools[0])
	s.timeline.stream = raw
	a.muteNewcomer(s)
	a.streams = append(a.streams, s)
	return s
}

// heapIn returns the stream's heap in p, which it makes on first use. It takes its own locks.
func (s *Stream) heapIn(p *Pool) (*heap, error) {
	if h := s.findHeap(p); h != nil {
		return h, nil
	}
	p.alloc.mu.Lock()
	defer p.alloc.mu.Unlock()
	if h := s.findHeap(p); h != nil {
		return h, nil
	}
	h := &heap{alloc: p.alloc, stream: s, pool: p}
	if err := h.checkOpen(); err != nil {
		return nil, err
	}
	h.enrol(s, p)
	others := append(slices.Clip(*s.others.Load()), h)
	s.others.Store(&others)
	return h, nil
}

func (s *Stream) findHeap(p *Pool) *heap {
	if s.heap.pool == p {
		return &s.heap
	}
	for _, h := range *s.others.Load() {
		if h.pool == p {
			return h
		}
	}
	return nil
}

// dropHeap needs a.mu.
func (s *Stream) dropHeap(h *heap) {
	others := slices.DeleteFunc(slices.Clone(*s.others.Load()), func(other *heap) bool { return other == h })
	s.others.Store(&others)
}

// DefaultStream returns the device's default stream.
func (a *Allocator) DefaultStream() *Stream {
	if a == nil {
		return nil
	}
	return a.standard
}

// NewStream makes a stream on the device.
func (a *Allocator) NewStream() (*Stream, error) {
	if a.unmade() {
		return nil, errNoAllocator
	}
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
	if a.unmade() || raw == nil {
		return nil, fmt.Errorf("alloc: %w: nil allocator or stream", ErrInvalid)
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
	if a.unmade() {
		return nil, errNoAllocator
	}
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
	a := s.heap.alloc
	if err := a.change(func() error {
		err := s.checkNotCapturing()
		s.retired.Store(s.retired.Load() || err == nil)
		return err
	}); err != nil {
		return err
	}

	ctx, cancel := a.bounded(context.Background())
	defer cancel()
	if err := s.finish(ctx); err != nil {
		return fmt.Errorf("alloc: closing a stream: %w", err)
	}
	// Nobody can use its cache now. What does not go at once goes with the next release.
	a.releasePatiently(s.idleSegments())
	return nil
}

// finish waits for a stream that takes no more work, and frees its driver objects.
func (s *Stream) finish(ctx context.Context) error {
	failure := awaitUses(ctx, usesUpToNow(s))
	if failure == nil {
		failure = s.timeline.end()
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
	a.forgetEmpty()
	return nil
}

// allStreams returns a copy of a.streams. It takes a.mu.
func (a *Allocator) allStreams() []*Stream {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Clone(a.streams)
}
