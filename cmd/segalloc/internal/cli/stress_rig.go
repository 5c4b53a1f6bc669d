package cli

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/local"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/cuda"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/hooks"
)

// stressEnv is set before the driver or NCCL reads it.
var stressEnv = map[string]string{
	"NCCL_SOCKET_IFNAME":          "lo", // every rank is in this process
	"NCCL_IB_DISABLE":             "1",
	"NCCL_NVLS_ENABLE":            "0", // the ranks place their blocks differently
	"NCCL_MULTI_RANK_GPU_ENABLE":  "1",
	"CUDA_DEVICE_MAX_CONNECTIONS": "32", // streams that share a hardware queue hide each other's races
}

// rig is the ranks that a stress run uses.
type rig struct {
	devices      []device.Device
	newGroup     func(context.Context, []*hooks.Hooks, ...comm.Option) (comm.Ranks, error)
	communicator string
	notes        []string
}

func openRig(backend segalloc.Backend, ncclPath string) (*rig, error) {
	r := &rig{newGroup: local.New, communicator: "local"}
	ordinals := []int{0, 1}
	open := func(ordinal int) (device.Device, error) { return host.Open(host.Config{Ordinal: ordinal}) }
	switch backend {
	case segalloc.Sim:
		open = func(ordinal int) (device.Device, error) { return sim.Open(sim.Config{Ordinal: ordinal}) }
		r.notes = append(r.notes, "sim holds no data, so the order of work was checked, and not its bytes")
	case segalloc.CUDA, segalloc.Auto:
		driver, lib, err := loadGPU(ncclPath)
		if backend == segalloc.Auto && errors.Is(err, cuda.ErrUnavailable) {
			r.notes = append(r.notes, noGPUNote)
			break
		}
		if err != nil {
			return nil, err
		}
		open = func(ordinal int) (device.Device, error) { return driver.Open(cuda.Config{Ordinal: ordinal}) }
		r.newGroup, r.communicator = lib.CreateAll, fmt.Sprint("nccl ", lib.Version())
		ordinals, r.notes = placeRanks(driver.Count(), lib.Version())
	}
	for _, ordinal := range ordinals {
		dev, err := open(ordinal)
		if err != nil {
			return nil, errors.Join(err, r.close())
		}
		r.devices = append(r.devices, dev)
	}
	return r, nil
}

func loadGPU(ncclPath string) (*cuda.Driver, *nccl.Library, error) {
	for name, value := range stressEnv {
		if err := os.Setenv(name, value); err != nil {
			return nil, nil, err
		}
	}
	driver, err := cuda.Load()
	if err != nil {
		return nil, nil, err
	}
	lib, err := nccl.Load(ncclPath)
	return driver, lib, err
}

// placeRanks returns each rank's GPU.
func placeRanks(gpus int, version nccl.Version) (ordinals []int, notes []string) {
	switch {
	case gpus > 1:
		return []int{0, 1}, nil
	case version >= nccl.SharedGPUVersion:
		return []int{0, 0}, []string{"the two ranks share the one GPU"}
	}
	return []int{0}, []string{fmt.Sprintf("there is one rank, so nothing is sent or hangs: two on one GPU need NCCL %v", nccl.SharedGPUVersion)}
}

func (r *rig) close() (err error) {
	for _, dev := range r.devices {
		err = errors.Join(err, dev.Close())
	}
	return err
}
