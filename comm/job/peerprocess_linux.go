package job

import "golang.org/x/sys/unix"

// peerProcess returns the id of the process at the other end of a Unix socket, or 0. It reads nothing from the socket.
func peerProcess(fd int) int {
	credentials, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return 0
	}
	return int(credentials.Pid)
}
