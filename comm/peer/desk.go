package peer

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/segalloc/segalloc/device"
)

const network = "unixpacket"

// descriptorsPerMessage is the most that Linux takes in one (SCM_MAX_FD). A block can have more pages than that.
const descriptorsPerMessage = 253

// address is what it takes to collect from a desk. Anyone on the machine can list
// Name; only the group's ranks are told the passwords.
type address struct {
	Name        string // in the abstract namespace, so no file is made
	Ask, Answer string
}

// desk hands a parcel of descriptors to each process of this user's that knows its password.
type desk struct {
	address
	listener *net.UnixListener
	stop     context.CancelFunc
	running  sync.WaitGroup

	mu      sync.Mutex
	callers []*net.UnixConn // those served
}

// openDesk needs p to stay open until the desk is closed.
func openDesk(p parcel) (*desk, error) {
	d := &desk{address: address{"@segalloc-" + rand.Text(), rand.Text(), rand.Text()}}
	var err error
	if d.listener, err = net.ListenUnix(network, &net.UnixAddr{Name: d.Name, Net: network}); err != nil {
		return nil, err
	}
	fds := make([]int, len(p))
	for i, h := range p {
		fds[i] = int(h.File.Fd())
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
			d.running.Go(func() { d.serve(ctx, conn, fds) })
		}
	})
	return d, nil
}

func (d *desk) serve(ctx context.Context, conn *net.UnixConn, fds []int) {
	err := converse(ctx, conn, func() error {
		word := make([]byte, len(d.Ask)+1)
		n, err := conn.Read(word)
		if err == nil {
			err = checkPassword(word[:n], d.Ask)
		}
		for some := range slices.Chunk(fds, descriptorsPerMessage) {
			if err == nil {
				_, _, err = conn.WriteMsgUnix([]byte(d.Answer), unix.UnixRights(some...), nil)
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
	d.callers = append(d.callers, conn)
}

// close returns the connections of those served. They take the end of one for this process's death.
func (d *desk) close() []*net.UnixConn {
	_ = d.listener.Close() // it may be closed already
	d.stop()
	d.running.Wait()
	return d.callers
}

// converse calls talk if the other end is this user's, and cuts it short when ctx ends.
func converse(ctx context.Context, conn *net.UnixConn, talk func() error) error {
	if err := checkUser(conn, os.Geteuid()); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })()
	if err := talk(); err != nil {
		return errors.Join(err, context.Cause(ctx))
	}
	return nil
}

func checkPassword(got []byte, want string) error {
	if subtle.ConstantTimeCompare(got, []byte(want)) != 1 {
		return errors.New("wrong password")
	}
	return nil
}

// collect gives each handle of a blank parcel its descriptor, and returns a connection on
// which nothing more is sent. If it fails, it has closed the descriptors that came.
func collect(ctx context.Context, from address, into parcel) (*net.UnixConn, error) {
	dialed, err := new(net.Dialer).DialContext(ctx, network, from.Name)
	if err != nil {
		return nil, err
	}
	conn := dialed.(*net.UnixConn)
	err = converse(ctx, conn, func() error {
		if _, err := conn.Write([]byte(from.Ask)); err != nil {
			return err
		}
		for some := range slices.Chunk(into, descriptorsPerMessage) {
			if err := receive(conn, from.Answer, some); err != nil {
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
func receive(conn *net.UnixConn, password string, into parcel) error {
	word, control := make([]byte, len(password)+1), make([]byte, unix.CmsgSpace(4*len(into)))
	n, controlBytes, _, _, err := conn.ReadMsgUnix(word, control)
	if err != nil {
		return err
	}
	came := unpack(control[:controlBytes])
	if len(came) != len(into) {
		err := fmt.Errorf("%d of %d descriptors came: is the limit on open files reached?", len(came), len(into))
		return errors.Join(err, came.close())
	}
	for i, h := range came {
		into[i].File = h.File
	}
	return checkPassword(word[:n], password)
}

func unpack(control []byte) (p parcel) {
	messages, _ := unix.ParseSocketControlMessage(control) // the caller counts what came
	for _, m := range messages {
		fds, _ := unix.ParseUnixRights(&m)
		for _, fd := range fds {
			p = append(p, device.Handle{File: os.NewFile(uintptr(fd), "a peer's memory")})
		}
	}
	return p
}
