// Package segalloc opens a device, its caching allocator and its hooks in one call.
//
// The allocator (package alloc) caches device memory in segments. The hooks
// (package hooks) keep every segment registered with every communicator on the
// device, so that NCCL (package comm/nccl) moves blocks without copying them.
package segalloc

import (
	"context"
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/cuda"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/autodump"
)

// Backend is a kind of device.
type Backend string

// The back ends.
const (
	CUDA Backend = "cuda" // an NVIDIA GPU
	Host Backend = "host" // CPU memory
	Sim  Backend = "sim"  // addresses only
	// Auto is CUDA on a machine with a GPU and its driver, and Host on any other.
	Auto Backend = "auto"
)

// Memory is an open device's allocator, with its hooks.
type Memory struct {
	*alloc.Allocator
	// Hooks is what communicators attach to.
	Hooks *hooks.Hooks
	// Fallback is why [Auto] chose host memory. It is nil otherwise.
	Fallback error

	stopDumps func() // It is nil unless Open has made the Memory.
}

// DumpOnVariable is the environment variable that has [Open] turn automatic snapshots on. It
// lists oom, SIGUSR1 or SIGUSR2, joined by commas. Package snapshot/dump describes them.
const DumpOnVariable = "SEGALLOC_DUMP_ON"

// Open opens the device with the given index. Only [Auto] falls back from a GPU to host memory. For settings of the device itself,
// open it with its own package, and call [alloc.New] and [hooks.New].
func Open(backend Backend, ordinal int, options ...alloc.Option) (*Memory, error) {
	m := new(Memory)
	var dev device.Device
	var err error
	switch backend {
	case CUDA, Auto:
		dev, err = cuda.Open(cuda.Config{Ordinal: ordinal})
		if backend == Auto && errors.Is(err, cuda.ErrUnavailable) {
			m.Fallback = err
			dev, err = host.Open(host.Config{Ordinal: ordinal})
		}
	case Host:
		dev, err = host.Open(host.Config{Ordinal: ordinal})
	case Sim:
		dev, err = sim.Open(sim.Config{Ordinal: ordinal})
	default:
		err = fmt.Errorf("%w: no back end %q: choose auto, cuda, host or sim", alloc.ErrInvalid, backend)
	}
	if err != nil {
		return nil, err
	}
	if m.Allocator, err = alloc.New(dev, options...); err != nil {
		return nil, errors.Join(err, dev.Close())
	}
	m.Hooks = hooks.New(m.Allocator)
	if m.stopDumps, err = autodump.FromEnv(m, DumpOnVariable); err != nil {
		return nil, errors.Join(err, m.Close())
	}
	return m, nil
}

// Close closes the communicators that are still attached, then the allocator,
// then the device. If memory is still in use when the allocator's timeout ends,
// the device stays open, and Close can be called again.
func (m *Memory) Close() error {
	hooksErr := m.Hooks.Close(context.Background())
	err := m.Allocator.Close()
	// Debug mode reports once all is released. On a device that has crashed, another try would fare no better.
	final := errors.Is(err, alloc.ErrLeak) || errors.Is(err, alloc.ErrCorrupt) || errors.Is(err, device.ErrFault)
	if err != nil && (!final || errors.Is(err, alloc.ErrBusy)) {
		return errors.Join(hooksErr, err)
	}
	if m.stopDumps != nil {
		m.stopDumps()
	}
	return errors.Join(hooksErr, err, m.Device().Close())
}
