package cudevice

import (
	"context"
	"errors"

	"gorgonia.org/cu"

	"github.com/segalloc/segalloc/contrib/cu/internal/handle"
	"github.com/segalloc/segalloc/device"
)

// The driver's names for streams that nobody makes.
const (
	streamLegacy    device.StreamID = 1
	streamPerThread device.StreamID = 2
)

type stream struct {
	dev   *Device
	raw   cu.Stream
	owned bool // destroyed by Close
	life  life
}

// DefaultStream returns the legacy default stream.
func (d *Device) DefaultStream() device.Stream { return d.defaultStream }

// NewStream makes a stream that does not synchronise with the default stream.
func (d *Device) NewStream() (made device.Stream, err error) {
	err = d.Do(func() error {
		raw, err := cu.MakeStream(cu.NonBlocking)
		if err == nil {
			s := &stream{dev: d, raw: raw, owned: true}
			d.mu.Lock()
			defer d.mu.Unlock()
			made, d.streams[s] = s, struct{}{}
		}
		return check("cuStreamCreate", err)
	})
	return made, err
}

// WrapStream returns a stream for a CUstream that was made elsewhere, in this GPU's
// primary context. Closing it leaves the original alive.
//
// The device cannot tell when the original is destroyed, so it never asks whether
// that is busy. Unmap then waits for its work, as cuMemFree does.
func (d *Device) WrapStream(id device.StreamID) (device.Stream, error) {
	if id == 0 || id == streamLegacy {
		return d.defaultStream, nil
	}
	if id == streamPerThread {
		return nil, invalid("CU_STREAM_PER_THREAD is another stream on each thread")
	}
	// cu cannot ask a stream for its context, but the driver refuses an event of another.
	s := &stream{dev: d, raw: handle.Stream(id)}
	e, err := s.mark()
	if errors.Is(err, cu.InvalidHandle) || errors.Is(err, cu.InvalidContext) {
		return nil, invalid("stream %#x is not in this GPU's primary context", id)
	}
	if err == nil {
		err = e.Close()
	}
	if err != nil {
		return nil, err
	}
	return s, nil
}

func (s *stream) ID() device.StreamID   { return handle.ID(s.raw) }
func (s *stream) Device() device.Device { return s.dev }

// use calls f in the context, while s cannot be closed.
func (s *stream) use(f func() error) error {
	return s.dev.Do(func() error { return s.life.during(f) })
}

// mark returns a new event behind the work enqueued so far. The stream must stay open meanwhile.
func (s *stream) mark() (*event, error) {
	e := &event{dev: s.dev}
	return e, s.dev.Do(func() (err error) {
		if e.raw, err = cu.MakeEvent(cu.DisableTiming); err != nil {
			return check("cuEventCreate", err)
		}
		if err := e.raw.Record(s.raw); err != nil {
			return errors.Join(check("cuEventRecord", err), e.destroy())
		}
		return nil
	})
}

// busy never waits, not even for a Close that is queued behind a blocked copy. It needs the context.
func (s *stream) busy() bool {
	if !s.life.TryRLock() {
		return true
	}
	defer s.life.RUnlock()
	return !s.life.over && errors.Is(s.raw.Query(), cu.NotReady)
}

func (s *stream) Wait(e device.Event) error {
	return s.dev.Bind(func(o device.Orderer) error { return o.Wait(s, e) })
}

func (s *stream) Synchronize(ctx context.Context) error {
	var e *event
	if err := s.life.during(func() (err error) {
		e, err = s.mark()
		return err
	}); err != nil {
		return err
	}
	return errors.Join(await(ctx, e.Done), e.Close())
}

// Close leaves an event behind work that is still running, since cuMemFree would wait for it.
func (s *stream) Close() error {
	d := s.dev
	if s == d.defaultStream {
		return nil
	}
	d.closedStreamsDone()
	return s.life.end(func() error {
		if !s.owned {
			return nil
		}
		return d.Do(func() error {
			if errors.Is(s.raw.Query(), cu.NotReady) {
				tail, err := s.mark()
				if err != nil {
					return err
				}
				d.mu.Lock()
				d.finalEvents = append(d.finalEvents, tail)
				d.mu.Unlock()
			}
			if err := new(s.raw).Destroy(); err != nil { // a copy, since cu clears the handle
				return check("cuStreamDestroy", err)
			}
			d.mu.Lock()
			defer d.mu.Unlock()
			delete(d.streams, s)
			return nil
		})
	})
}
