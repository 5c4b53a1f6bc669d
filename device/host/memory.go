package host

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/internal/mappings"
)

const (
	readWrite = unix.PROT_READ | unix.PROT_WRITE
	anonymous = unix.MAP_PRIVATE | unix.MAP_ANON | unix.MAP_NORESERVE
)

// region is an anonymous mapping, and the aligned part of it that is handed out.
type region struct{ whole, aligned []byte }

type entry = mappings.Entry[region]

// Available returns the capacity less the device memory that is mapped and not evicted.
func (d *Device) Available() (device.Size, error) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return d.maps.Left(), d.checkOpen()
}

// Map implements [device.Device].
func (d *Device) Map(size device.Size) (device.Ptr, error) { return d.mapOn(mappings.OnDevice, size) }

// MapHost implements [device.Pinner]. The pages are not locked: copies here do not need that.
func (d *Device) MapHost(size device.Size) (device.Ptr, error) { return d.mapOn(mappings.OnHost, size) }

func (d *Device) mapOn(side mappings.State, size device.Size) (device.Ptr, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.checkOpen(); err != nil {
		return 0, err
	}
	if err := d.maps.Admit(size, side); err != nil {
		return 0, err
	}
	whole, err := unix.Mmap(-1, 0, int(size+d.info.Granularity), readWrite, anonymous)
	if err != nil {
		return 0, fmt.Errorf("%v: %w: mmap of %v: %w", d.info, device.ErrOutOfMemory, size, err)
	}
	base := device.Size(uintptr(unsafe.Pointer(&whole[0])))
	start := base.RoundUp(d.info.Granularity)
	d.maps.Add(&entry{Start: device.Ptr(start), Size: size, State: side, Value: region{whole, whole[start-base:][:size]}})
	return device.Ptr(start), nil
}

// change calls f, under d.mu, on the mapping that starts at p.
func (d *Device) change(side mappings.State, p device.Ptr, f func(*entry) error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.checkOpen(); err != nil {
		return err
	}
	e, err := d.maps.At(p, side)
	if err != nil {
		return err
	}
	return f(e)
}

// Unmap implements [device.Device].
func (d *Device) Unmap(p device.Ptr) error { return d.change(mappings.OnDevice, p, d.release) }

// UnmapHost implements [device.Pinner].
func (d *Device) UnmapHost(p device.Ptr) error { return d.change(mappings.OnHost, p, d.release) }

// release needs d.mu.
func (d *Device) release(e *entry) error {
	if err := unix.Munmap(e.Value.whole); err != nil {
		return fmt.Errorf("%v: munmap at %v: %w", d.info, e.Start, err)
	}
	d.maps.Remove(e)
	return nil
}

// Evict implements [device.Pager]. It maps untouched pages over the old ones,
// since madvise does not drop contents on every system.
func (d *Device) Evict(p device.Ptr) error {
	return d.change(mappings.OnDevice, p, func(e *entry) error {
		start := unsafe.Pointer(&e.Value.aligned[0])
		if _, err := unix.MmapPtr(-1, 0, start, uintptr(e.Size), readWrite, anonymous|unix.MAP_FIXED); err != nil {
			return fmt.Errorf("%v: mmap over %v: %w", d.info, p, err)
		}
		d.maps.Set(e, mappings.Evicted)
		return nil
	})
}

// Restore implements [device.Pager].
func (d *Device) Restore(p device.Ptr) error { return d.change(mappings.OnDevice, p, d.maps.Restore) }

// Bytes returns the n bytes at p themselves, not a copy.
// The slice must not be used once its memory is unmapped or evicted.
func (d *Device) Bytes(p device.Ptr, n device.Size) ([]byte, error) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return d.bytes(p, n)
}

// HostBytes implements [device.Pinner].
func (d *Device) HostBytes(p device.Ptr, n device.Size) ([]byte, error) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	if err := d.checkOpen(); err != nil {
		return nil, err
	}
	if _, err := d.maps.FindHost(p, n); err != nil {
		return nil, err
	}
	return d.bytes(p, n)
}

// bytes needs d.mu, for reading at least.
func (d *Device) bytes(p device.Ptr, n device.Size) ([]byte, error) {
	if err := d.checkOpen(); err != nil {
		return nil, err
	}
	e, err := d.maps.Find(p, n)
	if e == nil {
		return nil, err
	}
	return e.Value.aligned[p-e.Start:][:n:n], nil
}
