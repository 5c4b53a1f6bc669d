package mappings

import (
	"fmt"

	"github.com/segalloc/segalloc/device"
)

// Reservation is a range of addresses that a [device.Aliaser] has set aside.
type Reservation struct {
	Start device.Ptr
	Size  device.Size
}

// Reserve records a reservation.
func (t *Table[V]) Reserve(r Reservation) { t.reserved.Put(r.Start, r.Size, struct{}{}) }

// Unreserve forgets the reservation that starts at p and returns it, unless it holds a mapping.
func (t *Table[V]) Unreserve(p device.Ptr) (Reservation, error) {
	r, ok := t.reserved.Get(p)
	if !ok {
		return Reservation{}, fmt.Errorf("%v: %w: no reservation starts at %v", t.info, device.ErrInvalid, p)
	}
	if held := t.entries.Overlapping(p, r.Size); len(held) > 0 {
		return Reservation{}, fmt.Errorf("%v: %w: the reservation at %v still has a mapping at %v", t.info, device.ErrInvalid, p, held[0].Start)
	}
	t.reserved.Delete(p)
	return Reservation{p, r.Size}, nil
}

// Reservations returns the reservations in address order.
func (t *Table[V]) Reservations() (all []Reservation) {
	for r := range t.reserved.All() {
		all = append(all, Reservation{r.Start, r.Size})
	}
	return all
}

// IsReserved reports whether p lies in a reservation.
func (t *Table[V]) IsReserved(p device.Ptr) bool {
	_, ok := t.reserved.Covering(p, 1)
	return ok
}

// CheckVacant returns an error unless a mapping of this size can be put at these addresses of a reservation.
func (t *Table[V]) CheckVacant(at device.Ptr, size device.Size) error {
	if err := t.CheckSize(size); err != nil {
		return err
	}
	if at%device.Ptr(t.info.Granularity) != 0 {
		return fmt.Errorf("%v: %w: %v is not a multiple of %v", t.info, device.ErrInvalid, at, t.info.Granularity)
	}
	if _, ok := t.reserved.Covering(at, size); !ok {
		return fmt.Errorf("%v: %w: %v at %v is not inside one reservation", t.info, device.ErrInvalid, size, at)
	}
	if held := t.entries.Overlapping(at, size); len(held) > 0 {
		return fmt.Errorf("%v: %w: %v at %v overlaps the mapping at %v", t.info, device.ErrInvalid, size, at, held[0].Start)
	}
	return nil
}

// AdmitAt returns an error unless new device memory fits, and can be mapped at these addresses.
func (t *Table[V]) AdmitAt(at device.Ptr, size device.Size) error {
	if err := t.CheckVacant(at, size); err != nil {
		return err
	}
	return t.Admit(size, OnDevice)
}

// AdmitImport returns an error unless the memory of h can be mapped at these addresses.
func (t *Table[V]) AdmitImport(at device.Ptr, h device.Handle) error {
	if h.Host {
		return fmt.Errorf("%v: %w: host memory cannot be mapped in a reservation", t.info, device.ErrInvalid)
	}
	return t.CheckVacant(at, h.Size)
}

// Alias returns a mapping of the memory of source at other addresses, for the back end to give a value and to add.
func (t *Table[V]) Alias(at device.Ptr, source *Entry[V]) (*Entry[V], error) {
	if source.State != OnDevice {
		return nil, fmt.Errorf("%v: %w: the mapping at %v is evicted or imported", t.info, device.ErrInvalid, source.Start)
	}
	if err := t.CheckVacant(at, source.Size); err != nil {
		return nil, err
	}
	if source.sharers == nil {
		source.sharers = new(1)
	}
	return &Entry[V]{Start: at, Size: source.Size, State: OnDevice, sharers: source.sharers}, nil
}

// shared reports whether another mapping has the memory of e, which is in the table.
func (e *Entry[V]) shared() bool { return e.sharers != nil && *e.sharers > 1 }
