// Package host is a device made of CPU memory, with streams that really run
// behind the caller. Memory costs nothing until it is touched.
//
// Work that meets memory unmapped or evicted under it fails its stream for good, as a
// fault does on a GPU; it does not crash the process.
//
// Captures keep CUDA's rules. A graph runs its work one piece at a time, in the
// order in which it was enqueued.
package host

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/internal/capture"
	"github.com/segalloc/segalloc/device/internal/mappings"
	"github.com/segalloc/segalloc/internal/extent"
)

// Config describes a host device. The zero value is ready to use.
type Config struct {
	Ordinal   int
	Capacity  device.Size // the most that may be mapped; 512 GiB if zero
	Multicast bool        // what Info reports
	// Shareable puts each mapping in a file in memory, which costs a descriptor, so
	// that other processes can import it. It needs Linux.
	Shareable bool
}

// Device implements [device.Device], [device.Pager], [device.Pinner], [device.Viewer], [device.Timer]
// and [device.Sharer] on CPU memory. On Linux it is also a [device.Aliaser] and a [device.SpanImporter].
type Device struct {
	info          device.Info
	shareable     bool
	defaultStream *Stream
	lastStream    atomic.Uintptr
	closed        atomic.Bool
	captures      *capture.Tracker[step]

	mu           sync.RWMutex // read-held while a copy runs
	maps         mappings.Table[*region]
	extra        map[*entry]int // direct imports of what was in maps already
	reservations extent.Map[*region]
}

// Open returns a new device. Devices share nothing but what they import.
func Open(c Config) (*Device, error) {
	info, err := mappings.StandIn("host", "CPU memory", c.Ordinal, c.Capacity)
	if err != nil {
		return nil, err
	}
	info.HoldsData, info.Multicast = true, c.Multicast
	d := &Device{
		info: info, shareable: c.Shareable, captures: capture.New[step](info),
		maps: mappings.New[*region](info), extra: map[*entry]int{}, reservations: extent.New[*region](),
	}
	d.defaultStream = &Stream{dev: d}
	return d, nil
}

// Info implements [device.Device].
func (d *Device) Info() device.Info { return d.info }

func (d *Device) checkOpen() error {
	if d.closed.Load() {
		return fmt.Errorf("%v: device is %w", d.info, device.ErrClosed)
	}
	return nil
}

// DefaultStream implements [device.Device]. The result is a *[Stream].
func (d *Device) DefaultStream() device.Stream { return d.defaultStream }

// NewStream implements [device.Device]. The result is a *[Stream].
func (d *Device) NewStream() (device.Stream, error) {
	if err := d.checkOpen(); err != nil {
		return nil, err
	}
	return &Stream{dev: d, id: device.StreamID(d.lastStream.Add(1))}, nil
}

// NewEvent implements [device.Device].
func (d *Device) NewEvent() (device.Event, error) {
	if err := d.checkOpen(); err != nil {
		return nil, err
	}
	return &event{dev: d}, nil
}

// Close implements [device.Device].
func (d *Device) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed.Store(true)
	var errs []error
	for _, e := range slices.Collect(d.maps.All()) {
		errs = append(errs, d.forget(e))
	}
	for _, r := range d.maps.Reservations() {
		errs = append(errs, d.unreserve(r.Start))
	}
	return errors.Join(errs...)
}
