package share

import (
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/segalloc/segalloc/device"
)

// This kind of socket keeps messages apart, so descriptors arrive with the bytes that describe them.
const network = "unixpacket"

// MaxDescriptors is the most that Linux takes in one message (SCM_MAX_FD).
const MaxDescriptors = 253

// Listen opens a socket with the given name in the abstract namespace.
func Listen(name string) (*net.UnixListener, error) {
	if err := CheckSystem(); err != nil {
		return nil, err
	}
	return net.ListenUnix(network, &net.UnixAddr{Name: "@" + name, Net: network})
}

// Dial connects to a socket that [Listen] has opened.
func Dial(ctx context.Context, name string) (*net.UnixConn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, "@"+name)
	if err != nil {
		return nil, err
	}
	return conn.(*net.UnixConn), nil
}

// Converse calls talk if the other end is this user's, and cuts it short when ctx ends.
func Converse(ctx context.Context, conn *net.UnixConn, talk func() error) error {
	if err := checkUser(conn, os.Geteuid()); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })()
	if err := talk(); err != nil {
		return errors.Join(err, context.Cause(ctx))
	}
	return nil
}

// CheckPassword compares in constant time, so that a wrong guess learns nothing.
func CheckPassword(got, want []byte) error {
	if subtle.ConstantTimeCompare(got, want) != 1 {
		return errors.New("wrong password")
	}
	return nil
}

// Send sends one message with the descriptors of up to [MaxDescriptors] handles, which remain the caller's to close.
func Send(conn *net.UnixConn, message []byte, handles []device.Handle) error {
	fds := make([]int, len(handles))
	for i, h := range handles {
		fds[i] = int(h.File.Fd())
	}
	var control []byte
	if len(fds) > 0 {
		control = unix.UnixRights(fds...)
	}
	_, _, err := conn.WriteMsgUnix(message, control, nil)
	return err
}

// Receive reads one message into buffer, with room for the given number of descriptors. It returns the message, and a
// handle for each descriptor, with only its File set. The caller counts them, since the kernel drops those that the process has no room for.
func Receive(conn *net.UnixConn, buffer []byte, descriptors int) (message []byte, came []device.Handle, err error) {
	control := make([]byte, unix.CmsgSpace(4*descriptors))
	n, controlBytes, _, _, err := conn.ReadMsgUnix(buffer, control)
	if err != nil {
		return nil, nil, err
	}
	parts, _ := unix.ParseSocketControlMessage(control[:controlBytes]) // A failure shows in the count.
	for _, part := range parts {
		fds, _ := unix.ParseUnixRights(&part)
		for _, fd := range fds {
			came = append(came, device.Handle{File: os.NewFile(uintptr(fd), "another process's memory")})
		}
	}
	return buffer[:n], came, nil
}

// CheckCount returns an error unless [Receive] has returned as many descriptors as were sent.
func CheckCount(came, sent int) error {
	if came != sent {
		return fmt.Errorf("%d of %d descriptors came: is the limit on open files reached?", came, sent)
	}
	return nil
}

// Close closes the descriptors of those handles that have one.
func Close(handles []device.Handle) error {
	var errs []error
	for _, h := range handles {
		if h.File != nil {
			errs = append(errs, h.File.Close())
		}
	}
	return errors.Join(errs...)
}
