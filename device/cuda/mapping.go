package cuda

import (
	"cmp"
	"errors"
	"sync"

	"github.com/segalloc/segalloc/device"
)

// form says where a physical allocation lies and who may reach it.
type form struct {
	props  properties
	access []access
}

// mapping is one physical allocation at one address. Each flag says that
// a step has been taken, so a call that fails half-way can go on, or back, later.
type mapping struct {
	mu       sync.Mutex // held to change a mapping that is in the table; taken before the device's
	form     *form      // nil for memory from cuMemHostAlloc, which needs no steps
	ptr      device.Ptr
	size     device.Size
	physical physicalID

	created, reserved, mapped, usable bool
	placed                            bool     // its addresses are a reservation's, so it neither reserves nor frees them
	borrowed                          bool     // it is a direct import, which cannot be exported again
	aliases                           *aliases // nil unless physical has been mapped more than once
}

// aliases is the mappings of one physical allocation in this process. They are made and taken down one at a
// time, and the last releases it. CUDA allows a release at any time, but without this care
// driver 580 aborts the process now and then, in cuMemUnmap of shared host memory.
type aliases struct {
	mu    sync.Mutex
	count int
}

// alias makes other a mapping of m's physical allocation. It needs m.mu.
func (m *mapping) alias(other *mapping) {
	if m.aliases == nil {
		m.aliases = &aliases{count: 1}
	}
	m.aliases.mu.Lock()
	defer m.aliases.mu.Unlock()
	m.aliases.count++
	other.physical, other.aliases, other.created = m.physical, m.aliases, true
}

// tryFabric asks for fabric handles too, if they can really be had: GPUs claim
// them on machines that do not permit them.
func (d *Device) tryFabric() error {
	props := d.form.props
	props.handleTypes |= handleFabric
	var h physicalID
	if d.api.create(&h, d.info.Granularity, &props, 0) != success {
		return nil
	}
	d.form.props = props
	d.info.SharesAcrossMachines = true
	return d.strip(&mapping{physical: h, created: true})
}

// assemble makes a mapping, or holds nothing.
func (d *Device) assemble(f *form, size device.Size) (*mapping, error) {
	return d.complete(&mapping{form: f, size: size})
}

// complete builds m, or gives back all of it.
func (d *Device) complete(m *mapping) (*mapping, error) {
	if err := d.build(m); err != nil {
		return nil, errors.Join(err, d.dismantle(m))
	}
	return m, nil
}

// build takes the steps that m lacks.
func (d *Device) build(m *mapping) error {
	a := d.api
	if !m.created {
		if err := a.check("cuMemCreate", a.create(&m.physical, m.size, &m.form.props, 0)); err != nil {
			return err
		}
		m.created = true
	}
	if !m.reserved && !m.placed {
		if err := a.check("cuMemAddressReserve", a.reserve(&m.ptr, m.size, d.info.Granularity, 0, 0)); err != nil {
			return err
		}
		m.reserved = true
	}
	if m.aliases != nil {
		m.aliases.mu.Lock()
		defer m.aliases.mu.Unlock()
	}
	if !m.mapped {
		if err := a.check("cuMemMap", a.mapMemory(m.ptr, m.size, 0, m.physical, 0)); err != nil {
			return err
		}
		m.mapped = true
	}
	err := d.grant(m, m.form.access)
	m.usable = err == nil
	return err
}

// strip gives back the memory of m and keeps its addresses.
func (d *Device) strip(m *mapping) error {
	a, shared := d.api, cmp.Or(m.aliases, &aliases{count: 1})
	shared.mu.Lock()
	defer shared.mu.Unlock()
	if m.mapped {
		if err := a.check("cuMemUnmap", a.unmapMemory(m.ptr, m.size)); err != nil {
			return err
		}
		m.mapped, m.usable = false, false
	}
	if !m.created {
		return nil
	}
	if shared.count == 1 {
		if err := a.check("cuMemRelease", a.release(m.physical)); err != nil {
			return err
		}
	}
	shared.count--
	m.created, m.aliases = false, nil
	return nil
}

// dismantle gives the addresses back last, so that they name m for as long as any of it is left.
func (d *Device) dismantle(m *mapping) error {
	a := d.api
	if m.form == nil {
		return a.check("cuMemFreeHost", a.hostFree(m.ptr))
	}
	if err := d.strip(m); err != nil || !m.reserved {
		return err
	}
	return a.check("cuMemAddressFree", a.unreserve(m.ptr, m.size))
}
