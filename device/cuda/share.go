package cuda

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/internal/mappings"
)

// refusal marks an error with which the driver says that a route is not open here.
func refusal(err error, more ...result) error {
	more = append(more, errInvalidDevice, errNoPeerAccess, errNotPermitted, errNotSupported)
	if e, ok := errors.AsType[*Error](err); ok && slices.Contains(more, result(e.Code)) {
		return fmt.Errorf("%w: %w", errors.ErrUnsupported, err)
	}
	return err
}

// sharedForm returns the form of host memory that can be exported.
func (d *Device) sharedForm() (*form, error) {
	if !d.counts || len(d.hostForms) == 0 {
		return nil, fmt.Errorf("%v: %w: the driver has no counters in shared host memory", d.info, errors.ErrUnsupported)
	}
	f := d.hostForms[0]
	f.props.handleTypes = d.form.props.handleTypes & handlePosix
	return &f, nil
}

// MapShared implements [device.Sharer]. It needs CUDA 12.2. An older driver could register the pages of a shared file
// instead, but to unregister those waits for the GPU and blocks every launch meanwhile.
func (d *Device) MapShared(size device.Size) (device.Ptr, error) {
	return d.mapOn(mappings.OnHost, size, func() (*mapping, error) {
		f, err := d.sharedForm()
		if err != nil {
			return nil, err
		}
		m, err := d.assemble(f, size)
		return m, refusal(err, errInvalid) // what an older driver calls the location
	})
}

// Export implements [device.Sharer].
func (d *Device) Export(p device.Ptr, r device.Route) (h device.Handle, err error) {
	err = d.Do(func() error {
		d.mu.Lock()
		e, err := d.maps.Exportable(p)
		if err == nil {
			h = device.Handle{Route: r, Size: e.Size, Host: e.State == mappings.OnHost}
		}
		d.mu.Unlock()
		if err != nil {
			return err
		}
		return d.withPhysical(h, p, func(m *mapping) error { return d.export(&h, m) })
	})
	if err != nil {
		return device.Handle{}, fmt.Errorf("%v: export by %v: %w", d.info, r, refusal(err))
	}
	return h, nil
}

// withPhysical calls f on the mapping at p, which keeps its physical allocation meanwhile.
func (d *Device) withPhysical(h device.Handle, p device.Ptr, f func(*mapping) error) error {
	side, _ := mappings.Sides(h)
	return d.change(side, p, func(e *entry) error {
		if m := e.Value; !m.created || m.borrowed || m.size != h.Size {
			return fmt.Errorf("%w: %v is not a physical allocation of %d bytes", device.ErrInvalid, p, h.Size)
		}
		return f(e.Value)
	})
}

func (d *Device) export(h *device.Handle, m *mapping) error {
	const call = "cuMemExportToShareableHandle"
	kinds := m.form.props.handleTypes
	switch {
	case h.Route == device.Direct:
		h.Owner, h.Ptr = d, m.ptr
		return nil
	case h.Route == device.ByDescriptor && kinds&handlePosix != 0:
		var fd int32
		err := d.api.check(call, d.api.exportFile(&fd, m.physical, handlePosix, 0))
		if err == nil {
			unix.CloseOnExec(int(fd)) // or a child process could keep the memory
			h.File = os.NewFile(uintptr(fd), "GPU memory")
		}
		return err
	case h.Route == device.ByFabric && kinds&handleFabric != 0:
		return d.api.check(call, d.api.exportFabric(&h.Fabric, m.physical, handleFabric, 0))
	case h.Route == device.ByDescriptor || h.Route == device.ByFabric:
		return errors.ErrUnsupported
	default:
		return device.ErrInvalid
	}
}

// Import implements [device.Sharer]. Every import has addresses of its own.
func (d *Device) Import(h device.Handle) (device.Ptr, error) {
	_, side := mappings.Sides(h)
	p, err := d.mapOn(side, h.Size, func() (m *mapping, err error) {
		f := d.importForm()
		if h.Host {
			if f, err = d.sharedForm(); err != nil {
				return nil, err
			}
		}
		return d.adopt(h, &mapping{form: f, size: h.Size, created: true})
	})
	if err != nil {
		return 0, fmt.Errorf("%v: import by %v: %w", d.info, h.Route, refusal(err))
	}
	return p, nil
}

// ImportAt implements [device.SpanImporter].
func (d *Device) ImportAt(at device.Ptr, h device.Handle) error {
	_, err := d.admit(mappings.Imported, func() error { return d.maps.AdmitImport(at, h) }, func() (*mapping, error) {
		return d.adopt(h, &mapping{form: d.importForm(), ptr: at, size: h.Size, created: true, placed: true})
	})
	if err != nil {
		return fmt.Errorf("%v: import by %v: %w", d.info, h.Route, refusal(err))
	}
	return nil
}

// importForm returns the form of another device's memory, which only this GPU reaches through the import.
func (d *Device) importForm() *form {
	self := location{kind: locationDevice, id: int32(d.info.Ordinal)}
	return &form{access: []access{{location: self, flags: accessReadWrite}}}
}

// adopt completes m with the physical allocation of h.
func (d *Device) adopt(h device.Handle, m *mapping) (made *mapping, err error) {
	var r result
	switch owner, _ := h.Owner.(*Device); {
	case h.Route == device.Direct && owner != nil:
		err = owner.withPhysical(h, h.Ptr, func(original *mapping) (err error) {
			original.alias(m)
			m.borrowed = true
			made, err = d.complete(m)
			return err
		})
		return made, err
	case h.Route == device.ByDescriptor && int(h.File.Fd()) >= 0:
		r = d.api.importFile(&m.physical, h.File.Fd(), handlePosix)
		runtime.KeepAlive(h.File)
	case h.Route == device.ByFabric:
		r = d.api.importFabric(&m.physical, &h.Fabric, handleFabric)
	default:
		return nil, fmt.Errorf("%w: not a handle of a GPU's", device.ErrInvalid)
	}
	if err := d.api.check("cuMemImportFromShareableHandle", r); err != nil {
		return nil, err
	}
	return d.complete(m)
}
