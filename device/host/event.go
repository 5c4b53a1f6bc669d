package host

import (
	"fmt"
	"sync"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/poll"
)

// event remembers the task that was last in a stream when it was recorded.
type event struct {
	dev *Device

	mu     sync.Mutex
	after  *task
	closed bool
}

func (e *event) recorded() (*task, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return nil, fmt.Errorf("%v: event is %w", e.dev.info, device.ErrClosed)
	}
	return e.after, e.dev.checkOpen()
}

func (e *event) Record(s device.Stream) error {
	stream, ok := s.(*Stream)
	if !ok || stream == nil || stream.dev != e.dev {
		return fmt.Errorf("%v: %w: stream of another device", e.dev.info, device.ErrInvalid)
	}
	if _, err := e.recorded(); err != nil {
		return err
	}
	t, err := stream.tail()
	if err != nil {
		return err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.after = t
	return nil
}

func (e *event) Done() (bool, error) {
	t, err := e.recorded()
	if err != nil || t == nil {
		return err == nil, err
	}
	if !poll.IsClosed(t.done) {
		return false, nil
	}
	return t.err == nil, t.err
}

func (e *event) Close() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.closed = true
	return nil
}
