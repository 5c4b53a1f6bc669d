//go:build linux && cgo

package topology

import (
	"fmt"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/segalloc/segalloc/device"
)

// fabricCall is the first version of the query. It is deprecated, but more drivers
// have it than its successors, which add nothing that a domain depends on.
const fabricCall = "nvmlDeviceGetGpuFabricInfo"

func fabric(info device.Info) (device.Fabric, error) { return system.fabric(info) }

func (l library) fabric(info device.Info) (device.Fabric, error) {
	var none device.Fabric
	lib, gpu, err := l.find(info)
	if err != nil {
		return none, err
	}
	// Calling a function that the driver lacks kills the process.
	if has := lib.Extensions().LookupSymbol(fabricCall) == nil; !has {
		return none, nil
	}
	if mig, r := gpu.IsMigDeviceHandle(); r == nvml.SUCCESS && mig {
		return none, nil // an instance has no NVLink
	}
	f, r := gpu.GetGpuFabricInfo()
	switch {
	case r == nvml.ERROR_NOT_SUPPORTED || r == nvml.ERROR_FUNCTION_NOT_FOUND:
		return none, nil
	case r != nvml.SUCCESS:
		return none, fmt.Errorf("%v: %s: %w", info, fabricCall, r)
	case f.State == nvml.GPU_FABRIC_STATE_NOT_SUPPORTED:
		return none, nil
	case f.State != nvml.GPU_FABRIC_STATE_COMPLETED:
		return none, fmt.Errorf("%v: %w", info, ErrFabricNotReady)
	case nvml.Return(f.Status) != nvml.SUCCESS:
		return none, fmt.Errorf("%v: %w: %w", info, ErrFabricFailed, nvml.Return(f.Status))
	case f.ClusterUuid == none.Cluster:
		return none, nil // NVSwitch inside one machine
	}
	return device.Fabric{Cluster: f.ClusterUuid, Clique: f.CliqueId}, nil
}
