package host

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// memoryFile returns a file of zeros that is in no file system.
func memoryFile(size int64) (*os.File, error) {
	const name = "segalloc"
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	f := os.NewFile(uintptr(fd), name)
	if err := f.Truncate(size); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}
