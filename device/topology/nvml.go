//go:build linux && cgo

package topology

import (
	"fmt"
	"sync"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/segalloc/segalloc/device"
)

// system is the machine's NVML. It is never shut down: go-nvml would unload the
// library, and still call it to format an error.
var system = newLibrary(nvml.New())

// library returns NVML once it is initialised. It is the only way to NVML, since
// any call after a failed Init kills the process.
type library func() (nvml.Interface, error)

func newLibrary(lib nvml.Interface) library {
	return sync.OnceValues(func() (nvml.Interface, error) {
		if r := lib.Init(); r != nvml.SUCCESS {
			return nil, fmt.Errorf("%w: nvmlInit: %w", ErrNoNVML, r)
		}
		return lib, nil
	})
}

// find returns NVML and its handle for a GPU or a MIG instance. Ordinals would
// not do: CUDA orders and hides GPUs in its own way.
func (l library) find(info device.Info) (nvml.Interface, nvml.Device, error) {
	u := info.UUID
	if u == [16]byte{} {
		return nil, nil, fmt.Errorf("%v: %w: not a GPU", info, device.ErrInvalid)
	}
	lib, err := l()
	if err != nil {
		return nil, nil, err
	}
	id := fmt.Sprintf("%x-%x-%x-%x-%x", u[:4], u[4:6], u[6:8], u[8:10], u[10:])
	gpu, r := lib.DeviceGetHandleByUUID("GPU-" + id)
	if r == nvml.ERROR_NOT_FOUND {
		gpu, r = lib.DeviceGetHandleByUUID("MIG-" + id)
	}
	if r != nvml.SUCCESS {
		return nil, nil, fmt.Errorf("%v: nvmlDeviceGetHandleByUUID of %s: %w", info, id, r)
	}
	return lib, gpu, nil
}
