package atomicfile

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"syscall"
)

var errOnlyChecking = errors.New("only checking")

// Check returns the error that would keep [Write] from starting on path, so that long work
// need not come first. It makes the directory, and leaves a file that is there alone.
func Check(path string) error {
	switch info, err := os.Stat(path); {
	case err == nil && info.IsDir(), path != "" && os.IsPathSeparator(path[len(path)-1]):
		return &fs.PathError{Op: "write", Path: path, Err: syscall.EISDIR}
	case err == nil && !info.Mode().IsRegular(): // opening a pipe would wait for its reader
		return nil
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return err
	}
	if err := Write(path, func(io.Writer) error { return errOnlyChecking }); !errors.Is(err, errOnlyChecking) {
		return err
	}
	return nil
}
