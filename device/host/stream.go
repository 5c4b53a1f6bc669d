package host

import (
	"bytes"
	"context"
	"fmt"
	"sync"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/poll"
)

// Stream implements [device.Stream], [device.Capturer] and [device.Signaler].
// It has a goroutine only while it has work.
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
// If it returns an error, the stream fails for good. Inside a capture it is
// recorded, and runs at each launch of the graph.
func (s *Stream) Launch(kernel func() error) error {
	if kernel == nil {
		return fmt.Errorf("%v: %w: nil kernel", s.dev.info, device.ErrInvalid)
	}
	return s.submit(step{run: kernel})
}

// submit records w if the stream is in a capture, and enqueues it if not.
func (s *Stream) submit(w step) error {
	return s.do(func() error {
		captured, err := s.dev.captures.Add(s.id, w)
		if !captured {
			s.enqueue(w.run)
		}
		return err
	})
}

// do calls body under s.mu, if the stream is usable.
func (s *Stream) do(body func() error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.usable(); err != nil {
		return err
	}
	return body()
}

// enqueue needs s.mu.
func (s *Stream) enqueue(run func() error) {
	s.queue = append(s.queue, &task{run: run, done: make(chan struct{})})
	if len(s.queue) == 1 {
		go s.work(s.queue[0])
	}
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

// tail returns the last task enqueued, or nil if the stream is idle. It needs s.mu.
func (s *Stream) tail() *task {
	if len(s.queue) == 0 {
		return nil
	}
	return s.queue[len(s.queue)-1]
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
	return s.submit(step{run: func() error { return apply(f) }, dst: dst, src: src, n: n})
}

// Upload implements [device.Stream].
func (s *Stream) Upload(dst device.Ptr, src []byte) error {
	if err := s.dev.captures.CheckUpload(s.id); err != nil {
		return err
	}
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
	at, err := ev.position()
	if err != nil {
		return err
	}
	return s.do(func() error {
		if !at.recorded {
			return nil
		}
		if err := s.dev.captures.Wait(s.id, at.mark); err != nil || at.mark != nil {
			return err
		}
		s.enqueue(func() error { return at.after.wait(context.Background()) })
		return nil
	})
}

// Synchronize implements [device.Stream].
func (s *Stream) Synchronize(ctx context.Context) error {
	var t *task
	err := s.do(func() error {
		t = s.tail()
		return s.dev.captures.Forbid(s.id, "was waited for")
	})
	if err != nil {
		return err
	}
	return t.wait(ctx)
}

// Close implements [device.Stream].
func (s *Stream) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = s != s.dev.defaultStream
	s.dev.captures.Abandon(s.id)
	return nil
}
