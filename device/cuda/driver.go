// Package cuda is the device back end for NVIDIA GPUs. It loads the driver at
// run time, so it needs no SDK and no cgo, and a program that imports it starts
// on a machine without a GPU.
//
// Each mapping is one pinned physical allocation that can be exported to other
// processes and used for RDMA: the form that NCCL moves without a copy.
//
// A Device uses the GPU's primary context, the one that the CUDA runtime,
// cuBLAS and NCCL use, so pointers and streams pass freely between them. Every
// call makes that context current on its thread and then restores the old one.
// It does the same with the relaxed capture mode, so that mapping memory or
// querying an event breaks no capture that another library has begun.
package cuda

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/dylib"
)

const libraryName = "libcuda.so.1"

// ErrUnavailable means that the machine has no usable driver or GPU.
var ErrUnavailable = errors.New("CUDA is not available")

// Error is a driver call that failed. With [errors.Is] it matches
// [device.ErrOutOfMemory], [device.ErrInvalid] or [device.ErrFault] where it means that.
type Error struct {
	Call string // such as "cuMemCreate"
	Code int    // the CUresult
	Name string // such as "CUDA_ERROR_OUT_OF_MEMORY"
}

func (e *Error) Error() string { return fmt.Sprintf("%s: %s (%d)", e.Call, e.Name, e.Code) }

// Is maps driver codes to the errors of package device.
func (e *Error) Is(target error) bool {
	return target == device.ErrOutOfMemory && result(e.Code) == errOutOfMemory ||
		target == device.ErrInvalid && result(e.Code).misuse() ||
		target == device.ErrFault && result(e.Code).fatal()
}

func (a *api) check(call string, r result) error {
	if r == success {
		return nil
	}
	e := &Error{Call: call, Code: int(r), Name: "unknown error"}
	var name *byte
	if a.errorName(r, &name) == success {
		e.Name = unix.BytePtrToString(name)
	}
	return e
}

// Version is a CUDA version, as the driver encodes it: 13000 is 13.0.
type Version int

func (v Version) String() string { return fmt.Sprintf("%d.%d", v/1000, v%1000/10) }

// Driver is the loaded CUDA driver.
type Driver struct {
	api     *api
	version Version
	count   int
}

// Load loads and initialises the driver. Its errors wrap [ErrUnavailable].
func Load() (*Driver, error) {
	lib, err := dylib.Open(libraryName)
	if err != nil {
		return nil, fmt.Errorf("%w: no NVIDIA driver: %w", ErrUnavailable, err)
	}
	a, err := bind(lib)
	if err != nil {
		return nil, fmt.Errorf("%w: the driver is too old: %w", ErrUnavailable, err)
	}
	return start(a)
}

func start(a *api) (*Driver, error) {
	var version, count int32
	err := a.check("cuInit", a.init(0))
	if err == nil {
		err = errors.Join(
			a.check("cuDriverGetVersion", a.version(&version)),
			a.check("cuDeviceGetCount", a.deviceCount(&count)))
	}
	if err == nil && count == 0 {
		err = errors.New("the driver sees no GPU")
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	return &Driver{api: a, version: Version(version), count: int(count)}, nil
}

// Version returns the newest CUDA version that the driver supports.
func (d *Driver) Version() Version { return d.version }

// Count returns the number of GPUs that this process can see.
func (d *Driver) Count() int { return d.count }

func (d *Driver) gpu(ordinal int) (g gpu, err error) {
	if ordinal < 0 || ordinal >= d.count {
		return 0, fmt.Errorf("cuda: %w: no GPU %d among the %d visible", device.ErrInvalid, ordinal, d.count)
	}
	err = d.api.check("cuDeviceGet", d.api.deviceGet(&g, int32(ordinal)))
	return g, err
}

// Open loads the driver and opens one GPU.
func Open(c Config) (*Device, error) {
	driver, err := Load()
	if err != nil {
		return nil, err
	}
	return driver.Open(c)
}
