package cuda

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/internal/mappings"
)

type entry = mappings.Entry[*mapping]

// Map implements [device.Device].
func (d *Device) Map(size device.Size) (device.Ptr, error) {
	d.granting.RLock()
	defer d.granting.RUnlock()
	return d.mapOn(mappings.OnDevice, size, func() (*mapping, error) { return d.assemble(&d.form, size) })
}

// mapOn enters what obtain makes in the table, if a mapping of this size fits.
func (d *Device) mapOn(side mappings.State, size device.Size, obtain func() (*mapping, error)) (device.Ptr, error) {
	return d.admit(side, func() error { return d.maps.Admit(size, side) }, obtain)
}

// admit enters what obtain makes in the table, if check passes. Only check runs under d.mu.
func (d *Device) admit(side mappings.State, check func() error, obtain func() (*mapping, error)) (p device.Ptr, err error) {
	err = d.Do(func() error {
		if err := d.locked(check); err != nil {
			return err
		}
		m, err := obtain()
		if err != nil {
			return err
		}
		if err := d.keep(&entry{Start: m.ptr, Size: m.size, State: side, Value: m}); err != nil {
			return errors.Join(err, d.dismantle(m))
		}
		p = m.ptr
		return nil
	})
	return p, err
}

func (d *Device) locked(f func() error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return f()
}

// keep enters e in the table, unless Close has already swept it.
func (d *Device) keep(e *entry) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed.Load() {
		return d.closedError()
	}
	d.maps.Add(e)
	return nil
}

func (d *Device) closedError() error { return fmt.Errorf("%v: device is %w", d.info, device.ErrClosed) }

func (d *Device) at(p device.Ptr, side mappings.State) (*entry, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.maps.At(p, side)
}

// change calls f on the mapping that starts at p, with that mapping's lock held.
func (d *Device) change(side mappings.State, p device.Ptr, f func(*entry) error) error {
	e, err := d.at(p, side)
	if err != nil {
		return err
	}
	e.Value.mu.Lock()
	defer e.Value.mu.Unlock()
	if now, _ := d.at(p, side); now != e {
		return fmt.Errorf("%v: %w: %v was unmapped by another call", d.info, device.ErrInvalid, p)
	}
	return f(e)
}

// Unmap implements [device.Device].
func (d *Device) Unmap(p device.Ptr) error {
	return d.Do(func() error { return d.change(mappings.OnDevice, p, d.unmap) })
}

// unmap takes e out of the table first, since the driver may hand its addresses
// to another goroutine at once. It needs the mapping's lock.
func (d *Device) unmap(e *entry) error {
	d.mu.Lock()
	d.maps.Remove(e)
	d.mu.Unlock()
	if err := d.dismantle(e.Value); err != nil {
		return errors.Join(err, d.keep(e))
	}
	return nil
}

// entries returns a copy of the table.
func (d *Device) entries() (all []entry) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for e := range d.maps.All() {
		all = append(all, *e)
	}
	return all
}

func (d *Device) unmapAll() error {
	var errs []error
	for _, e := range d.entries() {
		errs = append(errs, d.change(e.State, e.Start, d.unmap))
	}
	for _, r := range d.reservations() {
		errs = append(errs, d.unreserve(r.Start))
	}
	return errors.Join(errs...)
}

// Evict implements [device.Pager].
func (d *Device) Evict(p device.Ptr) error { return d.page(p, d.strip) }

// Restore implements [device.Pager]. When it fails, the mapping has no memory.
func (d *Device) Restore(p device.Ptr) error {
	d.granting.RLock()
	defer d.granting.RUnlock()
	return d.page(p, func(m *mapping) error {
		if m.usable {
			return nil
		}
		if err := d.build(m); err != nil {
			return errors.Join(err, d.strip(m))
		}
		return nil
	})
}

// page calls f on a mapping of device memory that is not imported, and notes in the table how far it got.
func (d *Device) page(p device.Ptr, f func(*mapping) error) error {
	return d.Do(func() error {
		return d.change(mappings.OnDevice, p, func(e *entry) error {
			if err := d.locked(func() error { return d.maps.Pageable(e) }); err != nil {
				return err
			}
			err := f(e.Value)
			state := mappings.Evicted
			if e.Value.created {
				state = mappings.OnDevice
			}
			d.mu.Lock()
			defer d.mu.Unlock()
			d.maps.Set(e, state)
			return err
		})
	})
}
