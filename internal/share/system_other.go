//go:build !linux

package share

import (
	"errors"
	"fmt"
	"net"
)

// CheckSystem returns an error on a system that has no abstract sockets.
func CheckSystem() error {
	return fmt.Errorf("%w: passing memory between processes needs Linux", errors.ErrUnsupported)
}

func checkUser(*net.UnixConn, int) error { return CheckSystem() }
