package alloc

import (
	"fmt"

	"github.com/segalloc/segalloc/device"
)

// HostPool returns the pool of pinned host memory, which the device copies to and
// from at full speed, without blocking the caller. It counts towards neither the
// allocator's limit nor its statistics, and no communicator registers it.
//
// Its blocks are like any other: [Stream.Copy] takes them on either side, and
// [Allocator.Bytes] gives the CPU's view. The CPU is on no stream, so a freed block
// is reused only when every stream that was recorded for it has finished with it.
// Copy records its stream, and so does Alloc if it is given one.
func (a *Allocator) HostPool() *Pool {
	if a.unmade() {
		return nil
	}
	return a.host.DefaultPool()
}

// Bytes returns the memory of a live block of [Allocator.HostPool]. The slice is
// valid until the block is freed. Do not touch it while a copy is under way.
func (a *Allocator) Bytes(b Block) ([]byte, error) {
	if a.unmade() {
		return nil, errNoAllocator
	}
	err := a.withBlock(b, func(n *node) error {
		if n.heap.alloc != a.host {
			return fmt.Errorf("alloc: %w: %v is device memory; copy it", ErrInvalid, b)
		}
		return nil
	})
	if err != nil || b.node == nil {
		return nil, err
	}
	return a.dev.(device.Pinner).HostBytes(b.ptr, b.size)
}

func (a *Allocator) allocHost(size device.Size, s *Stream, l *label) (Block, error) {
	if _, err := a.Resolve(s); err != nil {
		return Block{}, err
	}
	b, err := a.host.standard.heap.allocate(size, l)
	if err == nil && s != nil {
		if err = a.RecordStream(b, s); err != nil {
			_ = a.Free(b) // the stream or the allocator has just closed
			return Block{}, err
		}
	}
	return b, err
}

// root returns the allocator that the program knows.
func (a *Allocator) root() *Allocator {
	if a.parent != nil {
		return a.parent
	}
	return a
}
