package alloc

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
)

// SegmentSource supplies a pool's segments in place of the device, for memory that another library must make.
// Its methods may be called on any goroutine, several at once, and must neither panic nor call the allocator.
type SegmentSource interface {
	// Map returns memory of the allocator's device, at a multiple of 512 bytes. If there is none, the error matches [ErrOutOfMemory].
	Map(device.Size) (device.Ptr, error)
	// Unmap gives back what Map returned. No work uses it any more.
	Unmap(device.Ptr) error
}

// PoolSource has the pool take its segments from a source. They count towards the limits, and are registered like any others.
// Such a pool has no pages and cannot be paused, debug mode does not check its memory, and the allocator's own copies may refuse it.
// A segment that it releases goes back to the source with its addresses, even if a communicator remembers those from a capture.
func PoolSource(s SegmentSource) PoolOption { return func(c *poolOptions) { c.source = s } }

// hasSource reports whether the pool was made with [PoolSource].
func (p *Pool) hasSource() bool { return p.options.source != nil }

// mapMemory gets the memory of a whole segment. It refuses an address at which the segment's blocks would not be aligned.
func (p *Pool) mapMemory(size device.Size) (device.Ptr, error) {
	addr, err := p.source.Map(size)
	switch {
	case err != nil || !p.hasSource():
		return addr, err
	case addr == 0:
		return 0, fmt.Errorf("%w: the source of pool %q has returned no address and no error", ErrInvalid, p.name)
	case sizes.Padding(addr, sizes.Alignment) != 0:
		err = fmt.Errorf("%w: the source of pool %q has returned %v, which is not a multiple of %d", ErrInvalid, p.name, addr, sizes.Alignment)
		return 0, errors.Join(err, p.source.Unmap(addr))
	}
	return addr, nil
}

// pager returns what can take the memory from under the pool's segments, if anything can.
func (p *Pool) pager() (device.Pager, bool) {
	pager, ok := p.alloc.dev.(device.Pager)
	return pager, ok && !p.hasSource()
}
