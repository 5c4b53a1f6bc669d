package monitor

import (
	"context"
	"errors"
	"time"

	"github.com/segalloc/segalloc/device"
)

// Stream is a stream whose calls the monitor checks. It is a [device.Capturer] whatever is inside, and refuses if that is not.
type Stream struct {
	dev    *Device
	inner  device.Stream
	object *object // nil for the default stream
	serial int

	// Guarded by Device.mu.
	enqueued, finished uint64
	ahead              clock // what its next work comes after
	lagsUntil          time.Time
	capture            *graph
}

// DefaultStream implements [device.Device]. The result is a *[Stream].
func (d *Device) DefaultStream() device.Stream { return d.defaultStream }

// NewStream implements [device.Device]. The result is a *[Stream].
func (d *Device) NewStream() (_ device.Stream, err error) {
	s := &Stream{dev: d, ahead: clock{}}
	if err := d.pass(callStream, func() error { s.inner, err = d.inner.NewStream(); return err }); err != nil {
		return nil, err
	}
	s.object = d.opened("stream")
	d.mu.Lock()
	defer d.mu.Unlock()
	d.streams++
	s.serial = d.streams
	return s, nil
}

// ID implements [device.Stream].
func (s *Stream) ID() device.StreamID { return s.inner.ID() }

// Device implements [device.Stream].
func (s *Stream) Device() device.Device { return s.dev.outer }

// Lag keeps the stream busy for a while. A stream that can run a function really sleeps.
// On any other, the monitor holds back the news that later work has finished.
func (s *Stream) Lag(d time.Duration) error {
	if host, ok := s.inner.(interface{ Launch(func() error) error }); ok {
		return host.Launch(func() error { time.Sleep(d); return nil })
	}
	s.dev.mu.Lock()
	defer s.dev.mu.Unlock()
	if until := time.Now().Add(d); until.After(s.lagsUntil) {
		s.lagsUntil = until
	}
	return nil
}

// FillUntracked gives the stream real work: it fills memory that the monitor does not know, and nobody reads.
func (s *Stream) FillUntracked(p device.Ptr, n device.Size) error {
	return s.dev.gated(func() error { return s.inner.Fill(p, 0, n) })
}

func (s *Stream) enqueue(c call, f func() error, spans ...span) error {
	return s.dev.pass(c, func() error {
		if err := s.note(nil, spans...); err != nil {
			return err
		}
		return f()
	})
}

// Upload implements [device.Stream].
func (s *Stream) Upload(dst device.Ptr, src []byte) error {
	return s.enqueue(callCopy, func() error { return s.inner.Upload(dst, src) }, span{dst, device.Size(len(src)), true})
}

// Download implements [device.Stream].
func (s *Stream) Download(ctx context.Context, dst []byte, src device.Ptr) error {
	return s.enqueue(callCopy, func() error {
		return s.drain(func() error { return s.inner.Download(ctx, dst, src) })
	}, span{src, device.Size(len(dst)), false})
}

// Copy implements [device.Stream].
func (s *Stream) Copy(dst, src device.Ptr, n device.Size) error {
	return s.enqueue(callCopy, func() error { return s.inner.Copy(dst, src, n) }, span{src, n, false}, span{dst, n, true})
}

// Fill implements [device.Stream].
func (s *Stream) Fill(dst device.Ptr, value byte, n device.Size) error {
	return s.enqueue(callCopy, func() error { return s.inner.Fill(dst, value, n) }, span{dst, n, true})
}

// Wait implements [device.Stream].
func (s *Stream) Wait(e device.Event) error { return unbound.Wait(s, e) }

// Synchronize implements [device.Stream].
func (s *Stream) Synchronize(ctx context.Context) error {
	if err := s.dev.Faults.inject(callSync); err != nil {
		return err
	}
	return s.drain(func() error { return s.inner.Synchronize(ctx) })
}

// drain makes a call that waits for the work enqueued so far.
func (s *Stream) drain(wait func() error) error {
	at := s.position("is waited for")
	if err := wait(); err != nil {
		return err
	}
	time.Sleep(time.Until(at.notBefore))
	s.dev.reached(at)
	return nil
}

// position is a point in a stream.
type position struct {
	clock
	notBefore time.Time
}

// position is for a call that would break a capture: no other stream ever joins one here.
func (s *Stream) position(doing string) position {
	s.dev.mu.Lock()
	defer s.dev.mu.Unlock()
	if s.capture != nil {
		s.dev.found(Violation, "stream %d %s while it is being captured", s.serial, doing)
	}
	return position{s.now(), s.lagsUntil}
}

func (d *Device) reached(at position) {
	d.mu.Lock()
	defer d.mu.Unlock()
	at.reached()
}

// Close implements [device.Stream].
func (s *Stream) Close() error {
	if s.object == nil {
		return s.inner.Close()
	}
	return s.dev.close(s.object, callStream, s.inner.Close)
}

type graph struct {
	dev    *Device
	inner  device.Graph
	object *object
	spans  []span
}

func (s *Stream) setCapture(to *graph) (was *graph) {
	s.dev.mu.Lock()
	defer s.dev.mu.Unlock()
	was, s.capture = s.capture, to
	return was
}

// BeginCapture implements [device.Capturer].
func (s *Stream) BeginCapture() error {
	capturer, ok := s.inner.(device.Capturer)
	if !ok {
		return errors.ErrUnsupported
	}
	err := s.dev.pass(callGraph, capturer.BeginCapture)
	if err == nil {
		s.setCapture(&graph{dev: s.dev})
	}
	return err
}

// EndCapture implements [device.Capturer].
func (s *Stream) EndCapture() (device.Graph, error) {
	d, g := s.dev, s.setCapture(nil)
	if g == nil {
		return nil, device.ErrInvalid
	}
	injected := d.Faults.inject(callGraph)
	if err := d.gated(func() (err error) {
		if g.inner, err = s.inner.(device.Capturer).EndCapture(); err == nil && injected != nil {
			return errors.Join(injected, g.inner.Close())
		}
		return err
	}); err != nil {
		return nil, err
	}
	g.object = d.opened("graph")
	return g, nil
}

func (g *graph) Launch(on device.Stream) error {
	s := on.(*Stream)
	return s.enqueue(callGraph, func() error { return g.inner.Launch(s.inner) }, g.spans...)
}

func (g *graph) Close() error { return g.dev.close(g.object, callGraph, g.inner.Close) }
