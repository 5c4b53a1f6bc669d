package nccl

import (
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"os"
	"slices"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/internal/ncclenv"
	"github.com/segalloc/segalloc/device"
)

// request is what a rank has been asked to register.
type request uint8

const (
	requestDefault    request = iota
	requestNothing            // It has comm.NoRegistration, or NCCL's registration is switched off.
	requestNamedPools         // Its hooks are from WithPools.
	requestAllPools           // Its hooks are from WithAllPools.
)

// offer is what a rank tells the others when the communicator is made. It travels as its fixed-size fields.
type offer struct {
	Machine, Process identity
	FlagID           uint64 // It is equal on ranks that share an abort flag, and 0 on one that has none.
	Version          int32
	Request          request
	Fabric           device.Fabric

	Multicast      bool // The GPU has multicast, and NVLS is not switched off.
	BindsInProcess bool // NCCL has been told to bind user buffers also where ranks share a process.
	MultiSegment   bool // NCCL's registration of several physical allocations as one is not switched off.
	CopyEngines    bool
}

type identity [16]byte

func identityOf(text string) identity {
	sum := sha256.Sum256([]byte(text))
	return identity(sum[:len(identity{})])
}

var thisProcess = identityOf(rand.Text())

// newOffer returns the offer of a rank with default options.
func (l *Library) newOffer(info device.Info) offer {
	host, _ := os.Hostname() // Machines without a name count as one, which errs on the safe side.
	o := offer{
		Machine: identityOf(cmp.Or(ncclenv.Get("NCCL_HOSTID"), host)), Process: thisProcess, Version: int32(l.version),
		Multicast:      info.Multicast && !ncclenv.Is("NCCL_NVLS_ENABLE", 0),
		BindsInProcess: l.version >= bindsInProcessVersion && isOn("NCCL_SINGLE_PROC_MEM_REG_ENABLE"),
		MultiSegment:   !ncclenv.Is("NCCL_MULTI_SEGMENT_REGISTER", 0),
	}
	if ncclenv.Is("NCCL_LOCAL_REGISTER", 0) || ncclenv.Is("NCCL_CUMEM_ENABLE", 0) || isOn("NCCL_P2P_USE_CUDA_MEMCPY") {
		o.Request = requestNothing
	}
	return o
}

// isOn is for a switch that is off by default.
func isOn(name string) bool { return ncclenv.Get(name) != "" && !ncclenv.Is(name, 0) }

// Terms is what the ranks of a communicator register.
type Terms struct {
	Registration comm.Registration
	// Spans says that adjacent pages are registered as one.
	Spans bool
	// Reason says why the ranks do not register all pools with spans. It is empty if they do.
	Reason string
}

// TermsOn predicts the terms of a group on this machine, without making one. The group
// has default options and the given number of GPUs, all like info, with a process for each.
func (l *Library) TermsOn(info device.Info, gpus int) Terms {
	return termsOf(inSeparateProcesses(l.newOffer(info), gpus))
}

// inSeparateProcesses returns the offers of ranks on one machine that are alike, but for their processes.
func inSeparateProcesses(o offer, ranks int) offers {
	all := make(offers, max(ranks, 1))
	for rank := range all {
		all[rank] = o
		all[rank].Process = identityOf(fmt.Sprint(rank))
	}
	return all
}

// offers has one for each rank. Every rank draws the same conclusions from them.
type offers []offer

func (all offers) some(is func(offer) bool) bool { return slices.ContainsFunc(all, is) }

func (all offers) every(is func(offer) bool) bool {
	return !all.some(func(o offer) bool { return !is(o) })
}

func countBy[K comparable](all offers, key func(offer) K) map[K]int {
	counts := map[K]int{}
	for _, o := range all {
		counts[key(o)]++
	}
	return counts
}

func (all offers) machines() int {
	return len(countBy(all, func(o offer) identity { return o.Machine }))
}

func (all offers) shareAProcess() bool {
	return len(countBy(all, func(o offer) identity { return o.Process })) < len(all)
}

// shareAnAbortFlag reports whether a rank can tell all the others of its abort through memory.
func (all offers) shareAnAbortFlag() bool {
	return len(all) == 1 || all.every(func(o offer) bool { return o.FlagID != 0 && o.FlagID == all[0].FlagID })
}

func (all offers) on(machine identity) offers {
	return slices.DeleteFunc(slices.Clone(all), func(o offer) bool { return o.Machine != machine })
}

// onFabric reports whether NCCL uses multi-node NVLink on every rank.
func (all offers) onFabric() bool {
	cliques := countBy(all, func(o offer) device.Fabric { return o.Fabric })
	return all.machines() > 1 && all.every(func(o offer) bool { return o.Fabric.Cluster != [16]byte{} && cliques[o.Fabric] > 1 })
}

func (all offers) oldest() Version {
	return Version(slices.MinFunc(all, func(x, y offer) int { return cmp.Compare(x.Version, y.Version) }).Version)
}

// nvlsCanHang reports whether NCCL may bind the ranks' registered buffers to multicast, in a version
// that hangs if the ranks pair their segments differently from one call to the next.
func (all offers) nvlsCanHang() bool {
	switch {
	case all.oldest() >= SpanVersion, all.machines() == len(all), all.onFabric():
		return false
	case all.shareAProcess() && !all.some(func(o offer) bool { return o.BindsInProcess }):
		return false
	}
	return all.some(func(o offer) bool { return o.Multicast })
}

func termsOf(all offers) Terms {
	allRequest := func(w request) bool { return all.every(func(o offer) bool { return o.Request == w }) }
	nvls := fmt.Sprintf("NVLS can hang on registered memory before NCCL %v", SpanVersion)
	switch {
	case all.some(func(o offer) bool { return o.Request == requestNothing }):
		return Terms{comm.RegisterNothing, false, "registration is switched off, by comm.NoRegistration, NCCL_LOCAL_REGISTER, NCCL_CUMEM_ENABLE or NCCL_P2P_USE_CUDA_MEMCPY"}
	case all.nvlsCanHang() && allRequest(requestNamedPools):
		return Terms{comm.RegisterNamedPools, false, nvls}
	case all.nvlsCanHang() && !allRequest(requestAllPools):
		return Terms{comm.RegisterAddedPools, false, nvls}
	case all.oldest() < SpanVersion:
		return Terms{Reason: fmt.Sprintf("NCCL before %v cannot register several pages as one", SpanVersion)}
	case all.shareAProcess():
		return Terms{Reason: "NCCL hangs on a registration of several pages where ranks share a process"}
	case !all.every(func(o offer) bool { return o.MultiSegment }):
		return Terms{Reason: "NCCL_MULTI_SEGMENT_REGISTER is 0"}
	}
	return Terms{Spans: true}
}

// check returns an error if the ranks differ in an option that they must share.
func (all offers) check() error {
	if rank := slices.IndexFunc(all, func(o offer) bool { return o.CopyEngines != all[0].CopyEngines }); rank >= 0 {
		return fmt.Errorf("%w: only one of ranks 0 and %d has comm.CopyEngines", alloc.ErrInvalid, rank)
	}
	return nil
}
