package sim

import (
	"context"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/internal/capture"
)

// hold is work that ends when a test says so.
type hold struct{ released bool }

// unfinished returns a copy of holds without those that have ended. It needs the device's lock.
func unfinished(holds []*hold) []*hold {
	return slices.DeleteFunc(slices.Clone(holds), func(h *hold) bool { return h.released })
}

// Stream implements [device.Stream] and [device.Capturer].
type Stream struct {
	dev    *Device
	id     device.StreamID
	serial uint64
	behind []*hold
	closed bool
}

// ID implements [device.Stream].
func (s *Stream) ID() device.StreamID { return s.id }

// Device implements [device.Stream].
func (s *Stream) Device() device.Device { return s.dev }

// Hold enqueues work that runs until release is called.
func (s *Stream) Hold() (release func()) {
	h := new(hold)
	s.dev.mu.Lock()
	defer s.dev.mu.Unlock()
	s.behind = append(unfinished(s.behind), h)
	s.dev.holds = append(unfinished(s.dev.holds), h)
	return func() {
		s.dev.mu.Lock()
		defer s.dev.mu.Unlock()
		h.released = true
	}
}

func (s *Stream) do(c Call, body func() error) error {
	c.Stream = s.id
	return s.dev.do(c, func() error {
		if s.closed {
			return fmt.Errorf("%v: stream is %w", s.dev.info, device.ErrClosed)
		}
		return body()
	})
}

// Upload checks the range and drops the bytes.
func (s *Stream) Upload(dst device.Ptr, src []byte) error {
	if err := s.dev.captures.CheckUpload(s.id); err != nil {
		return err
	}
	return s.Copy(dst, dst, device.Size(len(src)))
}

// Download checks the range, waits, and sets dst to zeros.
func (s *Stream) Download(ctx context.Context, dst []byte, src device.Ptr) error {
	if err := s.Copy(src, src, device.Size(len(dst))); err != nil {
		return err
	}
	if err := s.Synchronize(ctx); err != nil {
		return err
	}
	clear(dst)
	return nil
}

// Fill checks the range.
func (s *Stream) Fill(dst device.Ptr, _ byte, n device.Size) error { return s.Copy(dst, dst, n) }

// Copy checks both ranges.
func (s *Stream) Copy(dst, src device.Ptr, n device.Size) error {
	return s.do(Call{Op: OpCopy, Ptr: dst, Size: n}, func() error {
		if err := s.dev.maps.CheckCopy(dst, src, n); err != nil {
			return err
		}
		_, err := s.dev.captures.Add(s.id, transfer{dst, src, n})
		return err
	})
}

// Wait implements [device.Stream].
func (s *Stream) Wait(e device.Event) error {
	ev, ok := e.(*event)
	if !ok || ev.dev != s.dev {
		return fmt.Errorf("%v: %w: event of another device", s.dev.info, device.ErrInvalid)
	}
	return s.do(Call{Op: OpWait}, func() error {
		if err := ev.checkOpen(); err != nil || !ev.recorded {
			return err
		}
		if err := s.dev.captures.Wait(s.id, ev.mark); err != nil || ev.mark != nil {
			return err
		}
		for _, h := range ev.behind {
			if !slices.Contains(s.behind, h) {
				s.behind = append(s.behind, h)
			}
		}
		return nil
	})
}

// Synchronize implements [device.Stream].
func (s *Stream) Synchronize(ctx context.Context) error {
	var holds []*hold
	err := s.do(Call{Op: OpSynchronize}, func() error {
		holds = unfinished(s.behind)
		return s.dev.captures.Forbid(s.id, "was waited for")
	})
	if err != nil {
		return err
	}
	return s.dev.await(ctx, holds)
}

// Close implements [device.Stream].
func (s *Stream) Close() error {
	return s.dev.do(Call{Op: OpCloseStream, Stream: s.id}, func() error {
		if !s.closed && s != s.dev.defaultStream {
			s.closed = true
			s.dev.streams--
			delete(s.dev.byID, s.id)
			s.dev.captures.Abandon(s.id)
		}
		return nil
	})
}

type event struct {
	dev      *Device
	behind   []*hold
	mark     *capture.Mark[transfer] // set if it was last recorded in a capture
	recorded bool
	closed   bool
}

// checkOpen needs the device's lock.
func (e *event) checkOpen() error {
	if e.closed {
		return fmt.Errorf("%v: event is %w", e.dev.info, device.ErrClosed)
	}
	return nil
}

func (e *event) Record(s device.Stream) error {
	stream := e.dev.ownStream(s)
	if stream == nil {
		return fmt.Errorf("%v: %w: stream of another device", e.dev.info, device.ErrInvalid)
	}
	return stream.do(Call{Op: OpRecord}, func() error {
		if err := e.checkOpen(); err != nil {
			return err
		}
		mark, err := e.dev.captures.Record(stream.id)
		if err == nil {
			e.behind, e.mark, e.recorded = unfinished(stream.behind), mark, true
		}
		return err
	})
}

func (e *event) Done() (done bool, err error) {
	err = e.dev.do(Call{Op: OpQuery}, func() error {
		if err := e.checkOpen(); err != nil {
			return err
		}
		done = e.mark == nil && len(unfinished(e.behind)) == 0
		return e.dev.captures.Query(e.mark)
	})
	return done, err
}

func (e *event) Close() error {
	return e.dev.do(Call{Op: OpCloseEvent}, func() error {
		if !e.closed {
			e.closed = true
			e.dev.events--
		}
		return nil
	})
}
