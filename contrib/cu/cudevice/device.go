// Package cudevice is a device back end built on [gorgonia.org/cu], from segalloc's exported API alone.
//
// It uses the GPU's primary context, and NCCL communicators can attach to its
// allocator. Its memory comes from cuMemAlloc, since cu has no virtual-memory
// calls. So it has no pause, pinned host memory, graphs or peer buffers, and NCCL
// copies its blocks inside a node. Package device/cuda has all of those.
//
// cuMemFree waits for all work on the GPU, and Unmap must not. So while a stream
// of the device is busy, Unmap only sets the memory aside. It is freed once they are
// all idle, or when Map runs out. Streams that were made elsewhere are
// invisible to it, and cuMemFree does wait for those.
package cudevice

import (
	"errors"
	"runtime"
	"sync"

	"gorgonia.org/cu"

	"github.com/segalloc/segalloc/device"
)

// Device attributes that cu has no names for.
const (
	attrHostPageTables cu.DeviceAttribute = 100
	attrMulticast      cu.DeviceAttribute = 132
)

// Config chooses a GPU. The zero value is the first.
type Config struct {
	Ordinal int
}

// Device implements [device.Device], [device.Timer] and [device.Binder] on a GPU.
type Device struct {
	gpu           cu.Device
	context       cu.CUContext
	info          device.Info
	coherent      bool // the GPU uses host memory in place, so a copy is not over when its call returns
	defaultStream *stream

	freeing sync.Mutex // held while what was set aside is freed; taken before mu

	mu            sync.Mutex
	closed        bool
	calls         int       // in progress; after Close, the last releases the context
	mappings      []mapping // by address
	deferredFrees []cu.DevicePtr
	sweeping      bool                 // a timer will look at aside
	pad           bool                 // cuMemAlloc has returned an address that was not aligned
	streams       map[*stream]struct{} // its own
	finalEvents   []*event             // behind the last work of closed streams
}

// Open opens a GPU. The same one may be opened many times, with this package or device/cuda.
func Open(c Config) (*Device, error) {
	count, err := cu.NumDevices()
	if err != nil {
		return nil, check("cuDeviceGetCount", err)
	}
	if c.Ordinal < 0 || c.Ordinal >= count {
		return nil, invalid("no GPU %d among the %d visible", c.Ordinal, count)
	}
	d := &Device{info: device.Info{Backend: "cu", Ordinal: c.Ordinal, Granularity: granularity, HoldsData: true}}
	if d.gpu, err = cu.GetDevice(c.Ordinal); err != nil {
		return nil, check("cuDeviceGet", err)
	}
	if err := d.describe(); err != nil {
		return nil, err
	}
	if d.context, err = d.gpu.RetainPrimaryCtx(); err != nil {
		return nil, check("cuDevicePrimaryCtxRetain", err)
	}
	d.defaultStream = &stream{dev: d}
	d.streams = map[*stream]struct{}{d.defaultStream: {}}
	return d, nil
}

func (d *Device) describe() error {
	name, nameErr := d.gpu.Name()
	id, idErr := d.gpu.UUID()
	total, totalErr := d.gpu.TotalMem()
	d.info.Name, d.info.UUID, d.info.Capacity = name, id, device.Size(total)
	errs := []error{check("cuDeviceGetName", nameErr), check("cuDeviceGetUuid", idErr), check("cuDeviceTotalMem", totalErr)}
	for attr, has := range map[cu.DeviceAttribute]*bool{attrHostPageTables: &d.coherent, attrMulticast: &d.info.Multicast} {
		if value, err := d.gpu.Attribute(attr); !errors.Is(err, cu.InvalidValue) { // which an older driver says
			*has, errs = value != 0, append(errs, check("cuDeviceGetAttribute", err))
		}
	}
	return errors.Join(errs...)
}

// Info implements [device.Device].
func (d *Device) Info() device.Info { return d.info }

// Do calls f on one thread, with this GPU's context current.
func (d *Device) Do(f func() error) error {
	if f == nil {
		return errNoFunction
	}
	return d.do(false, f)
}

// do is Do, and closes the device first if asked. A call that is stuck in the driver holds no lock.
func (d *Device) do(closing bool, f func() error) (err error) {
	d.mu.Lock()
	if d.closed {
		d.mu.Unlock()
		return errDeviceClosed
	}
	d.closed = closing
	d.calls++
	d.mu.Unlock()
	defer func() {
		d.mu.Lock()
		d.calls--
		last := d.closed && d.calls == 0
		d.mu.Unlock()
		if last {
			err = errors.Join(err, check("cuDevicePrimaryCtxRelease", d.gpu.ReleasePrimaryCtx()))
		}
	}()

	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cu.PushCurrentCtx(d.context); err != nil {
		return check("cuCtxPushCurrent", err)
	}
	defer func() { _, _ = cu.PopCurrentCtx() }() // fails only once the driver has shut down
	return f()
}

// Bind implements [device.Binder].
func (d *Device) Bind(f func(device.Orderer) error) error {
	if f == nil {
		return errNoFunction
	}
	return d.Do(func() error { return f(orderer{d}) })
}

// Close implements [device.Device].
func (d *Device) Close() error {
	err := d.do(true, func() error {
		d.mu.Lock()
		for _, m := range d.mappings {
			d.deferredFrees = append(d.deferredFrees, m.base)
		}
		finalEvents := d.finalEvents
		d.mappings, d.finalEvents = nil, nil
		d.mu.Unlock()
		errs := []error{d.freeDeferred()}
		for _, e := range finalEvents {
			errs = append(errs, e.life.end(e.destroy))
		}
		return errors.Join(errs...)
	})
	if errors.Is(err, errDeviceClosed) {
		return nil
	}
	return err
}
