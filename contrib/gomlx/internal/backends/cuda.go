package backends

import (
	"fmt"
	"slices"
	"sync"

	"github.com/gomlx/compute"
	cudabackend "github.com/gomlx/compute-cuda"

	"github.com/segalloc/segalloc/contrib/gomlx/internal/gpus"
	"github.com/segalloc/segalloc/contrib/gomlx/internal/seam"
	"github.com/segalloc/segalloc/device"
)

// The cuda back end calls the driver through one table of Go functions for the whole process, and allocates nothing before its constructor has returned.

var cudaModule = seam.Module{Path: "github.com/gomlx/compute-cuda", Known: "v0.1.10"}

func init() {
	kinds = append(kinds, kind{[]string{cudabackend.BackendName}, newCUDA, newCUDAOnGPU, cudaAddress})
}

// cudaHooks lets one constructor run at a time, since each reads the table and the first changes it.
var cudaHooks struct {
	sync.Mutex
	installed bool
}

func newCUDA(config string) (compute.Backend, error) {
	cudaHooks.Lock()
	defer cudaHooks.Unlock()
	backend, err := cudabackend.New(config)
	if err != nil {
		return nil, err
	}
	if err := hookCUDA(backend); err != nil {
		backend.Finalize()
		return nil, err
	}
	return backend, nil
}

func newCUDAOnGPU(config string, ordinal int) (compute.Backend, error) {
	backend, err := newCUDA(fmt.Sprintf("%s,device=%d", config, ordinal))
	if err == nil {
		// From here on the back end uses this number only to label its buffers. Its context decides the GPU.
		*deviceNumber(seam.Of(backend.(*cudabackend.Backend))) = 0
	}
	return backend, err
}

func deviceNumber(backend seam.Struct) *int {
	return seam.Field[int](backend.In("cfg"), "deviceOrdinal")
}

// hookCUDA prepares a new back end, and redirects the table if no earlier call has. The caller holds the lock of cudaHooks.
func hookCUDA(backend compute.Backend) error {
	concrete, ok := backend.(*cudabackend.Backend)
	if !ok {
		return cudaModule.Refuse(fmt.Errorf("its back end is a %T", backend))
	}
	fields := seam.Of(concrete)
	number := deviceNumber(fields)
	table, err := findTable(fields.In("api"))
	if err != nil {
		return cudaModule.Refuse(err)
	}
	gpu, err := gpus.Open(*number)
	if err != nil {
		return err
	}
	if err := prepareLanes(fields, gpu); err != nil || cudaHooks.installed {
		return err
	}
	undo := table.hook()
	if err := probe(backend, compute.DeviceNum(*number)); err != nil {
		undo()
		return cudaModule.Refuse(err)
	}
	cudaHooks.installed = true
	return nil
}

// cudaTable points at the driver's functions in the back end's table.
type cudaTable struct {
	allocAsync   *func(out *uint64, size, stream uintptr) gpus.Result
	alloc        *func(out *uint64, size uintptr) gpus.Result
	freeAsync    *func(p uint64, stream uintptr) gpus.Result
	free         *func(p uint64) gpus.Result
	trim         *func(pool, keep uintptr) gpus.Result
	errorString  *func(code gpus.Result, text **byte) gpus.Result
	synchronize  *func() gpus.Result
	beginCapture *func(stream uintptr, mode uint32) gpus.Result
	endCapture   *func(stream uintptr, graph *uintptr) gpus.Result
}

func findTable(api seam.Struct) (t cudaTable, err error) {
	known := []string{"cuMemFreeHost"} // This one is not about device memory.
	find(&t.allocAsync, api, "cuMemAllocAsync", &known)
	find(&t.alloc, api, "cuMemAlloc", &known)
	find(&t.freeAsync, api, "cuMemFreeAsync", &known)
	find(&t.free, api, "cuMemFree", &known)
	find(&t.trim, api, "cuMemPoolTrimTo", &known)
	find(&t.errorString, api, "cuGetErrorString", &known)
	find(&t.synchronize, api, "cuCtxSynchronize", &known)
	find(&t.beginCapture, api, "cuStreamBeginCapture", &known)
	find(&t.endCapture, api, "cuStreamEndCapture", &known)
	for _, name := range slices.Concat(api.Names("cuMemAlloc"), api.Names("cuMemFree"), api.Names("cuMemCreate")) {
		if !slices.Contains(known, name) {
			return t, fmt.Errorf("it also gets or frees memory with %s", name)
		}
	}
	return t, api.Err()
}

func find[F any](into **F, api seam.Struct, name string, names *[]string) {
	*into = seam.Field[F](api, name)
	*names = append(*names, name)
}

// hook redirects the table's functions. Memory that an earlier back end has had from the driver still goes back there.
func (t cudaTable) hook() (undo func()) {
	allocAsync, alloc, freeAsync, free, trim, errorString := *t.allocAsync, *t.alloc, *t.freeAsync, *t.free, *t.trim, *t.errorString
	beginCapture, endCapture := *t.beginCapture, *t.endCapture
	// A wait for the device would break another lane's capture, so each capture holds this lock for reading. No capture frees with cuMemFree.
	var captures sync.RWMutex
	*t.beginCapture = func(stream uintptr, mode uint32) gpus.Result {
		captures.RLock()
		r := beginCapture(stream, mode)
		if r != gpus.Success {
			captures.RUnlock()
		}
		return r
	}
	*t.endCapture = func(stream uintptr, graph *uintptr) gpus.Result {
		defer captures.RUnlock()
		return endCapture(stream, graph)
	}
	*t.allocAsync = gpus.AllocAsync
	*t.alloc = gpus.Alloc
	*t.freeAsync = func(p uint64, stream uintptr) gpus.Result {
		if r, ours := gpus.FreeAsync(p, stream); ours {
			return r
		}
		return freeAsync(p, stream)
	}
	*t.free = func(p uint64) gpus.Result {
		captures.Lock()
		defer captures.Unlock()
		if r := (*t.synchronize)(); r != gpus.Success {
			return r
		}
		if r, ours := gpus.Free(p); ours {
			return r
		}
		return free(p)
	}
	// A back end that is finalized trims the driver's pool, so that other programs can have the memory.
	*t.trim = func(pool, keep uintptr) gpus.Result {
		captures.Lock()
		defer captures.Unlock()
		if gpu, err := gpus.Current(); err == nil {
			_ = gpu.Memory.EmptyCache() // The back end ignores the result, and what is left stays in the cache.
		}
		return trim(pool, keep)
	}
	*t.errorString = func(code gpus.Result, text **byte) gpus.Result {
		failure := gpus.TakeFailure()
		if failure == nil {
			return errorString(code, text)
		}
		*text = &[]byte("segalloc: " + failure.Error() + "\x00")[0]
		return gpus.Success
	}
	return func() {
		*t.beginCapture, *t.endCapture = beginCapture, endCapture
		*t.allocAsync, *t.alloc, *t.freeAsync, *t.free, *t.trim, *t.errorString = allocAsync, alloc, freeAsync, free, trim, errorString
	}
}

func cudaAddress(buffer compute.Buffer) (device.Ptr, bool, error) {
	concrete, ok := buffer.(*cudabackend.Buffer)
	if !ok {
		return 0, false, nil
	}
	fields := seam.Of(concrete)
	start, offset := seam.Field[uint64](fields.In("storage"), "ptr"), seam.Field[uintptr](fields, "byteOffset")
	if err := fields.Err(); err != nil {
		return 0, true, err
	}
	return device.Ptr(*start) + device.Ptr(*offset), true, nil
}
