package host

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/internal/mappings"
)

// Reserve implements [device.Aliaser].
func (d *Device) Reserve(size device.Size) (p device.Ptr, err error) {
	err = d.locked(func() error {
		if err := d.maps.CheckSize(size); err != nil {
			return err
		}
		r, err := newRegion(size, d.info.Granularity)
		if err != nil {
			return fmt.Errorf("%v: %w", d.info, err)
		}
		p = r.start()
		d.reservations.Put(p, size, r)
		d.maps.Reserve(mappings.Reservation{Start: p, Size: size})
		return nil
	})
	return p, err
}

// Unreserve implements [device.Aliaser].
func (d *Device) Unreserve(p device.Ptr) error {
	return d.locked(func() error { return d.unreserve(p) })
}

// MapAt implements [device.Aliaser].
func (d *Device) MapAt(at device.Ptr, size device.Size) error {
	return d.locked(func() error {
		if err := d.maps.AdmitAt(at, size); err != nil {
			return err
		}
		return d.place(&entry{Start: at, Size: size, State: mappings.OnDevice}, d.renew)
	})
}

// Alias implements [device.Aliaser]. Both mappings have the same pages of the machine's memory.
func (d *Device) Alias(at, source device.Ptr) error {
	return d.change(mappings.OnDevice, source, func(original *entry) error {
		alias, err := d.maps.Alias(at, original)
		if err != nil {
			return err
		}
		return d.place(alias, func(r *region) (err error) {
			if d.shareable {
				if r.file, err = original.Value.export(); err != nil {
					return err
				}
			}
			return original.Value.mirrorAt(r)
		})
	})
}

// ImportAt implements [device.SpanImporter].
func (d *Device) ImportAt(at device.Ptr, h device.Handle) error {
	source, err := d.obtain(h)
	if err != nil {
		return err
	}
	// To report a failure here would disown the import, and it would cost only addresses.
	defer func() { _ = source.drop() }()
	return d.locked(func() error {
		if err := d.maps.AdmitImport(at, h); err != nil {
			return err
		}
		return d.place(&entry{Start: at, Size: h.Size, State: mappings.Imported}, source.mirrorAt)
	})
}

// place has back put memory under e, which is vacant in a reservation, and enters e in the table. It needs d.mu.
func (d *Device) place(e *entry, back func(*region) error) error {
	reservation, _ := d.reservations.Covering(e.Start, e.Size)
	e.Value = &region{aligned: reservation.Value.aligned[e.Start-reservation.Start:][:e.Size], users: 1}
	if err := back(e.Value); err != nil {
		return fmt.Errorf("%v: %w", d.info, errors.Join(err, e.Value.drop()))
	}
	d.maps.Add(e)
	return nil
}

// mirrorAt maps the pages of r over other too. An old size of 0 makes mremap copy a shared mapping and not move it.
func (r *region) mirrorAt(other *region) error {
	const flags = unix.MREMAP_MAYMOVE | unix.MREMAP_FIXED
	_, _, errno := unix.Syscall6(unix.SYS_MREMAP, uintptr(r.start()), 0, uintptr(len(r.aligned)), flags, uintptr(other.start()), 0)
	if errno != 0 {
		return other.failure("mremap", errno)
	}
	return nil
}
