package cuda

import (
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/internal/mappings"
)

// mapping is one physical allocation at its own addresses. Each flag says that
// a step is still to be undone, so an Unmap that fails half-way can go on later.
type mapping struct {
	ptr      device.Ptr
	size     device.Size
	physical physicalID

	created, reserved, mapped bool
}

// tryFabric asks for fabric handles too, if they can really be had: GPUs claim
// them on machines that do not permit them.
func (d *Device) tryFabric() error {
	props := d.props
	props.handleTypes |= handleFabric
	var h physicalID
	if d.api.create(&h, d.info.Granularity, &props, 0) != success {
		return nil
	}
	d.props = props
	return d.dismantle(&mapping{physical: h, created: true})
}

// Map implements [device.Device].
func (d *Device) Map(size device.Size) (device.Ptr, error) {
	m := &mapping{size: size}
	err := d.Do(func() error {
		d.mu.Lock()
		err := d.maps.Admit(size, mappings.OnDevice)
		d.mu.Unlock()
		if err != nil {
			return err
		}
		if err = d.build(m); err == nil {
			err = d.keep(m)
		}
		if err != nil {
			return errors.Join(err, d.dismantle(m))
		}
		return nil
	})
	if err != nil {
		return 0, err
	}
	return m.ptr, nil
}

func (d *Device) build(m *mapping) error {
	a := d.api
	if err := a.check("cuMemCreate", a.create(&m.physical, m.size, &d.props, 0)); err != nil {
		return err
	}
	m.created = true
	if err := a.check("cuMemAddressReserve", a.reserve(&m.ptr, m.size, d.info.Granularity, 0, 0)); err != nil {
		return err
	}
	m.reserved = true
	if err := a.check("cuMemMap", a.mapMemory(m.ptr, m.size, 0, m.physical, 0)); err != nil {
		return err
	}
	m.mapped = true
	return a.check("cuMemSetAccess", a.setAccess(m.ptr, m.size, &d.access[0], uintptr(len(d.access))))
}

// keep enters m in the table, unless Close has already swept it.
func (d *Device) keep(m *mapping) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed.Load() {
		return fmt.Errorf("%v: device is %w", d.info, device.ErrClosed)
	}
	d.maps.Add(&mappings.Entry[*mapping]{Start: m.ptr, Size: m.size, Value: m})
	return nil
}

// dismantle gives the addresses back last, so that they name m for as long as any of it is left.
func (d *Device) dismantle(m *mapping) error {
	a := d.api
	if m.mapped {
		if err := a.check("cuMemUnmap", a.unmapMemory(m.ptr, m.size)); err != nil {
			return err
		}
		m.mapped = false
	}
	if m.created {
		if err := a.check("cuMemRelease", a.release(m.physical)); err != nil {
			return err
		}
		m.created = false
	}
	if m.reserved {
		if err := a.check("cuMemAddressFree", a.unreserve(m.ptr, m.size)); err != nil {
			return err
		}
		m.reserved = false
	}
	return nil
}

// Unmap implements [device.Device].
func (d *Device) Unmap(p device.Ptr) error {
	return d.Do(func() error { return d.unmap(p) })
}

func (d *Device) unmap(p device.Ptr) error {
	d.mu.Lock()
	e, err := d.maps.At(p, mappings.OnDevice)
	if err == nil {
		d.maps.Remove(e)
	}
	d.mu.Unlock()
	if err != nil {
		return err
	}
	if err := d.dismantle(e.Value); err != nil {
		return errors.Join(err, d.keep(e.Value))
	}
	return nil
}

func (d *Device) unmapAll() error {
	d.mu.Lock()
	all := slices.Collect(d.maps.All())
	d.mu.Unlock()
	var errs []error
	for _, e := range all {
		errs = append(errs, d.unmap(e.Start))
	}
	return errors.Join(errs...)
}
