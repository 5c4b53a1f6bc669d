// Package topology reports what only NVML knows about a GPU.
//
// It is the module's only use of cgo, so no other library package imports it.
// NVML is loaded at run time. Without it, without cgo, or off Linux, every call
// returns [ErrNoNVML].
//
// Its binding, go-nvml, leaves NVML's symbols for the loader to resolve at their first call.
// So a program that links this package with cgo does not start under LD_BIND_NOW=1.
package topology

import (
	"errors"

	"github.com/segalloc/segalloc/device"
)

var (
	// ErrNoNVML means that this build or this machine cannot use NVML.
	ErrNoNVML = errors.New("no NVML")
	// ErrForeignPIDs means that NVML seems to number processes as another PID
	// namespace does, so that this process cannot be told from the others.
	ErrForeignPIDs = errors.New("NVML's process IDs are not this container's")
	// ErrFabricNotReady means that the GPU has not yet registered with the fabric manager.
	ErrFabricNotReady = errors.New("the NVLink fabric is not ready")
	// ErrFabricFailed means that the GPU's registration with the fabric manager ended in an error.
	ErrFabricFailed = errors.New("the GPU failed to join the NVLink fabric")
)

// Processes returns the other processes that hold memory on a GPU, the largest
// first. Used is 0 where the driver does not say how much. Call it with the
// device open: it takes finding this process as proof that NVML's IDs are ours.
//
// In a container, a driver may list the container's processes alone, or give the
// host's IDs. Where it gives the host's, Processes returns [ErrForeignPIDs] and
// every process, without names: this one is among them. It cannot detect a host
// ID that happens to equal this process's own.
func Processes(info device.Info) ([]device.Process, error) { return processes(info) }

// Fabric returns the multi-machine NVLink fabric that a GPU is in, for [device.Domains].
// It is zero, with no error, where the GPU or its driver has no such fabric, and for a
// MIG instance. It is also zero with any error, so a caller may go on within the machine.
//
// Only mocks of NVML have reported a fabric to it.
func Fabric(info device.Info) (device.Fabric, error) { return fabric(info) }
