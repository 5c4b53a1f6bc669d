package peer

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// thisMachine is the same for processes that reach each other's abstract sockets:
// those of one kernel and one network namespace. Clones of a running machine differ by name.
func thisMachine() string {
	boot, bootErr := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, namespaceErr := os.Readlink("/proc/self/ns/net")
	name, nameErr := os.Hostname()
	if cmp.Or(bootErr, namespaceErr, nameErr) != nil {
		return thisProcess()
	}
	return name + " " + strings.TrimSpace(string(boot)) + " " + namespace
}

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
