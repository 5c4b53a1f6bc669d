// Package doctor checks whether a machine can run the allocator with NCCL, and says what to do if not.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/cuda"
)

// Status is the outcome of a check.
type Status string

// The outcomes.
const (
	OK      Status = "ok"
	Warning Status = "warn"
	Failure Status = "fail"
	Skipped Status = "skip"
)

// Check is one finding.
type Check struct {
	Name   string `json:"name"`
	Status Status `json:"status"`
	Detail string `json:"detail"`
	Advice string `json:"advice,omitempty"`
}

// Report is all the findings. It is OK if none is a failure.
type Report struct {
	OK     bool    `json:"ok"`
	Checks []Check `json:"checks"`
}

func (r *Report) add(name string, status Status, detail, advice string) {
	r.Checks = append(r.Checks, Check{name, status, detail, advice})
	r.OK = r.OK && status != Failure
}

func (r *Report) String() string {
	var b strings.Builder
	for _, c := range r.Checks {
		fmt.Fprintf(&b, "%-5s %-10s %s\n", c.Status, c.Name, c.Detail)
		if c.Advice != "" {
			fmt.Fprintf(&b, "%-16s %s\n", "", c.Advice)
		}
	}
	return b.String()
}

// Library is what is known of an NCCL.
type Library struct {
	Path      string
	Version   nccl.Version
	CanRevoke bool
	TermsOn   func(info device.Info, gpus int) nccl.Terms
}

// Machine is what the checks look at.
type Machine interface {
	Driver() (version cuda.Version, gpus int, err error)
	// GPU makes a segment on one, and reads back what it wrote there.
	GPU(ctx context.Context, ordinal int) (info device.Info, available device.Size, err error)
	Fabric(info device.Info) (device.Fabric, error)
	NCCL() (Library, error)
	// Probe runs an all-gather with a process on each of the GPUs, and returns NCCL's log.
	Probe(ctx context.Context, gpus []int) (log string, err error)
}

// Examine runs every check that the earlier ones allow.
func Examine(ctx context.Context, m Machine) *Report {
	r := &Report{OK: true}
	gpus := r.checkGPUs(ctx, m)
	lib, ok := r.checkNCCL(m)
	if !ok || len(gpus) == 0 {
		r.add("zero copy", Skipped, "the probe needs a working GPU and NCCL", "")
		return r
	}
	r.checkTerms(lib.TermsOn(gpus[0], len(gpus)))
	r.checkZeroCopy(ctx, m, lib, gpus)
	return r
}

// checkGPUs returns those that work.
func (r *Report) checkGPUs(ctx context.Context, m Machine) (working []device.Info) {
	version, count, err := m.Driver()
	if err != nil {
		advice := "Install NVIDIA's driver, or put its libcuda.so.1 on LD_LIBRARY_PATH; start a container with --gpus all. Without a GPU, use the host back end."
		if _, loaded := errors.AsType[*cuda.Error](err); loaded {
			advice = "The driver is there but did not start. Check that nvidia-smi works, and that CUDA_VISIBLE_DEVICES names a GPU."
		}
		r.add("driver", Failure, err.Error(), advice)
		return nil
	}
	r.add("driver", OK, fmt.Sprintf("CUDA %v; GPUs visible: %d", version, count), "")
	for ordinal := range count {
		name := fmt.Sprintf("GPU %d", ordinal)
		info, available, err := m.GPU(ctx, ordinal)
		switch {
		case errors.Is(err, device.ErrOutOfMemory):
			r.add(name, Failure, err.Error(), "Its memory is full. nvidia-smi lists the processes that hold it.")
		case err != nil:
			r.add(name, Failure, err.Error(), "Segments need CUDA's virtual memory management. Update the driver; on a vGPU, enable unified memory; check the compute mode with nvidia-smi.")
		default:
			r.add(name, OK, fmt.Sprintf("%s, %v free of %v; segments work", info.Name, available, info.Capacity), "")
			working = append(working, info)
		}
	}
	r.checkFabric(m, working)
	return working
}

func (r *Report) checkNCCL(m Machine) (Library, bool) {
	lib, err := m.NCCL()
	switch {
	case err != nil:
		r.add("NCCL", Failure, err.Error(), "The nvidia-nccl-cu12 and -cu13 Python packages and conda-forge's nccl all hold the library. The allocator alone works without it.")
	case !lib.CanRevoke:
		r.add("NCCL", Warning, fmt.Sprintf("%v (%s) cannot revoke a communicator", lib.Version, lib.Path),
			fmt.Sprintf("Calls are slower, and aborting a hung collective can crash its peers. Upgrade to %v or later.", nccl.RevokeVersion))
	default:
		r.add("NCCL", OK, fmt.Sprintf("%v (%s)", lib.Version, lib.Path), "")
	}
	return lib, err == nil
}

// checkTerms says what a group with a process for each GPU registers.
func (r *Report) checkTerms(terms nccl.Terms) {
	const name = "registers"
	switch {
	case terms.Spans:
		r.add(name, OK, "pages, where each rank has its own process; whole segments where ranks share one", "")
	case terms.Registration == comm.RegisterAll:
		r.add(name, OK, "whole segments, which take more memory than pages: "+terms.Reason, "")
	case terms.Registration == comm.RegisterNothing:
		r.add(name, Warning, "nothing: "+terms.Reason, "Unset the variable, in the environment and in nccl.conf.")
	default:
		r.add(name, Warning, "nothing, where each rank has its own process: "+terms.Reason,
			fmt.Sprintf("Upgrade to %v, set NCCL_NVLS_ENABLE=0, or put the buffers of collectives in a lockstep pool and name it with Hooks.WithPools.", nccl.SpanVersion))
	}
}

func (r *Report) checkZeroCopy(ctx context.Context, m Machine, lib Library, infos []device.Info) {
	const name = "zero copy"
	var working []int
	for _, info := range infos {
		working = append(working, info.Ordinal)
	}
	gpus, where := working[:1], "one rank"
	switch {
	case len(working) > 1:
		gpus, where = working[:2], fmt.Sprintf("GPUs %d and %d", working[0], working[1])
	case lib.Version >= nccl.SharedGPUVersion:
		gpus, where = []int{working[0], working[0]}, fmt.Sprintf("two ranks on GPU %d", working[0])
	}
	log, err := m.Probe(ctx, gpus)
	logged := func(phrases ...string) bool {
		for _, phrase := range phrases {
			if strings.Contains(log, phrase) {
				return true
			}
		}
		return false
	}
	switch {
	case err != nil:
		r.add(name, Failure, fmt.Sprintf("an all-gather (%s) failed: %v", where, err),
			"Check that NCCL was built for this driver's CUDA version, and that /dev/shm has room. Run your program with NCCL_DEBUG=INFO for NCCL's own account.")
	case logged("Skipping registration") || !logged("register comm"):
		r.add(name, Failure, "NCCL does not record registrations", "Unset NCCL_LOCAL_REGISTER=0, NCCL_CUMEM_ENABLE=0 and NCCL_P2P_USE_CUDA_MEMCPY=1, in the environment and in nccl.conf.")
	case len(gpus) == 1:
		r.add(name, Warning, "NCCL records registrations, but one rank cannot show whether it uses them",
			fmt.Sprintf("To find out, run with two GPUs visible, or with NCCL %v or later.", nccl.SharedGPUVersion))
	case logged("failed to IPC register", "failed to NET register"):
		r.add(name, Failure, fmt.Sprintf("NCCL refused the registered memory (%s)", where), "Update NCCL and the driver.")
	case logged("IPC reuse buffer", "NET reuse buffer"):
		if logged(spanNote) {
			where += ", across pages"
		}
		r.add(name, OK, fmt.Sprintf("NCCL used the registered memory in an all-gather (%s)", where), "")
	default:
		r.add(name, Failure, fmt.Sprintf("the all-gather (%s) was right, but NCCL copied through its own buffers", where),
			"Unset NCCL_P2P_DISABLE, NCCL_PROTO and NCCL_ALGO, check peer access with nvidia-smi topo -p2p r, and use the latest NCCL.")
	}
}
