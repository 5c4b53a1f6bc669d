package cuda

import (
	"fmt"
	"sync"

	"github.com/segalloc/segalloc/device"
)

// lifetime keeps a destroyed handle from reaching the driver, which would crash on it.
type lifetime struct {
	mu    sync.RWMutex
	ended bool
}

func (l *lifetime) use(what string, f func() error) error {
	l.mu.RLock()
	defer l.mu.RUnlock()
	if l.ended {
		return fmt.Errorf("cuda: %s is %w", what, device.ErrClosed)
	}
	return f()
}

func (l *lifetime) end(destroy func() error) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ended {
		return nil
	}
	err := destroy()
	l.ended = err == nil
	return err
}

type event struct {
	dev  *Device
	id   eventID
	life lifetime
}

// NewEvent implements [device.Device].
func (d *Device) NewEvent() (device.Event, error) {
	e := &event{dev: d}
	if err := d.call("cuEventCreate", func() result { return d.api.eventCreate(&e.id, eventDisableTiming) }); err != nil {
		return nil, err
	}
	return e, nil
}

func (e *event) Record(s device.Stream) error {
	st, ok := s.(*stream)
	if !ok || st.dev != e.dev {
		return fmt.Errorf("%v: %w: stream of another device", e.dev.info, device.ErrInvalid)
	}
	return e.life.use("event", func() error {
		return st.call("cuEventRecord", func() result { return e.dev.api.eventRecord(e.id, st.id) })
	})
}

func (e *event) Done() (done bool, err error) {
	err = e.life.use("event", func() error {
		return e.dev.call("cuEventQuery", func() result {
			r := e.dev.api.eventQuery(e.id)
			if done = r == success; r == errNotReady {
				return success
			}
			return r
		})
	})
	return done, err
}

func (e *event) Close() error {
	return e.life.end(func() error {
		return e.dev.call("cuEventDestroy", func() result { return e.dev.api.eventDestroy(e.id) })
	})
}
