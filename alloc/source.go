package alloc

import "github.com/segalloc/segalloc/device"

// SegmentSource supplies a pool's segments in place of the device, for memory that another library must make.
// Its methods may be called on any goroutine, several at once, and must not call the allocator.
type SegmentSource interface {
	// Map returns memory of the allocator's device, aligned to the device's granularity. If there is none, the error matches [ErrOutOfMemory].
	Map(device.Size) (device.Ptr, error)
	// Unmap gives back what Map returned. No work uses it any more.
	Unmap(device.Ptr) error
}

// PoolSource has the pool take its segments from a source. They count towards the limits, and are registered like any others.
// Such a pool has no pages and cannot be paused, debug mode does not check its memory, and the allocator's own copies may refuse it.
func PoolSource(s SegmentSource) PoolOption { return func(c *poolOptions) { c.source = s } }

// HasSource reports whether the pool was made with [PoolSource].
func (p *Pool) HasSource() bool { return p.options.source != nil }

// pager returns what can take the memory from under the pool's segments, if anything can.
func (p *Pool) pager() (device.Pager, bool) {
	pager, ok := p.alloc.dev.(device.Pager)
	return pager, ok && !p.HasSource()
}
