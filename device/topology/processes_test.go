//go:build linux && cgo

package topology

import (
	"math"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock"
	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/device"
)

const uuid = "01020304-0506-0708-090a-0b0c0d0e0f10"

var info = device.Info{Backend: "cuda", UUID: [16]byte{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16}}

// listing is one answer of NVML's.
type listing struct {
	used   map[uint32]uint64
	result nvml.Return
}

func (l listing) get() (list []nvml.ProcessInfo, _ nvml.Return) {
	for pid, used := range l.used {
		list = append(list, nvml.ProcessInfo{Pid: pid, UsedGpuMemory: used})
	}
	return list, l.result
}

// machine has one GPU, and knows the name of process 2 alone.
func machine(id string, compute, graphics listing) library {
	return newLibrary(&mock.Interface{
		InitFunc: func() nvml.Return { return nvml.SUCCESS },
		DeviceGetHandleByUUIDFunc: func(asked string) (nvml.Device, nvml.Return) {
			if asked != id {
				return nil, nvml.ERROR_NOT_FOUND
			}
			return &mock.Device{GetComputeRunningProcessesFunc: compute.get, GetGraphicsRunningProcessesFunc: graphics.get}, nvml.SUCCESS
		},
		SystemGetProcessNameFunc: func(pid int) (string, nvml.Return) {
			if pid != 2 {
				return "", nvml.ERROR_NO_PERMISSION
			}
			return "/usr/bin/python", nvml.SUCCESS
		},
	})
}

func TestProcesses(t *testing.T) {
	type used = map[uint32]uint64
	python := device.Process{PID: 2, Name: "python", Used: 20}
	for name, c := range map[string]struct {
		compute, graphics listing
		onHost            bool
		want              []device.Process
		err               error
	}{
		"others, the largest first": {
			compute: listing{used: used{1: 99, 2: 20, 4: 30, 3: 30}},
			want:    []device.Process{{PID: 3, Used: 30}, {PID: 4, Used: 30}, python},
		},
		"in both lists": {
			compute: listing{used: used{1: 99, 2: 20}}, graphics: listing{used: used{1: 99, 2: 20, 3: 5}},
			want: []device.Process{python, {PID: 3, Used: 5}},
		},
		"size not available": {
			compute: listing{used: used{1: 99, 2: 20, 3: math.MaxUint64}}, graphics: listing{used: used{2: math.MaxUint64}},
			want: []device.Process{python, {PID: 3}},
		},
		"alone":                      {compute: listing{used: used{1: 99}}},
		"nobody":                     {},
		"not listed, on the host":    {compute: listing{used: used{2: 20}}, onHost: true, want: []device.Process{python}},
		"not listed, in a container": {compute: listing{used: used{2: 20}}, want: []device.Process{{PID: 2, Used: 20}}, err: ErrForeignPIDs},
		"no graphics":                {graphics: listing{result: nvml.ERROR_NOT_SUPPORTED}},
		"graphics fails":             {graphics: listing{result: nvml.ERROR_GPU_IS_LOST}, err: nvml.ERROR_GPU_IS_LOST},
		"compute fails":              {compute: listing{result: nvml.ERROR_NO_PERMISSION}, err: nvml.ERROR_NO_PERMISSION},
	} {
		got, err := machine("GPU-"+uuid, c.compute, c.graphics).processes(info, caller{pid: 1, onHost: c.onHost})
		assert.ErrorIs(t, err, c.err, name)
		assert.Equal(t, c.want, got, name)
	}
}

func TestTheGPUIsFoundByUUID(t *testing.T) {
	for id, want := range map[string]error{"GPU-" + uuid: nil, "MIG-" + uuid: nil, "GPU-other": nvml.ERROR_NOT_FOUND} {
		_, err := machine(id, listing{}, listing{}).processes(info, caller{})
		assert.ErrorIs(t, err, want, id)
	}
	_, err := Processes(device.Info{Backend: "host"})
	assert.ErrorIs(t, err, device.ErrInvalid)
}

// The mock panics on any call that it was not given, and the real library kills the process.
func TestNothingIsCalledAfterAFailedInit(t *testing.T) {
	failing := &mock.Interface{InitFunc: func() nvml.Return { return nvml.ERROR_DRIVER_NOT_LOADED }}
	for _, l := range []library{newLibrary(failing), newLibrary(nvml.New(nvml.WithLibraryPath(t.TempDir() + "/missing.so")))} {
		for range 2 {
			_, err := l.processes(info, caller{})
			assert.ErrorIs(t, err, ErrNoNVML)
		}
	}
}
