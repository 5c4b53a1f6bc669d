package atomicfile

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// createUnnamed returns a file that vanishes with its writer unless it is given a name, or nil if dir cannot have one.
func createUnnamed(dir string) *os.File {
	f, err := os.OpenFile(dir, os.O_RDWR|unix.O_TMPFILE, ownerOnly)
	if err != nil {
		return nil
	}
	return f
}

// giveName puts a file from createUnnamed in place of whatever has the name path, which is in dir.
func giveName(f *os.File, dir, path string) error {
	if err := link(f, path); !errors.Is(err, unix.EEXIST) {
		return err
	}
	// Only a rename can replace a file, so the new file is a draft for an instant.
	prefix, err := draftPrefix(dir)
	if err != nil {
		return err
	}
	removeAbandoned(dir, prefix)
	if err := tryLock(f); err != nil {
		return err
	}
	draft := draftPath(dir, prefix)
	if err := link(f, draft); err != nil {
		return err
	}
	if err := os.Rename(draft, path); err != nil {
		return errors.Join(err, os.Remove(draft))
	}
	return nil
}

func link(f *os.File, path string) error {
	return unix.Linkat(unix.AT_FDCWD, fmt.Sprint("/proc/self/fd/", f.Fd()), unix.AT_FDCWD, path, unix.AT_SYMLINK_FOLLOW)
}
