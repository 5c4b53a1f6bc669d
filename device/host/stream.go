package host

import (
	"bytes"
	"context"
	"fmt"
	"sync"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/poll"
)

// Stream implements [device.Stream]. It has a goroutine only while it has work.
type Stream struct {
	dev *Device
	id  device.StreamID

	mu     sync.Mutex
	queue  []*task // the first is running
	fault  error   // the first failure; later work is skipped
	closed bool
}

type task struct {
	run  func() error
	done chan struct{}
	err  error // the stream's fault when the task ended; read after done
}

// wait waits for t. A nil task has already ended.
func (t *task) wait(ctx context.Context) error {
	if t == nil {
		return nil
	}
	if err := poll.Closed(ctx, t.done); err != nil {
		return err
	}
	return t.err
}

// ID implements [device.Stream].
func (s *Stream) ID() device.StreamID { return s.id }

// Device implements [device.Stream].
func (s *Stream) Device() device.Device { return s.dev }

// Launch enqueues a function, the host's counterpart of a kernel.
// If it returns an error, the stream fails for good.
func (s *Stream) Launch(kernel func() error) error {
	if kernel == nil {
		return fmt.Errorf("%v: %w: nil kernel", s.dev.info, device.ErrInvalid)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.usable(); err != nil {
		return err
	}
	s.queue = append(s.queue, &task{run: kernel, done: make(chan struct{})})
	if len(s.queue) == 1 {
		go s.work(s.queue[0])
	}
	return nil
}

// usable needs s.mu.
func (s *Stream) usable() error {
	if s.closed {
		return fmt.Errorf("%v: stream is %w", s.dev.info, device.ErrClosed)
	}
	if s.fault != nil {
		return s.fault
	}
	return s.dev.checkOpen()
}

func (s *Stream) work(t *task) {
	var fault error
	for t != nil {
		if fault == nil {
			if err := t.run(); err != nil {
				fault = fmt.Errorf("%w on stream %d: %w", device.ErrFault, s.id, err)
			}
		}
		s.mu.Lock()
		s.fault, t.err, t.run = fault, fault, nil
		close(t.done)
		s.queue[0], s.queue, t = nil, s.queue[1:], nil
		if len(s.queue) > 0 {
			t = s.queue[0]
		}
		s.mu.Unlock()
	}
}

// tail returns the last task enqueued, or nil if the stream is idle.
func (s *Stream) tail() (*task, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.usable(); err != nil || len(s.queue) == 0 {
		return nil, err
	}
	return s.queue[len(s.queue)-1], nil
}

// transfer enqueues f on two ranges of n bytes. They are checked now and again
// when f runs, since memory can be unmapped in between.
func (s *Stream) transfer(dst, src device.Ptr, n device.Size, f func(dst, src []byte)) error {
	apply := func(f func(dst, src []byte)) error {
		s.dev.mu.RLock()
		defer s.dev.mu.RUnlock()
		to, err := s.dev.bytes(dst, n)
		if err != nil {
			return err
		}
		from, err := s.dev.bytes(src, n)
		if err != nil {
			return err
		}
		f(to, from)
		return nil
	}
	if err := apply(func(_, _ []byte) {}); err != nil {
		return err
	}
	return s.Launch(func() error { return apply(f) })
}

// Upload implements [device.Stream].
func (s *Stream) Upload(dst device.Ptr, src []byte) error {
	staged := bytes.Clone(src)
	return s.transfer(dst, dst, device.Size(len(src)), func(to, _ []byte) { copy(to, staged) })
}

// Download implements [device.Stream].
func (s *Stream) Download(ctx context.Context, dst []byte, src device.Ptr) error {
	var staged []byte // so that a cancelled call never writes to dst afterwards
	err := s.transfer(src, src, device.Size(len(dst)), func(_, from []byte) { staged = bytes.Clone(from) })
	if err != nil {
		return err
	}
	if err := s.Synchronize(ctx); err != nil {
		return err
	}
	copy(dst, staged)
	return nil
}

// Copy implements [device.Stream].
func (s *Stream) Copy(dst, src device.Ptr, n device.Size) error {
	return s.transfer(dst, src, n, func(to, from []byte) { copy(to, from) })
}

// Fill implements [device.Stream].
func (s *Stream) Fill(dst device.Ptr, value byte, n device.Size) error {
	return s.transfer(dst, dst, n, func(to, _ []byte) {
		for done := copy(to, []byte{value}); done < len(to); done *= 2 {
			copy(to[done:], to[:done])
		}
	})
}

// Wait implements [device.Stream].
func (s *Stream) Wait(e device.Event) error {
	ev, ok := e.(*event)
	if !ok || ev.dev != s.dev {
		return fmt.Errorf("%v: %w: event of another device", s.dev.info, device.ErrInvalid)
	}
	t, err := ev.recorded()
	if err != nil {
		return err
	}
	return s.Launch(func() error { return t.wait(context.Background()) })
}

// Synchronize implements [device.Stream].
func (s *Stream) Synchronize(ctx context.Context) error {
	t, err := s.tail()
	if err != nil {
		return err
	}
	return t.wait(ctx)
}

// Close implements [device.Stream].
func (s *Stream) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = s != s.dev.standard
	return nil
}
