// Package hostmem presents a device's pinned host memory as a device of its own,
// so that an allocator can cache it. Its one stream is the CPU, whose work is
// over when the call returns.
package hostmem

import (
	"context"
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/device"
)

// capacity is larger than any host, because only a failed allocation tells how much memory can be pinned.
const capacity = 1 << 60

type memory struct {
	info   device.Info
	pinner device.Pinner // It is nil if the device has no pinned memory.
}

// Of returns dev's pinned host memory. If it has none, Map fails with [errors.ErrUnsupported].
func Of(dev device.Device) device.Device {
	info := dev.Info()
	info.Name, info.Capacity, info.Multicast = "pinned host memory", capacity, false
	pinner, _ := dev.(device.Pinner)
	return &memory{info, pinner}
}

func (m *memory) Info() device.Info                 { return m.info }
func (m *memory) Available() (device.Size, error)   { return 0, nil }
func (m *memory) Unmap(p device.Ptr) error          { return m.pinner.UnmapHost(p) }
func (m *memory) DefaultStream() device.Stream      { return cpu{m} }
func (m *memory) NewStream() (device.Stream, error) { return cpu{m}, nil }
func (m *memory) NewEvent() (device.Event, error)   { return past{}, nil }
func (m *memory) Close() error                      { return nil }

func (m *memory) Map(size device.Size) (device.Ptr, error) {
	if m.pinner == nil {
		return 0, fmt.Errorf("pinned host memory on %v: %w", m.info, errors.ErrUnsupported)
	}
	return m.pinner.MapHost(size)
}

type cpu struct{ *memory }

func (c cpu) ID() device.StreamID               { return 0 }
func (c cpu) Device() device.Device             { return c.memory }
func (c cpu) Wait(device.Event) error           { return nil }
func (c cpu) Synchronize(context.Context) error { return nil }

func (c cpu) Upload(dst device.Ptr, src []byte) error {
	bytes, err := c.pinner.HostBytes(dst, device.Size(len(src)))
	copy(bytes, src)
	return err
}

func (c cpu) Download(_ context.Context, dst []byte, src device.Ptr) error {
	bytes, err := c.pinner.HostBytes(src, device.Size(len(dst)))
	copy(dst, bytes)
	return err
}

func (c cpu) Copy(dst, src device.Ptr, n device.Size) error {
	bytes, err := c.pinner.HostBytes(src, n)
	if err != nil {
		return err
	}
	return c.Upload(dst, bytes)
}

func (c cpu) Fill(dst device.Ptr, value byte, n device.Size) error {
	bytes, err := c.pinner.HostBytes(dst, n)
	for i := range bytes {
		bytes[i] = value
	}
	return err
}

// past is an event on the CPU's stream, and so is always done.
type past struct{}

func (past) Record(device.Stream) error { return nil }
func (past) Done() (bool, error)        { return true, nil }
func (past) Close() error               { return nil }
