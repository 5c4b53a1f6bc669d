// Package segcu lets [gorgonia.org/cu] work on an allocator's blocks and streams.
//
// Both use the GPU's primary context. A context is current on an OS thread, and
// a goroutine changes threads, so make every call to cu inside [Bridge.Do].
//
// A program that imports this package needs cgo and CUDA 12's headers to build.
// Without an NVIDIA driver it does not start: cu exits as it is initialised.
package segcu

import (
	"fmt"

	"gorgonia.org/cu"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/contrib/cu/internal/handle"
	"github.com/segalloc/segalloc/device"
)

// gpu is what the back ends in device/cuda and in cudevice have in common.
type gpu interface {
	Do(func() error) error
	WrapStream(device.StreamID) (device.Stream, error)
}

// Bridge joins one allocator to cu. It is safe for concurrent use, and needs no closing.
type Bridge struct {
	alloc *alloc.Allocator
	gpu   gpu
}

// New returns a bridge for an allocator on a GPU.
func New(a *alloc.Allocator) (*Bridge, error) {
	if a == nil {
		return nil, fmt.Errorf("segcu: %w: nil allocator", alloc.ErrInvalid)
	}
	// Resolve fails if the allocator is closed.
	if _, err := a.Resolve(nil); err != nil {
		return nil, err
	}
	g, ok := a.Device().(gpu)
	if !ok {
		return nil, fmt.Errorf("segcu: %w: %v is not a GPU", alloc.ErrInvalid, a.Device().Info())
	}
	return &Bridge{alloc: a, gpu: g}, nil
}

// Do calls f on one thread with the allocator's context current, and then restores
// the thread's own. Inside f, use cu's plain functions, and not a [cu.Ctx].
func (b *Bridge) Do(f func() error) error {
	if f == nil {
		return fmt.Errorf("segcu: %w: nil function", alloc.ErrInvalid)
	}
	return b.gpu.Do(f)
}

// Ptr returns the address of a live block, for work on s, where nil is the default
// stream. The block may be freed as soon as that work is enqueued: it is not reused
// before the work ends. Never give the address to [cu.MemFree].
func (b *Bridge) Ptr(block alloc.Block, s *alloc.Stream) (cu.DevicePtr, error) {
	if err := b.alloc.RecordStream(block, s); err != nil {
		return 0, err
	}
	return cu.DevicePtr(block.Ptr()), nil
}

// Stream returns s as cu's, where nil is the default stream. It is good until s is closed. Do not destroy it.
func (b *Bridge) Stream(s *alloc.Stream) (cu.Stream, error) {
	s, err := b.alloc.Resolve(s)
	if err != nil {
		return cu.NoStream, err
	}
	return handle.Stream(s.ID()), nil
}

// WrapStream returns the allocator's stream for one that cu made in the primary
// context; for the same stream, the same one. Close it before you destroy the original.
func (b *Bridge) WrapStream(s cu.Stream) (*alloc.Stream, error) {
	raw, err := b.gpu.WrapStream(handle.ID(s))
	if err != nil {
		return nil, err
	}
	return b.alloc.WrapStream(raw)
}
