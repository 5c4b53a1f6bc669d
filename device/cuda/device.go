package cuda

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/internal/mappings"
)

// Config chooses a GPU. The zero value is the first.
type Config struct {
	Ordinal int
	// Peers lists other GPUs whose kernels may read and write this one's memory. See also [Device.AllowPeer].
	Peers []int
}

// Device implements [device.Device], [device.Pager], [device.Pinner], [device.Timer],
// [device.Binder], [device.Aliaser], [device.Interop], [device.Sharer] and [device.SpanImporter] on a GPU.
// Its streams implement [device.Capturer] and [device.Signaler].
type Device struct {
	driver        *Driver
	api           *api
	gpu           gpu
	context       contextID
	info          device.Info
	form          form   // This is how device memory is made.
	hostForms     []form // These are the ways to make pinned host memory, the best first.
	defaultStream *stream
	counts        bool // The streams can set and wait for counters.
	coherent      bool // The GPU reads Go memory directly, so the driver need not stage it.

	closed atomic.Bool
	users  atomic.Int64 // This counts the calls in progress, and one for being open. The last user releases the context.

	granting sync.RWMutex // It guards form.access, and is taken before a mapping's lock.

	mu   sync.Mutex
	maps mappings.Table[*mapping]
}

// Open opens a GPU. The same one may be opened many times; the devices then
// share a context and nothing else.
func (d *Driver) Open(c Config) (*Device, error) {
	g, err := d.gpu(c.Ordinal)
	if err != nil {
		return nil, err
	}
	dev := &Device{driver: d, api: d.api, gpu: g, info: device.Info{Backend: "cuda", Ordinal: c.Ordinal, HoldsData: true}}
	dev.defaultStream = &stream{dev: dev}
	if dev.form.access, err = d.accessList(g, c); err != nil {
		return nil, err
	}
	if err := d.api.check("cuDevicePrimaryCtxRetain", d.api.retainContext(&dev.context, g)); err != nil {
		return nil, fmt.Errorf("%v: %w", dev.info, err)
	}
	dev.users.Store(1)
	if err := dev.Do(dev.describe); err != nil {
		return nil, errors.Join(fmt.Errorf("%v: %w", dev.info, err), dev.leave())
	}
	dev.maps = mappings.New[*mapping](dev.info)
	return dev, nil
}

// describe fills in d.info and the forms of memory.
func (d *Device) describe() error {
	a := d.api
	var errs []error
	get := func(attr attribute) (value int32) {
		// A driver calls an attribute that is newer than itself invalid.
		if r := a.attribute(&value, attr, d.gpu); r != errInvalid {
			errs = append(errs, a.check("cuDeviceGetAttribute", r))
		}
		return value
	}
	has := func(attr attribute) bool { return get(attr) != 0 }
	d.form.props = properties{kind: allocationPinned, location: location{kind: locationDevice, id: int32(d.info.Ordinal)}}
	if has(attrPosixHandles) {
		d.form.props.handleTypes = handlePosix
	}
	if has(attrRDMA) {
		d.form.props.rdma = 1
	}
	d.hostForms = hostForms(d.form.access, get(attrHostNode))
	d.info.Multicast = has(attrMulticast)
	d.coherent = has(attrHostPageTables)
	d.counts = has(attrWideCounters) && a.writeValue != nil && a.waitValue != nil
	virtual, fabric := has(attrVirtualMemory), has(attrFabricHandles)
	if err := errors.Join(errs...); err != nil {
		return err
	}
	if !virtual {
		return fmt.Errorf("%w: this GPU has no virtual memory management", ErrUnavailable)
	}

	var name [256]byte
	if err := errors.Join(
		a.check("cuDeviceGetName", a.deviceName(&name[0], int32(len(name)), d.gpu)),
		a.check("cuDeviceGetUuid", a.deviceUUID(&d.info.UUID, d.gpu)),
		a.check("cuDeviceTotalMem", a.deviceMemory(&d.info.Capacity, d.gpu)),
		a.check("cuMemGetAllocationGranularity", a.granularity(&d.info.Granularity, &d.form.props, granularityRecommended)),
	); err != nil {
		return err
	}
	d.info.Name = unix.ByteSliceToString(name[:])
	if fabric {
		return d.tryFabric()
	}
	return nil
}

// Info implements [device.Device].
func (d *Device) Info() device.Info { return d.info }

var errNoFunction = fmt.Errorf("cuda: %w: nil function", device.ErrInvalid)

// Do calls f on one thread, with this GPU's context current and in relaxed
// capture mode. Wrap calls to CUDA libraries in it: a goroutine changes threads,
// and both of those belong to a thread.
func (d *Device) Do(f func() error) (err error) {
	if !d.enter() {
		return d.closedError()
	}
	defer func() {
		if leaveErr := d.leave(); err == nil {
			err = leaveErr
		}
	}()
	if f == nil {
		return errNoFunction
	}
	return d.inContext(f)
}

func (d *Device) inContext(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := d.api.check("cuCtxPushCurrent", d.api.pushContext(d.context)); err != nil {
		return err
	}
	// Popping what was just pushed fails only once the driver has shut down.
	// To report that would disown whatever f has made.
	defer d.api.popContext(nil)
	mode := captureRelaxed
	if err := d.api.check("cuThreadExchangeStreamCaptureMode", d.api.exchangeMode(&mode)); err != nil {
		return err
	}
	defer d.api.exchangeMode(&mode)
	return f()
}

// call makes one driver call in the context.
func (d *Device) call(name string, f func() result) error {
	return d.Do(func() error { return d.api.check(name, f()) })
}

// enter keeps the context alive until leave. Unlike a read lock, it never makes
// Close wait for a call that is stuck in a library.
func (d *Device) enter() bool {
	for {
		n := d.users.Load()
		if n == 0 || d.closed.Load() {
			return false
		}
		if d.users.CompareAndSwap(n, n+1) {
			return true
		}
	}
}

func (d *Device) leave() error {
	if d.users.Add(-1) > 0 {
		return nil
	}
	return d.api.check("cuDevicePrimaryCtxRelease", d.api.releaseContext(d.gpu))
}

// Available implements [device.Device].
func (d *Device) Available() (device.Size, error) {
	var free, total device.Size
	err := d.call("cuMemGetInfo", func() result { return d.api.memoryInfo(&free, &total) })
	return free, err
}

// Close implements [device.Device].
func (d *Device) Close() error {
	if d.closed.Swap(true) {
		return nil
	}
	return errors.Join(d.inContext(d.unmapAll), d.leave())
}
