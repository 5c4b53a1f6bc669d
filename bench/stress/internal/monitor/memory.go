package monitor

import (
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/device"
)

// Mapping is one result of Map, MapHost, MapAt or Alias. Unlike its addresses, it is never used again.
type Mapping struct {
	start         device.Ptr
	size          device.Size
	memory        *memory
	host, evicted bool
	leftShared    bool // its memory had another mapping when it was last evicted
	leaked        bool // it has been reported
	holders       map[*Target]bool
}

// memory is one physical allocation. It stays the same one across an eviction.
type memory struct {
	mappings []*Mapping // that are not evicted
	accesses []access   // that may not have finished
}

// Range returns the addresses of m.
func (m *Mapping) Range() (device.Ptr, device.Size) { return m.start, m.size }

// SharesMemory reports whether m and other are, or were, mappings of one physical allocation.
func (m *Mapping) SharesMemory(other *Mapping) bool { return m.memory == other.memory }

func (m *Mapping) String() string {
	if m.host {
		return fmt.Sprintf("the pinned host segment at %v (%v)", m.start, m.size)
	}
	return fmt.Sprintf("the segment at %v (%v)", m.start, m.size)
}

// MappingsOf returns the mappings that hold the n bytes at p: one, or neighbours in a reservation. If there are none such, it returns nil.
func (d *Device) MappingsOf(p device.Ptr, n device.Size) []*Mapping {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.under(p, n)
}

// under is MappingsOf for a caller that holds d.mu.
func (d *Device) under(p device.Ptr, n device.Size) (found []*Mapping) {
	if e, ok := d.mappings.Covering(p, n); ok {
		return []*Mapping{e.Value}
	}
	if _, ok := d.reservations.Covering(p, n); !ok {
		return nil
	}
	for next := p; next < p.Add(n); {
		e, ok := d.mappings.Covering(next, 1)
		if !ok {
			return nil
		}
		found = append(found, e.Value)
		next = e.Start.Add(e.Size)
	}
	return found
}

// Backed returns the device memory that is mapped and not evicted. A page counts once.
func (d *Device) Backed() device.Size {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.backed
}

// ReportMapped reports as leaked each mapping that is left, once. When says at what point that is.
func (d *Device) ReportMapped(when string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for e := range d.mappings.All() {
		if m := e.Value; !m.leaked {
			m.leaked = true
			d.found(LeakedSegment, "%v is still mapped %s", m, when)
		}
	}
}

// Map implements [device.Device].
func (d *Device) Map(size device.Size) (device.Ptr, error) {
	return d.mapWith(d.inner.Map, size, false)
}

// Unmap implements [device.Device].
func (d *Device) Unmap(p device.Ptr) error { return d.takeAway(d.inner.Unmap, p, false) }

func (d *Device) pinner() (device.Pinner, error) {
	if pinner, ok := d.inner.(device.Pinner); ok {
		return pinner, nil
	}
	return nil, fmt.Errorf("pinned host memory on %v: %w", d.Info(), errors.ErrUnsupported)
}

// MapHost implements [device.Pinner].
func (d *Device) MapHost(size device.Size) (device.Ptr, error) {
	pinner, err := d.pinner()
	if err != nil {
		return 0, err
	}
	return d.mapWith(pinner.MapHost, size, true)
}

// UnmapHost implements [device.Pinner].
func (d *Device) UnmapHost(p device.Ptr) error {
	pinner, err := d.pinner()
	if err != nil {
		return err
	}
	return d.takeAway(pinner.UnmapHost, p, false)
}

// HostBytes implements [device.Pinner]. It takes the caller to be about to write them.
func (d *Device) HostBytes(p device.Ptr, n device.Size) ([]byte, error) {
	pinner, err := d.pinner()
	if err != nil {
		return nil, err
	}
	d.mu.Lock()
	err = d.admit(access{span: span{p, n, true}})
	d.mu.Unlock()
	if err != nil {
		return nil, err
	}
	return pinner.HostBytes(p, n)
}

func (d *Device) mapWith(f func(device.Size) (device.Ptr, error), size device.Size, host bool) (p device.Ptr, err error) {
	if err := d.pass(callMap, func() error { p, err = f(size); return err }); err != nil {
		return 0, err
	}
	d.enter(&Mapping{start: p, size: size, memory: new(memory), host: host})
	return p, nil
}

// enter records a mapping that the device has made.
func (d *Device) enter(m *Mapping) {
	m.holders = map[*Target]bool{}
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, e := range d.mappings.Overlapping(m.start, m.size) {
		d.found(Violation, "the device has mapped %v over %v", m, e.Value)
	}
	d.mappings.Put(m.start, m.size, m)
	d.back(m)
}

// back puts the memory of m under it. It needs d.mu.
func (d *Device) back(m *Mapping) {
	m.memory.mappings = append(m.memory.mappings, m)
	if len(m.memory.mappings) == 1 {
		d.countBacked(m, m.size)
	}
}

// strip takes the memory of m from under it. It needs d.mu.
func (d *Device) strip(m *Mapping) {
	m.memory.mappings = slices.DeleteFunc(m.memory.mappings, func(other *Mapping) bool { return other == m })
	if len(m.memory.mappings) == 0 {
		d.countBacked(m, -m.size)
	}
}

// countBacked adds change to the device memory that is mapped, and checks the limit. It needs d.mu.
func (d *Device) countBacked(m *Mapping, change device.Size) {
	if m.host {
		return
	}
	if d.backed += change; change > 0 && d.backed > d.limit {
		d.found(Violation, "with %v, %v is mapped, and the limit is %v", m, d.backed, d.limit)
	}
}

// takeAway unmaps or evicts. The monitor's records change first, since the device may hand the addresses out again at once.
func (d *Device) takeAway(f func(device.Ptr) error, p device.Ptr, keepAddresses bool) error {
	if err := d.Faults.inject(callUnmap); err != nil {
		return err
	}
	d.mu.Lock()
	e, ok := d.mappings.Get(p)
	if !ok {
		d.mu.Unlock()
		d.found(Violation, "%v is unmapped, and no mapping starts there", p)
		return nil
	}
	m := e.Value
	safe, wasEvicted := d.mayGo(m), m.evicted
	if !wasEvicted {
		m.leftShared = len(m.memory.mappings) > 1
	}
	d.setEvicted(m, true)
	if !keepAddresses {
		d.mappings.Delete(p)
	}
	d.mu.Unlock()
	if !safe {
		return nil
	}
	err := d.gated(func() error { return f(p) })
	if err != nil {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.mappings.Put(p, m.size, m)
		d.setEvicted(m, wasEvicted)
	}
	return err
}

// mayGo checks that nothing still uses or holds a mapping that is to be unmapped or evicted. It needs d.mu.
func (d *Device) mayGo(m *Mapping) bool {
	for r := range m.holders {
		d.found(Violation, "rule 2: %v is unmapped while %q has it registered", m, r.name)
	}
	running := m.running()
	if len(running) > 0 {
		d.found(Violation, "%v is unmapped before %v is known to have finished", m, running[0])
	}
	return len(running)+len(m.holders) == 0
}

// setEvicted records that a mapping has lost or regained its memory. It needs d.mu.
func (d *Device) setEvicted(m *Mapping, evicted bool) {
	switch was := m.evicted; {
	case evicted && !was:
		d.strip(m)
	case was && !evicted:
		d.back(m)
	}
	m.evicted = evicted
}

// pager has the methods of a [device.Pager].
type pager struct {
	dev   *Device
	inner device.Pager
}

func (g pager) Evict(p device.Ptr) error { return g.dev.takeAway(g.inner.Evict, p, true) }

func (g pager) Restore(p device.Ptr) error {
	d := g.dev
	if err := d.pass(callRestore, func() error { return g.inner.Restore(p) }); err != nil {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if e, ok := d.mappings.Get(p); ok {
		if e.Value.leftShared {
			d.found(Violation, "%v was evicted while its memory had another mapping, and now gets memory of its own", e.Value)
		}
		d.setEvicted(e.Value, false)
	}
	return nil
}
