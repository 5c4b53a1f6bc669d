// Package atomicfile writes files that appear whole or not at all.
//
// A writer that is killed should leave nothing behind. So where Linux and the file system allow it, a file has no
// name until it is complete. Elsewhere, as on NFS, it is written as a draft, which is a file with a temporary
// name that its writer keeps locked. The next writer in the directory removes the drafts whose locks are free.
//
// A network file system may keep its locks apart for each machine, so a free lock proves nothing about a writer
// on another. A draft's name therefore says which running system and which mount it came from, and no other removes it.
package atomicfile

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"syscall"
)

const ownerOnly = 0o600

// unlockedDraft is the pattern for the name of a draft that cannot be locked. No other writer removes such a draft.
const unlockedDraft = ".segalloc-*.tmp"

// Replace puts what write produces in place of whatever has the name path, and
// makes its directory if need be. Only the owner can read the file.
func Replace(path string, write func(io.Writer) error) error {
	return named(path, replace(path, ownerOnly, write))
}

// Write is Replace for a path that a user chose. It follows symbolic links, and a file that is
// there keeps its permissions, or is refused if they forbid writing. What cannot be
// replaced is written to as it is: a device, a pipe, or an open descriptor such as /dev/stdout.
func Write(path string, write func(io.Writer) error) error {
	info, err := os.Stat(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return named(path, err)
	}
	target, descriptor := follow(path)
	if err != nil {
		return named(path, replace(target, ownerOnly, write))
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return named(path, err)
	}
	if descriptor || !info.Mode().IsRegular() {
		return named(path, cmp.Or(write(f), f.Close()))
	}
	_ = f.Close() // nothing was written
	return named(path, replace(target, info.Mode().Perm(), write))
}

var descriptors = regexp.MustCompile(`^/(dev|proc/.+)/fd$`)

// follow returns the name at the end of path's links, which need not exist, or says that they lead to a descriptor.
func follow(path string) (target string, descriptor bool) {
	const maxLinks = 255
	for range maxLinks {
		dir, name := filepath.Split(path)
		dir, err := filepath.EvalSymlinks(cmp.Or(dir, "."))
		if err != nil {
			break
		}
		if descriptors.MatchString(dir) {
			return path, true
		}
		link, err := os.Readlink(filepath.Join(dir, name))
		if err != nil {
			break
		}
		if path = link; !filepath.IsAbs(link) {
			path = dir + string(filepath.Separator) + link // Join would resolve ".." without regard to links
		}
	}
	return path, false
}

func replace(path string, mode fs.FileMode, write func(io.Writer) error) error {
	dir, name := filepath.Split(path)
	if name == "" {
		return &fs.PathError{Path: path, Err: syscall.EISDIR}
	}
	dir = cmp.Or(dir, ".")
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	unnamed := createUnnamed(dir)
	if unnamed == nil {
		return replaceByDraft(dir, path, mode, write)
	}
	defer unnamed.Close() //nolint:errcheck // Sync has reported any failure to write.
	if err := fill(unnamed, mode, write); err != nil {
		return err
	}
	if giveName(unnamed, dir, path) == nil {
		return nil
	}
	// Some file systems and sandboxes make files without a name and then refuse to link them. The contents must not be lost.
	return replaceByDraft(dir, path, mode, func(w io.Writer) error {
		_, err := io.Copy(w, io.NewSectionReader(unnamed, 0, math.MaxInt64))
		return err
	})
}

// replaceByDraft writes a file under a temporary name in dir, and renames it to path.
func replaceByDraft(dir, path string, mode fs.FileMode, write func(io.Writer) error) error {
	f, unlock, err := createDraft(dir)
	if err != nil {
		return err
	}
	defer unlock()
	done := false
	defer func() { // The draft is removed even if write panics.
		if !done {
			_, _ = f.Close(), os.Remove(f.Name()) // the first error is the one to report
		}
	}()
	if err := cmp.Or(fill(f, mode, write), f.Close()); err != nil {
		return err
	}
	err = os.Rename(f.Name(), path)
	done = err == nil
	return err
}

func fill(f *os.File, mode fs.FileMode, write func(io.Writer) error) error {
	_ = f.Chmod(mode) // some file systems have no modes
	if err := write(f); err != nil {
		return err
	}
	return f.Sync()
}

// named makes an error of the file system's name path, and not the temporary file.
func named(path string, err error) error {
	switch e := err.(type) { //nolint:errorlint // one that write has wrapped is about something else
	case *fs.PathError:
		return &fs.PathError{Op: "write", Path: path, Err: e.Err}
	case *os.LinkError:
		return &fs.PathError{Op: "write", Path: path, Err: e.Err}
	default:
		return err
	}
}
