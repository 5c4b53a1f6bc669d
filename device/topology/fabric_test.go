//go:build linux && cgo

package topology

import (
	"errors"
	"fmt"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
)

// gpu is what NVML says of one.
type gpu struct {
	fabric nvml.GpuFabricInfo
	result nvml.Return
	mig    bool
}

func joined(cluster [16]byte, clique uint32) gpu {
	return gpu{fabric: nvml.GpuFabricInfo{ClusterUuid: cluster, CliqueId: clique, State: nvml.GPU_FABRIC_STATE_COMPLETED}}
}

func (g gpu) in(state uint8, status nvml.Return) gpu {
	g.fabric.State, g.fabric.Status = state, uint32(status)
	return g
}

// node mocks a machine's NVML. The UUID of the GPU at index i ends in i+1.
func node(gpus ...gpu) *mock.Interface {
	return &mock.Interface{
		InitFunc: func() nvml.Return { return nvml.SUCCESS },
		ExtensionsFunc: func() nvml.ExtendedInterface {
			return &mock.ExtendedInterface{LookupSymbolFunc: func(name string) error {
				if name != "nvmlDeviceGetGpuFabricInfo" {
					return errors.New("undefined symbol")
				}
				return nil
			}}
		},
		DeviceGetHandleByUUIDFunc: func(asked string) (nvml.Device, nvml.Return) {
			for i, g := range gpus {
				if asked == fmt.Sprintf("%s-00000000-0000-0000-0000-%012x", map[bool]string{false: "GPU", true: "MIG"}[g.mig], i+1) {
					return &mock.Device{
						IsMigDeviceHandleFunc: func() (bool, nvml.Return) { return g.mig, nvml.SUCCESS },
						GetGpuFabricInfoFunc:  func() (nvml.GpuFabricInfo, nvml.Return) { return g.fabric, g.result },
					}, nvml.SUCCESS
				}
			}
			return nil, nvml.ERROR_NOT_FOUND
		},
	}
}

// seenByCUDA describes the GPU that NVML has at index.
func seenByCUDA(ordinal, index int) device.Info {
	return device.Info{Backend: "cuda", Ordinal: ordinal, UUID: [16]byte{15: byte(index + 1)}}
}

var rackA, rackB = [16]byte{0xa, 1, 2, 3}, [16]byte{0xb, 1, 2, 3}

func TestFabric(t *testing.T) {
	good := joined(rackA, 7)
	for name, c := range map[string]struct {
		gpu  gpu
		want device.Fabric
		errs []error
	}{
		"joined":                  {gpu: good, want: device.Fabric{Cluster: rackA, Clique: 7}},
		"no cluster":              {gpu: joined([16]byte{}, 32766)},
		"the state is N/A":        {gpu: good.in(nvml.GPU_FABRIC_STATE_NOT_SUPPORTED, nvml.ERROR_UNKNOWN)},
		"the call is unsupported": {gpu: gpu{fabric: good.fabric, result: nvml.ERROR_NOT_SUPPORTED}},
		"the kernel's is older":   {gpu: gpu{fabric: good.fabric, result: nvml.ERROR_FUNCTION_NOT_FOUND}},
		"a MIG instance":          {gpu: gpu{mig: true, result: nvml.ERROR_INVALID_ARGUMENT}},
		"not started":             {gpu: good.in(nvml.GPU_FABRIC_STATE_NOT_STARTED, nvml.SUCCESS), errs: []error{ErrFabricNotReady}},
		"in progress":             {gpu: good.in(nvml.GPU_FABRIC_STATE_IN_PROGRESS, nvml.ERROR_UNKNOWN), errs: []error{ErrFabricNotReady}},
		"joining failed":          {gpu: good.in(nvml.GPU_FABRIC_STATE_COMPLETED, nvml.ERROR_TIMEOUT), errs: []error{ErrFabricFailed, nvml.ERROR_TIMEOUT}},
		"the call fails":          {gpu: gpu{result: nvml.ERROR_GPU_IS_LOST}, errs: []error{nvml.ERROR_GPU_IS_LOST}},
	} {
		got, err := newLibrary(node(c.gpu)).fabric(seenByCUDA(0, 0))
		assert.Equal(t, c.want, got, name)
		assert.Equal(t, c.errs != nil, err != nil, "%s: %v", name, err)
		for _, want := range c.errs {
			assert.ErrorIs(t, err, want, name)
		}
	}
	_, err := Fabric(device.Info{Backend: "host"})
	assert.ErrorIs(t, err, device.ErrInvalid)
}

// The mock panics on any call that it was not given, and the real library kills the process.
func TestAnOldDriverIsNotAskedForItsFabric(t *testing.T) {
	old := node()
	old.DeviceGetHandleByUUIDFunc = func(string) (nvml.Device, nvml.Return) { return &mock.Device{}, nvml.SUCCESS }
	old.ExtensionsFunc = func() nvml.ExtendedInterface {
		return &mock.ExtendedInterface{LookupSymbolFunc: func(string) error { return errors.New("undefined symbol") }}
	}
	got, err := newLibrary(old).fabric(info)
	require.NoError(t, err)
	assert.Zero(t, got)
}

func TestDomainsFromNVML(t *testing.T) {
	type rank struct{ machine, ordinal, index int } // CUDA's ordinal, and NVML's index
	type machines = []nvml.Interface
	pair := func(g gpu) nvml.Interface { return node(g, g) }
	a, b := joined(rackA, 1), joined(rackB, 1)
	oneEach := []rank{{0, 0, 0}, {1, 0, 0}, {2, 0, 0}, {3, 0, 0}}
	twoEach := []rank{{0, 0, 0}, {1, 0, 0}, {0, 1, 1}, {1, 1, 1}}
	for name, c := range map[string]struct {
		machines machines
		ranks    []rank
		want     [][]int
		errs     map[int]error // by rank
	}{
		"two racks":         {machines{pair(a), pair(a), pair(b), pair(b)}, oneEach, [][]int{{0, 1}, {2, 3}}, nil},
		"interleaved ranks": {machines{pair(a), pair(b), pair(a), pair(b)}, append(oneEach, rank{1, 1, 1}), [][]int{{0, 2}, {1, 3, 4}}, nil},
		"two cliques":       {machines{pair(joined(rackA, 0)), pair(a), pair(a), pair(joined(rackA, 0))}, oneEach, [][]int{{0, 3}, {1, 2}}, nil},
		"leading zero bytes": {
			machines{pair(joined([16]byte{15: 1}, 0)), pair(joined([16]byte{15: 1}, 0))}, twoEach, [][]int{{0, 1, 2, 3}}, nil,
		},
		"UUIDs that differ after a zero": {
			machines{pair(joined([16]byte{1, 0, 1}, 1)), pair(joined([16]byte{1, 0, 2}, 1))}, twoEach, [][]int{{0, 2}, {1, 3}}, nil,
		},
		"a UUID of zeros": {machines{pair(joined([16]byte{}, 1)), pair(joined([16]byte{}, 1))}, twoEach, [][]int{{0, 2}, {1, 3}}, nil},
		"CUDA's order is not NVML's": {
			machines{node(a, b), pair(a)}, []rank{{0, 0, 1}, {0, 1, 0}, {1, 0, 0}}, [][]int{{0}, {1, 2}}, nil,
		},
		"a fabric that is not ready": {
			machines{pair(a), pair(a.in(nvml.GPU_FABRIC_STATE_IN_PROGRESS, nvml.SUCCESS))}, twoEach,
			[][]int{{0, 2}, {1, 3}}, map[int]error{1: ErrFabricNotReady, 3: ErrFabricNotReady},
		},
		"no NVML": {
			machines{
				pair(a), nvml.New(nvml.WithLibraryPath(t.TempDir() + "/missing.so")),
				pair(a), &mock.Interface{InitFunc: func() nvml.Return { return nvml.ERROR_DRIVER_NOT_LOADED }},
			}, oneEach, [][]int{{0, 2}, {1}, {3}}, map[int]error{1: ErrNoNVML, 3: ErrNoNVML},
		},
	} {
		var places []device.Place
		for i, r := range c.ranks {
			f, err := newLibrary(c.machines[r.machine]).fabric(seenByCUDA(r.ordinal, r.index))
			assert.ErrorIs(t, err, c.errs[i], "%s: rank %d", name, i)
			places = append(places, device.Place{Machine: fmt.Sprint("node", r.machine), Fabric: f})
		}
		assert.Equal(t, c.want, device.Domains(places), name)
	}
}
