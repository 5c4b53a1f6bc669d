//go:build !linux

package job

// peerProcess returns 0, which says that the process at the other end of the socket is not known.
func peerProcess(int) int { return 0 }
