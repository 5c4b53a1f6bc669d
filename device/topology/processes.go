//go:build linux && cgo

package topology

import (
	"cmp"
	"fmt"
	"math"
	"os"
	"path"
	"slices"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/segalloc/segalloc/device"
)

// hostNamespace is the kernel's fixed name for the first PID namespace.
const hostNamespace = "pid:[4026531836]"

// caller is the process that asks.
type caller struct {
	pid    int
	onHost bool // its PIDs are the host's, and so NVML's
}

func processes(info device.Info) ([]device.Process, error) {
	namespace, _ := os.Readlink("/proc/self/ns/pid") // unreadable counts as a container
	return system.processes(info, caller{pid: os.Getpid(), onHost: namespace == hostNamespace})
}

func (l library) processes(info device.Info, self caller) ([]device.Process, error) {
	lib, gpu, err := l.find(info)
	if err != nil {
		return nil, err
	}
	used, err := usedByPID(gpu)
	if err != nil {
		return nil, fmt.Errorf("%v: %w", info, err)
	}
	_, listed := used[self.pid]
	ours := listed || self.onHost
	delete(used, self.pid)

	var list []device.Process
	for pid, size := range used {
		p := device.Process{PID: pid, Used: size}
		// NVML reads names from our /proc, where a foreign ID is some other process.
		if ours {
			if name, r := lib.SystemGetProcessName(pid); r == nvml.SUCCESS && name != "" {
				p.Name = path.Base(name)
			}
		}
		list = append(list, p)
	}
	slices.SortFunc(list, func(a, b device.Process) int {
		return cmp.Or(cmp.Compare(b.Used, a.Used), cmp.Compare(a.PID, b.PID))
	})
	if !ours && len(list) > 0 {
		return list, fmt.Errorf("%v: %w", info, ErrForeignPIDs)
	}
	return list, nil
}

// usedByPID merges NVML's two lists. A process that is in both has all its memory in each.
func usedByPID(gpu nvml.Device) (map[int]device.Size, error) {
	compute, r := gpu.GetComputeRunningProcesses()
	if r != nvml.SUCCESS {
		return nil, fmt.Errorf("nvmlDeviceGetComputeRunningProcesses: %w", r)
	}
	graphics, r := gpu.GetGraphicsRunningProcesses()
	if r != nvml.SUCCESS && r != nvml.ERROR_NOT_SUPPORTED {
		return nil, fmt.Errorf("nvmlDeviceGetGraphicsRunningProcesses: %w", r)
	}
	used := map[int]device.Size{}
	for _, p := range slices.Concat(compute, graphics) {
		var size device.Size
		if p.UsedGpuMemory <= math.MaxInt64 { // NVML_VALUE_NOT_AVAILABLE is all ones
			size = device.Size(p.UsedGpuMemory)
		}
		used[int(p.Pid)] = max(used[int(p.Pid)], size)
	}
	return used, nil
}
