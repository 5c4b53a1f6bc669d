package host

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/segalloc/segalloc/device"
)

const (
	readWrite = unix.PROT_READ | unix.PROT_WRITE
	anonymous = unix.MAP_PRIVATE | unix.MAP_ANON | unix.MAP_NORESERVE
)

// region is a range of the process's addresses, which several devices may have in their tables.
type region struct {
	whole, aligned []byte // what was mapped, and the part that is handed out

	mu    sync.Mutex // taken after a device's
	users int        // tables
	file  *os.File   // what is under it, if it can be exported by descriptor
}

func newRegion(size, alignment device.Size) (*region, error) {
	whole, err := unix.Mmap(-1, 0, int(size+alignment), readWrite, anonymous)
	if err != nil {
		return nil, fmt.Errorf("%w: mmap of %v: %w", device.ErrOutOfMemory, size, err)
	}
	base := device.Size(uintptr(unsafe.Pointer(&whole[0])))
	return &region{whole: whole, aligned: whole[base.RoundUp(alignment)-base:][:size], users: 1}, nil
}

func (r *region) start() device.Ptr { return device.Ptr(unsafe.Pointer(&r.aligned[0])) }

// cover maps the pages of f over r, or untouched ones if f is nil.
func (r *region) cover(f *os.File) error {
	fd, flags := -1, anonymous
	if f != nil {
		fd, flags = int(f.Fd()), unix.MAP_SHARED
	}
	if _, err := unix.MmapPtr(fd, 0, unsafe.Pointer(&r.aligned[0]), uintptr(len(r.aligned)), readWrite, flags|unix.MAP_FIXED); err != nil {
		return fmt.Errorf("mmap over %v: %w", r.start(), err)
	}
	return nil
}

// renew puts untouched pages in place of the old ones, since madvise does not drop contents on every system.
func (r *region) renew(inFile bool) (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var spare *os.File
	if inFile {
		if spare, err = memoryFile(int64(len(r.aligned))); err != nil {
			return err
		}
	}
	if err = r.cover(spare); err == nil {
		r.file, spare = spare, r.file
	}
	if spare != nil {
		err = errors.Join(err, spare.Close())
	}
	return err
}

// export returns a new descriptor for the memory.
func (r *region) export() (*os.File, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.file == nil {
		return nil, fmt.Errorf("%w: see Config.Shareable", errors.ErrUnsupported)
	}
	fd, err := unix.FcntlInt(r.file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), r.file.Name()), nil
}

// retain is for a caller that holds the lock of a device that has r.
func (r *region) retain() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.users++
}

// drop ends one table's use. The last gives the addresses back.
func (r *region) drop() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.users == 1 {
		if err := unix.Munmap(r.whole); err != nil {
			return fmt.Errorf("munmap at %v: %w", r.start(), err)
		}
		if r.file != nil {
			_ = r.file.Close() // it has nothing to flush
		}
	}
	r.users--
	return nil
}
