//go:build linux || darwin

package atomicfile

import (
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

const draftSuffix = ".tmp"

// draftPrefix returns how the names of drafts begin, for all the writers that are sure to see each other's locks in dir.
func draftPrefix(dir string) (string, error) {
	boot, err := bootID()
	if err != nil {
		return "", err
	}
	var stat unix.Stat_t
	if err := unix.Stat(dir, &stat); err != nil {
		return "", err
	}
	return fmt.Sprintf(".segalloc-%.8x-", sha256.Sum256(fmt.Append(nil, boot, stat.Dev))), nil
}

func draftPath(dir, prefix string) string {
	return dir + string(filepath.Separator) + prefix + rand.Text() + draftSuffix // Join would resolve ".." without regard to links.
}

// createDraft removes the abandoned drafts in dir, and makes a new one. The draft stays locked until unlock is called, even if it is closed.
func createDraft(dir string) (f *os.File, unlock func(), err error) {
	if prefix, err := draftPrefix(dir); err == nil {
		removeAbandoned(dir, prefix)
		if f, unlock, err := createLocked(draftPath(dir, prefix)); err == nil {
			return f, unlock, nil
		}
	}
	f, err = os.CreateTemp(dir, unlockedDraft)
	return f, func() {}, err
}

// createLocked fails if the file system has no locks, or if another writer has taken the
// empty file for an abandoned one in the instant before it was locked.
func createLocked(path string) (f *os.File, unlock func(), err error) {
	f, err = os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, ownerOnly)
	if err != nil {
		return nil, nil, err
	}
	// A second descriptor keeps the lock between the file's closing and its renaming.
	var keeper int
	if err = tryLock(f); err == nil {
		_, err = os.Lstat(path)
	}
	if err == nil {
		keeper, err = unix.FcntlInt(f.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	}
	if err != nil {
		return nil, nil, errors.Join(err, f.Close(), os.Remove(path))
	}
	return f, func() { _ = unix.Close(keeper) }, nil
}

func tryLock(f *os.File) error { return unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB) }

// removeAbandoned removes the drafts whose writers have ended. It ignores failures, because they must not cost the caller its own file.
func removeAbandoned(dir, prefix string) {
	entries, _ := os.ReadDir(dir)
	for _, e := range entries {
		if !e.Type().IsRegular() || !strings.HasPrefix(e.Name(), prefix) || !strings.HasSuffix(e.Name(), draftSuffix) {
			continue
		}
		// NFS gives an exclusive lock only on a file that is open for writing.
		f, err := os.OpenFile(dir+string(filepath.Separator)+e.Name(), os.O_WRONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
		if err != nil {
			continue
		}
		if tryLock(f) == nil {
			_ = os.Remove(f.Name())
		}
		_ = f.Close()
	}
}
