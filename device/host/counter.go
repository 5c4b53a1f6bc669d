package host

import (
	"context"
	"sync/atomic"
	"unsafe"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/poll"
)

// withCounter calls f on the counter at p, which stays mapped meanwhile.
func (d *Device) withCounter(p device.Ptr, value uint64, f func(*atomic.Uint64)) error {
	d.mu.RLock()
	defer d.mu.RUnlock()
	if err := d.checkOpen(); err != nil {
		return err
	}
	if err := d.maps.CheckCounter(p, value); err != nil {
		return err
	}
	word, err := d.bytes(p, 8)
	if err == nil {
		f((*atomic.Uint64)(unsafe.Pointer(&word[0])))
	}
	return err
}

// count enqueues run, if the counter is there now.
func (s *Stream) count(p device.Ptr, value uint64, run func() error) error {
	if err := s.dev.withCounter(p, value, func(*atomic.Uint64) {}); err != nil {
		return err
	}
	return s.submit(step{run: run, dst: p, src: p, n: 8})
}

// Signal implements [device.Signaler].
func (s *Stream) Signal(p device.Ptr, value uint64) error {
	return s.count(p, value, func() error {
		return s.dev.withCounter(p, value, func(c *atomic.Uint64) { c.Store(value) })
	})
}

// Await implements [device.Signaler].
func (s *Stream) Await(p device.Ptr, value uint64) error {
	return s.count(p, value, func() error {
		return poll.Until(context.Background(), func() (reached bool, err error) {
			err = s.dev.withCounter(p, value, func(c *atomic.Uint64) { reached = c.Load() >= value })
			return reached, err
		})
	})
}
