package monitor

import "github.com/segalloc/segalloc/device"

// aliaser has the methods of a [device.Aliaser].
type aliaser struct {
	dev   *Device
	inner device.Aliaser
}

func (a aliaser) Reserve(size device.Size) (p device.Ptr, err error) {
	if err := a.dev.pass(callReserve, func() error { p, err = a.inner.Reserve(size); return err }); err != nil {
		return 0, err
	}
	a.dev.reserve(p, size)
	return p, nil
}

func (d *Device) reserve(p device.Ptr, size device.Size) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.reservations.Put(p, size, struct{}{})
}

// Unreserve changes the monitor's records first, since the device may hand the addresses out again at once.
func (a aliaser) Unreserve(p device.Ptr) error {
	d := a.dev
	if err := d.Faults.inject(callUnreserve); err != nil {
		return err
	}
	size, err := d.unreserve(p)
	if err != nil {
		return err
	}
	if err = d.gated(func() error { return a.inner.Unreserve(p) }); err != nil {
		d.reserve(p, size)
	}
	return err
}

func (d *Device) unreserve(p device.Ptr) (device.Size, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	r, ok := d.reservations.Get(p)
	if !ok || len(d.mappings.Overlapping(p, r.Size)) > 0 {
		d.found(Violation, "%v is unreserved, and is not an empty reservation", p)
		return 0, errStopped
	}
	d.reservations.Delete(p)
	return r.Size, nil
}

func (a aliaser) MapAt(at device.Ptr, size device.Size) error {
	m := &Mapping{start: at, size: size, memory: new(memory)}
	return a.dev.place(m, callMap, func() error { return a.inner.MapAt(at, size) })
}

func (a aliaser) Alias(at, source device.Ptr) error {
	original, err := a.dev.source(source)
	if err != nil {
		return err
	}
	m := &Mapping{start: at, size: original.size, memory: original.memory}
	return a.dev.place(m, callAlias, func() error { return a.inner.Alias(at, source) })
}

// source returns the mapping at p, if an alias can be made of it.
func (d *Device) source(p device.Ptr) (*Mapping, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	e, ok := d.mappings.Get(p)
	if !ok || e.Value.host || e.Value.evicted {
		d.found(Violation, "an alias is made of %v, where no mapping with memory of the device starts", p)
		return nil, errStopped
	}
	return e.Value, nil
}

// place makes the call that maps m in a reservation.
func (d *Device) place(m *Mapping, c call, f func() error) error {
	if !d.isVacant(m.start, m.size) {
		d.found(Violation, "%v is mapped at addresses that are not vacant in a reservation", m)
		return errStopped
	}
	if err := d.pass(c, f); err != nil {
		return err
	}
	d.enter(m)
	if d.OnPage != nil {
		d.OnPage(c == callAlias)
	}
	return nil
}

func (d *Device) isVacant(p device.Ptr, n device.Size) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	_, reserved := d.reservations.Covering(p, n)
	return reserved && len(d.mappings.Overlapping(p, n)) == 0
}

// AliasesOf returns the other mappings that the memory of each of these has now.
func (d *Device) AliasesOf(mappings []*Mapping) (aliases []*Mapping) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, m := range mappings {
		for _, other := range m.memory.mappings {
			if other != m {
				aliases = append(aliases, other)
			}
		}
	}
	return aliases
}

// ReportReserved reports as leaked each reservation that is left. When says at what point that is.
func (d *Device) ReportReserved(when string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for r := range d.reservations.All() {
		d.found(LeakedSegment, "%v of addresses at %v are still reserved %s", r.Size, r.Start, when)
	}
}
