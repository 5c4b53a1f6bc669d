// Package sim is a device of addresses alone, for replays and tests. It is
// deterministic, has a capacity, and lets a test fail or stall any call.
//
// Copies check their ranges and move nothing. Work finishes the moment it is
// enqueued, unless a test holds its stream. Addresses are reused as early as
// possible, so that a stale pointer or registration soon meets new memory.
package sim

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/internal/mappings"
)

// Addresses stay below 2^53, so that JavaScript viewers read them exactly.
const (
	firstAddress device.Ptr = 1 << 40
	endAddress   device.Ptr = 1 << 53
)

// Config describes a simulated device. The zero value is ready to use.
type Config struct {
	Ordinal  int
	Capacity device.Size // 512 GiB if zero
}

// Usage counts what a device's users have not given back.
type Usage struct {
	Mappings, Streams, Events int
	Bytes                     device.Size
}

// Device implements [device.Device] without memory.
type Device struct {
	info     device.Info
	standard *Stream
	hook     atomic.Pointer[func(Call) error]

	mu              sync.Mutex // also guards all streams and events
	maps            mappings.Table[struct{}]
	next            device.Ptr
	vacant          map[device.Size][]device.Ptr
	lastStream      device.StreamID
	streams, events int
	closed          bool
}

// Open returns a new device. Devices share nothing.
func Open(c Config) (*Device, error) {
	info, err := mappings.StandIn("sim", "simulated addresses", c.Ordinal, c.Capacity)
	if err != nil {
		return nil, err
	}
	d := &Device{
		info: info, maps: mappings.New[struct{}](info),
		next: firstAddress, vacant: map[device.Size][]device.Ptr{},
	}
	d.standard = &Stream{dev: d}
	return d, nil
}

// Info implements [device.Device].
func (d *Device) Info() device.Info { return d.info }

// Usage returns what is mapped or open now, the default stream aside.
func (d *Device) Usage() Usage {
	d.mu.Lock()
	defer d.mu.Unlock()
	return Usage{Mappings: d.maps.Len(), Bytes: d.maps.Used(), Streams: d.streams, Events: d.events}
}

// Mapped reports whether the n bytes at p lie inside one mapping.
func (d *Device) Mapped(p device.Ptr, n device.Size) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	_, ok := d.maps.Covering(p, n)
	return ok
}

// Available implements [device.Device].
func (d *Device) Available() (left device.Size, err error) {
	err = d.do(Call{Op: OpAvailable}, func() error {
		left = d.info.Capacity - d.maps.Used()
		return nil
	})
	return left, err
}

// Map implements [device.Device].
func (d *Device) Map(size device.Size) (p device.Ptr, err error) {
	err = d.do(Call{Op: OpMap, Size: size}, func() error {
		if err := d.maps.Admit(size); err != nil {
			return err
		}
		switch vacant := d.vacant[size]; {
		case len(vacant) > 0:
			p, d.vacant[size] = vacant[len(vacant)-1], vacant[:len(vacant)-1]
		case device.Ptr(size) > endAddress-d.next:
			return fmt.Errorf("%v: %w: no addresses left for %v", d.info, device.ErrOutOfMemory, size)
		default:
			p, d.next = d.next, d.next.Add(size)
		}
		d.maps.Add(p, size, struct{}{})
		return nil
	})
	return p, err
}

// Unmap implements [device.Device].
func (d *Device) Unmap(p device.Ptr) error {
	return d.do(Call{Op: OpUnmap, Ptr: p}, func() error {
		e, err := d.maps.Remove(p)
		if err == nil {
			d.vacant[e.Size] = append(d.vacant[e.Size], p)
		}
		return err
	})
}

// DefaultStream implements [device.Device]. The result is a *[Stream].
func (d *Device) DefaultStream() device.Stream { return d.standard }

// NewStream implements [device.Device]. The result is a *[Stream].
func (d *Device) NewStream() (s device.Stream, err error) {
	err = d.do(Call{Op: OpNewStream}, func() error {
		d.lastStream++
		d.streams++
		s = &Stream{dev: d, id: d.lastStream}
		return nil
	})
	return s, err
}

// NewEvent implements [device.Device].
func (d *Device) NewEvent() (e device.Event, err error) {
	err = d.do(Call{Op: OpNewEvent}, func() error {
		d.events++
		e = &event{dev: d}
		return nil
	})
	return e, err
}

// Close implements [device.Device].
func (d *Device) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed, d.maps = true, mappings.New[struct{}](d.info)
	return nil
}
