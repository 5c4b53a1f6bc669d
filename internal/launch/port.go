package launch

import (
	"fmt"
	"runtime"
	"syscall"
)

// ReservePort finds a free port on loopback. On Linux the kernel gives it to no one until
// release, but a listener that asks for it by number with SO_REUSEADDR, as Go's and
// PyTorch's do, can have it. Elsewhere a held port cannot be shared, so it is not held.
func ReservePort() (port int, release func(), err error) {
	syscall.ForkLock.RLock()
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
	if err == nil {
		syscall.CloseOnExec(fd)
	}
	syscall.ForkLock.RUnlock()
	if err != nil {
		return 0, nil, fmt.Errorf("reserving a port: %w", err)
	}
	release = func() { _ = syscall.Close(fd) }

	var bound syscall.Sockaddr
	err = syscall.Bind(fd, &syscall.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}})
	if err == nil {
		err = syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1)
	}
	if err == nil {
		bound, err = syscall.Getsockname(fd)
	}
	if err != nil {
		release()
		return 0, nil, fmt.Errorf("reserving a port: %w", err)
	}
	if runtime.GOOS != "linux" {
		release()
		release = func() {}
	}
	return bound.(*syscall.SockaddrInet4).Port, release, nil
}
