package peer

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/device"
)

// imported is the segments under a peer's block, as this device has them mapped.
type imported struct {
	start    device.Ptr
	mappings []device.Ptr
	reserver device.Aliaser // It is nil unless the mappings lie in addresses that were reserved for them.
}

// importAll maps the segments side by side. Call unmap afterwards, even if it has failed.
func (m *imported) importAll(dev device.Sharer, segments parcel) (err error) {
	if len(segments) == 1 {
		if m.start, err = dev.Import(segments[0]); err == nil {
			m.mappings = []device.Ptr{m.start}
		}
		return err
	}
	importer, ok := dev.(device.SpanImporter)
	if !ok {
		return fmt.Errorf("importing a block that spans pages: %w", errors.ErrUnsupported)
	}
	var total device.Size
	for _, h := range segments {
		total += h.Size
	}
	if m.start, err = importer.Reserve(total); err != nil {
		return err
	}
	m.reserver = importer
	at := m.start
	for _, h := range segments {
		if err := importer.ImportAt(at, h); err != nil {
			return err
		}
		m.mappings = append(m.mappings, at)
		at = at.Add(h.Size)
	}
	return nil
}

func (m *imported) unmap(dev device.Device) error {
	var errs []error
	for _, p := range m.mappings {
		errs = append(errs, dev.Unmap(p))
	}
	if m.reserver != nil {
		errs = append(errs, m.reserver.Unreserve(m.start))
	}
	return errors.Join(errs...)
}
