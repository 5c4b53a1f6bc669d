package cuda

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/internal/mappings"
)

// Reserve implements [device.Aliaser].
func (d *Device) Reserve(size device.Size) (device.Ptr, error) {
	r := mappings.Reservation{Size: size}
	err := d.Do(func() error {
		if err := d.maps.CheckSize(size); err != nil {
			return err
		}
		if size > maxAddresses {
			return fmt.Errorf("%v: %w: cannot reserve %v", d.info, device.ErrOutOfMemory, size)
		}
		if err := d.api.check("cuMemAddressReserve", d.api.reserve(&r.Start, size, d.info.Granularity, 0, 0)); err != nil {
			return err
		}
		if err := d.keepReservation(r); err != nil {
			return errors.Join(err, d.freeAddresses(r))
		}
		return nil
	})
	if err != nil {
		return 0, err
	}
	return r.Start, nil
}

// keepReservation enters r in the table, unless Close has already swept it.
func (d *Device) keepReservation(r mappings.Reservation) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed.Load() {
		return d.closedError()
	}
	d.maps.Reserve(r)
	return nil
}

func (d *Device) reservations() []mappings.Reservation {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.maps.Reservations()
}

// Unreserve implements [device.Aliaser].
func (d *Device) Unreserve(p device.Ptr) error {
	return d.Do(func() error { return d.unreserve(p) })
}

// unreserve takes the reservation out of the table first, since the driver may hand its addresses to another goroutine at once.
func (d *Device) unreserve(p device.Ptr) error {
	d.mu.Lock()
	r, err := d.maps.Unreserve(p)
	d.mu.Unlock()
	if err != nil {
		return err
	}
	if err := d.freeAddresses(r); err != nil {
		return errors.Join(err, d.keepReservation(r))
	}
	return nil
}

func (d *Device) freeAddresses(r mappings.Reservation) error {
	return d.api.check("cuMemAddressFree", d.api.unreserve(r.Start, r.Size))
}

// MapAt implements [device.Aliaser].
func (d *Device) MapAt(at device.Ptr, size device.Size) error {
	d.granting.RLock()
	defer d.granting.RUnlock()
	_, err := d.admit(mappings.OnDevice, func() error { return d.maps.AdmitAt(at, size) }, func() (*mapping, error) {
		return d.complete(&mapping{form: &d.form, ptr: at, size: size, placed: true})
	})
	return err
}

// Alias implements [device.Aliaser].
func (d *Device) Alias(at, source device.Ptr) error {
	d.granting.RLock()
	defer d.granting.RUnlock()
	return d.Do(func() error {
		return d.change(mappings.OnDevice, source, func(original *entry) error { return d.alias(at, original) })
	})
}

// alias needs the lock of the original mapping, which keeps its physical allocation meanwhile.
func (d *Device) alias(at device.Ptr, original *entry) error {
	d.mu.Lock()
	e, err := d.maps.Alias(at, original)
	d.mu.Unlock()
	if err != nil {
		return err
	}
	if !original.Value.created {
		return fmt.Errorf("%v: %w: %v is partly unmapped", d.info, device.ErrInvalid, original.Start)
	}
	m := &mapping{form: &d.form, ptr: at, size: e.Size, placed: true}
	original.Value.alias(m)
	if e.Value, err = d.complete(m); err != nil {
		return err
	}
	if err := d.keep(e); err != nil {
		return errors.Join(err, d.dismantle(m))
	}
	return nil
}
