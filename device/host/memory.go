package host

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/internal/mappings"
)

type entry = mappings.Entry[*region]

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
	r, err := d.fill(size, d.renew)
	if err != nil {
		return 0, fmt.Errorf("%v: %w", d.info, err)
	}
	d.maps.Add(&entry{Start: r.start(), Size: size, State: side, Value: r})
	return r.start(), nil
}

// fill returns a region at fresh addresses, under which back has put memory.
func (d *Device) fill(size device.Size, back func(*region) error) (*region, error) {
	r, err := newRegion(size, d.info.Granularity)
	if err != nil {
		return nil, err
	}
	if err := back(r); err != nil {
		return nil, errors.Join(err, r.drop())
	}
	return r, nil
}

func (d *Device) renew(r *region) error { return r.renew(d.shareable) }

// locked calls f under d.mu, if the device is open.
func (d *Device) locked(f func() error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.checkOpen(); err != nil {
		return err
	}
	return f()
}

// change calls f, under d.mu, on the mapping that starts at p.
func (d *Device) change(side mappings.State, p device.Ptr, f func(*entry) error) error {
	return d.locked(func() error {
		e, err := d.maps.At(p, side)
		if err != nil {
			return err
		}
		return f(e)
	})
}

// Unmap implements [device.Device].
func (d *Device) Unmap(p device.Ptr) error { return d.change(mappings.OnDevice, p, d.release) }

// UnmapHost implements [device.Pinner].
func (d *Device) UnmapHost(p device.Ptr) error { return d.change(mappings.OnHost, p, d.release) }

// release ends one use of e. It needs d.mu.
func (d *Device) release(e *entry) error {
	if d.extra[e] > 0 {
		d.extra[e]--
		return nil
	}
	return d.forget(e)
}

// forget ends all uses of e. It needs d.mu.
func (d *Device) forget(e *entry) error {
	if err := e.Value.drop(); err != nil {
		return fmt.Errorf("%v: %w", d.info, err)
	}
	d.maps.Remove(e)
	delete(d.extra, e)
	return nil
}

// unreserve needs d.mu.
func (d *Device) unreserve(p device.Ptr) error {
	reservation, err := d.maps.Unreserve(p)
	if err != nil {
		return err
	}
	addresses, _ := d.reservations.Get(p)
	if err := addresses.Value.drop(); err != nil {
		d.maps.Reserve(reservation)
		return fmt.Errorf("%v: %w", d.info, err)
	}
	d.reservations.Delete(p)
	return nil
}

// Evict implements [device.Pager].
func (d *Device) Evict(p device.Ptr) error {
	return d.change(mappings.OnDevice, p, func(e *entry) error {
		if err := d.maps.Pageable(e); err != nil {
			return err
		}
		if err := d.renew(e.Value); err != nil {
			return fmt.Errorf("%v: %w", d.info, err)
		}
		d.maps.Set(e, mappings.Evicted)
		return nil
	})
}

// Restore implements [device.Pager].
func (d *Device) Restore(p device.Ptr) error { return d.change(mappings.OnDevice, p, d.maps.Restore) }

// Bytes returns the n bytes at p themselves, not a copy. They may span neighbouring mappings of one reservation.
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
