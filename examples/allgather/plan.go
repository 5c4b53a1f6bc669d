package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/local"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/device/cuda"
	"github.com/segalloc/segalloc/hooks"
)

// plan says where the ranks run.
type plan struct {
	description string
	backend     segalloc.Backend
	ordinals    []int // each rank's device
	create      func(context.Context, []*hooks.Hooks, ...comm.Option) (comm.Ranks, error)
}

func hostPlan() plan {
	return plan{"No GPU: two local ranks in host memory.", segalloc.Host, []int{0, 1}, local.New}
}

func choosePlan() (plan, error) {
	driver, err := cuda.Load()
	if errors.Is(err, cuda.ErrUnavailable) {
		return hostPlan(), nil
	}
	if err != nil {
		return plan{}, err
	}
	// NCCL reads its settings when it first needs them. All ranks are on this machine.
	if err := errors.Join(os.Setenv("NCCL_SOCKET_IFNAME", "lo"), os.Setenv("NCCL_IB_DISABLE", "1")); err != nil {
		return plan{}, err
	}
	lib, err := nccl.Load("")
	if err != nil {
		return plan{}, err
	}
	p := plan{backend: segalloc.CUDA, create: lib.CreateAll}
	switch {
	case driver.Count() > 1:
		p.ordinals, p.description = []int{0, 1}, "two ranks on two GPUs"
	case lib.Version() >= nccl.SharedGPUVersion:
		p.ordinals, p.description = []int{0, 0}, "two ranks sharing one GPU"
		err = errors.Join(os.Setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1"), os.Setenv("NCCL_NVLS_ENABLE", "0"))
	default:
		p.ordinals, p.description = []int{0}, fmt.Sprintf("one rank; two need a second GPU, or NCCL %v", nccl.SharedGPUVersion)
	}
	p.description = fmt.Sprintf("NCCL %v: %s.", lib.Version(), p.description)
	return p, err
}
