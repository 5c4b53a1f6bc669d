package peer

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"

	"github.com/segalloc/segalloc/internal/share"
)

// address is what it takes to fetch descriptors from a server. Anyone on the machine can list
// Name; only the group's ranks are told the passwords.
type address struct {
	Name                           string // in the abstract namespace, so no file is made
	RequestPassword, ReplyPassword string
}

// fdServer hands a set of descriptors to each process of this user's that knows its password.
type fdServer struct {
	address
	listener *net.UnixListener
	stop     context.CancelFunc
	running  sync.WaitGroup

	mu     sync.Mutex
	served []*net.UnixConn // the connections of the ranks that have had their descriptors
}

// newFDServer needs p to stay open until the server is closed.
func newFDServer(p handleSet) (*fdServer, error) {
	d := &fdServer{address: address{"segalloc-" + rand.Text(), rand.Text(), rand.Text()}}
	var err error
	if d.listener, err = share.Listen(d.Name); err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	d.stop = stop
	d.running.Go(func() {
		defer func() { _ = d.listener.Close() }() // so that, if accepting fails, callers do too
		for {
			conn, err := d.listener.AcceptUnix()
			if err != nil {
				return
			}
			d.running.Go(func() { d.serve(ctx, conn, p) })
		}
	})
	return d, nil
}

func (d *fdServer) serve(ctx context.Context, conn *net.UnixConn, p handleSet) {
	err := share.Converse(ctx, conn, func() error {
		word := make([]byte, len(d.RequestPassword)+1)
		n, err := conn.Read(word)
		if err == nil {
			err = share.CheckPassword(word[:n], []byte(d.RequestPassword))
		}
		for some := range slices.Chunk(p, share.MaxDescriptors) {
			if err == nil {
				err = share.Send(conn, []byte(d.ReplyPassword), some)
			}
		}
		return err
	})
	if err != nil {
		_ = conn.Close() // a rank that is turned away reports it
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.served = append(d.served, conn)
}

// close returns the connections of the ranks that it has served. A rank takes the end of its connection for this process's death.
func (d *fdServer) close() []*net.UnixConn {
	_ = d.listener.Close() // it may be closed already
	d.stop()
	d.running.Wait()
	return d.served
}

// fetchDescriptors gives each handle in a set from offer.blank its descriptor, and returns a connection on
// which nothing more is sent. If it fails, it has closed the descriptors that came.
func fetchDescriptors(ctx context.Context, from address, into handleSet) (*net.UnixConn, error) {
	conn, err := share.Dial(ctx, from.Name)
	if err != nil {
		return nil, err
	}
	err = share.Converse(ctx, conn, func() error {
		if _, err := conn.Write([]byte(from.RequestPassword)); err != nil {
			return err
		}
		for some := range slices.Chunk(into, share.MaxDescriptors) {
			if err := receive(conn, from.ReplyPassword, some); err != nil {
				return err
			}
		}
		return nil
	})
	if err == nil {
		err = context.Cause(ctx) // the connection may have its deadline
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("collecting descriptors: %w", err), into.close(), conn.Close())
	}
	return conn, nil
}

// receive reads one message, which must have the password, and a descriptor for each handle.
func receive(conn *net.UnixConn, password string, into handleSet) error {
	word, came, err := share.Receive(conn, make([]byte, len(password)+1), len(into))
	if err != nil {
		return err
	}
	if err := share.CheckCount(len(came), len(into)); err != nil {
		return errors.Join(err, share.Close(came))
	}
	for i, h := range came {
		into[i].File = h.File
	}
	return share.CheckPassword(word, []byte(password))
}
