package cuda

import (
	"errors"

	"github.com/segalloc/segalloc/device"
)

// bothPinned reports whether both ranges of a copy come from MapHost.
func (d *Device) bothPinned(dst, src device.Ptr, n device.Size) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.maps.IsHost(dst, n) && d.maps.IsHost(src, n)
}

// copyOnHost copies between two ranges of pinned host memory. Every cuMemcpy call would wait for the stream
// before such a copy, so it runs as a host function. It is not for captures: its callback is good for one run.
func (s *stream) copyOnHost(dst, src device.Ptr, n device.Size) error {
	to, dstErr := s.dev.HostBytes(dst, n)
	from, srcErr := s.dev.HostBytes(src, n)
	if err := errors.Join(dstErr, srcErr); err != nil {
		return err
	}
	callback, key := newCallback(func() { copy(to, from) })
	err := s.call("cuLaunchHostFunc", func() result { return s.dev.api.launchHost(s.id, callback, key) })
	if err != nil {
		cancelCallback(key)
	}
	return err
}
