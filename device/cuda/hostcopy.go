package cuda

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/ebitengine/purego"

	"github.com/segalloc/segalloc/device"
)

// hostCopy is a copy between two ranges of pinned host memory. Every cuMemcpy call
// would wait for the stream before such a copy, so it runs as a host function.
type hostCopy struct{ dst, src []byte }

// A C callback is never freed and carries one word, so all devices share one,
// and the word is a ticket for a copy that has not run yet.
var (
	hostCopyCallback = sync.OnceValue(func() uintptr { return purego.NewCallback(runHostCopy) })
	hostCopies       sync.Map // from ticket to hostCopy
	lastTicket       atomic.Uintptr
)

// runHostCopy runs on a thread of the driver's, and must not call the driver.
func runHostCopy(ticket uintptr) {
	if c, ok := hostCopies.LoadAndDelete(ticket); ok {
		copy(c.(hostCopy).dst, c.(hostCopy).src)
	}
}

// bothPinned reports whether both ranges of a copy come from MapHost.
func (d *Device) bothPinned(dst, src device.Ptr, n device.Size) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.maps.IsHost(dst, n) && d.maps.IsHost(src, n)
}

// copyOnHost is not for captures: its ticket is good for one run.
func (s *stream) copyOnHost(dst, src device.Ptr, n device.Size) error {
	to, dstErr := s.dev.HostBytes(dst, n)
	from, srcErr := s.dev.HostBytes(src, n)
	if err := errors.Join(dstErr, srcErr); err != nil {
		return err
	}
	ticket := lastTicket.Add(1)
	hostCopies.Store(ticket, hostCopy{to, from})
	err := s.call("cuLaunchHostFunc", func() result { return s.dev.api.launchHost(s.id, hostCopyCallback(), ticket) })
	if err != nil {
		hostCopies.Delete(ticket)
	}
	return err
}
