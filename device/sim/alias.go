package sim

import (
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/internal/mappings"
)

// Reserve implements [device.Aliaser].
func (d *Device) Reserve(size device.Size) (p device.Ptr, err error) {
	err = d.do(Call{Op: OpReserve, Size: size}, func() error {
		if err := d.maps.CheckSize(size); err != nil {
			return err
		}
		if p, err = d.takeAddresses(size); err != nil {
			return err
		}
		d.maps.Reserve(mappings.Reservation{Start: p, Size: size})
		return nil
	})
	return p, err
}

// Unreserve implements [device.Aliaser].
func (d *Device) Unreserve(p device.Ptr) error {
	return d.do(Call{Op: OpUnreserve, Ptr: p}, func() error {
		r, err := d.maps.Unreserve(p)
		if err != nil {
			return err
		}
		d.vacant[r.Size] = append(d.vacant[r.Size], p)
		return nil
	})
}

// MapAt implements [device.Aliaser].
func (d *Device) MapAt(at device.Ptr, size device.Size) error {
	return d.do(Call{Op: OpMap, Ptr: at, Size: size}, func() error {
		if err := d.maps.AdmitAt(at, size); err != nil {
			return err
		}
		d.maps.Add(&mappings.Entry[[]byte]{Start: at, Size: size, State: mappings.OnDevice})
		return nil
	})
}

// Alias implements [device.Aliaser].
func (d *Device) Alias(at, source device.Ptr) error {
	return d.do(Call{Op: OpAlias, Ptr: at, Source: source}, func() error {
		original, err := d.maps.At(source, mappings.OnDevice)
		if err != nil {
			return err
		}
		alias, err := d.maps.Alias(at, original)
		if err != nil {
			return err
		}
		d.maps.Add(alias)
		return nil
	})
}
