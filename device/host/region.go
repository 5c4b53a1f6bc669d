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
	// Memory is in shared mappings, since the pages of a private one cannot be mapped a second time.
	freshMemory = unix.MAP_SHARED | unix.MAP_ANON | unix.MAP_NORESERVE
	noMemory    = unix.MAP_PRIVATE | unix.MAP_ANON | unix.MAP_NORESERVE
)

// region is a range of the process's addresses, which several devices may have in their tables.
type region struct {
	whole []byte // what to unmap; nil if the addresses are a reservation's
	// aligned is the part that is handed out. In a reservation, its capacity reaches over the later mappings.
	aligned []byte

	mu    sync.Mutex // taken after a device's
	users int        // tables
	file  *os.File   // what is under it, if it can be exported by descriptor
}

// newRegion returns addresses with no memory under them.
func newRegion(size, alignment device.Size) (*region, error) {
	whole, err := unix.Mmap(-1, 0, int(size+alignment), unix.PROT_NONE, noMemory)
	if err != nil {
		return nil, fmt.Errorf("%w: mmap of %v: %w", device.ErrOutOfMemory, size, err)
	}
	base := device.Size(uintptr(unsafe.Pointer(&whole[0])))
	return &region{whole: whole, aligned: whole[base.RoundUp(alignment)-base:][:size], users: 1}, nil
}

func (r *region) start() device.Ptr { return device.Ptr(unsafe.Pointer(&r.aligned[0])) }

// cover maps the pages of f over r, or untouched ones if f is nil.
func (r *region) cover(f *os.File) error {
	if f == nil {
		return r.mapOver(-1, readWrite, freshMemory)
	}
	return r.mapOver(int(f.Fd()), readWrite, unix.MAP_SHARED)
}

func (r *region) mapOver(fd, protection, flags int) error {
	_, err := unix.MmapPtr(fd, 0, unsafe.Pointer(&r.aligned[0]), uintptr(len(r.aligned)), protection, flags|unix.MAP_FIXED)
	return r.failure("mmap", err)
}

// failure describes the error, if any, of a call that maps over r.
func (r *region) failure(call string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, unix.ENOMEM):
		return fmt.Errorf("%w: %s over %v: %w", device.ErrOutOfMemory, call, r.start(), err)
	default:
		return fmt.Errorf("%s over %v: %w", call, r.start(), err)
	}
}

// renew puts untouched pages in place of the old ones, since madvise does not drop contents on every system.
func (r *region) renew(inFile bool) (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var other *os.File
	if inFile {
		if other, err = memoryFile(int64(len(r.aligned))); err != nil {
			return err
		}
	}
	if err = r.cover(other); err == nil {
		r.file, other = other, r.file
	}
	if other != nil {
		err = errors.Join(err, other.Close())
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
		if err := r.vacate(); err != nil {
			return err
		}
		if r.file != nil {
			_ = r.file.Close() // it has nothing to flush
		}
	}
	r.users--
	return nil
}

// vacate takes the memory away. A reservation keeps its addresses, so that nothing else in the process lands there.
func (r *region) vacate() error {
	if r.whole == nil {
		return r.mapOver(-1, unix.PROT_NONE, noMemory)
	}
	if err := unix.Munmap(r.whole); err != nil {
		return fmt.Errorf("munmap at %v: %w", r.start(), err)
	}
	return nil
}
