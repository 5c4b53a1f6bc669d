package cuda

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/device"
)

// Signal implements [device.Signaler]. Without flags, the driver puts a memory barrier before the write.
func (s *stream) Signal(p device.Ptr, value uint64) error {
	if err := s.dev.checkCounter(p, value); err != nil {
		return err
	}
	return s.call("cuStreamWriteValue64", func() result { return s.dev.api.writeValue(s.id, p, value, 0) })
}

// Await implements [device.Signaler].
func (s *stream) Await(p device.Ptr, value uint64) error {
	if err := s.dev.checkCounter(p, value); err != nil {
		return err
	}
	return s.call("cuStreamWaitValue64", func() result { return s.dev.api.waitValue(s.id, p, value, waitAtLeast) })
}

func (d *Device) checkCounter(p device.Ptr, value uint64) error {
	if !d.counts {
		return fmt.Errorf("%v: counters: %w", d.info, errors.ErrUnsupported)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed.Load() {
		return d.closedError()
	}
	return d.maps.CheckCounter(p, value)
}
