package ipc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"syscall"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/share"
)

// Mapping is the segments of a [Handle], side by side on a device of the receiver's. It holds no descriptor, and keeps
// the memory even if the owner releases it or dies. No allocator counts it. It is safe for concurrent use.
type Mapping struct {
	ptr  device.Ptr
	size device.Size

	mu   sync.Mutex
	span share.Span
}

// Open maps the memory of h on dev, at new addresses for each call. When it fails, it holds nothing.
//
// Give ctx a deadline: nothing else ends the wait for an exporter whose process is stopped,
// or has died and left its socket open in a child that it forked.
func Open(ctx context.Context, dev device.Device, h Handle) (*Mapping, error) {
	m, err := open(ctx, dev, h)
	if err != nil {
		return nil, fmt.Errorf("ipc: opening a handle: %w", err)
	}
	return m, nil
}

func open(ctx context.Context, dev device.Device, h Handle) (*Mapping, error) {
	if _, err := sharerOf(dev); err != nil {
		return nil, err
	}
	fields, err := h.decode()
	if err != nil {
		return nil, err
	}
	conn, err := share.Dial(ctx, fields.Socket.name())
	if err != nil {
		return nil, explain(err)
	}
	defer func() { _ = conn.Close() }() // It has nothing to flush.

	span := share.NewSpan(dev, fields.Size)
	err = share.Converse(ctx, conn, func() error {
		for span.Missing() > 0 {
			if err := importBatch(conn, h, dev.Info().Backend, &span); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return nil, errors.Join(err, span.Unmap())
	}
	return &Mapping{ptr: span.Start(), size: fields.Size, span: span}, nil
}

// importBatch asks for the next segments of h, and adds them to span.
func importBatch(conn *net.UnixConn, h Handle, backend string, span *share.Span) error {
	if _, err := conn.Write([]byte(h)); err != nil {
		return explain(err)
	}
	batch, err := receiveBatch(conn, backend)
	if err != nil {
		return explain(err)
	}
	err = span.Import(batch)
	return errors.Join(err, share.Close(batch))
}

// explain adds the possible causes to an error of the socket's that means that nobody is at its other end.
func explain(err error) error {
	switch {
	case errors.Is(err, syscall.ECONNREFUSED):
		return fmt.Errorf("%w: it is closed, its process has ended, or it is on another machine or in another network namespace: %w", ErrNoExporter, err)
	case errors.Is(err, io.EOF), errors.Is(err, syscall.ECONNRESET), errors.Is(err, syscall.EPIPE):
		return fmt.Errorf("%w any more: it has been closed, its process has ended, or this one took longer than its timeout: %w", ErrNoExporter, err)
	}
	return err
}

// Ptr returns the address of the first segment. The block is at the offset that [Exporter.Export] returned.
func (m *Mapping) Ptr() device.Ptr { return m.ptr }

// Size returns that of all the segments together.
func (m *Mapping) Size() device.Size { return m.size }

// Close unmaps the memory. It does not wait for work that uses it: the caller makes sure that such work has ended.
// After a failure it may be called again. Otherwise a second Close does nothing.
func (m *Mapping) Close() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.span.Unmap(); err != nil {
		return fmt.Errorf("ipc: closing the mapping at %v: %w", m.ptr, err)
	}
	return nil
}
