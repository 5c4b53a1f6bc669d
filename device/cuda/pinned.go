package cuda

import (
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/internal/mappings"
)

// maxAddresses is more than a process has addresses for. The driver is not asked to try.
const maxAddresses = 128 * device.TiB

// hostForms returns the ways to ask the virtual-memory calls for host memory that
// the CPU and the given GPUs can reach: on the GPU's NUMA node, then anywhere.
func hostForms(gpus []access, node int32) []form {
	var forms []form
	for _, at := range []location{{kind: locationHostNode, id: max(node, 0)}, {kind: locationHost}} {
		forms = append(forms, form{
			props:  properties{kind: allocationPinned, location: at},
			access: append(slices.Clone(gpus), access{location: at, flags: accessReadWrite}),
		})
	}
	return forms
}

// MapHost implements [device.Pinner]. The memory comes from the virtual-memory
// calls where the driver allows that, and from cuMemHostAlloc where it does not.
func (d *Device) MapHost(size device.Size) (device.Ptr, error) {
	return d.mapOn(mappings.OnHost, size, func() (*mapping, error) { return d.pin(size) })
}

// pin tries each form, since a driver's attributes do not say what a container permits.
func (d *Device) pin(size device.Size) (*mapping, error) {
	if size > maxAddresses {
		return nil, fmt.Errorf("%v: %w: cannot pin %v", d.info, device.ErrOutOfMemory, size)
	}
	var full error
	for i := range d.hostForms {
		m, err := d.assemble(&d.hostForms[i], size)
		if err == nil {
			return m, nil
		}
		if errors.Is(err, device.ErrOutOfMemory) {
			full = err
		}
	}
	if full != nil {
		return nil, full
	}
	m := &mapping{size: size, usable: true}
	if err := d.api.check("cuMemHostAlloc", d.api.hostAlloc(&m.ptr, size, hostPortable|hostDeviceMapped)); err != nil {
		return nil, err
	}
	return m, nil
}

// UnmapHost implements [device.Pinner]. It does not wait for the GPU, unless
// the memory had to come from cuMemHostAlloc. When it fails, it may be called again.
func (d *Device) UnmapHost(p device.Ptr) error {
	return d.Do(func() error { return d.change(mappings.OnHost, p, d.unmap) })
}

// HostBytes implements [device.Pinner].
func (d *Device) HostBytes(p device.Ptr, n device.Size) ([]byte, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed.Load() {
		return nil, d.closedError()
	}
	e, err := d.maps.FindHost(p, n)
	if e == nil {
		return nil, err
	}
	// The flag changes only while the mapping is out of the table.
	if !e.Value.usable {
		return nil, fmt.Errorf("%v: %w: %v is partly unmapped", d.info, device.ErrInvalid, e.Start)
	}
	// The CPU sees the memory at the same address, and it is not Go's.
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&p)), n), nil
}
