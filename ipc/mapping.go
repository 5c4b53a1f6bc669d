package ipc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/poll"
	"github.com/segalloc/segalloc/internal/share"
)

// hangUpWait bounds how long Close waits for the owner to release the block. An owner that is stopped releases it when it goes on.
const hangUpWait = time.Second

// Mapping is the segments under an exported block, side by side on a device of the receiver's. It keeps the owner
// from reusing the block, and keeps the memory even if the owner dies. No allocator counts it. It is safe for concurrent use.
type Mapping struct {
	ptr      device.Ptr
	size     device.Size
	conn     *net.UnixConn // The owner holds the block for as long as it is open.
	released chan struct{} // It is closed once conn has been closed.

	mu   sync.Mutex
	span share.Span
}

// Open maps the block of h on dev, at new addresses for each call. When it fails, it holds nothing.
// A ctx without a deadline gets [alloc.DefaultTimeout], since the owner's process may be stopped.
//
// The error matches [ErrStale] or [ErrNoExporter], [alloc.ErrPaused] while the block's pool is paused,
// and [alloc.ErrInvalid] if the string is no handle, or is that of another back end.
func Open(ctx context.Context, dev device.Device, h Handle) (*Mapping, error) {
	ctx, cancel := poll.Bounded(ctx, alloc.DefaultTimeout)
	defer cancel()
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
	span := share.NewSpan(dev, fields.Size)
	err = share.Converse(ctx, conn, func() error {
		for span.Missing() > 0 {
			if err := importBatch(conn, h, dev.Info().Backend, &span); err != nil {
				return err
			}
		}
		return nil
	})
	// If ctx has ended, the connection may have been cut short, and the owner would not hold the block.
	if err := cmp.Or(err, context.Cause(ctx)); err != nil {
		defer hangUp(conn)
		return nil, errors.Join(err, span.Unmap())
	}
	m := &Mapping{ptr: span.Start(), size: fields.Size, conn: conn, released: make(chan struct{}), span: span}
	go m.watchOwner()
	return m, nil
}

// watchOwner closes the connection when the owner has. Until then it keeps the connection reachable,
// since the garbage collector would close it under a program that has kept only the mapping's address.
func (m *Mapping) watchOwner() {
	_ = awaitHangUp(m.conn) // Every outcome means that the connection has ended.
	_ = m.conn.Close()      // It has nothing to flush.
	close(m.released)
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

// Size returns the size of all the segments together.
func (m *Mapping) Size() device.Size { return m.size }

// Close unmaps the memory, and lets the owner reuse it. It does not wait for work that uses it: the caller makes sure that such work has ended.
// It is needed even if the device has been closed first. After a failure it may be called again. Otherwise a second Close does nothing.
func (m *Mapping) Close() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.span.Unmap(); err != nil && !errors.Is(err, device.ErrClosed) { // A device unmaps all its memory as it closes.
		return fmt.Errorf("ipc: closing the mapping at %v: %w", m.ptr, err)
	}
	// These two calls fail only if the connection has ended already.
	_ = m.conn.CloseWrite()
	_ = m.conn.SetReadDeadline(time.Now().Add(hangUpWait))
	<-m.released
	return nil
}
