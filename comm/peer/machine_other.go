//go:build !linux

package peer

// Without abstract sockets, each process counts as a machine.
func thisMachine() string { return thisProcess() }
