package host

import (
	"fmt"
	"sync"
	"time"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/internal/capture"
	"github.com/segalloc/segalloc/internal/poll"
)

// position is where an event was last recorded.
type position struct {
	recorded bool
	after    *task               // the stream's last task, if it had any
	mark     *capture.Mark[step] // set inside a capture
	time     *time.Time          // of a timed event; read once after has ended
}

type event struct {
	dev   *Device
	timed bool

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
		at.mark, err = e.dev.captures.Record(stream.id)
		if e.timed && at.mark == nil && err == nil {
			now := new(time.Time)
			at.time = now
			stream.enqueue(func() error { *now = time.Now(); return nil })
		}
		at.after = stream.tail()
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

// NewTimedEvent implements [device.Timer].
func (d *Device) NewTimedEvent() (device.Event, error) {
	if err := d.checkOpen(); err != nil {
		return nil, err
	}
	return &event{dev: d, timed: true}, nil
}

// Elapsed implements [device.Timer].
func (d *Device) Elapsed(start, end device.Event) (time.Duration, error) {
	var times [2]time.Time
	for i, e := range []device.Event{start, end} {
		own, ok := e.(*event)
		if !ok || own.dev != d {
			return 0, fmt.Errorf("%v: %w: event of another device", d.info, device.ErrInvalid)
		}
		at, err := own.position()
		switch {
		case err != nil:
			return 0, err
		case at.time == nil || !poll.IsClosed(at.after.done):
			return 0, fmt.Errorf("%v: %w: the event is not timed, not recorded or not done", d.info, device.ErrInvalid)
		case at.after.err != nil:
			return 0, at.after.err
		}
		times[i] = *at.time
	}
	return times[1].Sub(times[0]), nil
}
