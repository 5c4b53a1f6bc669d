// Package sim is a device of addresses alone, for replays and tests. It is
// deterministic, has a capacity, and lets a test fail or stall any call.
//
// Copies check their ranges and move nothing. Work finishes the moment it is
// enqueued, unless a test holds its stream. Addresses are reused as early as
// possible, so that a stale pointer or registration soon meets new memory.
//
// Captures keep CUDA's rules: a call that would break one on a GPU breaks it here.
package sim

import (
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/internal/capture"
	"github.com/segalloc/segalloc/device/internal/mappings"
)

// Config describes a simulated device. The zero value is ready to use.
type Config struct {
	Ordinal   int
	Capacity  device.Size // 512 GiB if zero
	Multicast bool        // what Info reports
}

// Usage counts what a device's users have not given back.
type Usage struct {
	Mappings                int // of device memory, evicted or not, aliases included
	Reservations            int
	Streams, Events, Graphs int
	Bytes                   device.Size // device memory that is not evicted, once however many mappings it has
	HostBytes               device.Size // pinned host memory
}

// Device implements [device.Device], [device.Pager], [device.Aliaser], [device.Interop] and [device.Pinner] without device memory.
type Device struct {
	info          device.Info
	defaultStream *Stream
	hook          atomic.Pointer[func(Call) error]
	captures      *capture.Tracker[transfer]

	mu                      sync.Mutex             // also guards all streams, events and graphs
	maps                    mappings.Table[[]byte] // the bytes of host memory, once asked for
	next                    device.Ptr
	vacant                  map[device.Size][]device.Ptr
	lastStream              uint64
	byID                    map[device.StreamID]*Stream // These are open.
	holds                   []*hold                     // These are of all streams, closed ones too.
	afterGraph              map[uint64][]func()         // The key is a capture's serial number.
	streams, events, graphs int
	closed                  bool
}

// Open returns a new device. Devices share nothing.
func Open(c Config) (*Device, error) {
	info, err := mappings.StandIn("sim", "simulated addresses", c.Ordinal, c.Capacity)
	if err != nil {
		return nil, err
	}
	info.Multicast = c.Multicast
	d := &Device{
		info: info, maps: mappings.New[[]byte](info), captures: capture.New[transfer](info),
		next: firstAddress, vacant: map[device.Size][]device.Ptr{}, afterGraph: map[uint64][]func(){},
	}
	d.defaultStream = &Stream{dev: d}
	d.byID = map[device.StreamID]*Stream{0: d.defaultStream}
	return d, nil
}

// Info implements [device.Device].
func (d *Device) Info() device.Info { return d.info }

// Usage returns what is mapped or open now, the default stream aside.
func (d *Device) Usage() Usage {
	d.mu.Lock()
	defer d.mu.Unlock()
	return Usage{
		Mappings:     d.maps.Count(mappings.OnDevice) + d.maps.Count(mappings.Evicted),
		Reservations: len(d.maps.Reservations()),
		Streams:      d.streams, Events: d.events, Graphs: d.graphs,
		Bytes: d.maps.Bytes(mappings.OnDevice), HostBytes: d.maps.Bytes(mappings.OnHost),
	}
}

// DefaultStream implements [device.Device]. The result is a *[Stream].
func (d *Device) DefaultStream() device.Stream { return d.defaultStream }

// NewStream implements [device.Device]. The result is a *[Stream].
func (d *Device) NewStream() (s device.Stream, err error) {
	err = d.do(Call{Op: OpNewStream}, func() error {
		s = d.addStream(device.StreamID(d.lastStream + 1))
		return nil
	})
	return s, err
}

// addStream needs the device's lock.
func (d *Device) addStream(id device.StreamID) *Stream {
	d.lastStream++
	d.streams++
	d.byID[id] = &Stream{dev: d, id: id, serial: d.lastStream}
	return d.byID[id]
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
	d.closed, d.maps = true, mappings.New[[]byte](d.info)
	return nil
}
