package host

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/internal/mappings"
)

// MapShared implements [device.Sharer].
func (d *Device) MapShared(size device.Size) (device.Ptr, error) { return d.MapHost(size) }

// Export implements [device.Sharer]. A descriptor needs Config.Shareable, and there is no fabric.
func (d *Device) Export(p device.Ptr, r device.Route) (device.Handle, error) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	if err := d.checkOpen(); err != nil {
		return device.Handle{}, err
	}
	e, err := d.maps.Exportable(p)
	if err != nil {
		return device.Handle{}, err
	}
	h := device.Handle{Route: r, Size: e.Size, Host: e.State == mappings.OnHost}
	switch r {
	case device.Direct:
		h.Owner, h.Ptr = d, p
	case device.ByDescriptor:
		h.File, err = e.Value.export()
	default:
		err = errRoute(r)
	}
	if err != nil {
		return device.Handle{}, fmt.Errorf("%v: export by %v: %w", d.info, r, err)
	}
	return h, nil
}

func errRoute(r device.Route) error {
	if r == device.ByFabric {
		return errors.ErrUnsupported
	}
	return device.ErrInvalid
}

// Import implements [device.Sharer]. A direct import has its owner's addresses, unless those are a reservation's.
func (d *Device) Import(h device.Handle) (device.Ptr, error) {
	r, err := d.obtain(h)
	if err != nil {
		return 0, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.checkOpen(); err != nil {
		return 0, errors.Join(err, r.drop())
	}
	_, side := mappings.Sides(h)
	if e, err := d.maps.At(r.start(), side); err == nil {
		d.extra[e]++
		return e.Start, r.drop()
	}
	d.maps.Add(&entry{Start: r.start(), Size: h.Size, State: side, Value: r})
	return r.start(), nil
}

// obtain returns a region with the memory of h, for the caller to drop.
func (d *Device) obtain(h device.Handle) (r *region, err error) {
	switch h.Route {
	case device.Direct:
		r, err = d.borrow(h)
	case device.ByDescriptor:
		r, err = d.open(h)
	default:
		err = errRoute(h.Route)
	}
	if err != nil {
		return nil, fmt.Errorf("%v: import by %v: %w", d.info, h.Route, err)
	}
	return r, nil
}

func (d *Device) borrow(h device.Handle) (r *region, err error) {
	owner, _ := h.Owner.(*Device)
	if owner == nil {
		return nil, fmt.Errorf("%w: the owner is not a host device", device.ErrInvalid)
	}
	side, _ := mappings.Sides(h)
	err = owner.change(side, h.Ptr, func(e *entry) error {
		if e.State != side || e.Size != h.Size {
			return fmt.Errorf("%w: the mapping has changed", device.ErrInvalid)
		}
		if owner.maps.IsReserved(h.Ptr) {
			// The owner may map other memory at these addresses while the import lasts.
			r, err = d.fill(h.Size, e.Value.mirrorAt)
			return err
		}
		r = e.Value
		r.retain()
		return nil
	})
	return r, err
}

func (d *Device) open(h device.Handle) (*region, error) {
	// Pages past the end of a file would crash the process.
	if info, err := h.File.Stat(); err != nil || device.Size(info.Size()) != h.Size || h.Size <= 0 {
		return nil, fmt.Errorf("%w: not an open file of %d bytes", device.ErrInvalid, h.Size)
	}
	return d.fill(h.Size, func(r *region) error { return r.cover(h.File) })
}
