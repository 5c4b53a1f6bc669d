package gpus

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/cuda"
	"github.com/segalloc/segalloc/streamalloc"
)

// Result is a CUresult.
type Result int32

// These are the driver's results that the calls give of their own accord.
const (
	Success      Result = 0
	invalidValue Result = 1
	OutOfMemory  Result = 2
)

// DriverFunction returns the address of one of the driver's functions.
func DriverFunction(name string) (uintptr, error) {
	driver, err := purego.Dlopen("libcuda.so.1", purego.RTLD_NOW)
	if err != nil {
		return 0, err
	}
	return purego.Dlsym(driver, name)
}

var getDevice = sync.OnceValues(func() (uintptr, error) { return DriverFunction("cuCtxGetDevice") })

// Current returns the allocator of the GPU whose context is current on this thread.
func Current() (*GPU, error) {
	get, err := getDevice()
	if err != nil {
		return nil, err
	}
	var ordinal int32
	if code, _, _ := purego.SyscallN(get, uintptr(unsafe.Pointer(&ordinal))); Result(code) != Success {
		return nil, fmt.Errorf("gomlx: cuCtxGetDevice returned %d", Result(code))
	}
	return Open(int(ordinal))
}

// AllocAsync is cuMemAllocAsync.
func AllocAsync(out *uint64, size, stream uintptr) Result {
	return allocate(out, func(gpu *GPU) (device.Ptr, error) {
		return gpu.byAddress.Alloc(device.Size(size), device.StreamID(stream))
	})
}

// Alloc is cuMemAlloc.
func Alloc(out *uint64, size uintptr) Result {
	return allocate(out, func(gpu *GPU) (device.Ptr, error) {
		b, err := gpu.direct.Alloc(device.Size(size), gpu.idle)
		return b.Ptr(), err
	})
}

func allocate(out *uint64, on func(*GPU) (device.Ptr, error)) Result {
	gpu, err := Current()
	if err != nil {
		return ResultOf(err)
	}
	p, err := on(gpu)
	// The allocator's handler has collected the garbage already, unless the program has given it another.
	if errors.Is(err, alloc.ErrOutOfMemory) && collectIfUseful() {
		p, err = on(gpu)
	}
	*out = uint64(p)
	return ResultOf(err)
}

// FreeAsync is cuMemFreeAsync. It reports false, and does nothing, if the address is not one of the allocators'.
func FreeAsync(p uint64, stream uintptr) (r Result, ours bool) {
	return free(func(gpu *GPU) error { return gpu.byAddress.FreeOn(device.Ptr(p), device.StreamID(stream)) })
}

// Free is FreeAsync for cuMemFree. The caller has waited for the device.
func Free(p uint64) (r Result, ours bool) {
	return free(func(gpu *GPU) error {
		segment, b, _ := gpu.Memory.Lookup(device.Ptr(p))
		if segment.Pool != gpu.direct.Name() || b.Ptr() != device.Ptr(p) {
			return gpu.byAddress.Free(device.Ptr(p))
		}
		if err := gpu.Memory.Free(b); err != nil {
			return err
		}
		_ = gpu.direct.EmptyCache() // The block has been freed, and a segment that is left stays in the cache.
		return nil
	})
}

// free tries each GPU. To close an allocator frees its blocks, so from then on an unknown address is taken for one of those, and is not passed to the driver.
func free(on func(*GPU) error) (r Result, ours bool) {
	for _, gpu := range all() {
		if err := on(gpu); !isElsewhere(err) {
			return ResultOf(err), true
		}
		ours = ours || gpu.isClosed()
	}
	return Success, ours
}

// isElsewhere reports whether the error of a free means that the address is not that allocator's.
func isElsewhere(err error) bool {
	return err != nil && (errors.Is(err, streamalloc.ErrNoBlock) || errors.Is(err, alloc.ErrClosed))
}

func (gpu *GPU) isClosed() bool {
	_, err := gpu.Memory.Resolve(nil)
	return err != nil
}

// A driver's result has no room for a reason, so the latest failure waits here until the back end makes its message.
var (
	unreported atomic.Pointer[error]
	ooms       atomic.Uint64
)

// ResultOf returns the driver's result for an error, which it keeps for TakeFailure.
func ResultOf(err error) Result {
	if err == nil {
		return Success
	}
	unreported.Store(new(err))
	if errors.Is(err, alloc.ErrOutOfMemory) {
		ooms.Add(1)
		return OutOfMemory
	}
	if fromDriver, ok := errors.AsType[*cuda.Error](err); ok {
		return Result(fromDriver.Code)
	}
	return invalidValue
}

// TakeFailure returns the latest failure once, and otherwise nil.
func TakeFailure() error {
	if err := unreported.Swap(nil); err != nil {
		return *err
	}
	return nil
}

// OOMs returns how many calls have run out of memory.
func OOMs() uint64 { return ooms.Load() }
