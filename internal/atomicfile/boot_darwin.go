package atomicfile

import "golang.org/x/sys/unix"

// bootID tells the running kernel from every other.
func bootID() (string, error) { return unix.Sysctl("kern.bootsessionuuid") }
