package sim

import (
	"fmt"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/internal/mappings"
)

// Addresses stay below 2^53, so that JavaScript viewers read them exactly.
const (
	firstAddress device.Ptr = 1 << 40
	endAddress   device.Ptr = 1 << 53
)

// Mapped reports whether the n bytes at p lie inside one mapping of device or host
// memory, or inside neighbouring mappings of one reservation, with none evicted.
func (d *Device) Mapped(p device.Ptr, n device.Size) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if n == 0 {
		n = 1 // an empty range is inside a mapping if its address is
	}
	_, err := d.maps.Find(p, n)
	return err == nil
}

// Available implements [device.Device].
func (d *Device) Available() (left device.Size, err error) {
	err = d.do(Call{Op: OpAvailable}, func() error {
		left = d.maps.Left()
		return nil
	})
	return left, err
}

// Map implements [device.Device].
func (d *Device) Map(size device.Size) (device.Ptr, error) {
	return d.mapOn(mappings.OnDevice, OpMap, size)
}

// MapHost implements [device.Pinner].
func (d *Device) MapHost(size device.Size) (device.Ptr, error) {
	return d.mapOn(mappings.OnHost, OpMapHost, size)
}

func (d *Device) mapOn(side mappings.State, op Op, size device.Size) (p device.Ptr, err error) {
	err = d.do(Call{Op: op, Size: size}, func() error {
		if err := d.maps.Admit(size, side); err != nil {
			return err
		}
		if p, err = d.takeAddresses(size); err != nil {
			return err
		}
		d.maps.Add(&mappings.Entry[[]byte]{Start: p, Size: size, State: side})
		return nil
	})
	return p, err
}

// takeAddresses prefers those that were given back last. It needs d.mu.
func (d *Device) takeAddresses(size device.Size) (p device.Ptr, err error) {
	switch vacant := d.vacant[size]; {
	case len(vacant) > 0:
		p, d.vacant[size] = vacant[len(vacant)-1], vacant[:len(vacant)-1]
	case device.Ptr(size) > endAddress-d.next:
		return 0, fmt.Errorf("%v: %w: no addresses left for %v", d.info, device.ErrOutOfMemory, size)
	default:
		p, d.next = d.next, d.next.Add(size)
	}
	return p, nil
}

// Unmap implements [device.Device].
func (d *Device) Unmap(p device.Ptr) error { return d.unmapOn(mappings.OnDevice, OpUnmap, p) }

// UnmapHost implements [device.Pinner].
func (d *Device) UnmapHost(p device.Ptr) error { return d.unmapOn(mappings.OnHost, OpUnmapHost, p) }

func (d *Device) unmapOn(side mappings.State, op Op, p device.Ptr) error {
	return d.do(Call{Op: op, Ptr: p}, func() error {
		e, err := d.maps.At(p, side)
		if err != nil {
			return err
		}
		d.maps.Remove(e)
		if !d.maps.IsReserved(p) {
			d.vacant[e.Size] = append(d.vacant[e.Size], p)
		}
		return nil
	})
}

// Evict implements [device.Pager].
func (d *Device) Evict(p device.Ptr) error {
	return d.do(Call{Op: OpEvict, Ptr: p}, func() error {
		e, err := d.maps.At(p, mappings.OnDevice)
		if err != nil {
			return err
		}
		if err := d.maps.Pageable(e); err != nil {
			return err
		}
		d.maps.Set(e, mappings.Evicted)
		return nil
	})
}

// Restore implements [device.Pager].
func (d *Device) Restore(p device.Ptr) error {
	return d.do(Call{Op: OpRestore, Ptr: p}, func() error {
		e, err := d.maps.At(p, mappings.OnDevice)
		if err != nil {
			return err
		}
		return d.maps.Restore(e)
	})
}

// HostBytes implements [device.Pinner]. The first call on an allocation makes
// Go memory for all of it. Copies neither read nor write that memory.
func (d *Device) HostBytes(p device.Ptr, n device.Size) ([]byte, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.checkOpen(); err != nil {
		return nil, err
	}
	e, err := d.maps.FindHost(p, n)
	if e == nil {
		return nil, err
	}
	if e.Value == nil {
		e.Value = make([]byte, e.Size)
	}
	return e.Value[p-e.Start:][:n:n], nil
}
