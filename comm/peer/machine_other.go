//go:build !linux

package peer

import (
	"errors"
	"net"
)

// Without abstract sockets, each process counts as a machine.
func thisMachine() string { return thisProcess() }

func checkUser(*net.UnixConn, int) error { return errors.ErrUnsupported }
