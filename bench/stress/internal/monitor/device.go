package monitor

import (
	"errors"
	"fmt"
	"sync"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/extent"
)

// Device is a device whose calls the monitor checks. It is a [device.Pinner] and a [device.Binder]
// whatever is inside, and refuses what that cannot do.
type Device struct {
	*Monitor
	inner         device.Device
	outer         device.Device
	name          string
	limit         device.Size
	defaultStream *Stream

	mu           sync.Mutex
	mappings     extent.Map[*Mapping]
	reservations extent.Map[struct{}]
	backed       device.Size // device memory that is mapped and not evicted
	objects      map[*object]bool
	targets      map[*Target]bool // those that have not ended
	streams      int              // counts those that have been made
}

// Watch returns a monitor of dev, on which no more than limit may be mapped. Findings call it by name.
func (mon *Monitor) Watch(name string, dev device.Device, limit device.Size) *Device {
	d := &Device{
		Monitor: mon, inner: dev, name: name, limit: limit,
		mappings: extent.New[*Mapping](), reservations: extent.New[struct{}](),
		objects: map[*object]bool{}, targets: map[*Target]bool{},
	}
	d.defaultStream = &Stream{dev: d, inner: dev.DefaultStream(), ahead: clock{}}
	d.outer = d.withCapabilities()
	return d
}

// withCapabilities returns d with the optional methods for memory that the device inside has.
func (d *Device) withCapabilities() device.Device {
	innerPager, evicts := d.inner.(device.Pager)
	innerAliaser, aliases := d.inner.(device.Aliaser)
	switch {
	case evicts && aliases:
		return &struct {
			*Device
			pager
			aliaser
		}{d, pager{d, innerPager}, aliaser{d, innerAliaser}}
	case evicts:
		return &struct {
			*Device
			pager
		}{d, pager{d, innerPager}}
	case aliases:
		return &struct {
			*Device
			aliaser
		}{d, aliaser{d, innerAliaser}}
	}
	return d
}

// Outer returns what to give the allocator. It is a [device.Pager] or a [device.Aliaser]
// only if the device inside is, since the allocator maps and unmaps in other ways on those.
func (d *Device) Outer() device.Device { return d.outer }

// Info implements [device.Device].
func (d *Device) Info() device.Info { return d.inner.Info() }

// Available implements [device.Device].
func (d *Device) Available() (device.Size, error) {
	if err := d.Faults.inject(callAvailable); err != nil {
		return 0, err
	}
	return d.inner.Available()
}

// Close does nothing: the device inside is its owner's to close.
func (d *Device) Close() error { return nil }

// Do passes f to the Do of the GPU inside, which NCCL needs.
func (d *Device) Do(f func() error) error {
	if gpu, ok := d.inner.(interface{ Do(func() error) error }); ok {
		return gpu.Do(f)
	}
	return fmt.Errorf("%v is not a GPU: %w", d.Info(), errors.ErrUnsupported)
}

// Bind implements [device.Binder].
func (d *Device) Bind(f func(device.Orderer) error) error {
	return device.Bind(d.inner, func(o device.Orderer) error { return f(orderer{o, callBound}) })
}

// object is a stream, an event or a graph.
type object struct {
	what        string
	closeFailed bool // a call to close it was made to fail, and its owner may have had nobody to tell
}

func (d *Device) opened(what string) *object {
	o := &object{what: what}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.objects[o] = true
	return o
}

func (d *Device) close(o *object, c call, f func() error) error {
	err := d.pass(c, f)
	d.mu.Lock()
	defer d.mu.Unlock()
	if o.closeFailed = errors.Is(err, ErrInjected); err == nil {
		delete(d.objects, o)
	}
	return err
}

// Unclosed returns how many streams, events and graphs are open, by kind.
func (d *Device) Unclosed() map[string]int {
	d.mu.Lock()
	defer d.mu.Unlock()
	counts := map[string]int{}
	for o := range d.objects {
		if !o.closeFailed {
			counts[o.what]++
		}
	}
	return counts
}
