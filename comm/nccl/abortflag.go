package nccl

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/internal/ncclenv"
)

// abortFlag is a little memory that the ranks of a communicator on one machine share. A nil abort flag is one that could not be made.
//
// They share NCCL's buffers too, and a kernel that is revoked releases its peers'
// with wrong data and no error. So a rank raises the abort flag before it revokes, and work counts
// only if the abort flag is still clear after it. Unlike a message, that holds for a peer that was stopped.
//
// The abort flag also tells when no rank can write to another's memory any more. Each rank counts itself as running, and has
// a shared lock on the file, until its kernels have ended. If it is killed, the count stays, but the system drops its lock.
type abortFlag struct {
	path string

	mu            sync.RWMutex // It is held for writing to change the fields after it.
	file          *os.File     // It is nil once nothing more is to be learnt.
	shared        *sharedWords
	unmap         runtime.Cleanup
	left          bool // This rank's kernels have ended.
	lockTested    time.Time
	unlockedSince time.Time // This is when the file was first seen to have no lock.
}

type sharedWords struct {
	notice   atomic.Uint64
	identity atomic.Uint64 // The first rank sets it at random.
	running  atomic.Int64
}

// The notice holds the member that raised it, above these.
const (
	flagRaised = 1 << iota
	flagDied
	flagFault
	flagBits = iota
)

const (
	flagPrefix = "segalloc-alarm-"
	flagSize   = int(unsafe.Sizeof(sharedWords{}))
	// exitTime is how long the driver gets to stop a killed process's kernels, after the process has lost its lock.
	// It counts from this rank's own end, whose revoke has let those kernels run to theirs in any case.
	exitTime = 300 * time.Millisecond
	// lockTestInterval spares the system calls, since the allocator asks once for each block of failed work.
	lockTestInterval = 10 * time.Millisecond
	// staleAge keeps a file from being taken for a killed rank's between its creation and its first lock.
	staleAge = time.Minute
)

// openAbortFlag is called before the communicator is made, so that the file can go as soon as it has been.
func openAbortFlag(id UniqueID) (a *abortFlag, err error) {
	// Ranks that pose as different hosts share nothing.
	name := fmt.Sprintf("%s%.16x", flagPrefix, sha256.Sum256(append(id[:], ncclenv.Get("NCCL_HOSTID")...)))
	for _, dir := range []string{"/dev/shm", os.TempDir()} {
		removeStaleFlags(dir)
		if a, err = openAbortFlagAt(filepath.Join(dir, name)); err == nil {
			break
		}
	}
	return a, err
}

func openAbortFlagAt(path string) (*abortFlag, error) {
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, err
	}
	var memory []byte
	// To write a byte takes the page now. On a full disk, the first touch of a hole would be a crash.
	if _, err = f.WriteAt([]byte{0}, int64(flagSize)); err == nil {
		err = unix.Flock(int(f.Fd()), unix.LOCK_SH)
	}
	if err == nil {
		memory, err = unix.Mmap(int(f.Fd()), 0, flagSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	if err != nil {
		return nil, errors.Join(err, f.Close(), os.Remove(path))
	}
	a := &abortFlag{path: path, file: f, shared: (*sharedWords)(unsafe.Pointer(&memory[0]))}
	a.unmap = runtime.AddCleanup(a, unmap, memory) // A peer may never stop, and the file closes itself in the same way.
	a.shared.identity.CompareAndSwap(0, rand.Uint64()|1)
	a.shared.running.Add(1)
	return a, nil
}

// unmap fails only for memory that is not mapped.
func unmap(memory []byte) { _ = unix.Munmap(memory) }

// removeStaleFlags removes the files of ranks that were all killed during their set-up. What it cannot remove is another user's.
func removeStaleFlags(dir string) {
	paths, _ := filepath.Glob(filepath.Join(dir, flagPrefix+"*"))
	for _, path := range paths {
		f, err := os.OpenFile(path, os.O_RDWR|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
		if err != nil {
			continue
		}
		if info, err := f.Stat(); err == nil && time.Since(info.ModTime()) > staleAge && isUnlocked(f) {
			_ = os.Remove(path)
		}
		_ = f.Close()
	}
}

// isUnlocked reports whether no other open file has a lock. It leaves f without one.
func isUnlocked(f *os.File) bool {
	err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	return errors.Join(err, unix.Flock(int(f.Fd()), unix.LOCK_UN)) == nil
}

// unlink removes the file's name, unless another rank has.
func (a *abortFlag) unlink() {
	if a != nil {
		_ = os.Remove(a.path)
	}
}

// with calls f, unless there is no shared memory.
func (a *abortFlag) with(f func(*sharedWords)) {
	if a == nil {
		return
	}
	a.mu.RLock()
	defer a.mu.RUnlock()
	if a.file != nil {
		f(a.shared)
	}
}

// identity returns a number that is equal on the ranks that share the abort flag. It is 0 without an abort flag.
func (a *abortFlag) identity() (n uint64) {
	a.with(func(w *sharedWords) { n = w.identity.Load() })
	return n
}

// raise keeps the first notice.
func (a *abortFlag) raise(notice comm.PeerError) {
	word := uint64(notice.Member)<<flagBits | flagRaised
	if notice.Died {
		word |= flagDied
	}
	if notice.Fault {
		word |= flagFault
	}
	a.with(func(w *sharedWords) { w.notice.CompareAndSwap(0, word) })
}

func (a *abortFlag) err() error {
	var word uint64
	a.with(func(w *sharedWords) { word = w.notice.Load() })
	if word == 0 {
		return nil
	}
	return &comm.PeerError{Member: int(word >> flagBits), Died: word&flagDied != 0, Fault: word&flagFault != 0}
}

// leave says that this rank's kernels have ended. Unless the rank has failed, it has no more use for the abort flag.
func (a *abortFlag) leave(failed bool) {
	if a == nil {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.left {
		return
	}
	a.left = true
	running := a.shared.running.Add(-1)
	_ = unix.Flock(int(a.file.Fd()), unix.LOCK_UN) // If that fails, the peers only go on waiting.
	if !failed || running == 0 {
		a.close()
	}
}

// allStopped is [comm.Features.PeersStopped] for the ranks that share the abort flag.
func (a *abortFlag) allStopped() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.file == nil || !a.left {
		return a.left
	}
	if a.unlockedSince.IsZero() && time.Since(a.lockTested) >= lockTestInterval {
		if a.lockTested = time.Now(); isUnlocked(a.file) {
			a.unlockedSince = a.lockTested
		}
	}
	if a.shared.running.Load() == 0 || !a.unlockedSince.IsZero() && time.Since(a.unlockedSince) >= exitTime {
		a.close()
	}
	return a.file == nil
}

// close is called with the lock held for writing.
func (a *abortFlag) close() {
	a.unmap.Stop()
	unmap(unsafe.Slice((*byte)(unsafe.Pointer(a.shared)), flagSize))
	_ = a.file.Close() // Nothing that was written needs to last.
	a.file, a.shared = nil, nil
}
