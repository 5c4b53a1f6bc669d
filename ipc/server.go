package ipc

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/share"
)

const (
	// maxReceivers bounds how many are served at once, and so the descriptors that serving takes. The others wait in the socket's queue.
	maxReceivers = 32
	// acceptPause keeps the server from spinning while the process has no descriptor to spare.
	acceptPause = 50 * time.Millisecond
)

// server answers the receivers that connect to an exporter's socket.
type server struct {
	source   source
	socket   socketID
	password [16]byte

	listener *net.UnixListener
	stop     context.CancelFunc
	running  sync.WaitGroup
}

func startServer(from source) (*server, error) {
	s := &server{source: from}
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
		s.running.Go(func() {
			defer func() { <-slots }()
			s.serve(ctx, conn)
		})
	}
}

// serve answers a receiver until it has all the segments of its handle.
func (s *server) serve(ctx context.Context, conn *net.UnixConn) {
	defer func() { _ = conn.Close() }() // What has been sent still arrives.
	a := s.source.alloc
	t := transfer{server: s, conn: conn}
	for {
		// The timeout is for each batch, so that it does not limit the size of a block.
		bounded, cancel := context.WithTimeout(ctx, a.Timeout())
		err := share.Converse(bounded, conn, t.answer)
		cancel()
		if err != nil {
			a.Logger().Debug("a receiver did not get its memory", "reason", err)
			return
		}
		if len(t.unsent) == 0 {
			return
		}
	}
}

// transfer is the serving of one call of Open.
type transfer struct {
	*server
	conn   *net.UnixConn
	unsent []alloc.Segment // It is nil before the first request.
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

// admit returns the segments of a handle that has this server's password.
func (s *server) admit(h Handle) ([]alloc.Segment, error) {
	fields, err := h.decode()
	if err != nil {
		return nil, err
	}
	if err := share.CheckPassword(fields.Password[:], s.password[:]); err != nil {
		return nil, fmt.Errorf("%w: %w in the handle", alloc.ErrInvalid, err)
	}
	return s.source.find(fields)
}

func (t *transfer) sendNext() error {
	n := min(batchSize, len(t.unsent))
	batch, err := t.source.export(t.unsent[:n])
	if err != nil {
		return err
	}
	t.unsent = t.unsent[n:]
	err = sendBatch(t.conn, t.source.alloc.Device().Info().Backend, batch)
	return errors.Join(err, share.Close(batch))
}
