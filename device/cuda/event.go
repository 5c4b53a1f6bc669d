package cuda

import (
	"cmp"
	"fmt"
	"sync"
	"time"

	"github.com/segalloc/segalloc/device"
)

// lifetime keeps a destroyed handle from reaching the driver, which would crash on it.
type lifetime struct {
	mu    sync.RWMutex
	ended bool
}

func closedError(what string) error { return fmt.Errorf("cuda: %s is %w", what, device.ErrClosed) }

func (l *lifetime) use(what string, f func() error) error {
	l.mu.RLock()
	defer l.mu.RUnlock()
	if l.ended {
		return closedError(what)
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
func (d *Device) NewEvent() (device.Event, error) { return d.newEvent(eventDisableTiming) }

// NewTimedEvent implements [device.Timer].
func (d *Device) NewTimedEvent() (device.Event, error) { return d.newEvent(0) }

func (d *Device) newEvent(flags uint32) (device.Event, error) {
	e := &event{dev: d}
	if err := d.call("cuEventCreate", func() result { return d.api.eventCreate(&e.id, flags) }); err != nil {
		return nil, err
	}
	return e, nil
}

// Elapsed implements [device.Timer].
func (d *Device) Elapsed(start, end device.Event) (time.Duration, error) {
	from, fromErr := d.ownEvent(start)
	to, toErr := d.ownEvent(end)
	if err := cmp.Or(fromErr, toErr); err != nil {
		return 0, err
	}
	var milliseconds float32
	measure := func() error {
		return d.call("cuEventElapsedTime", func() result {
			if r := d.api.eventElapsed(&milliseconds, from.id, to.id); r != errNotReady && r != errInvalidHandle {
				return r
			}
			return errInvalid
		})
	}
	err := from.life.use("event", func() error {
		if from == to {
			return measure()
		}
		return to.life.use("event", measure)
	})
	return time.Duration(float64(milliseconds) * float64(time.Millisecond)), err
}

func (d *Device) ownEvent(e device.Event) (*event, error) {
	if own, ok := e.(*event); ok && own.dev == d {
		return own, nil
	}
	return nil, fmt.Errorf("%v: %w: event of another device", d.info, device.ErrInvalid)
}

func (e *event) Record(s device.Stream) error {
	return e.dev.Do(func() error { return current{e.dev}.Record(e, s) })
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
