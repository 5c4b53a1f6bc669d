// Package host is a device made of CPU memory, with streams that really run
// behind the caller. Memory costs nothing until it is touched.
//
// Work that meets memory unmapped under it fails its stream for good, as a
// fault does on a GPU; it does not crash the process.
package host

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/internal/mappings"
)

// Config describes a host device. The zero value is ready to use.
type Config struct {
	Ordinal  int
	Capacity device.Size // the most that may be mapped; 512 GiB if zero
}

// Device implements [device.Device] on CPU memory.
type Device struct {
	info       device.Info
	standard   *Stream
	lastStream atomic.Uintptr
	closed     atomic.Bool

	mu   sync.RWMutex // read-held while a copy runs
	maps mappings.Table[region]
}

// region is an anonymous mapping, and the aligned part of it that is handed out.
type region struct{ whole, aligned []byte }

// Open returns a new device. Devices share nothing.
func Open(c Config) (*Device, error) {
	info, err := mappings.StandIn("host", "CPU memory", c.Ordinal, c.Capacity)
	if err != nil {
		return nil, err
	}
	info.HoldsData = true
	d := &Device{info: info, maps: mappings.New[region](info)}
	d.standard = &Stream{dev: d}
	return d, nil
}

// Info implements [device.Device].
func (d *Device) Info() device.Info { return d.info }

func (d *Device) checkOpen() error {
	if d.closed.Load() {
		return fmt.Errorf("%v: device is %w", d.info, device.ErrClosed)
	}
	return nil
}

// Available returns the capacity less what is mapped.
func (d *Device) Available() (device.Size, error) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return d.info.Capacity - d.maps.Used(), d.checkOpen()
}

// Map implements [device.Device].
func (d *Device) Map(size device.Size) (device.Ptr, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.checkOpen(); err != nil {
		return 0, err
	}
	if err := d.maps.Admit(size); err != nil {
		return 0, err
	}
	whole, err := unix.Mmap(-1, 0, int(size+d.info.Granularity),
		unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_NORESERVE)
	if err != nil {
		return 0, fmt.Errorf("%v: %w: mmap of %v: %w", d.info, device.ErrOutOfMemory, size, err)
	}
	base := device.Size(uintptr(unsafe.Pointer(&whole[0])))
	start := base.RoundUp(d.info.Granularity)
	d.maps.Add(device.Ptr(start), size, region{whole, whole[start-base:][:size]})
	return device.Ptr(start), nil
}

// Unmap implements [device.Device].
func (d *Device) Unmap(p device.Ptr) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.checkOpen(); err != nil {
		return err
	}
	return d.unmap(p)
}

// unmap needs d.mu.
func (d *Device) unmap(p device.Ptr) error {
	e, err := d.maps.Remove(p)
	if err != nil {
		return err
	}
	if err := unix.Munmap(e.Value.whole); err != nil {
		d.maps.Add(e.Start, e.Size, e.Value)
		return fmt.Errorf("%v: munmap at %v: %w", d.info, p, err)
	}
	return nil
}

// Bytes returns the n bytes at p themselves, not a copy.
// The slice must not be used once its memory is unmapped.
func (d *Device) Bytes(p device.Ptr, n device.Size) ([]byte, error) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return d.bytes(p, n)
}

// bytes needs d.mu, for reading at least.
func (d *Device) bytes(p device.Ptr, n device.Size) ([]byte, error) {
	if err := d.checkOpen(); err != nil {
		return nil, err
	}
	e, err := d.maps.Find(p, n)
	if err != nil || n == 0 {
		return nil, err
	}
	return e.Value.aligned[p-e.Start:][:n:n], nil
}

// DefaultStream implements [device.Device]. The result is a *[Stream].
func (d *Device) DefaultStream() device.Stream { return d.standard }

// NewStream implements [device.Device]. The result is a *[Stream].
func (d *Device) NewStream() (device.Stream, error) {
	if err := d.checkOpen(); err != nil {
		return nil, err
	}
	return &Stream{dev: d, id: device.StreamID(d.lastStream.Add(1))}, nil
}

// NewEvent implements [device.Device].
func (d *Device) NewEvent() (device.Event, error) {
	if err := d.checkOpen(); err != nil {
		return nil, err
	}
	return &event{dev: d}, nil
}

// Close implements [device.Device].
func (d *Device) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed.Store(true)
	var errs []error
	for _, e := range slices.Collect(d.maps.All()) {
		errs = append(errs, d.unmap(e.Start))
	}
	return errors.Join(errs...)
}
