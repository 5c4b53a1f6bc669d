package ipc

import (
	"errors"
	"fmt"
	"sync"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/share"
)

// Exporter makes handles for one allocator's blocks, and serves the processes that open them. It is safe for concurrent use.
type Exporter struct {
	alloc *alloc.Allocator

	mu     sync.Mutex
	server *server // It is nil before the first Export.
	closed bool
}

// NewExporter returns an exporter for a's blocks. It opens no socket until the first Export. Close it before a.
func NewExporter(a *alloc.Allocator) *Exporter { return &Exporter{alloc: a} }

// Export returns a handle for a live block of device memory, and the block's offset from the start of its first segment.
// The handle can be opened until the block is freed or resized, or the exporter is closed. Pinned host memory cannot be exported.
func (e *Exporter) Export(b alloc.Block) (h Handle, offset device.Size, err error) {
	h, offset, err = e.export(b)
	if err != nil {
		return "", 0, fmt.Errorf("ipc: exporting %v: %w", b, err)
	}
	return h, offset, nil
}

func (e *Exporter) export(b alloc.Block) (Handle, device.Size, error) {
	segments, err := e.alloc.SegmentsOf(b)
	if err != nil {
		return "", 0, err
	}
	if b.Size() == 0 {
		return "", 0, fmt.Errorf("%w: the block is empty", alloc.ErrInvalid)
	}
	first, last := segments[0], segments[len(segments)-1]
	if first.Pool == alloc.HostPoolName {
		return "", 0, fmt.Errorf("%w: the block is pinned host memory", alloc.ErrInvalid)
	}
	s, err := e.serving(first)
	if err != nil {
		return "", 0, err
	}
	fields := handleFields{
		Socket:   s.socket,
		Password: s.password,
		Block:    s.exports.add(b),
		Size:     device.Size(last.Addr-first.Addr) + last.Size,
	}
	return fields.encode(), device.Size(b.Ptr() - first.Addr), nil
}

// serving returns the server, and starts it if need be. Before that it tries to export the
// sample, so that the owner learns of a device that cannot share, and not only each receiver.
func (e *Exporter) serving(sample alloc.Segment) (*server, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return nil, fmt.Errorf("the exporter is %w", alloc.ErrClosed)
	}
	if e.server != nil {
		return e.server, nil
	}
	dev, err := sharerOf(e.alloc.Device())
	if err != nil {
		return nil, err
	}
	trial, err := dev.Export(sample.Addr, device.ByDescriptor)
	if err != nil {
		return nil, err
	}
	if err := trial.File.Close(); err != nil {
		return nil, err
	}
	e.server, err = startServer(e.alloc, dev)
	return e.server, err
}

// Close closes the socket, and makes the calls of [Open] that are under way fail. Mappings that are open stay usable,
// and the memory of their blocks is never given to another block. But Resize and Pause no longer refuse for them. A second Close does nothing.
func (e *Exporter) Close() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	s := e.server
	e.server = nil
	e.closed = true
	if s == nil {
		return nil
	}
	if err := s.close(); err != nil {
		return fmt.Errorf("ipc: closing the exporter: %w", err)
	}
	return nil
}

// sharerOf returns dev as a Sharer, if both it and the system can pass memory between processes.
func sharerOf(dev device.Device) (device.Sharer, error) {
	if err := share.CheckSystem(); err != nil {
		return nil, err
	}
	if dev == nil {
		return nil, fmt.Errorf("%w: no device", alloc.ErrInvalid)
	}
	sharer, ok := dev.(device.Sharer)
	if !ok {
		return nil, fmt.Errorf("%w: %v cannot share memory", errors.ErrUnsupported, dev.Info())
	}
	return sharer, nil
}
