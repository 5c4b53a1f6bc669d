package ipc

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/share"
)

const (
	// maxReceivers bounds how many are sent their segments at once, and so the descriptors that serving takes. The others wait in the socket's queue.
	maxReceivers = 32
	// acceptPause keeps the server from spinning while the process has no descriptor to spare.
	acceptPause = 50 * time.Millisecond
)

// server answers the receivers that connect to an exporter's socket.
type server struct {
	alloc    *alloc.Allocator
	dev      device.Sharer
	exports  *exportTable
	socket   socketID
	password [16]byte

	listener *net.UnixListener
	stop     context.CancelFunc
	running  sync.WaitGroup
}

func startServer(a *alloc.Allocator, dev device.Sharer) (*server, error) {
	s := &server{alloc: a, dev: dev, exports: newExportTable(a)}
	_, _ = rand.Read(s.socket[:]) // It cannot fail.
	_, _ = rand.Read(s.password[:])
	var err error
	if s.listener, err = share.Listen(s.socket.name()); err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	s.stop = stop
	s.running.Go(func() { s.accept(ctx) })
	return s, nil
}

// close ends every connection, and waits for the driver calls that are under way.
func (s *server) close() error {
	s.stop()
	err := s.listener.Close()
	s.running.Wait()
	return err
}

// accept goes on after errors until ctx ends, because to give up would break every handle that has been made.
func (s *server) accept(ctx context.Context) {
	slots := make(chan struct{}, maxReceivers)
	for ctx.Err() == nil {
		conn, err := s.listener.AcceptUnix()
		if err != nil {
			select {
			case <-time.After(acceptPause):
			case <-ctx.Done():
			}
			continue
		}
		slots <- struct{}{} // This wait ends with ctx too, since those who hold the slots do.
		s.running.Go(func() { s.serve(ctx, conn, func() { <-slots }) })
	}
}

// serve sends a receiver the segments of its handle, and calls sent. It keeps the block under a hold until the receiver hangs up.
func (s *server) serve(ctx context.Context, conn *net.UnixConn, sent func()) {
	defer hangUp(conn)
	t := transfer{server: s, conn: conn, hold: alloc.NewExportHold("a receiver of package ipc")}
	defer t.hold.Release()
	err := t.sendAll(ctx)
	sent()
	if err != nil {
		s.alloc.Logger().Debug("a receiver did not get its memory", "reason", err)
		return
	}
	err = share.Converse(ctx, conn, func() error { return awaitHangUp(conn) })
	if errors.Is(err, os.ErrDeadlineExceeded) { // The exporter is closing, and the receiver may go on using the block.
		t.hold.Taint()
	}
}

// hangUp ends a connection, and what has been sent still arrives. To close the socket would not be enough, because a child
// that this process has forked has a copy of it. The calls fail only if the connection has ended already.
func hangUp(conn *net.UnixConn) {
	_ = conn.CloseWrite()
	_ = conn.Close()
}

// awaitHangUp returns when the other end has shut the connection down, or its process has ended.
func awaitHangUp(conn *net.UnixConn) error {
	_, err := conn.Read(make([]byte, 1))
	return err
}

// transfer is the serving of one call of Open.
type transfer struct {
	*server
	conn   *net.UnixConn
	hold   *alloc.Hold
	unsent []alloc.Segment // It is nil before the first request.
}

// sendAll answers the receiver until it has all the segments.
func (t *transfer) sendAll(ctx context.Context) error {
	for {
		// The timeout is for each batch, so that it does not limit the size of a block.
		bounded, cancel := context.WithTimeout(ctx, t.alloc.Timeout())
		err := share.Converse(bounded, t.conn, t.answer)
		cancel()
		if err != nil || len(t.unsent) == 0 {
			return err
		}
	}
}

// answer waits for a request, and sends the next batch or the reason why there is none.
func (t *transfer) answer() error {
	request := make([]byte, maxMessage)
	n, err := t.conn.Read(request)
	if err != nil {
		return err
	}
	if t.unsent == nil {
		t.unsent, err = t.admit(Handle(request[:n]))
	}
	if err == nil {
		err = t.sendNext()
	}
	if err != nil {
		return errors.Join(err, sendRefusal(t.conn, err))
	}
	return nil
}

// admit puts the block of a handle with the right password under the transfer's hold, and returns the block's segments.
func (t *transfer) admit(h Handle) ([]alloc.Segment, error) {
	fields, err := h.decode()
	if err != nil {
		return nil, err
	}
	if err := share.CheckPassword(fields.Password[:], t.password[:]); err != nil {
		return nil, fmt.Errorf("%w: %w in the handle", alloc.ErrInvalid, err)
	}
	b, found := t.exports.find(fields.Block)
	if !found {
		return nil, ErrStale
	}
	var segments []alloc.Segment
	err = t.alloc.Hold(b, t.hold)
	if err == nil {
		segments, err = t.alloc.SegmentsOf(b)
	}
	if errors.Is(err, alloc.ErrFreed) || errors.Is(err, alloc.ErrClosed) {
		return nil, ErrStale
	}
	return segments, err
}

// sendNext sends the descriptors of the next batch of segments.
func (t *transfer) sendNext() (err error) {
	var batch []device.Handle
	defer func() { err = errors.Join(err, share.Close(batch)) }()
	for _, seg := range t.unsent[:min(batchSize, len(t.unsent))] {
		h, err := t.dev.Export(seg.Addr, device.ByDescriptor)
		if err != nil {
			return fmt.Errorf("exporting %v: %w", seg, err)
		}
		batch = append(batch, h)
	}
	t.unsent = t.unsent[len(batch):]
	return sendBatch(t.conn, t.alloc.Device().Info().Backend, batch)
}
