package share

import (
	"cmp"
	"fmt"
	"net"

	"golang.org/x/sys/unix"
)

// CheckSystem returns an error on a system that has no abstract sockets.
func CheckSystem() error { return nil }

// checkUser asks the kernel whether the other end of conn is a process of user's.
func checkUser(conn *net.UnixConn, user int) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var other *unix.Ucred
	controlErr := raw.Control(func(fd uintptr) { other, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	if err := cmp.Or(controlErr, err); err != nil {
		return err
	}
	if int(other.Uid) != user {
		return fmt.Errorf("the other end belongs to user %d, not %d", other.Uid, user)
	}
	return nil
}
