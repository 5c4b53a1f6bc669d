package host

import (
	"fmt"
	"sync"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/internal/capture"
	"github.com/segalloc/segalloc/internal/poll"
)

// position is where an event was last recorded.
type position struct {
	recorded bool
	after    *task               // the stream's last task, if it had any
	mark     *capture.Mark[step] // set inside a capture
}

type event struct {
	dev *Device

	mu     sync.Mutex
	at     position
	closed bool
}

func (e *event) position() (position, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return position{}, fmt.Errorf("%v: event is %w", e.dev.info, device.ErrClosed)
	}
	return e.at, e.dev.checkOpen()
}

func (e *event) Record(s device.Stream) error {
	stream, ok := s.(*Stream)
	if !ok || stream == nil || stream.dev != e.dev {
		return fmt.Errorf("%v: %w: stream of another device", e.dev.info, device.ErrInvalid)
	}
	if _, err := e.position(); err != nil {
		return err
	}
	at := position{recorded: true}
	err := stream.do(func() (err error) {
		at.after = stream.tail()
		at.mark, err = e.dev.captures.Record(stream.id)
		return err
	})
	if err != nil {
		return err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.at = at
	return nil
}

func (e *event) Done() (bool, error) {
	at, err := e.position()
	if err == nil {
		err = e.dev.captures.Query(at.mark)
	}
	t := at.after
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
