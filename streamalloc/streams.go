package streamalloc

import (
	"context"
	"fmt"
	"maps"
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/friend"
)

// mostGone is how many destroyed streams may keep their caches. To close one takes a
// wait for the whole device, so they are closed together, and seldom.
const mostGone = 64

// stream is what a handle stands for.
type stream struct {
	*alloc.Stream
	serial atomic.Pointer[uint64] // This is the driver's number for a transient stream. It is nil until the stream is seen outside a capture.
	live   atomic.Int64           // This counts the stream's blocks while it is transient.
	// capture is the followed capture that the stream was in when a call last named it, if any.
	capture atomic.Pointer[capture]

	closer  sync.Mutex  // CloseStream holds it.
	closing atomic.Bool // It is set during CloseStream, and after its success.
}

func (s *stream) isTransient() bool { return friend.Of(s.Stream).Timeline().Transient() }

// isGone reports whether the handle now stands for another stream. The driver does not tell while the handle is
// being captured. That does no harm, because a capture gets no block that earlier work may still use.
func (s *stream) isGone(now device.StreamState) bool {
	if now.Capture != 0 {
		return false
	}
	if s.serial.Load() == nil {
		s.serial.CompareAndSwap(nil, new(now.Serial))
	}
	return *s.serial.Load() != now.Serial
}

func (f *Allocator) known(id device.StreamID) *stream { return (*f.streams.Load())[id] }

// setKnown enters a stream, or with nil removes one. The caller holds f.mu.
func (f *Allocator) setKnown(id device.StreamID, s *stream) {
	next := maps.Clone(*f.streams.Load())
	next[id] = s
	if s == nil {
		delete(next, id)
	}
	f.streams.Store(&next)
}

// call is a stream during a call that has named it.
type call struct {
	*stream
	touchable bool     // The stream is transient, and the allocator may record events on it until the call ends.
	followed  *capture // This is the followed capture that the stream is in, if any.
}

// begin returns the stream behind a handle. The caller calls end before it returns.
func (f *Allocator) begin(id device.StreamID) (call, error) {
	s, state, err := f.find(id)
	switch {
	case err != nil || !s.isTransient():
		return call{stream: s}, err
	case state.Capture != 0:
		c, err := f.follow(s, state.Capture)
		s.capture.Store(c)
		return call{stream: s, followed: c}, err
	}
	s.capture.Store(nil)
	friend.Of(s.Stream).Timeline().BeginCall()
	return call{stream: s, touchable: true}, nil
}

func (c call) end() {
	switch {
	case c.touchable:
		friend.Of(c.Stream).Timeline().EndCall()
	case c.followed != nil:
		c.followed.leave()
	}
}

// find returns the stream behind a handle, and if it is transient, its state.
func (f *Allocator) find(id device.StreamID) (s *stream, state device.StreamState, err error) {
	if id == 0 {
		return f.defaultStream, state, nil
	}
	s = f.known(id)
	switch {
	case s == nil && f.interop == nil:
		return nil, state, f.errNoStream(id)
	case s == nil:
	case s.closing.Load() && f.interop != nil:
		// The driver may have given the handle to a new stream already.
		s.closer.Lock()
		defer s.closer.Unlock()
		s = nil
	case !s.isTransient():
		return s, state, nil
	}
	if s == nil {
		return f.enter(id)
	}
	if state, err = f.interop.Inspect(id); err == nil && s.isGone(state) {
		return f.enter(id)
	}
	return s, state, err
}

func (f *Allocator) errNoStream(id device.StreamID) error {
	return fmt.Errorf("streamalloc: %w: stream %#x is not open on %v", alloc.ErrInvalid, id, f.alloc.Device().Info())
}

// enter makes the entry for a handle that is new, or that has gone to a new stream, unless another goroutine has done so.
func (f *Allocator) enter(id device.StreamID) (s *stream, state device.StreamState, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	old := f.known(id)
	if old != nil && !old.isTransient() {
		return old, state, nil
	}
	raw, err := f.interop.WrapStream(id)
	if err != nil {
		return nil, state, err
	}
	if raw.ID() == 0 { // The default stream has a second handle.
		f.setKnown(id, f.defaultStream)
		return f.defaultStream, state, nil
	}
	if state, err = f.interop.Inspect(id); err != nil || old != nil && !old.isGone(state) {
		return old, state, err
	}
	wrapped, err := friend.Of(f.alloc).WrapTransient(raw)
	if err != nil {
		return nil, state, err
	}
	s = &stream{Stream: wrapped}
	if state.Capture == 0 {
		s.serial.Store(new(state.Serial))
	}
	f.setKnown(id, s)
	if old != nil {
		f.retire(old)
	}
	return s, state, nil
}

// retire takes in a transient stream that has been destroyed. The caller holds f.mu.
func (f *Allocator) retire(s *stream) {
	f.gone = append(f.gone, s.Stream)
	if len(f.gone) < mostGone || f.mayBeCapturing() {
		return
	}
	go func(gone []*alloc.Stream) {
		if err := friend.Of(f.alloc).CloseDestroyed(gone); err != nil { // The allocator's Close tries again.
			f.alloc.Logger().Warn("destroyed streams keep their caches", "error", err)
		}
	}(f.gone)
	f.gone = nil
}

// mayBeCapturing reports whether a stream was being captured when it was last named, and that graph still exists.
func (f *Allocator) mayBeCapturing() bool {
	for _, s := range *f.streams.Load() {
		if c := s.capture.Load(); c != nil && !c.graph.Closed() {
			return true
		}
	}
	return false
}

// Stream returns the allocator's stream behind a handle, for calls such as those of package comm.
// The stream must exist for as long as those use it.
func (f *Allocator) Stream(id device.StreamID) (*alloc.Stream, error) {
	s, _, err := f.find(id)
	if err != nil {
		return nil, err
	}
	return s.Stream, nil
}

// NewStream makes a stream on the device, and returns its handle. It counts as kept.
func (f *Allocator) NewStream() (device.StreamID, error) {
	s, err := f.alloc.NewStream()
	if err != nil {
		return 0, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if old := f.known(s.ID()); old != nil && old.isTransient() {
		f.retire(old)
	}
	f.setKnown(s.ID(), &stream{Stream: s})
	return s.ID(), nil
}

// KeepStream promises to call [Allocator.CloseStream] or [Allocator.ReleaseStream] before a stream is destroyed, and
// [Allocator.AnnounceCapture] before it is captured. A cache hit on it then makes no driver call.
func (f *Allocator) KeepStream(id device.StreamID) error {
	s, _, err := f.find(id)
	if err == nil {
		friend.Of(s.Stream).Timeline().SetTransient(false)
	}
	return err
}

// ReleaseStream takes back the promise of [Allocator.KeepStream], so that the stream is transient again. It does not wait for the stream's work.
func (f *Allocator) ReleaseStream(id device.StreamID) {
	if s := f.known(id); s != nil {
		friend.Of(s.Stream).Timeline().SetTransient(true)
	}
}

// CloseStream is [alloc.Stream.Close] for a handle. Another library's stream that has never been used here needs nothing.
func (f *Allocator) CloseStream(id device.StreamID) error {
	s := f.known(id)
	switch {
	case s == nil && f.interop == nil:
		return f.errNoStream(id)
	case s == nil || s == f.defaultStream:
		return nil
	case s.isTransient():
		on, err := f.begin(id)
		if err != nil {
			return err
		}
		defer on.end()
		s = on.stream
	}
	s.closer.Lock()
	defer s.closer.Unlock()
	s.closing.Store(true)
	if err := s.Close(); err != nil {
		s.closing.Store(false)
		return err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.known(id) == s { // NewStream may have got the handle already.
		f.setKnown(id, nil)
	}
	return nil
}

// Synchronize waits for a stream's work, up to the allocator's timeout.
func (f *Allocator) Synchronize(id device.StreamID) error {
	on, err := f.begin(id)
	if err != nil {
		return err
	}
	defer on.end()
	ctx, cancel := context.WithTimeout(context.Background(), f.alloc.Timeout())
	defer cancel()
	return on.Synchronize(ctx)
}
