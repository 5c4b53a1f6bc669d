package nccl

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/segalloc/segalloc/comm"
)

// alarm is a word that the ranks of a communicator on one machine share.
//
// They share NCCL's buffers too, and a kernel that is revoked releases its peers'
// with wrong data and no error. So a rank raises the alarm before it revokes, and work counts
// only if the alarm is still clear after it. Unlike a message, that holds for a peer that was stopped.
type alarm struct {
	path   string
	memory []byte // nil if it could not be made, and once closed
}

// The word holds the member that raised it, above these.
const (
	alarmRaised = 1 << iota
	alarmDied
	alarmFault
	alarmBits = iota
)

// openAlarm is called before the communicator is made, so that the file can go as soon as it has been.
func openAlarm(id UniqueID) (a alarm, err error) {
	// Ranks that pose as different hosts share nothing.
	name := fmt.Sprintf("segalloc-%.16x", sha256.Sum256(append(id[:], os.Getenv("NCCL_HOSTID")...)))
	for _, dir := range []string{"/dev/shm", os.TempDir()} {
		a.path = filepath.Join(dir, name)
		if a.memory, err = mapWord(a.path); err == nil {
			return a, nil
		}
	}
	return alarm{}, err
}

func mapWord(path string) ([]byte, error) {
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, err
	}
	defer f.Close() //nolint:errcheck // the mapping does not need it
	// To write a byte takes the page now. On a full disk, the first touch of a hole would be a crash.
	var memory []byte
	if _, err = f.WriteAt([]byte{0}, 8); err == nil {
		memory, err = unix.Mmap(int(f.Fd()), 0, 8, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	if err != nil {
		return nil, errors.Join(err, os.Remove(path))
	}
	return memory, nil
}

// unlink removes the file's name, unless another rank has.
func (a *alarm) unlink() {
	if a.path != "" {
		_ = os.Remove(a.path)
	}
}

func (a *alarm) word() *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(&a.memory[0])) }

// raise keeps the first notice.
func (a *alarm) raise(notice comm.PeerError) {
	word := uint64(notice.Member)<<alarmBits | alarmRaised
	if notice.Died {
		word |= alarmDied
	}
	if notice.Fault {
		word |= alarmFault
	}
	if a.memory != nil {
		a.word().CompareAndSwap(0, word)
	}
}

func (a *alarm) err() error {
	if a.memory == nil {
		return nil
	}
	word := a.word().Load()
	if word == 0 {
		return nil
	}
	return &comm.PeerError{Member: int(word >> alarmBits), Died: word&alarmDied != 0, Fault: word&alarmFault != 0}
}

func (a *alarm) close() {
	if a.memory != nil {
		_ = unix.Munmap(a.memory) // it fails only for a range that is not mapped
		a.memory = nil
	}
}
